"""A file of lines beside the recordings, which keeps its start and its newest part.

It is cut in place, so that needs no room on the disk and `tail -f` goes on working.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuprobe.record.bookmark import Bookmark, bytes_before, read_bookmark, write_bookmark
from gpuprobe.record.frames import SHORTENED

START_BYTES = 8 << 20  # The most that is kept of a start's beginning, and of the starts before it.

_BLOCK_BYTES = 1 << 20
_LINE_END = re.compile(rb"\r\n?|\n")
# As in csrc/folder.cpp.
_MOST_BYTES_LEFT_FREE = 256 << 20
_SHARE_OF_DISK_LEFT_FREE = 20


def has_room(descriptor: int, wanted: int) -> bool:
    """The last of a disk is left to the server."""
    disk = os.fstatvfs(descriptor)
    share = disk.f_blocks * disk.f_frsize // _SHARE_OF_DISK_LEFT_FREE
    free = disk.f_bavail * disk.f_frsize - min(share, _MOST_BYTES_LEFT_FREE)
    return free >= wanted or not disk.f_blocks


def is_being_written(path: Path) -> bool:
    """The lock shows this across pid namespaces, and across hosts that share a folder."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class SideFile:
    """The lines of one start, after those of earlier ones. No failure of the disk is raised.

    `share` holds the file, its bookmark and the bookmark's draft. `note` makes a line of a remark.
    """

    def __init__(self, path: Path, share: int, start: int, note: Callable[[str], bytes]) -> None:
        self.path, self._start, self._note = path, start, note
        self._most_bookmark_bytes = min(share // 12, _BLOCK_BYTES)
        self.room = share - 2 * self._most_bookmark_bytes
        self.opening = b""  # begins the start's lines, and again if the file is deleted
        self.needs_bookmark = False  # a reader cannot find its way by the file alone
        self.descriptor = self._open()
        self._size = os.fstat(self.descriptor).st_size
        self._unsaid: str | None = None  # why earlier lines are missing
        self._dropped = 0
        found = read_bookmark(path)
        if found and found.start == start and found.begins < self._size:
            self._begins, self._gap, self._left_out = found.begins, found.gap, found.left_out
        else:
            self._begin_at(self._size if start > 1 else 0)

    @property
    def has_begun(self) -> bool:
        return self._size > self._begins

    def append(self, lines: bytes) -> None:
        for piece in _pieces(lines, self.room // 4):
            try:
                self._notice_tampering()
                saved = self._write(piece)
            except OSError:
                saved = False
            if not saved:
                self._dropped += len(piece)
                self.needs_bookmark = True

    def mend(self) -> None:
        """Between appends: makes a deleted file again, and says what a full disk has cost."""
        with contextlib.suppress(OSError):
            self._notice_tampering()
            if self._unsaid or self._dropped:
                self._write(b"")

    def save_bookmark(self, summary: bytes | None = None) -> None:
        with contextlib.suppress(OSError):
            last = bytes_before(self.descriptor, self._size)
            place = self._start, self._begins, self._gap, self._left_out, self._size, last
            write_bookmark(self.path, Bookmark(*place, summary), self._most_bookmark_bytes)
            self.needs_bookmark = False

    def _open(self) -> int:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # The writer before us may still be finishing.
        return descriptor

    def _begin_at(self, offset: int) -> None:
        self._begins, self._gap, self._left_out = offset, None, 0

    def _notice_tampering(self) -> None:
        try:
            is_there = os.path.samestat(os.stat(self.path), os.fstat(self.descriptor))
        except FileNotFoundError:
            is_there = False
        if not is_there:
            old, self.descriptor = self.descriptor, self._open()
            os.close(old)
        size = os.fstat(self.descriptor).st_size
        if not is_there or size < self._size:
            self._unsaid = "the file was deleted or truncated" if self.has_begun else self._unsaid
            self._begin_at(size)
        self._size = size

    def _write(self, piece: bytes) -> bool:
        preface = b"" if self.has_begun else self.opening
        if self._unsaid:
            preface += self._note(f"earlier lines are missing, since {self._unsaid}")
        if self._dropped:
            preface += self._note(f"{self._dropped:,} bytes are left out here: the disk was full")
        is_new_place = not self.has_begun and (self._begins > 0 or self._start > 1)
        if preface and self._size and os.pread(self.descriptor, 1, self._size - 1) != b"\n":
            self._put(b"\n")
            self._begins += is_new_place
        data = preface + piece
        if self._size + len(data) > self.room:
            self._cut(self.room * 5 // 8)
        if not has_room(self.descriptor, len(data)):
            start_bytes = min(self._begins, START_BYTES) + START_BYTES
            if self._size > min(start_bytes, self.room) + 2 * _BLOCK_BYTES:
                self._cut((self._size + start_bytes) // 2)
            if not has_room(self.descriptor, len(data)):
                return False
        self._put(data)
        self.needs_bookmark |= is_new_place or bool(self._unsaid or self._dropped)
        self._unsaid, self._dropped = None, 0
        return True

    def _put(self, data: bytes) -> None:
        try:
            self._size = self._write_at(self._size, data)
        except OSError:
            os.ftruncate(self.descriptor, self._size)  # No half of a line stays.
            raise

    def _write_at(self, offset: int, data: bytes) -> int:
        while data:
            written = os.pwrite(self.descriptor, data, offset)
            offset, data = offset + written, data[written:]
        return offset

    def _cut(self, size: int) -> None:
        """Leaves the earlier starts' beginning and end, and then this start's."""
        earlier = self._earlier_starts(min(self.room // 8, START_BYTES))
        head_end, rest = self._gap or (self._size, None)
        most = min(self.room // 4, START_BYTES)
        head = os.pread(self.descriptor, min(head_end - self._begins, most), self._begins)
        if rest is None or head_end - self._begins > most:
            head = _whole_lines(head) if self._begins + len(head) < self._size else head
            rest = self._begins + len(head)
        newest = self._size - (size - len(earlier) - len(head))
        newest = self._next_line(newest) if newest > rest else rest
        self._left_out += newest - rest
        remark = f"{self._left_out:,} bytes are left out here, for lack of room"
        gap = b""
        if self._left_out:
            gap = (b"\n" if head.endswith(b"\r") else b"") + self._note(remark)
        front = earlier + head + gap
        if len(front) >= newest:
            raise OSError("there is nothing to cut")
        self.needs_bookmark = True
        end = self._write_at(0, front)
        for offset in range(newest, self._size, _BLOCK_BYTES):
            end = self._write_at(end, os.pread(self.descriptor, _BLOCK_BYTES, offset))
        os.ftruncate(self.descriptor, end)
        self._size, self._begins = end, len(earlier)
        self._gap = (len(front) - len(gap), len(front)) if gap else None

    def _earlier_starts(self, most: int) -> bytes:
        if self._begins <= most:
            return os.pread(self.descriptor, self._begins, 0)
        note = self._note("lines of earlier starts are left out here, for lack of room")
        half = (most - len(note)) // 2
        first = os.pread(self.descriptor, half, 0)
        last = os.pread(self.descriptor, half, self._begins - half)
        return first[: first.rfind(b"\n") + 1] + note + last.partition(b"\n")[2]

    def _next_line(self, offset: int) -> int:
        while block := os.pread(self.descriptor, _BLOCK_BYTES, offset):
            if found := _LINE_END.search(block):
                return offset + found.end()
            offset += len(block)
        return self._size


def _whole_lines(data: bytes) -> bytes:
    return data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]


def _pieces(lines: bytes, most: int) -> Iterator[bytes]:
    at = 0
    while len(lines) - at > most:
        if piece := _whole_lines(lines[at : at + most]):
            at += len(piece)
        else:
            piece = lines[at : at + most - len(SHORTENED)] + SHORTENED
            found = _LINE_END.search(lines, at)
            at = found.end() if found else len(lines)
        yield piece
    yield lines[at:]
