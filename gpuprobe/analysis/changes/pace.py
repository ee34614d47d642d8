"""Where decode's step time at a like batch jumped, and stayed.

Only nearby steps are compared, since contexts grow and the load drifts. One pass over all the
steps finds the few places that are worth a closer look.
"""

import copy
import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.changes.contexts import SPARE_TOKENS, Explained, Side, explained
from gpuprobe.analysis.changes.rows import DecodeRows, Turn
from gpuprobe.util.columns import UNKNOWN, Ints, find, starts_of_runs

Floats = NDArray[np.float64]

# Differences of log times. The slower side of a change takes a quarter longer.
_CHANGE = math.log(1.25) - 1e-9
_CLEAR = math.log(1.15)
_GROWTH = math.log(1.05)
_EXPLAINED_SHARE = 0.6
_STEPS_TO_SEE_GROWTH = 1000
_STEPS_TO_PRICE_CONTEXT = 2000
_WAYPOINTS = 16
_SIDE_STEPS = 100
_FEWEST_LIKE_STEPS = 20
_TIMES_JITTER = 1.25  # About six standard errors, with so many steps on each side.
_BLOCK_STEPS = 32
_AGREEING_SHARE = 2 / 3
# Jitter can put a change this many steps to one side of the gap in which it lies.
_NEAR_GAP = 5


class Shift(NamedTuple):
    before_ns: float
    after_ns: float

    @property
    def size(self) -> float:
        return math.log(self.after_ns / self.before_ns)


class _Matched(NamedTuple):
    """The like batches of two stretches, each with its median log time in both."""

    keys: Ints
    before: Floats
    after: Floats
    steps: Ints  # on the side that has fewer


