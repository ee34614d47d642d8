"""Tables held as one numpy array for each column, and the array operations they share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# Counts and durations are never negative, so this cannot be mistaken for one.
UNKNOWN = -1
# Far from any timestamp, with room left for differences.
LATEST = 2**62
EARLIEST = -(2**61)

T = TypeVar("T", bound="Columns")


def constant(value: int, length: int) -> Ints:
    """A read-only column that takes no memory."""
    return np.broadcast_to(np.int64(value), length)


@dataclass(frozen=True)
class Columns:
    @classmethod
    def of(cls: type[T], length: int = 0, **given: ArrayLike) -> T:
        """A scalar stands for a whole column, and a column left out is UNKNOWN."""
        given = {field.name: UNKNOWN for field in fields(cls)} | given
        arrays = {name: np.asarray(values, np.int64) for name, values in given.items()}
        return cls(**{name: np.broadcast_to(array, length) for name, array in arrays.items()})

    @classmethod
    def concatenate(cls: type[T], parts: Sequence[T]) -> T:
        names = [field.name for field in fields(cls)]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def take(self: T, rows: Ints | Bools) -> T:
        index = np.flatnonzero(rows) if rows.dtype == bool else rows

        def pick(column: NDArray[Any]) -> NDArray[Any]:
            if len(column) and column.strides == (0,):
                return np.broadcast_to(column[0], len(index))
            return column[index]

        return type(self)(**{f.name: pick(getattr(self, f.name)) for f in fields(self)})


def find(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted value, the first row of `keys` that holds it, or UNKNOWN."""
    if not len(keys):
        return np.full(len(wanted), UNKNOWN)
    order = np.argsort(keys, kind="stable")
    rows = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where((keys[rows] == wanted) & (wanted != UNKNOWN), rows, UNKNOWN)


def at(column: NDArray[Any], rows: Ints, default: int = UNKNOWN) -> NDArray[Any]:
    """column[rows], with `default` where the row is UNKNOWN."""
    return np.append(column, np.array(default, column.dtype))[rows]


def sum_by(group: Ints, groups: int, values: NDArray[Any] | None = None) -> Ints:
    """Sums `values`, or counts rows, for each group. Rows of group UNKNOWN are left out."""
    return np.bincount(group + 1, values, groups + 1)[1:].astype(np.int64)


def sum_known_by(group: Ints, groups: int, values: Ints) -> Ints:
    """As `sum_by`, but one UNKNOWN value makes its group's sum UNKNOWN."""
    has_unknown = sum_by(group, groups, values == UNKNOWN) > 0
    return np.where(has_unknown, UNKNOWN, sum_by(group, groups, values))


def max_by(group: Ints, groups: int, values: Ints, default: int) -> Ints:
    result = np.full(groups + 1, default)
    np.maximum.at(result, group + 1, values)
    return result[1:]


def previous(column: NDArray[Any], first: int) -> NDArray[Any]:
    """Each row's predecessor."""
    return np.concatenate((np.array([first], column.dtype), column))[:-1]


def starts_of_runs(column: NDArray[Any]) -> Bools:
    """True where a value differs from the one before it."""
    starts = np.ones(len(column), bool)
    starts[1:] = column[1:] != column[:-1]
    return starts
