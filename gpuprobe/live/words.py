"""Pieces of English for a live server."""

from collections import Counter
from collections.abc import Iterable

from gpuprobe.util.words import some_of


def time_span(seconds: float) -> str:
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if minutes else f"{rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24} days"


def compilers_text(names: Iterable[str]) -> str:
    return some_of([name if n == 1 else f"{n} x {name}" for name, n in Counter(names).items()])
