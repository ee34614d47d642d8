"""NCCL's NVTX ranges in an nsys export, and the sizes that their payloads give to its kernels."""

import re
import struct
from dataclasses import dataclass, replace

import numpy as np

from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.readers.common.message_sizes import Messages
from gpuprobe.util.columns import (
    UNKNOWN,
    Columns,
    Ints,
    any_by,
    at,
    distinct,
    find,
    max_by,
    sum_known_by,
)

_GROUP_START = max(Collective) + 1
_GROUP_END = _GROUP_START + 1
ROLES: dict[str, int] = {
    "ncclAllReduce": Collective.ALLREDUCE,
    "ncclAllGather": Collective.ALLGATHER,
    "ncclReduceScatter": Collective.REDUCE_SCATTER,
    "ncclSend": Collective.SENDRECV,
    "ncclRecv": Collective.SENDRECV,
    "ncclBroadcast": Collective.OTHER,
    "ncclReduce": Collective.OTHER,
    "ncclGroupStart": _GROUP_START,
    "ncclGroupEnd": _GROUP_END,
}
_SIZE_IN_JSON = re.compile(rb'"Message size \[bytes\]"\s*:\s*"?(\d{1,15})\b')
# By schema and payload size, for allgather and allreduce. From NCCL 2.25 a hash comes first.
_SIZE_OFFSETS = {(0x1000004, 8): 0, (0x1000004, 16): 8, (0x1000005, 16): 0, (0x1000005, 24): 8}
_BLOB_HEADER = struct.Struct("<8xQQQ")
_DEEPEST_CLONE = 16


def size_in_json(payload: bytes) -> int:
    """As `nsys export --include-json` writes it."""
    match = _SIZE_IN_JSON.search(payload)
    return int(match[1]) if match else UNKNOWN


def size_in_blob(payload: bytes) -> int:
    """As `nsys export --include-blobs` writes it."""
    try:
        schema, length, start = _BLOB_HEADER.unpack_from(payload)
        (size,) = struct.unpack_from("<q", payload, start + _SIZE_OFFSETS[schema, length])
    except (struct.error, KeyError, OverflowError):
        return UNKNOWN
    return size if 0 <= size < 2**50 else UNKNOWN


def messages_of(ranges: Messages) -> Messages:
    """`ranges` are NCCL's, with a value of ROLES for their kind."""
    threads = (ranges.take(ranges.thread == thread) for thread in distinct(ranges.thread))
    return Messages.concatenate([Messages.of(), *map(_grouped, threads)])


def _grouped(ranges: Messages) -> Messages:
    """The calls in a group launch nothing. Its outermost end launches one kernel for them all."""
    ranges = ranges.sorted_by(ranges.start)
    depth = np.cumsum(ranges.kind == _GROUP_START) - np.cumsum(ranges.kind == _GROUP_END)
    open_at_first = -depth.min(initial=0)
    depth += open_at_first
    is_call = ranges.kind < _GROUP_START
    closes = (ranges.kind == _GROUP_END) & (depth == 0)
    ends, members = ranges.take(closes), ranges.take(is_call & (depth > 0))
    group = np.cumsum(closes)[is_call & (depth > 0)]
    group[group == len(ends)] = UNKNOWN
    kind = max_by(group, len(ends), members.kind, UNKNOWN)
    is_mixed = any_by(group, len(ends), members.kind != at(kind, group))
    size = np.where(is_mixed, UNKNOWN, sum_known_by(group, len(ends), members.size))
    if open_at_first:
        size[:1] = UNKNOWN  # The trace began inside that group.
    alone = ranges.take(is_call & (depth == 0))
    return Messages.concatenate([alone, replace(ends, kind=kind, size=size)])


@dataclass(frozen=True)
class Nodes(Columns):
    """The making of a graph's nodes, which is in the trace if the graph's capture is."""

    thread: Ints
    time: Ints
    node: Ints
    original: Ints

    def first_made(self, nodes: Ints) -> Ints:
        """For nodes that ran, the row of the captured node that each is a copy of."""
        copies = self.take(self.original != UNKNOWN)
        for _ in range(_DEEPEST_CLONE):
            original = at(copies.original, find(copies.node, nodes))
            if (original == UNKNOWN).all():
                break
            nodes = np.where(original == UNKNOWN, nodes, original)
        return find(self.node, nodes)