class Pace:
    """Some steady rows of a rank. Places count these rows."""

    def __init__(self, decode: DecodeRows, rows: Ints, of_path: bool) -> None:
        self.rows, self._stretch, self._steps = rows, decode.stretch[rows], decode.rank.steps
        self._keys = np.unique(decode.likeness(rows, of_path), return_inverse=True)[1]
        self._times = np.log(decode.rank.steps["step_ns"][rows], dtype=np.float64)

    @cached_property
    def of_contexts(self) -> "Pace | None":
        """The same, with the most that each step's context could cost in place of its time."""
        tokens = self._steps["context_tokens"][self.rows]
        if not (tokens > 0).any():
            return None
        pace = copy.copy(self)
        pace._times = np.log(tokens.clip(min=0) + SPARE_TOKENS, dtype=np.float64)
        return pace

    def contexts(self, before: slice, after: slice) -> tuple[int, int] | None:
        """At a like batch. None unless most steps on both sides have one."""
        if not (shift := self.of_contexts and self.of_contexts.shift(before, after)):
            return None
        old, new = (round(tokens) - SPARE_TOKENS for tokens in shift)
        return (old, new) if old and new else None

    def explained(self, place: int, jumps: Sequence[int]) -> Explained | None:
        """A token's cost is measured only up to the nearest other `jumps` of the time."""
        if not (contexts := self.contexts(ending_at(place), starting_at(place))):
            return None
        reach = [place - _STEPS_TO_PRICE_CONTEXT, place + _STEPS_TO_PRICE_CONTEXT]
        first = max(0, reach[0], *jumps[: bisect(jumps, place - _SIDE_STEPS)][-1:])
        stop = min([reach[1], *jumps[bisect(jumps, place + _SIDE_STEPS) :][:1]])
        sides = self._side(np.arange(first, place)[::-1]), self._side(slice(place, stop))
        old, new = (tokens + SPARE_TOKENS for tokens in contexts)
        return explained(new / old, *sides, _SIDE_STEPS)

    def _side(self, places: Ints | slice) -> Side:
        rows, steps = self.rows[places], self._steps
        batch = self._keys[places] << 32 | steps["requests"][rows].clip(min=0)
        columns = batch, steps["context_tokens"][rows], steps["step_ns"][rows]
        return Side(*(column[columns[1] > 0].astype(np.int64) for column in columns))

    def _matched(self, before: slice, after: slice) -> _Matched:
        old, new = (_medians(self._keys[side], self._times[side]) for side in (before, after))
        keys, a, b = np.intersect1d(old[0], new[0], assume_unique=True, return_indices=True)
        return _Matched(keys, old[1][a], new[1][b], np.minimum(old[2][a], new[2][b]))

    def shift(self, before: slice, after: slice, fewest: int = 3) -> Shift | None:
        """At the like batch with the median change. None if too few steps are alike."""
        like = self._matched(before, after)
        if like.steps.sum() < fewest:
            return None
        order = np.argsort(like.after - like.before)
        middle = order[np.searchsorted(np.cumsum(like.steps[order]), like.steps.sum() / 2)]
        return Shift(math.exp(like.before[middle]), math.exp(like.after[middle]))

    def suspects(self) -> Iterator[tuple[int, int]]:
        """The first place of each block whose two neighbours differ, and the direction."""
        blocks, classes = len(self.rows) // _BLOCK_STEPS + 1, int(self._keys.max()) + 1
        cell = np.arange(len(self.rows)) // _BLOCK_STEPS * classes + self._keys
        cells, medians, counts = _medians(cell, self._times)
        later = find(cells, cells + 2 * classes)
        earlier = np.flatnonzero(later != UNKNOWN)
        later, between = later[earlier], cells[earlier] // classes + 1
        weight = np.minimum(counts[earlier], counts[later])
        like = np.bincount(between, weight, blocks)
        for sign in (1, -1):
            differs = sign * (medians[later] - medians[earlier]) >= _CLEAR
            agreeing = np.bincount(between, weight * differs, blocks)
            for block in np.flatnonzero((agreeing >= 3) & (agreeing >= _AGREEING_SHARE * like)):
                yield int(block) * _BLOCK_STEPS, sign

    def locate(self, block: int, sign: int) -> int:
        """The place that leaves the fewest steps on the wrong side."""
        first, stop = block - _BLOCK_STEPS, block + 2 * _BLOCK_STEPS
        like = self._matched(slice(first, block), slice(block + _BLOCK_STEPS, stop))
        which = find(like.keys, self._keys[first:stop])
        beyond = sign * (self._times[first:stop] - (like.before + like.after)[which] / 2)
        votes = np.where(which == UNKNOWN, 0, np.sign(beyond))
        place = first + int(np.append(0, np.cumsum(votes)).argmin())
        nearby = max(place - _NEAR_GAP - 1, 0)
        gaps = nearby + 1 + np.flatnonzero(np.diff(self._stretch[nearby : place + _NEAR_GAP + 1]))
        return int(gaps[abs(gaps - place).argmin()]) if len(gaps) else place

    def jumps(self) -> set[tuple[int, int]]:
        """The places that are worth a closer look, each with its direction."""
        found = {(self.locate(block, sign), sign) for block, sign in self.suspects()}
        return {jump for jump in found if _SIDE_STEPS <= jump[0] <= len(self.rows) - _SIDE_STEPS}

    def holds(self, place: int, sign: int, by_contexts: Explained) -> bool:
        before, after, half = ending_at(place), starting_at(place), _SIDE_STEPS // 2
        whole = self.shift(before, after, _FEWEST_LIKE_STEPS)
        if whole is None or (size := by_contexts.left_of(whole.size, sign)) < _CHANGE:
            return False
        if size < _TIMES_JITTER * self._jitter(slice(before.start, after.stop)):
            return False
        far_halves = (
            self.shift(slice(before.start, place - half), after),
            self.shift(before, slice(place + half, after.stop)),
        )
        return all(
            far is None or by_contexts.left_of(far.size, sign) >= _CLEAR for far in far_halves
        )

    def _jitter(self, places: slice) -> float:
        """The median difference between a step and the next one of its batch."""
        order = np.argsort(self._keys[places], kind="stable")
        is_like = np.diff(self._keys[places][order]) == 0
        return float(np.median(abs(np.diff(self._times[places][order]))[is_like]))

    def undoes_growth(self, first: int, place: int, stop: int) -> bool:
        """Where contexts are not known: they grow slowly, and end at once with their requests."""
        drop, before = self.shift(ending_at(place), starting_at(place)), self._growth(first, place)
        if drop is None or (before < _GROWTH and place - first >= _STEPS_TO_SEE_GROWTH):
            return False
        # The input may hold only a part of the first or the last of such rounds.
        return max(before, self._growth(place, stop)) >= -drop.size * _EXPLAINED_SHARE

    def _growth(self, first: int, stop: int) -> float:
        """The two ends may have no batch in common, so it goes by way of steps between them."""
        places = np.linspace(first, max(first, stop - _SIDE_STEPS), _WAYPOINTS).astype(int)
        sides = [starting_at(place) for place in places.tolist()]
        total, here = 0.0, 0
        while here < len(sides) - 1:
            reached = (
                (there, shift.size)
                for there in range(len(sides) - 1, here, -1)
                if (shift := self.shift(sides[here], sides[there], _FEWEST_LIKE_STEPS))
            )
            here, size = next(reached, (here + 1, 0))
            total += size
        return total


