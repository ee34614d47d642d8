"""Finds and unpacks the frames that csrc/frames.cpp writes."""

import struct
import zlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuprobe.model import recording_format as layout
from gpuprobe.model.recording_format import Records
from gpuprobe.readers.recording.sealed.records import from_words

_HEADER = struct.Struct("<4sHHIIqqqqqII")
_SECTION = struct.Struct("<III")
_TEXT = struct.Struct("<II")
_ONE = np.uint64(1)


class Content:
    """A frame's sections, each decoded when it is asked for."""

    def __init__(self, plain: bytes) -> None:
        self._sections: dict[int, tuple[int, memoryview]] = {}
        place = 0
        while place < len(plain):
            section, count, size = _SECTION.unpack_from(plain, place)
            place += _SECTION.size + size
            self._sections[section] = count, memoryview(plain)[place - size : place]

    def table(self, name: str) -> Records:
        section, dtype = _TABLES[name]
        if section not in self._sections:
            return np.zeros(0, dtype)
        count, data = self._sections[section]
        size, packed = dtype.itemsize, np.frombuffer(data, np.uint8)
        used = np.flatnonzero(np.unpackbits(packed[size : size + size // 8], bitorder="little"))
        rows = np.zeros((count, size), np.uint8)
        rows[1:, used] = packed[size + size // 8 :].reshape(len(used), count - 1).T
        folded = rows.view(np.uint64)
        differences = folded >> _ONE ^ -(folded & _ONE)
        differences[0] = np.frombuffer(data[:size], np.uint64)
        return from_words(np.cumsum(differences, axis=0, out=differences), dtype)

    def texts(self, name: str) -> dict[int, str]:
        count, data = self._sections.get(_TEXTS[name], (0, memoryview(b"")))
        found, place = {}, 0
        for _ in range(count):
            number, size = _TEXT.unpack_from(data, place)
            place += _TEXT.size + size
            found[number] = str(data[place - size : place], "utf-8", "replace")
        return found


_TABLES = {name: (section, dtype) for section, (name, dtype) in layout.TABLES.items()}
_TEXTS = {name: section for section, name in layout.TEXTS.items()}


@dataclass(frozen=True, eq=False)
class Frame:
    type: int
    first_step: int
    end_step: int
    start: int
    end: int
    longest_duration: int
    checksum: int
    is_compressed: bool
    stored: memoryview = field(repr=False)

    def unpacked(self) -> Content:
        return Content(zlib.decompress(self.stored) if self.is_compressed else bytes(self.stored))

    @cached_property
    def content(self) -> Content:
        """For a frame that is worth keeping unpacked."""
        return self.unpacked()

    def overlaps(self, steps: range) -> bool:
        return self.first_step < steps.stop and self.end_step > steps.start


def find_frames(data: bytes) -> tuple[list[Frame], int]:
    """The intact ones, and the number of places with damage.

    A last frame that is cut short is no damage: it is being written, or its writer was killed.
    """
    view, frames, damaged, place = memoryview(data), [], 0, 0
    while 0 <= place <= len(data) - _HEADER.size:
        _, kind, compressed, size, _, *extent, checksum, own = _HEADER.unpack_from(data, place)
        begins = place + _HEADER.size
        if zlib.crc32(view[place : begins - 4]) != own:
            damaged, place = damaged + 1, data.find(layout.FRAME_MAGIC, place + 1)
            continue
        stored, place = view[begins : begins + size], begins + size
        if zlib.crc32(stored) == checksum:
            first_step, end_step, start, end, longest = extent
            frames.append(
                Frame(kind, first_step, end_step, start, end, longest, checksum, compressed, stored)
            )
        elif place <= len(data):
            damaged += 1
    return frames, damaged
