"""Python's values for the commands' options."""

import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, SupportsIndex

from gpuprobe.model.selection import Choice, Indexes, checked_kinds
from gpuprobe.util.errors import GpuprobeError

AnyPath = str | os.PathLike[str]


def path_of(name: str, given: Any, wanted: str = "a path") -> Path:
    if not isinstance(given, str | os.PathLike):
        raise GpuprobeError(f"`{name}` is of type {type(given).__name__}; give {wanted}")
    return Path(given)


def choice_of(rank: Any, kind: Any, index: int | range | slice | None) -> Choice:
    ranks = [] if rank is None else listed("rank", rank)
    if not all(isinstance(one, SupportsIndex) for one in ranks):
        raise GpuprobeError(f"rank={rank!r}: give a rank's number, or several")
    return Choice(
        ranks=tuple(map(operator.index, ranks)),
        kinds=() if kind is None else checked_kinds(listed("kind", kind)),
        indexes=None if index is None else _indexes(index),
    )


def listed(name: str, given: Any) -> list[Any]:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    if not (items := [given] if is_one else list(given)):
        raise GpuprobeError(f"`{name}` is empty; give at least one")
    return items


def _indexes(index: int | range | slice) -> Indexes:
    if not isinstance(index, range | slice | SupportsIndex):
        raise GpuprobeError(f"index={index!r}: give a step's number, a range or a slice")
    span = index if isinstance(index, range | slice) else range(index, index + 1)
    first, stop = span.start or 0, span.stop
    if first < 0 or span.step not in (None, 1) or (stop is not None and stop <= first):
        raise GpuprobeError(
            f"index={index!r}: give a step from 0, or consecutive steps, such as range(100, 200) "
            "or slice(100, None)"
        )
    return Indexes(operator.index(first), None if stop is None else operator.index(stop) - 1)
