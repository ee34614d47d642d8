"""Keeps a copy of the command's output, without changing whether it sees a terminal."""

import contextlib
import fcntl
import os
import subprocess
import termios
from pathlib import Path

from gpuprobe.record import vault
from gpuprobe.record.relay_plan import Plan, relay_command

_STDOUT, _STDERR = 1, 2
# A process that the command left behind may hold its output open for ever.
_DRAIN_SECONDS = 2
# Once the output has ended, for the saver to catch up with a flood.
_SAVING_SECONDS = 10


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

    def __init__(self, folder: Path, start: int, share: int, secrets: list[str]) -> None:
        # Streams that share a destination share a channel, which keeps their order.
        shared = os.path.sameopenfile(_STDOUT, _STDERR)
        channels = {fd: _open_channel(fd) for fd in ([_STDOUT] if shared else [_STDOUT, _STDERR])}
        self._writers = {destination: writer for destination, (_, writer) in channels.items()}
        self.stdout = self._writers[_STDOUT]
        self.stderr = self._writers.get(_STDERR, self.stdout)

        routes = [(vault.deposit(reader), to) for to, (reader, _) in channels.items()]
        self._plan = Plan(os.open(folder, os.O_PATH), start, share, routes, secrets)
        self._stored = self._plan.store()
        self._relay = self._start_relay()

    def _start_relay(self) -> subprocess.Popen[bytes] | None:
        try:
            return subprocess.Popen(
                relay_command(self._stored, waits=True),
                stdin=subprocess.DEVNULL,
                pass_fds=[self._stored, *self._plan.descriptors],
                start_new_session=True,
            )
        except OSError:
            self._pass_on_unsaved()
            return None

    def _pass_on_unsaved(self) -> None:
        """For when no relay will run, as after gpuprobe was uninstalled under the server."""
        for held_in, destination in self._plan.routes:
            if (source := vault.borrow(held_in)) is not None:
                with contextlib.suppress(OSError):
                    subprocess.Popen(
                        ["cat"],
                        stdin=source,
                        stdout=destination,
                        stderr=subprocess.DEVNULL,
                        start_new_session=True,
                    )
                    vault.empty(held_in)
                os.close(source)

    def keep_flowing(self) -> None:
        """To be called whenever a child of ours has ended."""
        code = self._relay.poll() if self._relay else None
        if code and code < 0:
            self._relay = self._start_relay()
        elif code:
            self._relay = None
            self._pass_on_unsaved()

    def resize(self) -> None:
        for destination, writer in self._writers.items():
            _copy_window_size(destination, writer)

    def close(self) -> None:
        while self._writers:
            os.close(self._writers.popitem()[1])
        self.keep_flowing()
        if not self._relay_ends_in(_DRAIN_SECONDS) and all(
            vault.is_empty(held_in) for held_in, _ in self._plan.routes
        ):
            self._relay_ends_in(_SAVING_SECONDS)

    def _relay_ends_in(self, seconds: float) -> bool:
        try:
            return self._relay is None or self._relay.wait(seconds) is not None
        except subprocess.TimeoutExpired:
            return False