def starting_at(place: int) -> slice:
    return slice(place, place + _SIDE_STEPS)


def ending_at(place: int) -> slice:
    return slice(max(place - _SIDE_STEPS, 0), place)


def pace_turns(decode: DecodeRows) -> list[Turn]:
    if len(decode.steady) < 2 * _SIDE_STEPS:
        return []
    pace = Pace(decode, decode.steady, of_path=True)
    suspects = pace.jumps()
    places = sorted(place for place, _ in suspects)
    if pace.of_contexts:  # Shorter contexts may hide a slowdown, and longer ones a gain.
        suspects |= {(place, -sign) for place, sign in pace.of_contexts.jumps()}
    jumps: list[tuple[int, int, Explained | None]] = []
    for place, sign in sorted(suspects):
        if jumps and sign == jumps[-1][1] and place < jumps[-1][0] + _SIDE_STEPS:
            continue
        by_contexts = pace.explained(place, places)
        if pace.holds(place, sign, by_contexts or Explained()):
            jumps.append((place, sign, by_contexts))
    limits = [0, *(place for place, *_ in jumps), len(pace.rows)]
    return [
        Turn("step_time", int(pace.rows[place - 1]), int(pace.rows[place]), by_contexts)
        for (place, sign, by_contexts), first, stop in zip(jumps, limits, limits[2:], strict=False)
        if sign > 0 or by_contexts or not pace.undoes_growth(first, place, stop)
    ]


def shift_at(decode: DecodeRows, turn: Turn) -> tuple[Shift | None, tuple[int, int] | None]:
    """Of the time and of the contexts. Of a change of path, only steps on those paths count."""
    path, steady = decode.rank.steps["path"], decode.steady
    place = int(np.searchsorted(steady, turn.before, side="right"))
    before, after = steady[ending_at(place)], steady[starting_at(place)]
    if turn.what == "path":
        before = before[path[before] == path[turn.before]]
        after = after[path[after] == path[turn.after]]
    pace = Pace(decode, np.concatenate((before, after)), of_path=turn.what != "path")
    sides = slice(len(before)), slice(len(before), None)
    return pace.shift(*sides), pace.contexts(*sides)


def _medians(keys: Ints, times: Floats) -> tuple[Ints, Floats, Ints]:
    """Each key in order, the median of its times, and their number."""
    order = np.lexsort((times, keys))
    keys, times = keys[order], times[order]
    firsts = np.flatnonzero(starts_of_runs(keys))
    counts = np.diff(firsts, append=len(keys))
    middles = times[firsts + (counts - 1) // 2] + times[firsts + counts // 2]
    return keys[firsts], middles / 2, counts
