"""The commonest step of a rank: where it begins, and the landmarks near its two ends."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.steps.inference.rhythms import Rhythm, spread_out
from gpuprobe.analysis.steps.inference.sequence import (
    STANDS_OUT,
    SYMBOLS,
    CallSequence,
    Symbols,
    usual_gap,
)
from gpuprobe.model.trace import CallKind
from gpuprobe.util.columns import Bools, Ints

_ENOUGH_CYCLES, _CYCLES_EXAMINED = 5, 200
_NEARLY_ALL = 0.9
_CLEAR_LEAD = 2
_MOST_CALLS_AFTER_READ_BACK = 16
# What each sign that a step begins is worth. A read-back outweighs any stall, and so do the two
# ends of the trace together.
_READ_BACK, _LONGEST_GAP, _UPLOAD, _END_OF_TRACE, _MAY_BE_READ_BACK = 6, 3, 2, 2, 2


@dataclass(frozen=True)
class Template:
    """Offsets count calls from the step's first."""

    symbols: Symbols
    kinds: NDArray[np.int8]
    is_shared: Bools  # a graph or a collective, which every rank of a group launches alike
    anchor: int  # the offset of the rhythm's symbol
    landmarks: Ints  # the offsets of all that come once in nearly every step
    fingerprint: int
    gpu_ns: float
    gap: float  # before the step

    @property
    def only_copies(self) -> bool:
        return bool((self.kinds == CallKind.MEMORY).all())

    def shared_calls_from(self, offset: int) -> tuple[int, int]:
        """From there to the end of the step, and in the whole of it."""
        return int(self.is_shared[offset:].sum()), int(self.is_shared.sum())


def learn_template(
    calls: CallSequence, rhythm: Rhythm, like_leader: tuple[int, int] | None = None
) -> Template:
    """`like_leader` is another rank's `shared_calls_from` the same symbol."""
    firsts, length = _commonest_cycles(calls, rhythm)
    cycle = slice(firsts[0], firsts[0] + length)
    is_graph = calls.kind[cycle] == CallKind.GRAPH
    is_shared = is_graph | calls.is_collective[cycle]
    # Entry k is for a step that begins k + 1 calls after the anchor.
    positions = firsts[:, None] + np.arange(1, length + 1)
    # Among a few cycles, one stall would pass for the rule.
    is_many = len(firsts) >= _ENOUGH_CYCLES
    gaps = np.median((calls.whole_gap if is_many else calls.gap)[positions], axis=0)
    if like_leader and like_leader[1] == is_shared.sum():
        gaps[np.cumsum(is_shared) != like_leader[0]] = -1
    begins = int(gaps.argmax()) + 1
    if length > 1 and gaps.max() < _CLEAR_LEAD * np.partition(gaps, -2)[-2]:
        # The gaps do not tell. A step ends by reading its tokens back, if that can be seen.
        reads_back = np.isin(calls.symbol[cycle], calls.read_backs) & (gaps >= 0)
        ends = _where_runs_end(calls, rhythm, calls.symbol[cycle], is_graph)
        if reads_back.any():
            begins = int(np.where(reads_back, gaps, -1).argmax()) + 1
        elif ends and gaps[ends - 1] >= 0:
            begins = ends
        elif rhythm.at[0] < length and gaps[length - rhythm.at[0] - 1] >= _NEARLY_ALL * gaps.max():
            begins = length - int(rhythm.at[0])  # as the trace does
    begins = _past_stalls(calls, rhythm, cycle, gaps, begins)
    symbols = np.roll(calls.symbol[cycle], -begins)
    opens_run = np.roll(calls.opens_run[cycle], -begins)
    return Template(
        symbols=symbols,
        kinds=np.roll(calls.kind[cycle], -begins),
        is_shared=np.roll(is_shared, -begins),
        anchor=length - begins,
        landmarks=np.union1d(_landmarks(calls, rhythm, symbols, opens_run), length - begins),
        fingerprint=int(calls.fingerprint(firsts, firsts + length)[0]),
        gpu_ns=float(np.median(calls.gpu_ns_in(firsts, firsts + length))),
        gap=float(gaps[begins - 1]),
    )


