"""Copies the command's output to where it was going, and with secrets masked to the run's log.

This is a process of its own, with the standard library alone, so that a server outlives a killed
`record` instead of dying of a broken pipe. Its plan comes on stdin, since it holds the secrets.
"""

import contextlib
import json
import os
import select
import sys
from threading import Thread

from gpuprobe.record.masking import mask_text
from gpuprobe.record.side_file import SideFile
from gpuprobe.record.signals import ignore_the_commands_signals

_LAST_WORDS = b"\ngpuprobe: later output is not saved: the disk or --max-size leaves no room\n"
_LONGEST_LINE = 1 << 20


class MaskedLines:
    """Only whole lines are masked, since a read may end in the middle of a secret."""

    def __init__(self, log: SideFile, secrets: list[str]) -> None:
        self._log, self._secrets = log, secrets
        self._held = bytearray()

    def add(self, data: bytes) -> None:
        line_end = max(data.rfind(b"\n"), data.rfind(b"\r"))
        self._held += data
        if line_end >= 0:
            self.save(len(self._held) - len(data) + line_end + 1)
        elif len(self._held) > _LONGEST_LINE:
            self.save(self._held.rfind(b" ") + 1 or None)

    def save(self, length: int | None = None) -> None:
        text = os.fsdecode(bytes(self._held[:length]))
        del self._held[:length]
        if not self._log.is_full:
            self._log.append(os.fsencode(mask_text(text, self._secrets)))


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def copy(source: int, destination: int, log: MaskedLines) -> None:
    # Reading a pseudo-terminal fails, and does not end, when its last writer has gone.
    with contextlib.suppress(OSError):
        while data := os.read(source, 1 << 16):
            log.add(data)
            try:
                write_all(destination, data)
            except BrokenPipeError:
                break  # The command gets the broken pipe that it would have got without us.
            except OSError:
                continue
    log.save()
    os.close(source)


def main() -> None:
    ignore_the_commands_signals()
    plan = json.load(sys.stdin)
    log = SideFile(plan["log"], plan["max_bytes"], _LAST_WORDS)
    for source, destination in plan["routes"]:
        Thread(target=copy, args=(source, destination, MaskedLines(log, plan["secrets"]))).start()
