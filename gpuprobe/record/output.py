"""Keeps a copy of the command's output, without changing whether it sees a terminal."""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import termios
from pathlib import Path

_STDOUT, _STDERR = 1, 2
# A process that the command left behind may hold its output open for ever.
_DRAIN_SECONDS = 2
_START_RELAY = (
    "import sys; sys.path += sys.argv[1:]; from gpuprobe.record import relay; relay.main()"
)


def _copy_window_size(source: int, destination: int) -> None:
    with contextlib.suppress(OSError):
        size = fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8))
        fcntl.ioctl(destination, termios.TIOCSWINSZ, size)


def _open_channel(destination: int) -> tuple[int, int]:
    """Its reading and writing ends."""
    if not os.isatty(destination):
        return os.pipe()
    reader, writer = os.openpty()
    settings = termios.tcgetattr(destination)
    settings[1] &= ~termios.OPOST  # The real terminal adds the carriage returns.
    termios.tcsetattr(writer, termios.TCSANOW, settings)
    _copy_window_size(destination, writer)
    return reader, writer


class OutputCopy:
    """`stdout` and `stderr` are the descriptors to give to the command."""

    def __init__(self, log_path: Path, max_bytes: int, secrets: list[str]) -> None:
        # Streams that share a destination share a channel, which keeps their order.
        shared = os.path.sameopenfile(_STDOUT, _STDERR)
        channels = {fd: _open_channel(fd) for fd in ([_STDOUT] if shared else [_STDOUT, _STDERR])}
        self._writers = {destination: writer for destination, (_, writer) in channels.items()}
        self.stdout = self._writers[_STDOUT]
        self.stderr = self._writers.get(_STDERR, self.stdout)

        log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        handed_over = [log, *(reader for reader, _ in channels.values())]
        plan = {
            "log": log,
            "max_bytes": max_bytes,
            "routes": [(reader, destination) for destination, (reader, _) in channels.items()],
            "secrets": secrets,
        }
        self._relay = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START_RELAY, Path(__file__).parents[2]],
            stdin=subprocess.PIPE,
            pass_fds=handed_over,
            start_new_session=True,
        )
        assert self._relay.stdin
        with self._relay.stdin as pipe:
            pipe.write(json.dumps(plan).encode())
        for descriptor in handed_over:
            os.close(descriptor)

    def resize(self) -> None:
        for destination, writer in self._writers.items():
            _copy_window_size(destination, writer)

    def close(self) -> None:
        while self._writers:
            os.close(self._writers.popitem()[1])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay.wait(_DRAIN_SECONDS)
