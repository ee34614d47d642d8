"""Tells a reader of a side file where the latest start is, and what its lines have said."""

import os
from pathlib import Path

import msgspec

REMEMBERED_BYTES = 256


class Bookmark(msgspec.Struct, frozen=True):
    """Places are offsets in the side file."""

    start: int  # the number of the start that wrote it
    begins: int
    gap: tuple[int, int] | None  # the line that stands for what was cut from this start
    left_out: int  # how many bytes that was
    end: int  # of the file, at the time
    last_bytes: bytes  # before `end`. They show whether the file has been changed since.
    summary: bytes | None = None  # of all the start's lines up to `end`, kept or not


def path_of_bookmark(side_file: Path) -> Path:
    return side_file.with_name(f".{side_file.name}.bookmark")


def bytes_before(descriptor: int, offset: int) -> bytes:
    length = min(offset, REMEMBERED_BYTES)
    return os.pread(descriptor, length, offset - length)


def read_bookmark(side_file: Path) -> Bookmark | None:
    """None if it is damaged, or if none has been needed."""
    try:
        found = msgspec.msgpack.decode(path_of_bookmark(side_file).read_bytes(), type=Bookmark)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return found if 0 <= found.begins <= found.end < 1 << 62 else None


def write_bookmark(side_file: Path, bookmark: Bookmark, most_bytes: int) -> None:
    content = msgspec.msgpack.encode(bookmark)
    if len(content) > most_bytes:
        content = msgspec.msgpack.encode(msgspec.structs.replace(bookmark, summary=None))
    path = path_of_bookmark(side_file)
    draft = path.with_suffix(".draft")
    try:
        draft.touch(0o600)  # It quotes the log.
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
