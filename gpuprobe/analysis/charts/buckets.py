"""Folds a long series into buckets. Each keeps its extremes, so no rare step is averaged away."""

from collections.abc import Iterable
from itertools import count

import numpy as np

from gpuprobe.util.columns import UNKNOWN, Ints, at

_FEWEST_BUCKETS = 8
_DIGITS_KEPT = 5


def choose_edges(first: int, end: int, most: int, wanted: Iterable[Ints]) -> Ints:
    """Bucket i holds positions from edges[i] until before edges[i + 1].

    Each set of `wanted` edges is taken whole if it still fits in half of `most`. The other edges
    lie on round numbers.
    """
    most = max(most, _FEWEST_BUCKETS)
    if end - first <= most:
        return np.arange(first, end + 1)
    cuts = np.array([first, end])
    for more in wanted:
        if len(more) <= most // 2 and len(both := np.union1d(cuts, more)) <= most // 2:
            cuts = both
    widths = (digit * 10**power for power in count() for digit in (1, 2, 5))
    width = next(w for w in widths if (end - first) / w <= most - len(cuts))
    return np.union1d(cuts, np.arange(first - first % width + width, end, width))


def around_largest(positions: Ints, values: Ints, how_many: int) -> Ints:
    """The edges that leave each of the largest values alone in its bucket."""
    if len(values) > how_many > 0:
        positions = positions[np.argpartition(values, -how_many)[-how_many:]]
    return np.union1d(positions[:how_many], positions[:how_many] + 1)


def rounded(ns: Ints) -> Ints:
    """More digits would only be noise that does not compress."""
    unit = 10 ** np.maximum(np.log10(np.maximum(ns, 1)).astype(np.int64) + 1 - _DIGITS_KEPT, 0)
    return (ns + unit // 2) // unit * unit


class Buckets:
    """Values at ascending positions. What a bucket has no value for is UNKNOWN."""

    def __init__(self, positions: Ints, edges: Ints) -> None:
        bounds = np.searchsorted(positions, edges)
        self.count: Ints = np.diff(bounds)
        self._filled = self.count > 0
        self._starts = bounds[:-1][self._filled]

    def _spread_out(self, of_filled: Ints) -> Ints:
        every = np.full(len(self.count), UNKNOWN)
        every[self._filled] = of_filled
        return every

    def _reduce(self, how: np.ufunc, values: Ints) -> Ints:
        return self._spread_out(how.reduceat(values, self._starts, dtype=np.int64))

    def first(self, values: Ints) -> Ints:
        return self._spread_out(values[self._starts])

    def least(self, values: Ints) -> Ints:
        return self._reduce(np.minimum, values)

    def most(self, values: Ints) -> Ints:
        return self._reduce(np.maximum, values)

    def total(self, values: Ints) -> Ints:
        return self._reduce(np.add, values).clip(min=0)

    def mean(self, values: Ints, weights: Ints | None = None) -> Ints:
        """Rounded up, so that something never becomes nothing."""
        sums = self._reduce(np.add, values if weights is None else values * weights)
        sizes = self.count if weights is None else self.total(weights)
        return np.where(self._filled, -(-sums // np.maximum(sizes, 1)), UNKNOWN)

    def label_of_most(self, values: Ints, labels: Ints) -> Ints:
        peaks = np.flatnonzero(values == np.repeat(self.most(values), self.count))
        return at(labels, self._spread_out(peaks[np.searchsorted(peaks, self._starts)]))
