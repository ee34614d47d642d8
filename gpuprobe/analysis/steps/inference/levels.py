"""Tells the rhythm of steps from those of layers and drafts inside, and of requests outside."""

from collections import Counter
from functools import cached_property

import numpy as np

from gpuprobe.analysis.steps.inference.rhythms import (
    FEWEST_OCCURRENCES,
    Rhythm,
    are_alike,
    find_rhythms,
    rhythm_of,
    spread_out,
)
from gpuprobe.analysis.steps.inference.sequence import (
    AFTER_GAP,
    STANDS_OUT,
    CallSequence,
    usual_gap,
)
from gpuprobe.util.columns import Bools, Ints

_CYCLES_EXAMINED = 100
_MOST, _NEARLY_ALL = 0.8, 0.9
_FEWEST_ALIKE = 0.25
_GOES_ON = 1.5
_FEWEST_LAYERS, _MOST_LAYERS = 8, 256
_FEWEST_PIECES, _MOST_PIECES = 16, 512
_KERNELS_OF_A_WHOLE_MODEL = 100
_MOST_CALLS_AROUND_LAYERS = 150
_CONFIRMS = 2 * STANDS_OUT
_MANY_REPEATS, _MANY_CALLS = 6, 12
_LONG_GAP_NS, _LONG_IN_GAPS = 1_000_000, 20


class Level:
    """What the cycles of one rhythm hold, from a sample of them."""

    def __init__(self, calls: CallSequence, rhythm: Rhythm) -> None:
        self.calls, self.rhythm = calls, rhythm
        self.cycles = spread_out(np.arange(len(rhythm.at) - 1), _CYCLES_EXAMINED)
        self.bounds = list(zip(rhythm.at[self.cycles], rhythm.at[self.cycles + 1], strict=True))

    @cached_property
    def peaks(self) -> Ints:
        return np.array([self.calls.gap[a + 1 : b + 1].max() for a, b in self.bounds])

    @cached_property
    def boundary(self) -> tuple[int, ...] | None:
        """The symbols on either side of the longest gap, if most cycles agree on them."""
        calls = self.calls
        at = [first + 1 + calls.gap[first + 1 : stop + 1].argmax() for first, stop in self.bounds]
        sides = Counter(tuple(calls.symbol[call - 1 : call + 1].tolist()) for call in at)
        symbols, count = sides.most_common(1)[0]
        stands_out = np.median(self.peaks) >= STANDS_OUT * self.usual_gap
        return symbols if stands_out and count >= _MOST * len(at) else None

    @cached_property
    def merit(self) -> int:
        """How many more of its cycles have the boundary than lack it."""
        assert self.boundary
        crossings = np.diff(np.searchsorted(self.calls.pairs(*self.boundary), self.rhythm.at))
        return 2 * int(np.count_nonzero(crossings)) - len(crossings)

    @cached_property
    def least_peak(self) -> float:
        """The longest gap, as nearly every cycle has it."""
        return float(np.quantile(self.peaks, 1 - _NEARLY_ALL))

    @property
    def has_own_gap(self) -> bool:
        return self.least_peak >= _CONFIRMS * self.usual_gap

    @property
    def reads_back_once(self) -> bool:
        calls = self.calls
        at = np.flatnonzero(np.isin(calls.symbol, calls.read_backs) & calls.opens_run)
        return bool(np.mean(np.diff(np.searchsorted(at, self.rhythm.at)) == 1) >= _NEARLY_ALL)

    @cached_property
    def usual_gap(self) -> float:
        gaps = np.concatenate([self.calls.gap[first:stop][:256] for first, stop in self.bounds])
        return max(float(np.quantile(gaps, 0.5, method="lower")), 1)

    @cached_property
    def stands_alone(self) -> bool:
        """Each cycle runs a whole model, or has the host's long wait for one."""
        if self.least_peak >= max(_LONG_GAP_NS, _LONG_IN_GAPS * self.usual_gap):
            return True
        misses = 0
        for first, stop in self.bounds:
            misses += not _holds_model(self.calls, first, stop)
            if misses > (1 - _NEARLY_ALL) * len(self.bounds):
                return False
        return True

    def is_like_step(self, gap_before_steps: float) -> bool:
        """For a pattern found beside the steps, which may be the layers of one prefill."""
        has_their_gap = 2 * self.least_peak >= gap_before_steps >= STANDS_OUT * self.usual_gap
        return self.stands_alone or has_their_gap

    @cached_property
    def like_previous(self) -> Bools:
        at = self.rhythm.at
        later = np.arange(1, min(len(at) - 1, _CYCLES_EXAMINED * _MOST_LAYERS))
        return np.append(False, are_alike(self.calls, at, later, later - 1))

    @cached_property
    def interruptions(self) -> Ints:
        """The cycles that are unlike both of their neighbours, and longer."""
        lone = ~self.like_previous & ~np.append(self.like_previous[1:], False)
        length = np.diff(self.rhythm.at[: len(lone) + 1])
        return np.flatnonzero(lone & (length > np.median(length)))

    def regular_gaps(self) -> Ints | None:
        """Where nothing but a long gap, every so many cycles, says that a step begins."""
        if self.boundary or self.stands_alone or len(self.interruptions):
            return None
        long_gap = max(_LONG_IN_GAPS * self.usual_gap, STANDS_OUT * self.least_peak)
        after_gap = np.append(0, np.flatnonzero(self.calls.gap > long_gap))
        if len(after_gap) < FEWEST_OCCURRENCES:
            return None
        cycles = np.diff(np.searchsorted(self.rhythm.at, after_gap))
        layers = np.median(cycles)
        is_regular = 1 < layers <= _MOST_LAYERS and np.mean(cycles == layers) >= _MOST
        return after_gap if is_regular else None

    @property
    def short_cycle(self) -> int:
        return int(np.quantile(np.diff(self.rhythm.at), 1 - _NEARLY_ALL))

    @property
    def replays(self) -> bool:
        at = self.rhythm.at
        return bool(np.median(self.calls.graphs_in(at[self.cycles], at[self.cycles + 1])))

    @property
    def takes_turns(self) -> bool:
        """As the parts of one step do: they differ, or only some have the step's gap."""
        uneven = np.quantile(self.peaks, _NEARLY_ALL) > STANDS_OUT * self.least_peak
        unmarked = self.least_peak < _LONG_IN_GAPS * self.usual_gap
        return bool(self.like_previous.mean() < _FEWEST_ALIKE or (uneven and unmarked))


