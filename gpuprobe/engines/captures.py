"""Marks what an engine is capturing. The reader joins these spans to the graphs by time."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from .native import Recorder

CAPTURES = "what each graph was captured for"

PROGRESS = "how far the capture has come"


def _has_room() -> bool:
    """Under nsys there are no graph records to join, and the range of facts has little room."""
    return "NSYS_PROFILING_SESSION_ID" not in os.environ


@contextmanager
def capturing(native: Recorder, **purpose: object) -> Iterator[None]:
    """`purpose` holds any of `tokens`, `draft`, `piecewise` and `discarded`."""
    start = time.monotonic_ns()
    yield
    if _has_room():
        native.span("capture", start, time.monotonic_ns(), **purpose)


class Progress:
    """Counts the turns of the target model's capture loops, as the engine's progress bars do."""

    def __init__(self, native: Recorder) -> None:
        self._native = native
        self._planned: dict[Hashable, int] = {}
        self._captured: set[Hashable] = set()

    def plan(self, loop: Hashable, turns: int) -> None:
        if self._planned.get(loop, 0) != turns:
            self._planned[loop] = turns
            self._record()

    @contextmanager
    def turn(self, key: Hashable) -> Iterator[None]:
        """Turns with one key count once."""
        yield
        # A hook's context is left in the same way when the engine's method raises.
        if self._planned and key not in self._captured and sys.exc_info()[0] is None:
            self._captured.add(key)
            self._record()

    def _record(self) -> None:
        if _has_room():
            planned = sum(self._planned.values())
            self._native.facts(graphs_planned=planned, graphs_captured=len(self._captured))
