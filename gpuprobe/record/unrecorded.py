"""Hears from processes that cannot write in the run folder, and leaves an empty file for each.

Such a process may run as another user and have no stderr, but it can still reach a socket.
"""

import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from gpuprobe.model.manifest import PROCESSES

# The socket's abstract name, which anyone can list, and a word that only our command knows.
_VARIABLE = "GPUPROBE_LAUNCHER"
# One is enough for the verdict, and a server may start such processes for ever.
_MOST_FILES = 16


class UnrecordedProcesses:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / PROCESSES
        self._name, self._word = f"gpuprobe-{os.urandom(8).hex()}", os.urandom(8).hex()
        self._socket: socket.socket | None = None
        self._heard: dict[int, int] = {}  # when, by pid
        self._noted: set[int] = set()

    def listen(self) -> dict[str, str]:
        """Gives the command's variables. Each message raises SIGIO, so block that first."""
        with suppress(OSError):  # A sandbox may forbid sockets, and the server must still run.
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._socket.setblocking(False)
            self._socket.bind(f"\0{self._name}")
            fcntl.fcntl(self._socket, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._socket, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        return {_VARIABLE: f"{self._name} {self._word}"}

    def note(self) -> None:
        with suppress(OSError):
            while self._socket:
                given, _, pid = self._socket.recv(256).rpartition(b" ")
                is_ours = given == f"{self._name} {self._word}".encode() and pid.isdigit()
                if is_ours and len(self._heard) < _MOST_FILES:
                    self._heard.setdefault(int(pid), time.time_ns())
        for number in self._heard.keys() - self._noted:
            with suppress(OSError):  # On a full disk, it is tried again.
                (self._folder / f"{number}-{self._heard[number]}.gprec").touch(0o600)
                self._noted.add(number)

    def close(self) -> None:
        self.note()
        if self._socket:
            self._socket.close()
