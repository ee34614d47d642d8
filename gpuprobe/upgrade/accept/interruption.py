"""Ctrl-C, and the other signals to stop. They end the work, and never the tidying up."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from gpuprobe.record.signals import STOPPING


class Interruption:
    """It takes the signals over for the rest of the process."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._is_armed = False
        for number in STOPPING:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._receive)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Within it, the first signal raises KeyboardInterrupt."""
        self._is_armed = True
        try:
            if self.received:
                self._raise()
            yield
        finally:
            self._is_armed = False

    def _receive(self, number: int, _: object) -> None:
        self.received.append(number)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self._raise()
        else:
            # Raised in the middle of a task, it would leave that task's connection half closed.
            loop.call_soon_threadsafe(self._raise)

    def check(self) -> None:
        """For a signal that came as an event loop was closing."""
        if self.received:
            self._raise()

    def _raise(self) -> None:
        if self._is_armed:
            self._is_armed = False
            raise KeyboardInterrupt
