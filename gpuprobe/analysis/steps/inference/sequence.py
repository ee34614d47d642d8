"""A rank's calls in the order of their start, as a sequence of symbols."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.trace import CallKind, Process
from gpuprobe.util.columns import EARLIEST, UNKNOWN, Bools, Ints, starts_of_runs

Symbols = NDArray[np.uint16]

# A call with no name stands for its kind. Every graph is one symbol, whatever its batch size.
_LONGEST_TOLD_APART = 64
AFTER_GAP = len(CallKind)
_FIRST_RUN = AFTER_GAP + 1
_FIRST_NAME = _FIRST_RUN + len(CallKind) * (_LONGEST_TOLD_APART + 1)
SYMBOLS = 2**16
# A host that waited for the GPU and then left it idle has most likely finished a step.
_MOST_CREDIT_FOR_WAITING = 3
_LONG_IN_GAPS, _GAPS_EXAMINED = 20, 10_000
_READ_BACK = re.compile(r"[Mm]emcpy.(DtoH|Device-to-Host)")
_UPLOAD = re.compile(r"[Mm]emcpy.(HtoD|Host-to-Device)")
# A gap stands out if it is this many times the usual one.
STANDS_OUT = 4
# A gap is part of the pattern if it comes this often between the same calls.
_HABIT = 0.7
_PER_CALL = ("start", "kind", "symbol", "opens_run", "is_collective", "gap", "whole_gap", "gpu_ns")


class Alphabet:
    """Gives a name the same symbol on every rank."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self.read_backs: set[int] = set()  # copies from the GPU to the host
        self.uploads: set[int] = set()

    def symbol(self, name: str) -> int:
        number = self._numbers.setdefault(name, len(self._numbers))
        symbol = _FIRST_NAME + number % (SYMBOLS - _FIRST_NAME)
        if _READ_BACK.search(name):
            self.read_backs.add(symbol)
        if _UPLOAD.search(name):
            self.uploads.add(symbol)
        return symbol


@dataclass(frozen=True)
class CallSequence:
    start: Ints
    kind: NDArray[np.int8]
    symbol: Symbols
    opens_run: Bools  # a run of one kernel or copy counts as one occurrence
    is_collective: Bools
    gap: Ints  # how much the time before the call looks like the time between steps
    whole_gap: Ints  # the same, even where stalls have been left out of that
    gpu_ns: Ints  # without collectives, which also hold waiting
    graphs: Ints  # the positions of graph launches
    graph_kernels: Ints  # for each of those, or UNKNOWN
    breaks: Ints  # the positions before which calls were left out or not watched
    read_backs: list[int]  # symbols
    uploads: list[int]
    is_nameless: bool  # the symbols are runs of one kind of call

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Ints) -> "CallSequence":
        graphs = np.flatnonzero(self.kind[rows] == CallKind.GRAPH)
        piece = rows - np.arange(len(rows)) + np.searchsorted(self.breaks, rows, side="right")
        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in _PER_CALL},
            graphs=graphs,
            graph_kernels=self.graph_kernels[np.searchsorted(self.graphs, rows[graphs])],
            breaks=np.flatnonzero(starts_of_runs(piece))[1:],
        )

    def after(self, position: int) -> "CallSequence":
        later = self.graphs >= position
        return replace(
            self,
            **{name: getattr(self, name)[position:] for name in _PER_CALL},
            graphs=self.graphs[later] - position,
            graph_kernels=self.graph_kernels[later],
            breaks=self.breaks[self.breaks > position] - position,
        )

    def marked(self, positions: Ints) -> "CallSequence":
        """With the symbol AFTER_GAP at those positions."""
        symbol, opens_run = self.symbol.copy(), self.opens_run.copy()
        symbol[positions], opens_run[positions] = AFTER_GAP, True
        return replace(self, symbol=symbol, opens_run=opens_run)

    @cached_property
    def without_stalls(self) -> "CallSequence":
        """With only the long gaps that nearly always come between the same calls."""
        usual = usual_gap(self.gap)
        long = np.flatnonzero(self.gap > STANDS_OUT * usual)
        if not len(long):
            return self
        if self.is_nameless:  # A kind says little, so more neighbours may be needed.
            places = [_places(self.kind, len(CallKind), *reach) for reach in ((2, 2), (8, 4))]
        else:
            places = [_places(self.symbol, SYMBOLS, 1, 1)]
        habitual = np.max([_habitual(place, long, self.gap[long]) for place in places], axis=0)
        gap = self.gap.copy()
        gap[long] = np.minimum(gap[long], np.maximum(2 * habitual, usual))
        if not self.is_nameless:
            return replace(self, gap=gap)
        symbol, opens_run = _by_length_of_run(self.kind, gap)
        return replace(self, gap=gap, symbol=symbol, opens_run=opens_run)

    def occurrences(self, symbol: int) -> Ints:
        return np.flatnonzero((self.symbol == symbol) & self.opens_run)

    def pairs(self, one: int, following: int) -> Ints:
        at = np.flatnonzero(self.symbol[:-1] == one)
        return at[self.symbol[at + 1] == following]

    def graphs_in(self, first: Ints, stop: Ints) -> Ints:
        return np.searchsorted(self.graphs, stop) - np.searchsorted(self.graphs, first)

    def is_broken(self, first: Ints, stop: Ints) -> Bools:
        return np.searchsorted(self.breaks, stop) > np.searchsorted(self.breaks, first, "right")

    def gpu_ns_in(self, first: Ints, stop: Ints) -> Ints:
        return self._gpu_ns_before[stop] - self._gpu_ns_before[first]

    def fingerprint(self, first: Ints, stop: Ints) -> NDArray[np.uint32]:
        """Equal for stretches that hold the same symbols."""
        return self._fingerprint_before[stop] - self._fingerprint_before[first]

    @cached_property
    def _gpu_ns_before(self) -> Ints:
        before = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.gpu_ns, out=before[1:])
        return before

    @cached_property
    def _fingerprint_before(self) -> NDArray[np.uint32]:
        weights = np.random.default_rng(0).integers(0, 2**32, SYMBOLS, np.uint32)
        before = np.zeros(len(self) + 1, np.uint32)
        np.cumsum(weights[self.symbol], out=before[1:])
        return before


