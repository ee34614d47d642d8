"""The layout of a process's recording: the mirror of csrc/format.h."""

from typing import Any

import numpy as np

MAGIC = b"GPUPROBE"
VERSION = 2
SUFFIX = ".gprec"
HEADER_BYTES, BLOCK_BYTES = 4096, 65536

TIMING_MODES = ("off", "sampled", "full")
LOSSES = ("file_full", "dropped_by_cupti", "bad_timestamp", "outside_window", "internal_error")
WATCH_ATTACHED, WATCH_REFUSED = 1, 2
TEXT_NAME, TEXT_FACTS, TEXT_PROBLEM = range(3)
UNNAMED_KERNEL = 255
TRACED_UNKNOWN, TRACED_NO, TRACED_YES = range(3)
STOP_DISK_FULL, STOP_SIZE_CAP, STOP_FILE_LIMIT = 2, 3, 4


def _struct(*members: tuple[Any, ...]) -> np.dtype[np.void]:
    return np.dtype(list(members), align=True)


def _all(kind: str, names: str) -> list[tuple[str, str]]:
    return [(name, kind) for name in names.split()]


HEADER = _struct(
    ("magic", "S8"),
    *_all("<u4", "version header_bytes block_bytes blocks pid"),
    ("device", "<i4"),
    *_all("<u4", "timing watch"),
    ("watched_until", "<i8"),
    ("host", "S72"),
    ("losses", "<u8", len(LOSSES)),
    *_all("<u4", "stop request_seen"),
)
BLOCK_HEADER = _struct(*_all("<u4", "type record_bytes"))

CONTENTS = _struct(
    *_all("<u4", "kernels named_kernels collectives ambiguous_collectives"),
    *_all("<u4", "allreduces sized_allreduces"),
    ("allreduce_bytes", "<i8"),
)
TEXT = _struct(
    *_all("<u4", "committed id offset total_bytes"),
    ("kind", "u1"),
    ("bytes", "V111"),
)
STEP = _struct(
    ("committed", "<u4"),
    *_all("u1", "kind declared_path"),
    ("request_waiting", "i1"),
    ("traced", "u1"),
    *_all("<i8", "start end number"),
    *_all("<i4", "requests tokens padded_tokens"),
    *_all("<u4", "reason range_name drafted"),
)
COUNTS = _struct(
    *_all("<u4", "committed captured_launches"),
    ("start", "<i8"),
    ("loose", CONTENTS),
    ("replayed", CONTENTS),
    *_all("<u4", "graph_launches unsized_graph_launches largest_graph_kernels"),
    ("nccl_allreduce_calls", "<u4"),
    ("nccl_allreduce_bytes", "<i8"),
)
CALL = _struct(
    ("committed", "<u4"),
    *_all("u1", "kind collective draft"),
    *_all("<u4", "correlation window"),
    *_all("<i8", "start end allreduce_bytes"),
    *_all("<u4", "graph communicator"),
)
OPERATION = _struct(
    ("committed", "<u4"),
    ("kind", "u1"),
    ("device", "<u2"),
    *_all("<u4", "correlation window"),
    *_all("<i8", "start end"),
    *_all("<u4", "stream name"),
)
GRAPH = _struct(
    *_all("<u4", "committed id"),
    ("contents", CONTENTS),
    *_all("<u4", "nodes sized"),
    *_all("<i8", "capture_start capture_end instantiated destroyed replays"),
)
CAPTURE = _struct(*_all("<u4", "committed succeeded"), *_all("<i8", "start end"))

# By name: the type in a block's header, and the layout of its records.
RECORDS = {
    "text": (1, TEXT),
    "step": (2, STEP),
    "counts": (3, COUNTS),
    "call": (4, CALL),
    "operation": (5, OPERATION),
    "graph": (6, GRAPH),
    "capture": (7, CAPTURE),
    "draft_counts": (8, COUNTS),
}
