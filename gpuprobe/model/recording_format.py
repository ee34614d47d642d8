"""The layout of a process's recording: the mirror of csrc/format.h."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[np.void]

MAGIC, FRAME_MAGIC = b"GPUPROBE", b"\x89GPF"
VERSION = 3
SUFFIX, STEPS_SUFFIX, WINDOW_SUFFIX = ".gprec", ".gpsteps", ".gpwindow"
DROPPED_MARKER = ".processes-dropped"
HEADER_COPY_BYTES = 512
RING_OFFSET = 2 * HEADER_COPY_BYTES
SLOWEST_OF_EACH_KIND = 16

TIMING_MODES = ("off", "sampled", "full")
LOSSES = (
    *("file_full", "dropped_by_cupti", "bad_timestamp", "outside_window", "internal_error"),
    "timing_not_stored",
)
WATCH_ATTACHED, WATCH_REFUSED = 1, 2
STOP_DISK_FULL, STOP_SIZE_CAP, STOP_FILE_LIMIT = 2, 3, 4
# As the fields of a step's row are named.
MEASURES = (
    *("period_ns", "duration_ns", "tokens", "padded_tokens"),
    *("graph_launches", "kernel_launches"),
)


class Answer(IntEnum):
    NONE = 0
    ACCEPTED = 1
    LATE = 2
    REFUSED = 3
    DONE = 4


class FrameType(IntEnum):
    NOTES = 1
    SLICE = 2
    SPANS = 3
    TIMING = 4


def struct(*members: tuple[Any, ...]) -> np.dtype[np.void]:
    return np.dtype(list(members), align=True)


def each(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


PROGRESS = struct(
    *each("<i8", "working_steps decode_steps dummy_steps"),
    *each("<u4", "request answer"),
    *each("<i8", "first_asked_step last_asked_step"),
)
HEADER = struct(
    ("magic", "S8"),
    *each("<u4", "version ring_slots pid"),
    ("device", "<i4"),
    *each("<u4", "timing watch"),
    ("watched_until", "<i8"),
    ("host", "S72"),
    ("boot", "S64"),
    ("clock_lead", "<i8"),
    ("losses", "<u8", len(LOSSES)),
    *each("<u4", "stop notes"),
    *each("<i8", "spans captures failed_captures forgotten_graphs"),
    *each("<i8", "nccl_allreduce_calls nccl_allreduce_bytes"),
    ("progress", PROGRESS),
    ("checksum", "<u8"),
)
LIFE = struct(*each("<i8", "alive_at exited"), ("checksum", "<u8"))
CONTENTS = struct(
    *each("<u4", "kernels named_kernels collectives ambiguous_collectives"),
    *each("<u4", "allreduces sized_allreduces"),
    ("allreduce_bytes", "<i8"),
)
COUNTS = struct(
    *each(CONTENTS, "loose replayed"),
    *each("<u4", "graph_launches unsized_graph_launches captured_launches largest_graph_kernels"),
)
SPAN = struct(
    *each("<i8", "serial number start end period"),
    *each("<i4", "requests tokens padded_tokens"),
    *each("<u4", "reason range_name window"),
    *each("u1", "is_step kind declared_path"),
    ("request_waiting", "i1"),
    *each("u1", "traced drafted path draft_path doubtful follows_on"),
    ("spare", "V6"),
    ("context_tokens", "<i8"),
    *each(COUNTS, "target draft"),
    ("checksum", "<u8"),
)
CALL = struct(
    *each("<i8", "span start end"),
    *each("<u4", "correlation window communicator"),
    *each("u1", "kind draft sized spare"),
    ("contents", CONTENTS),
)
OPERATION = struct(
    *each("<i8", "start end"),
    *each("<u4", "correlation window stream"),
    ("device", "<u2"),
    *each("u1", "kind spare"),
    ("name", "<u4"),
    *each("<u2", "layer operator"),
)
MESSAGE = struct(
    *each("<i8", "row bytes"),
    ("call", "<u4"),
    ("group", "<u2"),
    *each("u1", "collective replayed"),
)
GRAPH = struct(
    ("id", "<i8"),
    ("contents", CONTENTS),
    *each("<u4", "nodes sized"),
    *each("<i8", "capture_start capture_end instantiated destroyed replays"),
)
CAPTURE = struct(*each("<i8", "start end succeeded"))
CLOCK_STEP = struct(*each("<i8", "time offset"))
SLICE_HEAD = struct(
    *each("<i8", "first_serial end_serial first_step end_step start end"),
    *each("<i8", "graph_launches kernel_launches captured_launches"),
    *each("<i8", "graph_launches_in_steps kernel_launches_in_steps by_tokens"),
)
CELL_KEY = struct(
    *each("u1", "kind path draft_path declared_path drafted doubtful request_waiting spare"),
    ("reason", "<u4"),
    *each("<i4", "requests tokens padded_tokens"),
)
LAUNCHES = struct(
    ("contents", CONTENTS),
    *each("<u4", "graphs kernels draft_graphs draft_kernels collectives_in_graphs sized"),
)
CELL = struct(
    ("key", CELL_KEY),
    *each("<i8", "steps first_step last_step steps_with_time time durations"),
    *each("<i4", "least_tokens most_tokens"),
    ("votes", "<i8"),
    ("launches", LAUNCHES),
)
BIN = struct(*each("<u4", "kind measure"), *each("<i8", "value steps"))

# By the number in a section's header.
TEXTS = {1: "names", 2: "facts", 3: "problems"}
TABLES = {
    4: ("spans", SPAN),
    5: ("calls", CALL),
    6: ("operations", OPERATION),
    7: ("graphs", GRAPH),
    8: ("captures", CAPTURE),
    9: ("clock_steps", CLOCK_STEP),
    10: ("head", SLICE_HEAD),
    11: ("cells", CELL),
    12: ("bins", BIN),
    13: ("messages", MESSAGE),
}
