"""Reads the latest start in a run folder's log, without reading the whole of a long one."""

import os
from typing import NamedTuple

from gpuprobe.readers.logs import ServerLog
from gpuprobe.record.bookmark import Bookmark, bytes_before
from gpuprobe.record.frames import start_note
from gpuprobe.record.side_file import START_BYTES

_NEWEST_BYTES = 4 << 20


class Reading(NamedTuple):
    log: ServerLog
    end: int  # of what has been read
    caveat: str | None = None


def read_latest_start(descriptor: int, start: int, bookmark: Bookmark | None) -> Reading:
    size = os.fstat(descriptor).st_size
    if bookmark is None or bookmark.start != start:
        return _read_on(ServerLog(), descriptor, _beginning(descriptor, start, size), size)
    log = ServerLog.from_summary(bookmark.summary) if bookmark.summary else None
    if log is None:
        return _read_on(ServerLog(), descriptor, bookmark.begins, size, bookmark.gap)
    if bytes_before(descriptor, bookmark.end) != bookmark.last_bytes:
        return Reading(log, size)  # It has been cut since, and its writer is about to say so.
    return _read_on(log, descriptor, bookmark.end, size)


def _beginning(descriptor: int, start: int, size: int) -> int:
    """Without a bookmark. If the start has written nothing yet, that is the file's end."""
    if start == 1:
        return 0
    for offset, length in (max(size - _NEWEST_BYTES, 0), _NEWEST_BYTES), (0, 2 * START_BYTES):
        if (at := os.pread(descriptor, length, offset).rfind(start_note(start))) >= 0:
            return offset + at
    return size


def _read_on(
    log: ServerLog, descriptor: int, offset: int, size: int, gap: tuple[int, int] | None = None
) -> Reading:
    """The first lines hold the start-up, and the newest the present."""
    head_end, newest = gap or (offset + START_BYTES, 0)
    newest = max(newest, size - _NEWEST_BYTES)
    if offset <= head_end < newest:
        head = os.pread(descriptor, min(head_end - offset, START_BYTES), offset)
        log.feed(head[: head.rfind(b"\n") + 1])
        log.skip()
        lines = os.pread(descriptor, _NEWEST_BYTES + 1, newest - 1)
        log.feed(lines.partition(b"\n")[2])
        caveat = "Only the beginning and the newest part of the log were read."
        return Reading(log, newest - 1 + len(lines), caveat)
    lines = os.pread(descriptor, max(size - offset, 0), offset)
    log.feed(lines)
    return Reading(log, min(offset + len(lines), size))
