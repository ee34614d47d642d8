"""Marks what an engine is capturing. The reader joins these spans to the graphs by time."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .native import Recorder

CAPTURES = "what each graph was captured for"


@contextmanager
def capturing(native: Recorder, **purpose: object) -> Iterator[None]:
    """`purpose` holds any of `tokens`, `draft`, `piecewise` and `discarded`."""
    start = time.monotonic_ns()
    yield
    # Under nsys there are no graph records to join, and the range of facts has little room.
    if "NSYS_PROFILING_SESSION_ID" not in os.environ:
        native.span("capture", start, time.monotonic_ns(), **purpose)
