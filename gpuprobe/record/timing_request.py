"""Asks the processes of a live, sampled recording to time their next steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def timing_requested(folder: Path, most_steps: int) -> Iterator[None]:
    """Enter and leave while the server is idle, so that its ranks time the same steps."""
    yield
