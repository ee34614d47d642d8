"""Two series of steps, cut to those that have their like in the other, and weighted alike."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.changes.contexts import SPARE_TOKENS
from gpuprobe.upgrade.diff.batches import like_batches, unit_of
from gpuprobe.upgrade.diff.noise import (
    CONFIDENCE,
    Change,
    Estimate,
    Trend,
    change_between,
    mean_of_series,
)
from gpuprobe.upgrade.results.sample import Series
from gpuprobe.util.columns import UNKNOWN, Bools, Ints

# Chooses steps by their requests and tokens.
Among = Callable[[Ints, Ints], Bools]

# Close contexts are matched first, and then those that are left over.
_LIKE_CONTEXTS = (1.01, 1.04)
_BETWEEN_BATCHES = 100  # more than the logarithm of any context


class Matched:
    """Each of its lists has an entry for the old series, and one for the new."""

    def __init__(
        self,
        series: tuple[Series, Series],
        kind: str | None,
        among: Among | None = None,
        every: Sequence[int] = (1, 1),  # take only one step in so many
    ) -> None:
        self.series, self.kind = series, kind
        columns = [(np.array(s.requests), np.array(s.tokens)) for s in series]
        self.unit = unit_of(kind, *zip(*columns, strict=True))
        batches = [like_batches(*batch, self.unit) for batch in columns]
        self.rows = [np.arange(len(own)) % n == 0 for own, n in zip(batches, every, strict=True)]
        if among:
            self.rows = [rows & among(*own) for rows, own in zip(self.rows, columns, strict=True)]
        self._strata = self._keep_common(batches)
        self._trends: list[Trend | None] = [None, None]
        # The median of those at like batches, to tell of contexts that have no match.
        self.usual_contexts: list[float] | None = None
        if all(s.context_tokens for s in series) and self.coverage:
            self._match_contexts(batches)
        # The harmonic mean of the counts makes the difference least noisy.
        weights = 1 / sum(1 / np.bincount(strata) for strata in self._strata)
        self._weights = np.asarray(weights / np.sum(weights))
        self.contexts: list[float] | None = None
        if self.coverage and self.usual_contexts:
            found = self.estimates([np.array(s.context_tokens) for s in series])
            self.contexts = [estimate.mean for estimate in found]

    def _keep_common(self, keys: Sequence[Ints]) -> list[NDArray[np.intp]]:
        """Narrows the rows to the keys that both sides have, and numbers those from 0."""
        common = np.intersect1d(keys[0][self.rows[0]], keys[1][self.rows[1]])
        self.rows = [np.isin(key, common) & rows for key, rows in zip(keys, self.rows, strict=True)]
        return [np.searchsorted(common, k[rows]) for k, rows in zip(keys, self.rows, strict=True)]

    def _match_contexts(self, batches: Sequence[Ints]) -> None:
        contexts = [np.array(series.context_tokens) for series in self.series]
        known = [rows & (own != UNKNOWN) for rows, own in zip(self.rows, contexts, strict=True)]
        if not all(map(np.any, known)):
            return
        self.usual_contexts = [float(np.median(c[k])) for c, k in zip(contexts, known, strict=True)]
        self.rows = known
        strata = self._keep_common(batches)
        places = [
            batch * _BETWEEN_BATCHES + np.log(own[rows] + SPARE_TOKENS)
            for batch, own, rows in zip(strata, contexts, self.rows, strict=True)
        ]
        is_new = np.repeat([False, True], list(map(len, places)))
        found = _classes(np.concatenate(places), is_new)
        classes = [np.full(len(rows), UNKNOWN) for rows in self.rows]
        for side, own in enumerate(classes):
            own[self.rows[side]] = found[is_new == side]
        self.rows = [own != UNKNOWN for own in classes]
        self._strata = self._keep_common(classes)
        self._trends = [
            Trend(batch, own[rows] + float(SPARE_TOKENS))
            for batch, own, rows in zip(
                self._keep_common(batches), contexts, self.rows, strict=True
            )
        ]

    @property
    def coverage(self) -> float:
        """The share of steps that have a match, on the side where it is larger."""
        return max(float(rows.mean()) for rows in self.rows)

    def estimates(self, columns: Sequence[NDArray[np.number]]) -> list[Estimate]:
        """A column has a value for each step of its series."""
        return [
            mean_of_series(values[rows].astype(float), strata, self._weights, trend)
            for values, rows, strata, trend in zip(
                columns, self.rows, self._strata, self._trends, strict=True
            )
        ]

    def between(self, times: Sequence[Estimate], confidence: float = CONFIDENCE) -> Change:
        """Its interval also holds all that the remaining difference in context could explain."""
        change = change_between(times[0], times[1], confidence)
        if self.contexts and change.low is not None and change.high is not None:
            old, new = (context + SPARE_TOKENS for context in self.contexts)
            explained = abs(change.old) * (new / old - 1)
            change.low -= max(explained, 0)
            change.high -= min(explained, 0)
        return change

    def change(self, times: Sequence[NDArray[np.number]]) -> Change:
        return self.between(self.estimates(times))


def _classes(places: NDArray[np.float64], is_new: Bools) -> Ints:
    """A number for each group of near places that has steps of both sides, or else UNKNOWN.

    Fixed classes would part two short traces that lie just either side of a border.
    """
    classes, left, count = np.full(len(places), UNKNOWN), np.argsort(places, kind="stable"), 0
    for ratio in _LIKE_CONTEXTS:
        place, side = places[left], is_new[left]
        ends = np.searchsorted(place, place + math.log(ratio), "right")
        turns = np.append(np.flatnonzero(side[1:] != side[:-1]) + 1, len(left))
        next_of_other_side = turns[np.searchsorted(turns, np.arange(len(left)), "right")]
        starts, reached = np.flatnonzero(next_of_other_side < ends), 0
        for start, end in zip(starts.tolist(), ends[starts].tolist(), strict=True):
            if start >= reached:
                classes[left[start:end]], count, reached = count, count + 1, end
        left = left[classes[left] == UNKNOWN]
    return classes
