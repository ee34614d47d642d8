"""The recorder's C interface (csrc/interface.cpp)."""

from __future__ import annotations

import _socket  # Now, since a process that drops its privileges may import nothing later.
import os
import struct
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, cached_property, lru_cache

# These numbers are part of the recording format.
STEP_KINDS = {"unknown": 0, "decode": 1, "prefill": 2, "mixed": 3, "dummy": 4, "empty": 5}
DECLARED_PATHS = {None: 0, "full": 1, "piecewise": 2, "eager": 3}
COLLECTIVES = {
    **{"allreduce": 1, "allgather": 2, "reduce_scatter": 3},
    **{"sendrecv": 4, "other": 5, "all_to_all": 7},
}
OPERATORS = (
    *("unassigned", "embedding", "norm", "qkv_proj", "rope", "kv_write", "attention", "o_proj"),
    *("gate_up_proj", "activation", "down_proj", "router", "experts", "shared_experts"),
    *("lm_head", "sampler", "qkv_a_proj", "q_b_proj", "kv_b_proj", "indexer"),
    *("linear_in_proj", "linear_conv", "linear_attention", "linear_out_proj"),
)
_pack_step = struct.Struct("4i").pack
_pack_count = struct.Struct("q").pack


@lru_cache(maxsize=1024)  # Most steps decide as an earlier one did.
def _decision(
    path: str | None, padded: int | None, reason: str | None, tokens: int | None
) -> bytes:
    counts = (-1 if count is None else count for count in (padded, tokens))
    return struct.pack("3i", DECLARED_PATHS[path], *counts) + (reason or "").encode()


class Recorder:
    def __init__(self, path: str) -> None:
        import ctypes

        # Only the calls that may wait for the GPU give up the GIL.
        waiting = ctypes.CDLL(path)
        self._begin, self._step_aside = waiting.gpuprobe_step_begin, waiting.gpuprobe_step_aside
        self._library = library = ctypes.PyDLL(path)
        library.gpuprobe_clock_offset.restype = ctypes.c_int64
        self._decide = library.gpuprobe_step_decide
        self._set_context = library.gpuprobe_step_context
        # These need no wrapper, and every step would pay for one.
        self.end_step: Callable[[], object] = library.gpuprobe_step_end
        # Between them the step's launches are a draft model's. They may nest and repeat.
        self.begin_draft: Callable[[], object] = library.gpuprobe_draft_begin
        self.end_draft: Callable[[], object] = library.gpuprobe_draft_end
        for name in "step_decide", "step_context", "step_end", "draft_begin", "draft_end":
            getattr(library, f"gpuprobe_{name}").restype = None
        self._begin.restype = ctypes.c_bool
        # Between them this thread launches for a layer, or -1, and an index into OPERATORS.
        self.begin_mark: Callable[[int, int], object] = library.gpuprobe_mark_begin
        self.end_mark: Callable[[], object] = library.gpuprobe_mark_end
        library.gpuprobe_mark_begin.restype = library.gpuprobe_mark_end.restype = None
        # Between them it launches for a collective, which collective_marks.py packs.
        self.begin_collective: Callable[[bytes], object] = library.gpuprobe_collective_begin
        self.end_collective: Callable[[], object] = library.gpuprobe_collective_end
        library.gpuprobe_collective_begin.restype = library.gpuprobe_collective_end.restype = None

    def begin_step(
        self,
        kind: str,
        requests: int | None = None,
        tokens: int | None = None,
        request_waiting: bool | None = None,
    ) -> bool:
        """Ends the open step, if there is one. Returns whether this one is in a timing window."""
        numbers = _pack_step(
            STEP_KINDS[kind],
            -1 if requests is None else requests,
            -1 if tokens is None else tokens,
            -1 if request_waiting is None else request_waiting,
        )
        return self._begin(numbers)

    def expect_steps(self) -> None:
        self._library.gpuprobe_expect_steps()

    def decide_step(
        self,
        path: str | None,
        padded_tokens: int | None,
        reason: str | None,
        tokens: int | None = None,
    ) -> None:
        """`tokens` corrects a count that was not known when the step began."""
        self._decide(_decision(path, padded_tokens, reason, tokens))

    def set_context(self, tokens: int) -> None:
        """Of the open step: over all its requests, with its own tokens."""
        self._set_context(_pack_count(tokens))

    def step_aside(self, profiler: str) -> None:
        self._step_aside(profiler.encode())

    def facts(self, **facts: object) -> None:
        import json

        self._library.gpuprobe_facts(json.dumps(facts).encode())

    @cached_property
    def clock_lead(self) -> int:
        """The recording's time line, which a clock step does not bend, minus the steady clock."""
        offset: int = self._library.gpuprobe_clock_offset()
        return time.time_ns() - time.monotonic_ns() - offset

    def span(self, fact: str, start: int, end: int, **fields: object) -> None:
        """Its times are those of `time.monotonic_ns`."""
        times = {"start_ns": start + self.clock_lead, "duration_ns": end - start}
        self.facts(**{fact: times | {k: v for k, v in fields.items() if v is not None}})

    def problem(self, message: str) -> None:
        self._library.gpuprobe_problem(message.encode(errors="replace"))


@cache
def recorder() -> Recorder | None:
    """None unless this process runs under `gpuprobe record`."""
    path = os.environ.get("GPUPROBE_LIBRARY")
    if not path or not os.environ.get("GPUPROBE_RUN"):
        return None
    try:
        return Recorder(path)
    except (OSError, ImportError, AttributeError) as error:
        print(f"gpuprobe: steps are not recorded: {error}", file=sys.stderr)
        _tell_the_launcher()
        return None


def _tell_the_launcher() -> None:
    """So that the run is known to lack a process: see record/unrecorded.py."""
    if not (given := os.environ.get("GPUPROBE_LAUNCHER")):
        return
    message, address = f"{given} {os.getpid()}".encode(), "\0" + given.partition(" ")[0]
    with suppress(OSError), closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)) as sender:
        sender.sendto(message, _socket.MSG_DONTWAIT, address)