def find_level(calls: CallSequence) -> Level | None:
    """The level of the steps. Where no call comes once in each, long gaps stand in for one."""
    calm = calls.without_stalls
    rhythms = find_rhythms(calm)
    level = _choose_level(calm, rhythms)
    if level and level.has_own_gap:
        return level
    # What looked like stalls may be all that sets the steps apart.
    level = _choose_level(calls, find_rhythms(calls) if calls.is_nameless else rhythms)
    if level and (gaps := level.regular_gaps()) is not None:
        return _level_of_gaps(calls, gaps) or level
    if level and (level.stands_alone or level.replays):
        return level
    by_gaps = _level_of_gaps(
        calls, np.flatnonzero(calls.gap > _LONG_IN_GAPS * usual_gap(calls.gap))
    )
    if by_gaps is None or by_gaps.like_previous[1:].mean() < _MOST:
        return level
    if level is None:
        return by_gaps if by_gaps.stands_alone or by_gaps.replays else None
    layers = np.median(np.diff(np.searchsorted(level.rhythm.at, by_gaps.rhythm.at)))
    holds_layers = not level.boundary and _FEWEST_LAYERS <= layers <= _MOST_LAYERS
    return by_gaps if holds_layers else level


def _level_of_gaps(calls: CallSequence, gaps: Ints) -> Level | None:
    gaps = np.union1d(gaps, 0)
    marked = calls.marked(gaps)
    rhythm = rhythm_of(marked, AFTER_GAP, gaps)
    return Level(marked, rhythm) if rhythm else None


def _choose_level(calls: CallSequence, rhythms: list[Rhythm]) -> Level | None:
    """The slowest rhythm is the step's, unless a faster one shows that it is."""
    if not rhythms:
        return None
    chosen = Level(calls, rhythms[0])
    for rhythm in rhythms[1:]:
        if len(rhythm.at) > len(chosen.rhythm.at):
            inner = Level(calls, rhythm)
            if _is_the_step(inner, chosen):
                chosen = inner
    return None if _may_be_chance(chosen) or _is_one_pass_through_layers(chosen) else chosen


