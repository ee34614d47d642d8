"""One row of a timeline. What is said of its events is worked out a block at a time."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gpuprobe.util.columns import EARLIEST, Bools, Ints, blocks, order_by, pick, previous


class Words(NamedTuple):
    """A column of text. A code whose meaning is None is not known."""

    codes: Ints
    meaning: Callable[[int], str | None]


class Flags(NamedTuple):
    values: Ints  # 0, 1 or UNKNOWN


Argument = Ints | Words | Flags


@dataclass(frozen=True)
class Details:
    name: Words
    category: Words | str
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    # An arrow joins the two events of a rank that have the same number here.
    arrow_from: Ints | None = None
    arrow_to: Ints | None = None


class Nesting(NamedTuple):
    holds: Bools  # the slices that follow lie in this one
    is_last: Bools  # of those in its holder
    holder_end: Ints


class Block(NamedTuple):
    start: Ints
    end: Ints
    lane: Ints  # the events of one lane never overlap, unless one holds the other
    details: Details
    nesting: Nesting | None = None


@dataclass(frozen=True)
class Track:
    name: str
    description: str
    shape: Literal["slices", "instants"]
    rows: Ints  # of the table that `details` reads
    start: Ints
    end: Ints
    details: Callable[[Ints], Details]
    # These lie in the last slice before them that is not inner. The rows must then be in order.
    inner: Bools | None = None

    def blocks(self) -> Iterator[Block]:
        """In order of time."""
        if self.inner is not None:
            yield from self._nested_blocks(self.inner)
            return
        order, lanes = order_by(self.start, self.end), Lanes()
        for block in blocks(len(self.rows)):
            rows, start, end = (
                column[block] if order is None else pick(column, order[block])
                for column in (self.rows, self.start, self.end)
            )
            end = np.maximum(start, end)
            yield Block(start, end, lanes.place(start, end), self.details(rows))

    def _nested_blocks(self, inner: Bools) -> Iterator[Block]:
        outer_end, holder = self.end[~inner], np.cumsum(~inner) - 1
        lanes = Lanes().place(self.start[~inner], outer_end)
        inner_follows = np.append(inner[1:], False)
        for block in blocks(len(self.rows)):
            is_inner, goes_on, own = inner[block], inner_follows[block], holder[block]
            nesting = Nesting(~is_inner & goes_on, is_inner & ~goes_on, outer_end[own])
            details = self.details(self.rows[block])
            yield Block(self.start[block], self.end[block], lanes[own], details, nesting)


@dataclass(frozen=True)
class Counter:
    name: str
    description: str
    start: Ints
    value: Ints


class Lanes:
    """Puts each event on the lowest lane that is free. Events come in order of their start."""

    def __init__(self) -> None:
        self._busy: list[tuple[int, int]] = []  # heap of (until when, lane)
        self._free: list[int] = []
        self._reach: int | None = None

    def place(self, start: Ints, end: Ints) -> Ints:
        before = min(EARLIEST, int(start[0])) if self._reach is None else self._reach
        reach = np.maximum.accumulate(end).clip(min=before)
        overlaps = start < previous(reach, before)
        # An event that neither overlaps nor is overlapped needs no thought, and most are such.
        rows = np.flatnonzero(overlaps | np.append(overlaps[1:], True))
        lanes = np.zeros(len(start), np.int64)
        lanes[rows] = list(map(self._take, start[rows].tolist(), end[rows].tolist()))
        self._reach = int(reach[-1])
        return lanes

    def _take(self, start: int, end: int) -> int:
        while self._busy and self._busy[0][0] <= start:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        lane = heapq.heappop(self._free) if self._free else len(self._busy)
        heapq.heappush(self._busy, (end, lane))
        return lane
