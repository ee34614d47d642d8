"""NCCL's NVTX ranges in an nsys export, whose payloads give its kernels a size and a group."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import Group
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
_COMMUNICATOR_IN_JSON = re.compile(rb'"NCCL communicator ID"\s*:\s*"?(\d{1,20})\b')
_RANKS_IN_JSON = re.compile(rb'"No\. of ranks"\s*:\s*"?(\d{1,6})\b')
# By schema and payload size, for allgather and allreduce. From NCCL 2.25 a hash comes first.
_SIZE_OFFSETS = {(0x1000004, 8): 0, (0x1000004, 16): 8, (0x1000005, 16): 0, (0x1000005, 24): 8}
# The same for the number of ranks, in the calls that make or destroy a communicator.
_RANKS_OFFSETS = {
    (0x1000000 + call, length): offset
    for call in (0, 2, 3, 11, 12)
    for length, offset in ((12, 4), (24, 8))
}
_BLOB_HEADER = struct.Struct("<8xQQQ")
_FIELD = struct.Struct("<Q")
_COUNT = struct.Struct("<i")
_DEEPEST_CLONE = 16
_MOST_COMMUNICATORS = 256

Combine = Callable[[Ints, int, Ints], Ints]


class Payloads:
    """Numbers the distinct payloads of ranges. One that gives no size is UNKNOWN."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, int | None], int] = {}
        self.largest_communicator = 0

    def of_json(self, payload: bytes) -> int:
        """As `nsys export --include-json` writes it."""
        if not (size := _SIZE_IN_JSON.search(payload)):
            if ranks := _RANKS_IN_JSON.search(payload):
                self.largest_communicator = max(self.largest_communicator, int(ranks[1]))
            return UNKNOWN
        named = _COMMUNICATOR_IN_JSON.search(payload)
        return self._number(int(size[1]), int(named[1]) if named else None)

    def of_blob(self, payload: bytes) -> int:
        """As `nsys export --include-blobs` writes it."""
        try:
            schema, length, start = _BLOB_HEADER.unpack_from(payload)
            if (schema, length) in _RANKS_OFFSETS:
                (ranks,) = _COUNT.unpack_from(payload, start + _RANKS_OFFSETS[schema, length])
                self.largest_communicator = max(self.largest_communicator, ranks)
            offset = _SIZE_OFFSETS[schema, length]
            (first,), (size,) = (_FIELD.unpack_from(payload, start + gap) for gap in (0, offset))
        except (struct.error, KeyError, OverflowError):
            return UNKNOWN
        return self._number(size, first if offset else None) if size < 2**50 else UNKNOWN

    def _number(self, size: int, communicator: int | None) -> int:
        return self._numbers.setdefault((size, communicator or None), len(self._numbers))

    def sizes(self, numbers: Ints) -> Ints:
        return at(np.array([size for size, _ in self._numbers], np.int64), numbers)

    def groups(self, numbers: Ints) -> tuple[list[Group], Ints]:
        """The communicators that these name, and each one's index among them."""
        named, used = [communicator for _, communicator in self._numbers], distinct(numbers)
        own = [None if number == UNKNOWN else named[number] for number in used.tolist()]
        ids = list(dict.fromkeys(filter(None, own)))[:_MOST_COMMUNICATORS]
        places: dict[int | None, int] = {one: place for place, one in enumerate(ids)}
        indexes = np.array([places.get(one, UNKNOWN) for one in own], np.int64)
        return [Group(None, (), one) for one in ids], indexes[np.searchsorted(used, numbers)]


def common_by(group: Ints, groups: int, values: Ints) -> Ints:
    """The value that all the rows of a group have, or else UNKNOWN."""
    largest = max_by(group, groups, values, UNKNOWN)
    return np.where(any_by(group, groups, values != at(largest, group)), UNKNOWN, largest)


def messages_of(ranges: Messages, combine: Combine) -> Messages:
    """`ranges` are NCCL's, with a value of ROLES for their kind.

    `combine` makes one `size` of those of the calls that are launched together.
    """
    threads = (ranges.take(ranges.thread == thread) for thread in distinct(ranges.thread))
    return Messages.concatenate([Messages.of(), *(_grouped(own, combine) for own in threads)])


def _grouped(ranges: Messages, combine: Combine) -> Messages:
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
    kind = common_by(group, len(ends), members.kind)
    size = combine(group, len(ends), members.size)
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