def _is_the_step(inner: Level, outer: Level) -> bool:
    if inner.boundary and inner.boundary == outer.boundary:
        return inner.merit > outer.merit
    per_outer = np.median(np.diff(np.searchsorted(inner.rhythm.at, outer.rhythm.at)))
    outer_peak = np.median(outer.peaks)
    if per_outer < 1:
        # The slower one does not enclose the other: it comes in bursts, or in another part.
        if inner.stands_alone or inner.least_peak > 2 * outer_peak:
            return bool(2 * inner.rhythm.reach > outer.rhythm.reach)
        unsupported = not outer.boundary and not outer.stands_alone
        return unsupported and bool(inner.rhythm.reach > outer.rhythm.reach)
    # The same cycle may go on where the other symbol stops, as it does where GPU rows stop.
    goes_on = inner.rhythm.reach > _GOES_ON * outer.rhythm.reach
    if per_outer == 1 and goes_on and inner.short_cycle == outer.short_cycle:
        return True
    if inner.stands_alone and (per_outer >= _FEWEST_LAYERS or not inner.takes_turns):
        return True
    if inner.replays and per_outer >= _FEWEST_LAYERS:
        too_many_for_pieces = per_outer > _MOST_PIECES and not inner.takes_turns
        if too_many_for_pieces or _is_request(outer, inner):
            return True
    if inner.has_own_gap and inner.reads_back_once and not outer.boundary:
        return True
    if inner.takes_turns or (outer.stands_alone and not inner.stands_alone):
        return False
    # Nothing sets the slower one's boundary apart: a kernel that only some steps launch.
    same_gap = outer_peak <= 2 * inner.least_peak
    clear_gap = outer_peak >= STANDS_OUT * inner.usual_gap
    return bool(same_gap and (clear_gap or not len(inner.interruptions)))


def _is_request(outer: Level, inner: Level) -> bool:
    """A pass through a model, and then a loop of replays. Pieces have only a sampler beside them,
    and drafts are few."""
    calls, at = inner.calls, inner.rhythm.at

    def has_prefill_and_loop(first: int, stop: int) -> bool:
        low, high = np.searchsorted(at, (first, stop))
        if high - low < _FEWEST_LAYERS:
            return False
        around = at[max(low - 1, 0) : high + 1]
        longest = np.diff(around).argmax()
        return _holds_layers(calls, around[longest], around[longest + 1])

    return bool(np.mean([has_prefill_and_loop(*cycle) for cycle in outer.bounds]) >= 0.5)


def _holds_model(calls: CallSequence, first: int, stop: int) -> bool:
    low, high = np.searchsorted(calls.graphs, (first, stop))
    largest = int(calls.graph_kernels[low:high].max(initial=0))
    return largest >= _KERNELS_OF_A_WHOLE_MODEL or _holds_layers(calls, first, stop)


def _holds_layers(calls: CallSequence, first: int, stop: int) -> bool:
    if stop - first < _FEWEST_PIECES:
        return False
    low, high = np.searchsorted(calls.graphs, (first, stop))
    symbols = calls.symbol[first:stop][calls.opens_run[first:stop]]
    distinct = np.count_nonzero(np.bincount(symbols))
    return bool(high - low >= _FEWEST_PIECES or len(symbols) >= _FEWEST_LAYERS * distinct)


def _may_be_chance(level: Level) -> bool:
    """Few or short cycles may be alike by chance, unless nearly all are or a gap confirms them."""
    rhythm, calls = level.rhythm, level.calls
    if level.boundary and level.has_own_gap:
        return False
    if len(rhythm.repeats) >= _MANY_REPEATS and np.median(np.diff(rhythm.at)) >= _MANY_CALLS:
        return False
    steady = level.like_previous[1:].mean() >= _MOST
    # The last cycle has no end to measure it by.
    spanned = (rhythm.at[-1] - rhythm.at[0]) * len(rhythm.at) / (len(rhythm.at) - 1)
    enough = len(rhythm.repeats) >= _MANY_REPEATS or spanned >= _NEARLY_ALL * len(calls)
    return not (bool(steady and enough) or level.stands_alone)


def _is_one_pass_through_layers(level: Level) -> bool:
    """A trace of a step or two repeats only its layers, between a few calls of other kinds."""
    calls, at = level.calls, level.rhythm.at
    if len(at) > 2 * _MOST_LAYERS or len(level.interruptions) > 1 or level.stands_alone:
        return False
    length = np.diff(at)
    if level.least_peak >= _LONG_IN_GAPS * level.usual_gap and length.min() >= _FEWEST_LAYERS:
        return False
    own = calls.symbol[at[0] : at[-1]]
    own = own[np.repeat(~np.isin(np.arange(len(length)), level.interruptions), length)]
    before, after = (
        np.count_nonzero(~np.isin(part, own))
        for part in (calls.symbol[: at[0]], calls.symbol[at[-1] :])
    )
    return bool(before > 0 and after > 1 and max(before, after) <= _MOST_CALLS_AROUND_LAYERS)
