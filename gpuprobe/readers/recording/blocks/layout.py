"""The layout of formats 1 and 2.

A record's `committed` field was written last. A step's `end` is 0 until it ends, and counts hold
only the launches that have no call record. Format 1 has no draft counts, and has zeros in a step's
`traced` and `drafted`, a call's `draft` and `communicator`, and the header's `stop`.
"""

from gpuprobe.model.recording_format import CONTENTS, each, struct

HEADER_BYTES, BLOCK_BYTES = 4096, 65536
TEXT_NAME, TEXT_FACTS, TEXT_PROBLEM = range(3)
UNNAMED_KERNEL = 255
TRACED_UNKNOWN, TRACED_NO, TRACED_YES = range(3)

HEADER = struct(
    ("magic", "S8"),
    *each("<u4", "version header_bytes block_bytes blocks pid"),
    ("device", "<i4"),
    *each("<u4", "timing watch"),
    ("watched_until", "<i8"),
    ("host", "S72"),
    ("losses", "<u8", 5),
    *each("<u4", "stop request_seen"),
)
BLOCK_HEADER = struct(*each("<u4", "type record_bytes"))

TEXT = struct(
    *each("<u4", "committed id offset total_bytes"),
    ("kind", "u1"),
    ("bytes", "V111"),
)
STEP = struct(
    ("committed", "<u4"),
    *each("u1", "kind declared_path"),
    ("request_waiting", "i1"),
    ("traced", "u1"),
    *each("<i8", "start end number"),
    *each("<i4", "requests tokens padded_tokens"),
    *each("<u4", "reason range_name drafted"),
)
COUNTS = struct(
    *each("<u4", "committed captured_launches"),
    ("start", "<i8"),
    ("loose", CONTENTS),
    ("replayed", CONTENTS),
    *each("<u4", "graph_launches unsized_graph_launches largest_graph_kernels"),
    ("nccl_allreduce_calls", "<u4"),
    ("nccl_allreduce_bytes", "<i8"),
)
CALL = struct(
    ("committed", "<u4"),
    *each("u1", "kind collective draft"),
    *each("<u4", "correlation window"),
    *each("<i8", "start end allreduce_bytes"),
    *each("<u4", "graph communicator"),
)
OPERATION = struct(
    ("committed", "<u4"),
    ("kind", "u1"),
    ("device", "<u2"),
    *each("<u4", "correlation window"),
    *each("<i8", "start end"),
    *each("<u4", "stream name"),
)
GRAPH = struct(
    *each("<u4", "committed id"),
    ("contents", CONTENTS),
    *each("<u4", "nodes sized"),
    *each("<i8", "capture_start capture_end instantiated destroyed replays"),
)
CAPTURE = struct(*each("<u4", "committed succeeded"), *each("<i8", "start end"))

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
