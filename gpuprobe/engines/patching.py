"""Observes an engine's methods. A hook that fails is reported, and the engine carries on."""

from __future__ import annotations

import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from .native import Recorder


class Call:
    """One call of an observed method."""

    def __init__(
        self, positions: dict[str, int], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._positions, self._args, self._kwargs = positions, args, kwargs
        self.owner: Any = args[0] if args else None

    def argument(self, name: str) -> Any:
        """By name, since positions drift between releases. None if it was not passed."""
        position = self._positions.get(name, len(self._args))
        return self._args[position] if position < len(self._args) else self._kwargs.get(name)

    def first_argument(self) -> Any:
        """After the owner, whatever its name."""
        return self.argument(list(self._positions)[1])


Method = Callable[..., Any]
Hook = Callable[[Call], object]
Around = Callable[[Call], AbstractContextManager[object]]
DRAFT = "the draft model's launches"
CONTEXT = "the context lengths"


def name_and_version(engine: str) -> dict[str, str | None]:
    version = getattr(sys.modules.get(engine), "__version__", None)
    return {"name": engine, "version": None if version is None else str(version)}


def positions_of(method: Method) -> dict[str, int]:
    return {name: i for i, name in enumerate(inspect.signature(method).parameters)}


@contextmanager
def replaced(cls: type, name: str, method: Method) -> Iterator[None]:
    """If something else has replaced the method meanwhile, that stays."""
    own = vars(cls).get(name)
    setattr(cls, name, functools.wraps(getattr(cls, name))(method))
    try:
        yield
    finally:
        if vars(cls).get(name) is method:
            delattr(cls, name) if own is None else setattr(cls, name, own)


class Patcher:
    """Each `observe` method returns whether the engine has the method that it is given."""

    def __init__(self, recorder: Recorder, engine: str) -> None:
        self._recorder = recorder
        self._engine = engine
        self._reported: set[str] = set()
        self._observed: set[tuple[type, str, str]] = set()
        self.open_drafts = 0

    def attempt(self, what: str, action: Method, *arguments: Any) -> Any:
        """Returns None if the action fails. `what` is then reported as missing, once."""
        try:
            return action(*arguments)
        except Exception as error:
            self.failed(what, error)
            return None

    def failed(self, what: str, error: Exception) -> None:
        self.missing(what, f"{type(error).__name__}: {error}"[:200])

    def missing(self, what: str, why: str) -> None:
        if what not in self._reported:
            self._reported.add(what)
            self._recorder.problem(f"{self._engine}'s hooks could not record {what} ({why}).")

    def _replace(self, cls: type, name: str, what: str, wrap: Callable[[Method], Method]) -> bool:
        original = getattr(cls, name, None)
        if original is None:
            self.missing(what, f"this version has no {cls.__name__}.{name}")
            return False
        if (cls, name, what) not in self._observed:
            self._observed.add((cls, name, what))
            # On the class: a wrapper on the instance would keep it, and its GPU memory, in a cycle.
            setattr(cls, name, functools.wraps(original)(wrap(original)))
        return True

    def observe(
        self, cls: Any, name: str, what: str, before: Hook | None = None, after: Hook | None = None
    ) -> bool:
        """For start-up. `after` does not run if the method raises."""

        def wrap(original: Method) -> Method:
            positions = positions_of(original)

            def observed(*args: Any, **kwargs: Any) -> Any:
                call = Call(positions, args, kwargs)
                if before:
                    self.attempt(what, before, call)
                result = original(*args, **kwargs)
                if after:
                    self.attempt(what, after, call)
                return result

            return observed

        return self._replace(cls, name, what, wrap)

    def observe_around(self, cls: Any, name: str, what: str, around: Around) -> bool:
        """For rare calls. If the method raises, the context is left as if it had returned."""
        return self._replace(cls, name, what, lambda original: self.within(original, what, around))

    def within(self, original: Method, what: str, around: Around) -> Method:
        positions = positions_of(original)

        def observed(*args: Any, **kwargs: Any) -> Any:
            stack = ExitStack()
            self.attempt(what, lambda: stack.enter_context(around(Call(positions, args, kwargs))))
            try:
                return original(*args, **kwargs)
            finally:
                self.attempt(what, stack.close)

        return observed

    def observe_in_step(
        self,
        cls: type,
        name: str,
        what: str,
        before: Callable[[Any, Any], object] | None = None,
        after: Callable[[Any, Any, Any], object] | None = None,
        argument: str = "",
    ) -> bool:
        """At half the cost: hooks get the owner, the one named argument, and `after` the result."""

        def wrap(original: Method) -> Method:
            position = positions_of(original).get(argument, sys.maxsize)

            def observed(*args: Any, **kwargs: Any) -> Any:
                value = args[position] if position < len(args) else kwargs.get(argument)
                if before:
                    try:
                        before(args[0], value)
                    except Exception as error:
                        self.failed(what, error)
                # Passing even an empty dictionary copies it.
                result = original(*args, **kwargs) if kwargs else original(*args)
                if after:
                    try:
                        after(args[0], value, result)
                    except Exception as error:
                        self.failed(what, error)
                return result

            return observed

        return self._replace(cls, name, what, wrap)

    def observe_draft(self, cls: type, name: str) -> bool:
        """Whatever the method launches is a draft model's."""
        begin, end = self._recorder.begin_draft, self._recorder.end_draft

        def wrap(original: Method) -> Method:
            def observed(*args: Any, **kwargs: Any) -> Any:
                begin()
                self.open_drafts += 1
                try:
                    return original(*args, **kwargs) if kwargs else original(*args)
                finally:
                    self.open_drafts -= 1
                    end()

            return observed

        return self._replace(cls, name, DRAFT, wrap)

    def observe_phase(
        self, cls: type, method: str, name: str, first: Hook | None = None, then: Hook | None = None
    ) -> bool:
        """Records each call of the method as a phase of start-up."""
        start = steady_start = 0

        def begins(call: Call) -> None:
            nonlocal start, steady_start
            steady_start = time.monotonic_ns()
            start = steady_start + self._recorder.clock_lead
            self._recorder.facts(phase={"name": name, "start_ns": start})
            if first:
                first(call)

        def ends(call: Call) -> None:
            duration = time.monotonic_ns() - steady_start
            self._recorder.facts(phase={"name": name, "start_ns": start, "duration_ns": duration})
            if then:
                then(call)

        return self.observe(cls, method, f"the {name} phase", begins, ends)