def is_single_call(work: Work) -> Bools:
    """The other rows are a recording's counters, which say nothing of order."""
    return (work.calls.count == 1) & (work.calls.correlation != UNKNOWN)


def sequence_of(process: Process, work: Work, alphabet: Alphabet) -> CallSequence:
    """Captured launches and counters are left out, and leave a break."""
    calls, operations = work.calls, work.operations
    usable = is_single_call(work) & (calls.kind != CallKind.CAPTURED)
    rows = _in_order(calls.start, usable)
    start = np.asarray(calls.start[rows], np.int64)
    kind = calls.kind[rows].astype(np.int8)

    def per_call(values: NDArray[Any], default: int) -> NDArray[Any]:
        """From each call's last operation. An operation with no call lands in the spare slot."""
        column = np.full(len(calls) + 1, default, values.dtype)
        column[work.call_of_operation] = values
        return column[:-1][rows]

    symbol = per_call(_symbols_of_names(process, work, alphabet)[operations.name], 0)
    np.copyto(symbol, kind, casting="unsafe", where=(symbol == 0) | (kind == CallKind.GRAPH))
    gpu_end = per_call(np.asarray(operations.end, np.int64), EARLIEST)
    gap = _gaps(start, calls.end[rows], gpu_end, work.calls_are_implied)

    duration = np.subtract(operations.end, operations.start, dtype=np.int64)
    duration[work.collective > 0] = 0
    graphs = np.flatnonzero(kind == CallKind.GRAPH)
    gpu_ns = per_call(duration, 0)
    if len(graphs):
        gpu_ns = np.bincount(work.call_of_operation + 1, duration, len(calls) + 1)[1:][rows]
    opens_run = starts_of_runs(symbol)
    opens_run[graphs] = True
    nameless = np.count_nonzero(symbol == CallKind.KERNEL)
    lacks_names = 2 * nameless > np.count_nonzero(kind == CallKind.KERNEL)
    if is_nameless := bool(lacks_names or not opens_run[1:].any()):
        symbol, opens_run = _by_length_of_run(kind, gap)
    left_out = np.append(calls.start[~usable], process.resumed_at).astype(np.int64)
    return CallSequence(
        start=start,
        kind=kind,
        symbol=symbol,
        opens_run=opens_run,
        is_collective=work.collectives[rows] > 0,
        gap=gap,
        whole_gap=gap,
        gpu_ns=gpu_ns.astype(np.int64, copy=False),
        graphs=graphs,
        graph_kernels=work.kernels[rows][graphs],
        breaks=np.unique(np.searchsorted(start, left_out)),
        read_backs=sorted(alphabet.read_backs),
        uploads=sorted(alphabet.uploads),
        is_nameless=is_nameless,
    )


