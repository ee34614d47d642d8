"""Tables held as one numpy array for each column, and the array operations they share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Times are 64 bits wide. Kinds, counts and row numbers may be narrower, to save memory.
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]

# Counts and durations are never negative, so this cannot be mistaken for one.
UNKNOWN = -1
# Far from any timestamp, with room left for differences.
LATEST = 2**62
EARLIEST = -(2**61)
_SLOTS_PER_ROW = 4
_BLOCK_ROWS = 1 << 15

T = TypeVar("T", bound="Columns")


def constant(value: int, length: int) -> Ints:
    """A read-only column that takes no memory."""
    return np.broadcast_to(np.int64(value), length)


def is_constant(column: NDArray[Any]) -> bool:
    return len(column) > 0 and column.strides == (0,)


def pick(column: NDArray[Any], rows: Ints) -> NDArray[Any]:
    """column[rows], which for a constant still takes no memory."""
    return np.broadcast_to(column[0], len(rows)) if is_constant(column) else column.take(rows)


def joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """np.concatenate, with no copy where none is needed."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if all(is_constant(part) and part[0] == parts[0][0] for part in parts):
        return np.broadcast_to(parts[0][0], sum(map(len, parts)))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _signed(values: ArrayLike) -> Ints:
    array = np.asarray(values)
    return array if array.dtype.kind == "i" else array.astype(np.int64)


@dataclass(frozen=True)
class Columns:
    @classmethod
    def of(cls: type[T], length: int = 0, **given: ArrayLike) -> T:
        """A scalar stands for a whole column, and a column left out is UNKNOWN."""
        given = {field.name: UNKNOWN for field in fields(cls)} | given
        arrays = {name: _signed(values) for name, values in given.items()}
        return cls(**{name: np.broadcast_to(array, length) for name, array in arrays.items()})

    @classmethod
    def concatenate(cls: type[T], parts: Sequence[T]) -> T:
        names = [field.name for field in fields(cls)]
        return cls(**{name: joined([getattr(p, name) for p in parts]) for name in names})

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def take(self: T, rows: Ints | Bools) -> T:
        if rows.dtype == bool and rows.all():
            return self
        index = np.flatnonzero(rows) if rows.dtype == bool else cast(Ints, rows)
        return type(self)(**{f.name: pick(getattr(self, f.name), index) for f in fields(self)})

    def sorted_by(self: T, *keys: Ints) -> T:
        order = order_by(*keys)
        return self if order is None else self.take(order)


def order_by(first: Ints, *others: Ints) -> Ints | None:
    """As np.lexsort with `first` as the main key, or None if the rows are in order already.

    Traces are nearly in order and have few ties, which makes this many times quicker.
    """
    order = None if _ascends(first) else np.argsort(first, kind="stable")
    same = ~starts_of_runs(first if order is None else first[order])
    same[:-1] |= same[1:].copy()
    if not others or not len(tied := np.flatnonzero(same)):
        return order
    rows = tied if order is None else order[tied]
    untied = np.lexsort([key[rows] for key in reversed((first, *others))])
    if _ascends(untied):
        return order
    order = np.arange(len(first)) if order is None else order
    order[tied] = rows[untied]
    return order


def _ascends(column: Ints) -> bool:
    return not (column[1:] < column[:-1]).any()


def distinct(column: Ints) -> Ints:
    """np.unique, for a long column with few values."""
    values = np.sort(column[starts_of_runs(column)])
    return values[starts_of_runs(values)]


def group_rows(keys: Ints) -> tuple[Ints | None, dict[int, slice]]:
    """A stable order that brings equal keys together (None if they are), and each key's part."""
    values = distinct(keys)
    order = None
    if not _ascends(keys):
        # numpy sorts the narrow types in linear time.
        codes = np.searchsorted(values, keys).astype(np.min_scalar_type(len(values)))
        order = np.argsort(codes, kind="stable")
    firsts = np.searchsorted(keys, values, sorter=order).tolist()
    return order, dict(zip(values.tolist(), map(slice, firsts, [*firsts[1:], None]), strict=False))


def row_type(rows: int) -> type[np.signedinteger[Any]]:
    return np.int32 if rows < 2**31 - 1 else np.int64


