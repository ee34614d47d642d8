"""Masks the lines that the relay hands over, and saves them in the run's log.

It is a process of its own, so that neither masking nor the disk can hold up the server.
"""

import contextlib
import os
import select
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from gpuprobe.model.manifest import MANIFEST, OUTPUT, read_manifest
from gpuprobe.record.bookmark import read_bookmark
from gpuprobe.record.frames import SHORTENED, log_note, read_frame, start_note
from gpuprobe.record.relay_plan import Plan
from gpuprobe.record.side_file import SideFile
from gpuprobe.record.signals import ignore_the_commands_signals
from gpuprobe.util.masking import mask_text

if TYPE_CHECKING:
    from gpuprobe.readers.logs import ServerLog

_MOST_BYTES_PAST_THE_BOOKMARK = 1 << 20
_CHORE_SECONDS = 1
# A line may have been cut within a secret, whose beginning would not be recognised.
_DOUBTFUL_BYTES = 16 << 10


def masked(lines: bytes, secrets: list[str]) -> bytes:
    parts = (mask_text(os.fsdecode(part), secrets) for part in lines.split(SHORTENED))
    *shortened, rest = map(os.fsencode, parts)
    sure = (text[: max(len(text) - _DOUBTFUL_BYTES, text.rfind(b"\n") + 1)] for text in shortened)
    return SHORTENED.join([*sure, rest])


class SavedLog:
    """Its bookmark sums up every line, so `status` needs none that is old or has been cut."""

    def __init__(self, path: Path, share: int, start: int) -> None:
        self._file = file = SideFile(path, share, start, log_note)
        file.opening = start_note(start) if start > 1 else b""
        self._log: ServerLog | None = None
        self._unread = bytearray()
        if file.has_begun:
            from gpuprobe.readers.logs.resuming import read_latest_start

            self._log = read_latest_start(file.descriptor, start, read_bookmark(path)).log
            self.append(log_note("lines may be missing here: a process of ours was killed"))

    def append(self, lines: bytes) -> None:
        self._file.append(lines)
        self._unread += lines
        most = min(self._file.room // 8, _MOST_BYTES_PAST_THE_BOOKMARK)
        if self._file.needs_bookmark or len(self._unread) > most:
            self._save_bookmark()

    def mend(self) -> None:
        self._file.mend()
        if self._file.needs_bookmark or (self._log and self._unread):
            self._save_bookmark()

    def close(self) -> None:
        os.close(self._file.descriptor)

    def _save_bookmark(self) -> None:
        # A short log needs no bookmark, and so no parser.
        from gpuprobe.readers.logs import ServerLog

        self._log = self._log or ServerLog()
        lines, summary = bytes(self._unread), None
        self._unread.clear()
        with contextlib.suppress(Exception):  # A line that trips the parser must not end the log.
            self._log.feed(lines)
            summary = self._log.summary()
        self._file.save_bookmark(summary)


def _latest_start(folder: Path) -> int | None:
    with contextlib.suppress(OSError):
        if manifest := read_manifest(folder):
            return manifest.start
    return None


def _save(plan: Plan) -> None:
    """Until the output ends or the next start begins: a child left behind may write for ever."""
    folder = Path(f"/proc/self/fd/{plan.folder}")
    if (_latest_start(folder) or 0) > plan.start:
        return
    with contextlib.closing(SavedLog(folder / OUTPUT, plan.share, plan.start)) as log:
        lines: bytes | None = b""
        next_chore = 0.0
        while lines is not None:
            lines = read_frame(0) if select.select([0], [], [], _CHORE_SECONDS)[0] else b""
            if lines is None or time.monotonic() > next_chore:
                if (_latest_start(folder) or 0) > plan.start:
                    return
                if (folder / MANIFEST).exists():  # Else the whole folder is being deleted.
                    log.mend()
                next_chore = time.monotonic() + _CHORE_SECONDS
            if lines:
                log.append(masked(lines, plan.secrets))


def _main(stored: str) -> None:
    ignore_the_commands_signals()
    _save(Plan.load(int(stored)))
    while os.read(0, 1 << 16):  # If we ended before the relay, it would start another.
        pass


if __name__ == "__main__":
    _main(*sys.argv[1:])
