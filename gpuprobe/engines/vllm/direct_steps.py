"""Steps that reach vLLM's model runner without passing through its worker.

The Ray executor that is built on compiled graphs calls the runner itself.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..patching import Patcher, replaced

_METHODS = ("execute_model", "sample_tokens")


def can_be_called_directly(runner: type) -> bool:
    return all(hasattr(runner, name) for name in _METHODS)


class DirectSteps:
    """Observes the runner until `stop`, so that other executors pay nothing for it."""

    def __init__(
        self,
        patcher: Patcher,
        runner: type,
        begins: Callable[[Any], object],
        ends: Callable[[], object],
    ) -> None:
        self._observing = True
        self._wrappers = ExitStack()
        forward, sample = (getattr(runner, name) for name in _METHODS)

        def execute_model(owner: Any, *args: Any, **kwargs: Any) -> Any:
            # The V2 runner makes its dummy runs through this method too.
            if not self._observing or kwargs.get("dummy_run"):
                return forward(owner, *args, **kwargs)
            output = args[0] if args else kwargs.get("scheduler_output")
            patcher.attempt("steps", begins, output)
            result = forward(owner, *args, **kwargs)
            # Otherwise sample_tokens follows, and its launches belong to this step.
            if result is not None or getattr(output, "total_num_scheduled_tokens", None) == 0:
                patcher.attempt("steps", ends)
            return result

        def sample_tokens(*args: Any, **kwargs: Any) -> Any:
            result = sample(*args, **kwargs)
            if self._observing:
                patcher.attempt("the end of steps", ends)
            return result

        for name, method in zip(_METHODS, (execute_model, sample_tokens), strict=True):
            self._wrappers.enter_context(replaced(runner, name, method))

    def stop(self) -> None:
        self._observing = False  # A plugin may have wrapped our wrappers, which then stay.
        self._wrappers.close()
