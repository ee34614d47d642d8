"""Reads any part of a recording that is still being written, without mapping it."""

import os
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuprobe.columns import Ints
from gpuprobe.readers.recording_file import (
    BLOCK_HEADERS,
    Records,
    checked_header,
    first_of,
    intact_slots,
    whole_texts,
)
from gpuprobe.record import format as layout

_BLOCK_HEADER = struct.Struct("<II")
_TEXTS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Part:
    """Committed records of one kind, from slot `first` on."""

    first: int
    records: Records
    slots: Ints
    firm: int  # so many come before any slot that a writer may yet fill
    more: bool  # there are slots beyond those that were read
    damaged: bool
    cut_short: bool  # by damage

    def slot_after(self, count: int) -> int:
        return int(self.slots[count - 1]) + 1 if count else self.first


def _slots_in_block(name: str) -> int:
    return (layout.BLOCK_BYTES - _BLOCK_HEADER.size) // layout.RECORDS[name][1].itemsize


class RecordingTail:
    """It remembers which blocks hold which kind of record. Read it while it is `opened`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = -1
        self._blocks = {number: array("q") for number, _ in layout.RECORDS.values()}  # offsets
        self._known_blocks = 0
        self._lost_blocks = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        # Without waiting, should it be a pipe.
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield
        finally:
            os.close(self._descriptor)

    def header(self) -> np.void:
        return checked_header(self.path, os.pread(self._descriptor, layout.HEADER.itemsize, 0))

    def _find_new_blocks(self) -> None:
        promised = int(self.header()["blocks"])
        present = (os.fstat(self._descriptor).st_size - layout.HEADER_BYTES) // layout.BLOCK_BYTES
        while self._known_blocks < min(promised, present):
            offset = layout.HEADER_BYTES + self._known_blocks * layout.BLOCK_BYTES
            found = os.pread(self._descriptor, _BLOCK_HEADER.size, offset)
            head = _BLOCK_HEADER.unpack(found.ljust(_BLOCK_HEADER.size, b"\0"))
            if head not in BLOCK_HEADERS:
                break
            self._blocks[head[0]].append(offset + _BLOCK_HEADER.size)
            self._known_blocks += 1
        self._lost_blocks = min(self._known_blocks, present) < max(promised, self._known_blocks)

    def _slots(self, name: str, first: int, end: int) -> Records:
        (number, dtype), in_block = layout.RECORDS[name], _slots_in_block(name)
        data, size, slot = np.zeros((end - first) * dtype.itemsize, np.uint8), dtype.itemsize, first
        while slot < end:
            block, skipped = divmod(slot, in_block)
            last = min(end, slot + in_block - skipped)
            place = data.data[(slot - first) * size : (last - first) * size]
            os.preadv(self._descriptor, [place], self._blocks[number][block] + skipped * size)
            slot = last
        return data.view(dtype)

    def read(self, name: str, first: int, most: int) -> Part:
        self._find_new_blocks()
        in_block = _slots_in_block(name)
        total = len(self._blocks[layout.RECORDS[name][0]]) * in_block
        end = max(first, min(total, first + most))
        records = self._slots(name, first, end)
        marks = records["committed"].copy()
        # Where writers may be at work, what a mark vouches for is read again after the mark.
        fresh = max(first, total - 2 * in_block)
        if fresh < end:
            again = self._slots(name, fresh, end)
            if name == "step":
                again["end"] *= records["end"][fresh - first :] != 0
            records.view(np.uint8)[(fresh - first) * records.itemsize :] = again.view(np.uint8)

        intact = intact_slots(marks, records)
        broken = intact < len(marks)
        rows = np.flatnonzero(marks[:intact])
        slots, has_holes = first + rows, len(rows) > 0 and rows[-1] >= len(rows)
        after_hole = np.diff(rows, prepend=-1) > 1
        return Part(
            first=first,
            records=records[rows] if has_holes else records[: len(rows)],
            slots=slots,
            firm=first_of(after_hole & (slots >= fresh)),
            more=end < total and not broken,
            damaged=broken or self._lost_blocks,
            cut_short=broken or (self._lost_blocks and end >= total and bool(marks[-1:].all())),
        )


class TextTail:
    """Keeps facts and problems. There may be a name for each step, so those stay on disk."""

    def __init__(self, tail: RecordingTail) -> None:
        self._tail = tail
        self._slot = 0
        self._kept = np.zeros(0, layout.TEXT)
        self._parts_seen = 0
        self._ids_in_block: dict[int, tuple[int, int]] = {}  # the lowest and the highest
        self.damaged = False
        self.texts = whole_texts(self._kept)

    def catch_up(self) -> None:
        while True:
            part = self._tail.read("text", self._slot, _TEXTS_AT_ONCE)
            self._index(part)
            wanted = np.flatnonzero(part.records["kind"] != layout.TEXT_NAME)
            found = np.concatenate((self._kept, part.records[wanted]))
            self._kept = found[: len(self._kept) + int((wanted < part.firm).sum())]
            self._slot, self.damaged = part.slot_after(part.firm), part.damaged
            if not (part.more and part.firm):
                break
        if len(found) > self._parts_seen:
            self._parts_seen, self.texts = len(found), whole_texts(found)

    def _index(self, part: Part) -> None:
        blocks, firsts = np.unique(part.slots // _slots_in_block("text"), return_index=True)
        for block, ids in zip(
            blocks.tolist(), np.split(part.records["id"], firsts)[1:], strict=True
        ):
            low, high = self._ids_in_block.get(block, (int(ids[0]),) * 2)
            self._ids_in_block[block] = min(low, int(ids.min())), max(high, int(ids.max()))

    def names(self, ids: Ints) -> dict[int, str]:
        """`ids` ascend."""
        low, high = np.array([*self._ids_in_block.values()], np.int64).reshape(-1, 2).T
        holds_some = np.searchsorted(ids, low) < np.searchsorted(ids, high, side="right")
        in_block, found = _slots_in_block("text"), [self._kept[:0]]
        for block in np.array([*self._ids_in_block], np.int64)[holds_some].tolist():
            records = self._tail.read("text", block * in_block, in_block).records
            nearest = ids[np.searchsorted(ids, records["id"]).clip(max=len(ids) - 1)]
            found.append(records[nearest == records["id"]])
        return whole_texts(np.concatenate(found))[layout.TEXT_NAME]
