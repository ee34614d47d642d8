"""Compilation and long garbage collections in a worker that has warmed up.

Every process that imports a compiler loads this, so the rest is imported only when it is needed.
"""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType, ModuleType

    from .native import Recorder
    from .patching import Call, Patcher

SHORTEST_NS = 10_000_000
# After this many of one kind the shortest that is recorded doubles, which bounds their number.
PER_DOUBLING = 32
_LONGEST_NAME = 80
_DYNAMO, _TRITON = "torch._dynamo.callback", "triton.runtime.jit"

_watcher: Watcher | None = None


def watch_pauses(native: Recorder, patcher: Patcher) -> None:
    global _watcher
    if _watcher is not None:
        return
    from .collector import watch_collections

    _watcher = Watcher(native, patcher)
    for name in _DYNAMO, _TRITON:
        if name in sys.modules:
            hook_compiler(sys.modules[name])
    watch_collections(SHORTEST_NS, partial(_watcher.record, "garbage-collection"))


def hook_compiler(module: ModuleType) -> None:
    if _watcher is not None:
        _watcher.patcher.attempt("compilation", _watcher.observe, module)


class Watcher:
    def __init__(self, native: Recorder, patcher: Patcher) -> None:
        self.native, self.patcher = native, patcher
        self.pid = os.getpid()
        self.recorded: Counter[str] = Counter()
        self.left_some_out = False
        self.tracing: tuple[int, str | None] | None = None  # since when, and which function

    def observe(self, module: ModuleType) -> None:
        # Not through their own hooks: torch.compiler.reset() clears dynamo's, and Triton has
        # room for one, which an engine may want and which makes it serialise each kernel's key.
        if module.__name__ == _TRITON:
            what = "Triton's compilation"
            self.patcher.observe_around(module.JITFunction, "_do_compile", what, self.triton)
        else:
            cls, what = module.CompilationCallbackHandler, "torch.compile"
            self.patcher.observe(cls, "run_start_callbacks", what, before=self.dynamo_begins)
            self.patcher.observe(cls, "run_end_callbacks", what, before=self.dynamo_ends)

    def record(self, kind: str, start: int, end: int, name: str | None = None) -> None:
        # A forked child serves nothing, and would get a recording of its own.
        if end - start < SHORTEST_NS or os.getpid() != self.pid:
            return
        if end - start >= SHORTEST_NS << self.recorded[kind] // PER_DOUBLING:
            self.recorded[kind] += 1
            self.native.span("pause", start, end, kind=kind, name=name and name[:_LONGEST_NAME])
        elif not self.left_some_out:
            self.left_some_out = True
            self.native.facts(pauses_left_out=True)

    @contextmanager
    def triton(self, call: Call) -> Iterator[None]:
        start = time.monotonic_ns()
        yield
        self.record("triton-compile", start, time.monotonic_ns(), call.owner.__name__)

    def dynamo_begins(self, call: Call) -> None:
        self.tracing = time.monotonic_ns(), _function_being_compiled()

    def dynamo_ends(self, call: Call) -> None:
        if self.tracing:
            (start, name), self.tracing = self.tracing, None
            self.record("torch-compile", start, time.monotonic_ns(), name)


def _function_being_compiled() -> str | None:
    """Dynamo tells its callbacks only a number, but its own caller has the code."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "compile_inner":
        frame = frame.f_back
    return getattr(frame.f_locals.get("code"), "co_name", None) if frame else None