def _past_stalls(calls: CallSequence, rhythm: Rhythm, cycle: slice, gaps: Ints, begins: int) -> int:
    """A host that stalls in every step leaves its longest gap inside the step.

    So each gap that stands out is weighed by what else says that a step begins there.
    """
    kinds, symbols = calls.kind[cycle], calls.symbol[cycle]
    is_copy = kinds == CallKind.MEMORY
    reads_back, uploads = np.isin(symbols, calls.read_backs), np.isin(symbols, calls.uploads)
    if calls.is_nameless:
        reads_back = is_copy & ~np.roll(is_copy, 1) & np.roll(is_copy, -1)
        uploads = is_copy & np.roll(is_copy, 1)
    stands_out = gaps >= STANDS_OUT * usual_gap(calls.gap)
    votes = _UPLOAD * np.roll(uploads, -1)
    votes[begins - 1] += _LONGEST_GAP

    # Between reading its tokens back and the next step's inputs, a host does little on the GPU.
    works = uploads | calls.is_collective[cycle] | (kinds == CallKind.GRAPH)
    follows_read_back = np.zeros(len(gaps), bool)
    for at in np.flatnonzero(reads_back).tolist():
        after = (at + np.arange(min(_MOST_CALLS_AFTER_READ_BACK, len(gaps)))) % len(gaps)
        meets = np.append(works[(after + 1) % len(gaps)], True).argmax()
        follows_read_back[after[: meets + 1]] = True
    votes += (_MAY_BE_READ_BACK if calls.is_nameless else _READ_BACK) * follows_read_back

    # A profiler is mostly started and stopped between steps.
    for end in -int(rhythm.at[0]), len(calls) - int(rhythm.at[-1]):
        if abs(end) <= len(gaps):
            votes[(end - 1) % len(gaps)] += _END_OF_TRACE
    stands_out[begins - 1] = True
    candidates = np.flatnonzero(stands_out)
    return int(candidates[np.lexsort((gaps[candidates], votes[candidates]))[-1]]) + 1


def _commonest_cycles(calls: CallSequence, rhythm: Rhythm) -> tuple[Ints, int]:
    cycles = np.union1d(rhythm.repeats, rhythm.models)
    first, stop = rhythm.at[cycles], rhythm.at[cycles + 1]
    lengths, counts = np.unique(stop - first, return_counts=True)
    length = int(lengths[counts.argmax()])
    first = first[stop - first == length]
    _, shape, counts = np.unique(
        calls.fingerprint(first, first + length), return_inverse=True, return_counts=True
    )
    return spread_out(first[shape == counts.argmax()], _CYCLES_EXAMINED), length


def _where_runs_end(
    calls: CallSequence, rhythm: Rhythm, cycle: Symbols, is_graph: Bools
) -> int | None:
    """Other work comes between steps, so the pattern breaks off where a step ends."""
    at = rhythm.at
    votes = []
    for first in spread_out(at[:-1][np.diff(at) >= 2 * len(cycle)], _CYCLES_EXAMINED):
        agrees = calls.symbol[first : first + len(cycle)] == cycle
        votes.append(len(cycle) if agrees.all() else int(agrees.argmin()))
    if not votes:
        return None
    # A pattern that breaks off before its graph has met a step of another path.
    ends = int(np.bincount(votes).argmax())
    return ends if is_graph[:ends].any() else None


def _landmarks(calls: CallSequence, rhythm: Rhythm, symbols: Symbols, opens_run: Bools) -> Ints:
    once = np.bincount(symbols[opens_run], minlength=SYMBOLS)[symbols] == 1
    offsets = np.flatnonzero(once & opens_run)
    cycles = spread_out(np.arange(len(rhythm.at) - 1), _CYCLES_EXAMINED)
    hits = np.zeros(len(offsets))
    for first, stop in zip(rhythm.at[cycles], rhythm.at[cycles + 1], strict=True):
        held = calls.symbol[first:stop][calls.opens_run[first:stop]]
        hits += np.bincount(held, minlength=int(symbols.max()) + 1)[symbols[offsets]] == 1
    return offsets[hits >= _NEARLY_ALL * len(cycles)]
