"""Asks the processes of a live, sampled recording to time their next steps."""

import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from gpuprobe.record import format as layout
from gpuprobe.record.manifest import PROCESSES

REQUEST = ".timing-request"  # csrc/timing_request.cpp reads it
_MOST_STEPS = 10_000
_TICK_SECONDS = 0.1
# A process that has ended never answers, and its file does not say that it has.
_PATIENCE_SECONDS = 3


@contextmanager
def timing_requested(folder: Path, most_steps: int) -> Iterator[None]:
    """Enter and leave while the server is idle, so that its ranks time the same steps.

    The window closes as the next step begins, which then waits for the GPU.
    """
    request = 1 + secrets.randbelow(2**32 - 1)
    line = f"{request} {min(max(most_steps, 0), _MOST_STEPS)}\n".encode()
    draft, path = folder / f"{REQUEST}-{request}", folder / REQUEST
    answered: list[Path] = []
    try:
        try:
            draft.write_bytes(line)
            draft.chmod(0o644)  # The server may be another user's. The folder keeps it private.
            draft.replace(path)
        except OSError as error:
            print(f"gpuprobe: cannot ask for timed steps: {error}", file=sys.stderr)
        else:
            answered = _wait(sorted((folder / PROCESSES).glob(f"*{layout.SUFFIX}")), request, True)
        yield
    finally:
        with suppress(OSError):
            draft.unlink(missing_ok=True)
            if path.read_bytes() == line:  # Another caller's request is theirs to end.
                path.unlink()
    if answered:
        # A step that was launched ahead may still be running. Each tick flushes, and then answers.
        _wait(answered, request, False)
        time.sleep(2 * _TICK_SECONDS)


def _wait(files: list[Path], request: int, is_to_be_seen: bool) -> list[Path]:
    """Until the processes that listen have seen it come, or go. Gives those that see it."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        sees = {file: seen == request for file in files if (seen := _seen(file)) is not None}
        if set(sees.values()) <= {is_to_be_seen} or time.monotonic() > deadline:
            return [file for file in sees if sees[file]]
        time.sleep(_TICK_SECONDS / 5)


def _seen(file: Path) -> int | None:
    """None if the process takes no requests."""
    try:
        with file.open("rb") as opened:
            header = np.frombuffer(opened.read(layout.HEADER.itemsize), layout.HEADER, count=1)[0]
    except (OSError, ValueError):
        return None
    is_sampled = header["timing"] == layout.TIMING_MODES.index("sampled")
    listens = is_sampled and header["watch"] == layout.WATCH_ATTACHED
    return int(header["request_seen"]) if listens else None
