"""Long work reports how far it has come. Nothing shows unless a display has been installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Stage:
    description: str
    total: float | None  # None: the amount of work is not known
    done: float = 0

    def advance(self, amount: float = 1) -> None:
        self.done += amount


#: The stages under way, outermost first. A display reads it from a thread of its own.
STAGES: list[Stage] = []


@contextmanager
def stage(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each amount of `total` that has been done."""
    current = Stage(description, total)
    STAGES.append(current)
    try:
        yield current.advance
    finally:
        STAGES[:] = [other for other in STAGES if other is not current]
