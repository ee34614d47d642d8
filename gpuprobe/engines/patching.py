"""Observes an engine's methods. A hook that fails is reported, and the engine carries on."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from .native import Recorder


class Call:
    """One call of an observed method."""

    # Filled in by the wrapper: an __init__ would cost every hook another call.
    __slots__ = ("args", "kwargs", "owner", "positions", "result")
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positions: dict[str, int]
    owner: Any
    result: Any  # only in an `after` hook

    def argument(self, name: str) -> Any:
        """By name, since positions drift between releases. None if it was not passed."""
        position = self.positions.get(name)
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name)


Hook = Callable[[Call], object]
DRAFT = "the draft model's launches"


class Patcher:
    def __init__(self, recorder: Recorder, engine: str) -> None:
        self._recorder = recorder
        self._engine = engine
        self._reported: set[str] = set()
        self._observed: set[tuple[type, str]] = set()

    def attempt(self, what: str, action: Callable[..., Any], *arguments: Any) -> Any:
        """Returns None if the action fails. `what` is then reported as missing, once."""
        try:
            return action(*arguments)
        except Exception as error:
            self._failed(what, error)
            return None

    def _failed(self, what: str, error: Exception) -> None:
        self.missing(what, f"{type(error).__name__}: {error}"[:200])

    def missing(self, what: str, why: str) -> None:
        if what not in self._reported:
            self._reported.add(what)
            self._recorder.problem(f"{self._engine}'s hooks could not record {what} ({why}).")

    def observe(
        self, cls: type, name: str, what: str, before: Hook | None = None, after: Hook | None = None
    ) -> bool:
        """Returns whether the method exists. `after` does not run if the method raises."""
        original = getattr(cls, name, None)
        if original is None:
            self.missing(what, f"this version has no {cls.__name__}.{name}")
            return False
        if (cls, name) in self._observed:
            return True
        self._observed.add((cls, name))
        positions = {key: i for i, key in enumerate(inspect.signature(original).parameters)}

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            call = Call()
            call.args, call.kwargs, call.positions = args, kwargs, positions
            call.owner = args[0] if args else None
            if before:
                try:  # Not through `attempt`, which would cost every step another call.
                    before(call)
                except Exception as error:
                    self._failed(what, error)
            call.result = original(*args, **kwargs)
            if after:
                try:
                    after(call)
                except Exception as error:
                    self._failed(what, error)
            return call.result

        # On the class: a wrapper on the instance would keep it, and its GPU memory, in a cycle.
        setattr(cls, name, observed)
        return True

    def observe_draft(self, cls: type, method: str) -> bool:
        """Whatever the method launches is a draft model's."""
        begin, end = self._recorder.begin_draft, self._recorder.end_draft
        return self.observe(cls, method, DRAFT, lambda _: begin(), lambda _: end())

    def observe_phase(
        self, cls: type, method: str, name: str, first: Hook | None = None, then: Hook | None = None
    ) -> bool:
        """Records each call of the method as a phase of start-up."""
        start = steady_start = 0

        def begins(call: Call) -> None:
            nonlocal start, steady_start
            start, steady_start = time.time_ns(), time.monotonic_ns()
            self._recorder.facts(phase={"name": name, "start_ns": start})
            if first:
                first(call)

        def ends(call: Call) -> None:
            duration = time.monotonic_ns() - steady_start
            self._recorder.facts(phase={"name": name, "start_ns": start, "duration_ns": duration})
            if then:
                then(call)

        return self.observe(cls, method, f"the {name} phase", begins, ends)
