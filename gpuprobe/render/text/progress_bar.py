"""Shows the stages under way on one line of the terminal, once a second has passed."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from gpuprobe.render.text.terminal import plain, shorten
from gpuprobe.util.progress import STAGES, Stage

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1
_BAR_CELLS = 30
_ERASE = "\r\x1b[K"


class ProgressBar:
    """It never hides the cursor, so a signal that kills us leaves the terminal usable."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="progress", daemon=True)

    def __enter__(self) -> "ProgressBar":
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Returns once the line has been erased."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        if self._closed.wait(_QUIET_SECONDS):
            return
        describe, drawn = _describer(), False
        with suppress(OSError):  # The terminal may be gone.
            while not self._closed.is_set():
                if (stages := STAGES[:]) and _in_foreground():
                    measured = [stage for stage in stages if stage.total]
                    _write(describe((measured or stages)[-1], time.monotonic() - self._began))
                    drawn = True
                self._closed.wait(_REDRAW_SECONDS)
            if drawn and _in_foreground():
                _write("")


def _write(line: str) -> None:
    # Unbuffered: a process forked meanwhile must not inherit a held lock.
    os.write(sys.stderr.fileno(), (_ERASE + line).encode(sys.stderr.encoding, "replace"))


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so no shell is using it.
        return True


def _describer() -> Callable[[Stage, float], str]:
    from rich.console import Console
    from rich.progress_bar import ProgressBar as Bar

    console = Console(stderr=True)

    def describe(stage: Stage, seconds: float) -> str:
        # A line that wrapped could not be erased.
        width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        share = f" {min(stage.done / stage.total, 1):4.0%}" if stage.total else ""
        tail = f"{share} {seconds:.0f} s"
        cells = min(_BAR_CELLS, width // 3)
        title = shorten(plain(stage.description), width - cells - len(tail) - 1)
        with console.capture() as capture:
            bar = Bar(stage.total or 1, stage.done, width=cells, pulse=not stage.total)
            console.print(bar, end="")
        return f"{title} {capture.get()}{tail}"

    return describe