def find(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted value, the first row of `keys` that holds it, or UNKNOWN."""
    if not len(keys):
        return np.full(len(wanted), UNKNOWN)
    lowest, highest = int(keys.min()), int(keys.max())
    if lowest >= UNKNOWN and highest - lowest < _SLOTS_PER_ROW * (len(keys) + len(wanted)):
        # Ids are mostly dense, and a table of them all is quicker than a search.
        table = np.full(highest - lowest + 3, UNKNOWN, row_type(len(keys)))
        slots = np.subtract(keys, lowest - 1, dtype=np.int64)
        table[slots[::-1]] = np.arange(len(keys), dtype=table.dtype)[::-1]
        table[1] = UNKNOWN if lowest == UNKNOWN else table[1]
        return table.take(np.subtract(wanted, lowest - 1, dtype=np.int64), mode="clip")
    order = np.argsort(keys, kind="stable")
    rows = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where((keys[rows] == wanted) & (wanted != UNKNOWN), rows, UNKNOWN)


def at(column: NDArray[Any], rows: Ints, default: int = UNKNOWN) -> NDArray[Any]:
    """column[rows], with `default` where the row is UNKNOWN."""
    if not len(column):
        return np.full(np.shape(rows), default, column.dtype)
    values = np.full(np.shape(rows), column[0]) if is_constant(column) else column.take(rows)
    values[rows == UNKNOWN] = default
    return values


def sum_by(group: Ints, groups: int, values: NDArray[Any] | None = None) -> Ints:
    """Sums `values`, or counts rows, for each group. Rows of group UNKNOWN are left out."""
    begins = starts_of_runs(group)
    if 4 * np.count_nonzero(begins) < len(group):
        # The rows of a step lie together, and a run of them is quicker to add up.
        firsts = np.flatnonzero(begins)
        if values is None:
            values = np.diff(firsts, append=len(group))
        else:
            values = np.add.reduceat(values, firsts, dtype=np.result_type(values, np.int64))
        group = group[firsts]
    slots = np.add(group, 1, dtype=np.intp)
    return np.bincount(slots, values, groups + 1)[1:].astype(np.int64, copy=False)


def any_by(group: Ints, groups: int, selected: Bools) -> Bools:
    """Whether each group has a selected row."""
    found = np.zeros(groups + 1, bool)
    found[group[selected]] = True  # UNKNOWN is the spare place at the end.
    return found[:-1]


def sum_known_by(group: Ints, groups: int, values: Ints) -> Ints:
    """As `sum_by`, but one UNKNOWN value makes its group's sum UNKNOWN."""
    has_unknown = any_by(group, groups, values == UNKNOWN)
    return np.where(has_unknown, UNKNOWN, sum_by(group, groups, values))


def max_by(group: Ints, groups: int, values: Ints, default: int) -> Ints:
    result = np.full(groups + 1, default)
    # The rows of a group mostly lie together, and ufunc.at is slow in older numpy.
    firsts = np.flatnonzero(starts_of_runs(group))
    np.maximum.at(result, group[firsts], np.maximum.reduceat(values, firsts))
    return result[:-1]


def blocks(rows: int) -> Iterator[slice]:
    """Work on a block at a time stays in the processor's cache, and needs little memory."""
    return (slice(first, first + _BLOCK_ROWS) for first in range(0, rows, _BLOCK_ROWS))


def rows_from(firsts: Ints, sizes: Ints) -> Ints:
    """So many rows from each first one, one stretch after another."""
    return np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def previous(column: NDArray[Any], first: int) -> NDArray[Any]:
    """Each row's predecessor."""
    return np.concatenate((np.array([first], column.dtype), column))[:-1]


def starts_of_runs(column: NDArray[Any]) -> Bools:
    """True where a value differs from the one before it."""
    starts = np.ones(len(column), bool)
    starts[1:] = column[1:] != column[:-1]
    return starts


def uncovered(steps: range, covered: Iterable[tuple[int, int]]) -> list[range]:
    """`covered` are pairs of a first number and an end."""
    gaps, reached = [], steps.start
    for first, end in (*sorted(covered), (LATEST, LATEST)):
        gaps.append(range(reached, min(first, steps.stop)))
        reached = max(reached, end)
    return [gap for gap in gaps if gap]


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
