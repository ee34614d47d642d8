"""Times Python's garbage collections without running any Python code in them.

A signal that arrives during a collection is handled in the next Python function to run, and an
exception that leaves a collector's callback is discarded. A callback written in Python could so
swallow the SystemExit that stops a worker. This one is put together from built-ins alone.
"""

from __future__ import annotations

import gc
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import itemgetter
from queue import SimpleQueue


def watch_collections(shortest_ns: int, report: Callable[[int, int], object]) -> None:
    """Calls `report(start, end)` for each longer one, on a thread that otherwise sleeps."""
    long_ones: SimpleQueue[range] = SimpleQueue()
    callback = _callback(shortest_ns, long_ones.put)

    def pass_on() -> None:
        while True:
            span = long_ones.get()
            with suppress(Exception):
                report(span.start, span.stop)

    def stop_in_child() -> None:
        with suppress(ValueError):
            gc.callbacks.remove(callback)

    threading.Thread(target=pass_on, name="gpuprobe-pauses", daemon=True).start()
    gc.callbacks.append(callback)
    os.register_at_fork(after_in_child=stop_in_child)


def _callback(shortest_ns: int, send: Callable[[range], object]) -> Callable[..., object]:
    clock = iter(time.monotonic_ns, None)
    began = deque([time.monotonic_ns()], maxlen=1)
    # Each item taken from this notes the time.
    starts = map(began.append, clock)
    # Each item taken from `stops` sends the span since then, if anything is left of it once its
    # first `shortest_ns` are sliced off.
    spans = map(range, map(began.__getitem__, repeat(0)), clock)
    if_long = map(filter, repeat(itemgetter(slice(shortest_ns, None))), zip(spans))
    stops = map(list, map(map, repeat(send), if_long))

    class Phases:
        start = property(partial(next, starts))
        stop = property(partial(next, stops))

    # The collector calls it with "start" or "stop", and a dictionary.
    return partial(getattr, Phases())