def _in_order(start: Ints, usable: Bools) -> Ints | slice:
    is_sorted = bool((start[1:] >= start[:-1]).all())
    if usable.all():
        return slice(None) if is_sorted else np.argsort(start, kind="stable")
    rows = np.flatnonzero(usable)
    return rows if is_sorted else rows[np.argsort(start[rows], kind="stable")]


def _symbols_of_names(process: Process, work: Work, alphabet: Alphabet) -> Symbols:
    """The last entry, which UNKNOWN selects, is 0."""
    used = np.zeros(len(process.names) + 1, bool)
    used[work.operations.name] = True
    symbols = np.zeros(len(used), np.uint16)
    for index in np.flatnonzero(used[:-1]).tolist():
        symbols[index] = alphabet.symbol(process.names[index])
    return symbols


def _gaps(start: Ints, end: Ints, gpu_end: Ints, calls_are_implied: bool) -> Ints:
    """The time for which both host and GPU were idle, with credit for the host's wait before it.

    A host that runs ahead never lets the GPU idle, so its own gap is all there is to go by.
    """
    gap = np.zeros(len(start), np.int64)
    host = np.subtract(start[1:], end[:-1], out=gap[1:])
    idle = np.maximum.accumulate(gpu_end[:-1], out=gpu_end[:-1])
    np.subtract(start[1:], idle, out=idle)
    np.maximum(host, 0, out=host)
    np.minimum(idle, host, out=idle)
    if calls_are_implied:
        np.maximum(idle, 0, out=host)
        return gap
    drained = idle >= 0
    np.minimum(host, _MOST_CREDIT_FOR_WAITING * idle, out=host, where=drained)
    np.add(host, idle, out=host, where=drained)
    return gap


def _places(symbols: NDArray[Any], base: int, before: int, after: int) -> Ints:
    """For each gap, a number for the calls on its two sides."""
    place = np.zeros(len(symbols), np.int64)
    for shift in range(before, -after, -1):
        place *= base
        place += np.roll(symbols, shift)
    return place


def _habitual(place: Ints, long: Ints, lengths: Ints) -> Ints:
    """For each long gap, a short one of those in its place; 0 if that place seldom has one."""
    places, which, times_long = np.unique(place[long], return_inverse=True, return_counts=True)
    place.sort()
    times = np.searchsorted(place, places, "right") - np.searchsorted(place, places)
    firsts = np.cumsum(times_long) - times_long
    short = lengths[np.lexsort((lengths, which))][firsts + times_long // 4]
    return (short * ((times_long >= _HABIT * times) & (times > 1)))[which]


def usual_gap(gap: Ints) -> float:
    return max(float(np.median(gap[:: len(gap) // _GAPS_EXAMINED + 1])), 1)


def _by_length_of_run(kind: NDArray[np.int8], gap: Ints) -> tuple[Symbols, Bools]:
    """Where names tell nothing, a symbol is so many calls of one kind in a row, or any number
    after a long gap."""
    after_gap = gap > _LONG_IN_GAPS * usual_gap(gap)
    after_gap[0] = True
    opens_run = starts_of_runs(kind) | after_gap | (kind == CallKind.GRAPH)
    firsts = np.flatnonzero(opens_run)
    length = np.diff(firsts, append=len(kind))
    told = np.where(after_gap[firsts], 0, length.clip(max=_LONGEST_TOLD_APART))
    told[kind[firsts] == CallKind.GRAPH] = 1
    of_run = _FIRST_RUN + told * len(CallKind) + kind[firsts]
    return np.repeat(of_run.astype(np.uint16), length), opens_run
