"""What one rank's GPU ran in a step: by operator, by collective, and as bars on a time line."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from gpuprobe.analysis.layers import label_kernels
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.budget import Gaps, idle_gaps
from gpuprobe.analysis.steps.collectives import RankCollectives
from gpuprobe.analysis.steps.identities import kind_name, message_bytes
from gpuprobe.analysis.summary.communication import collective_noun
from gpuprobe.analysis.summary.headlines import HEADLINES
from gpuprobe.analysis.tracks.track import Lanes
from gpuprobe.model.kernels.names import short_name
from gpuprobe.model.operators import Operator
from gpuprobe.model.trace import OperationKind
from gpuprobe.util.columns import UNKNOWN, Bools, Columns, Ints, at, group_rows, starts_of_runs

# What a bar shows. The page's script has the same list.
PARTS = ("compute", "transfer", "waiting", "unsplit", "not_visible", "launches", "gpu_gaps", "host")
_COMPUTE, _TRANSFER, _WAITING, _UNSPLIT, _HIDDEN, _LAUNCHES, _GPU_GAPS, _HOST = range(len(PARTS))
# In the order in which they lie in a gap.
_IDLE = {
    _HIDDEN: ("unknown_ns",),
    _GPU_GAPS: HEADLINES["gpu_gaps"],
    _HOST: HEADLINES["host"],
    _LAUNCHES: HEADLINES["launches"],
}
_IDLE_LANE, _LAST_LANE = -1, 2
_SHORTEST_GAP = 0.005  # of the step
_MOST_ROWS, _MOST_NAMES, _LONGEST_NAME = 30, 3_000, 100
_UNNAMED = {
    OperationKind.KERNEL: "kernel with no name",
    OperationKind.MEMORY: "copy or set",
    OperationKind.OPAQUE_GRAPH: "graph with hidden kernels",
}


class Names:
    """Each text once for the whole page, and no more than a bounded number of them."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def __call__(self, text: str) -> int:
        text = text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"
        if len(self.numbers) >= _MOST_NAMES and text not in self.numbers:
            text = "names left out of this page"
        return self.numbers.setdefault(text, len(self.numbers))


class Compute(msgspec.Struct, array_like=True):
    name: int
    count: int
    ns: int


class Collectives(msgspec.Struct):
    """Those of one kind and size. Waiting and transfer are null unless all were split."""

    name: int
    bytes: int | None
    count: int
    ns: int
    transfer_ns: int | None
    wait_ns: int | None


@dataclass(frozen=True)
class _Bars(Columns):
    start: Ints
    ns: Ints
    part: Ints
    lane: Ints
    name: Ints
    operator: Ints  # as a name
    layer: Ints
    count: Ints  # above 1 where short kernels were joined


class StepWork(msgspec.Struct):
    by_operator: bool  # or else by kernel
    operators_are_inferred: bool
    compute: list[Compute]  # the slowest first
    compute_is_whole: bool  # what it does not list did not run
    collectives: list[Collectives] | None  # null if kernels are hidden
    longest_wait: tuple[int, int] | None  # the collective's place in the step, and the time
    bars: dict[str, Ints]  # by column; `start` counts from the one before


class RankWork:
    """Of some rows of a rank's steps, which are timed."""

    def __init__(self, rank: Rank, rows: Bools, matched: RankCollectives, names: Names) -> None:
        self._matched = matched
        self._rank, self._names, self._labels = rank, names, label_kernels(rank, rows)
        wanted = np.zeros(len(rank.markers), bool)
        wanted[rank.places[rows]] = True
        self._operations = np.flatnonzero(at(wanted, rank.work.step_of_operation, False))
        self._transfer = rank.transfer_of(self._operations)
        every = idle_gaps(rank.markers, rank.work, rank.bounds)
        self._gaps = Gaps.concatenate([Gaps.of(), *(b.take(wanted[b.step]) for b in every)])
        self._numbers: dict[tuple[int, int], int] = {}

    def of_step(self, place: int, origin: int, most_bars: int) -> StepWork:
        rank, work, labels = self._rank, self._rank.work, self._labels
        is_own = work.step_of_operation[self._operations] == place
        rows, transfer = self._operations[is_own], self._transfer[is_own]
        ran = work.operations.take(rows)
        ns, name = ran.end - ran.start, self._names_of(ran.kind, ran.name)
        communicates = work.collective[rows] > 0
        computes = ~communicates & (ran.kind != OperationKind.MEMORY)
        operator, layer = np.full((2, len(rows)), UNKNOWN)
        by_operator = bool(labels and labels.layers[place])
        if labels and by_operator:
            codes = 2 * labels.operator[rows].astype(np.int64) + labels.is_draft[rows]
            operator[computes] = self._operator_names(codes[computes])
            layer = labels.layer[rows].astype(np.int64)
            layer[(layer != UNKNOWN) & ~labels.is_draft[rows]] += labels.first_layer

        part = np.select(
            [transfer != UNKNOWN, communicates, ran.kind == OperationKind.OPAQUE_GRAPH],
            [_TRANSFER, _UNSPLIT, _HIDDEN],
            _COMPUTE,
        )
        wait = np.where(transfer == UNKNOWN, 0, ns - transfer)
        lane = Lanes().place(ran.start, ran.end).clip(max=_LAST_LANE) if len(rows) else rows
        one = np.ones(len(rows), np.int64)
        busy = _Bars(ran.start + wait, ns - wait, part, lane, name, operator, layer, one)
        waiting = replace(busy, start=ran.start, ns=wait, part=one * _WAITING).take(wait > 0)
        bars = _Bars.concatenate([waiting, busy, *self._idle(place)])
        bars = _at_most(bars.sorted_by(bars.start), most_bars)
        collectives = self._collectives(rows[communicates], transfer[communicates])
        compute = self._compute((operator if by_operator else name)[computes], ns[computes])
        return StepWork(
            by_operator=by_operator,
            operators_are_inferred=bool(labels and not labels.is_marked[rows[computes]].all()),
            compute=compute,
            compute_is_whole=bool(rank.identified[place]) and len(compute) <= _MOST_ROWS,
            collectives=collectives if rank.identified[place] else None,
            longest_wait=self._longest_wait(place),
            bars=vars(bars) | {"start": np.diff(bars.start, prepend=origin)},
        )

    def _longest_wait(self, place: int) -> tuple[int, int] | None:
        rows = self._matched.rows_of(np.array([place]))
        transfer = self._matched.transfer[rows]
        waits = np.where(transfer == UNKNOWN, 0, self._matched.duration[rows] - transfer)
        return (int(waits.argmax()), int(waits.max())) if waits.any() else None

    def _names_of(self, kinds: Ints, names: Ints) -> Ints:
        keys = list(zip(kinds.tolist(), names.tolist(), strict=True))
        for kind, name in dict.fromkeys(keys).keys() - self._numbers.keys():
            text = "" if name == UNKNOWN else self._rank.process.names[name]
            text = short_name(text) if text and kind == OperationKind.KERNEL else text
            self._numbers[kind, name] = self._names(text or _UNNAMED[kind])
        return np.array([self._numbers[key] for key in keys], np.int64)

    def _operator_names(self, codes: Ints) -> Ints:
        found, place = np.unique(codes, return_inverse=True)
        texts = (f"{'draft ' * (code % 2)}{Operator(code // 2).label}" for code in found.tolist())
        return np.array(list(map(self._names, texts)), np.int64)[place]

    def _idle(self, place: int) -> Iterator[_Bars]:
        gaps, bounds = self._gaps, self._rank.bounds
        shortest = _SHORTEST_GAP * (bounds.end[place] - bounds.begin[place])
        gaps = gaps.take((gaps.step == place) & (gaps.end - gaps.start >= shortest))
        after = self._rank.work.operations.take(gaps.next_operation)
        start, name = gaps.start, self._names_of(after.kind, after.name)
        for part, columns in _IDLE.items():
            ns = np.add.reduce([gaps.parts[column] for column in columns], dtype=np.int64)
            bars = _Bars.of(len(ns), start=start, ns=ns, part=part, name=name, count=1)
            yield replace(bars, lane=np.full(len(ns), _IDLE_LANE)).take(ns > 0)
            start = start + ns

    def _compute(self, name: Ints, ns: Ints) -> list[Compute]:
        names, place, counts = np.unique(name, return_inverse=True, return_counts=True)
        times = np.bincount(place, ns).astype(np.int64)
        order = np.argsort(-times, kind="stable")
        rows = [Compute(*(int(c[row]) for c in (names, counts, times))) for row in order]
        if len(rest := order[_MOST_ROWS:]):
            others = self._names("all smaller kernels")
            rows[_MOST_ROWS:] = [Compute(others, int(counts[rest].sum()), int(times[rest].sum()))]
        return rows

    def _collectives(self, rows: Ints, transferred: Ints) -> list[Collectives]:
        work = self._rank.work
        size = message_bytes(work, rows)
        if len(np.unique(size)) > _MOST_ROWS // 2:
            size = np.full(len(rows), UNKNOWN)
        order, parts = group_rows((size + 1) << 8 | work.collective[rows].astype(np.int64))
        found = []
        for key, part in parts.items():
            places = part if order is None else order[part]
            own, transfers = rows[places], transferred[places]
            ns = int((work.operations.end[own] - work.operations.start[own]).sum())
            transfer = None if (transfers == UNKNOWN).any() else int(transfers.sum())
            found.append(
                Collectives(
                    name=self._names(collective_noun(kind_name(key & 255))),
                    bytes=(key >> 8) - 1 if key >> 8 else None,
                    count=int(work.begins_collective[own].sum()),
                    ns=ns,
                    transfer_ns=transfer,
                    wait_ns=None if transfer is None else ns - transfer,
                )
            )
        return sorted(found, key=lambda row: -row.ns)


def _at_most(bars: _Bars, most: int) -> _Bars:
    """Joins the short bars of each stretch of time into one for each part, laid end to end.

    No time is lost, and a long kernel or wait keeps its own bar.
    """
    if len(bars) <= most:
        return bars
    fewer, width = bars, int((bars.start + bars.ns).max() - bars.start[0]) // most + 1
    while len(fewer) > most:
        is_short = bars.ns < width
        short = bars.take(is_short)
        stretch = (short.start - bars.start[0]) // width
        keys = (stretch * 2 + (short.lane == _IDLE_LANE)) * len(PARTS) + short.part
        _, firsts, place, counts = np.unique(keys, True, True, True)
        joined, ns = short.take(firsts), np.bincount(place, short.ns).astype(np.int64)
        before = np.cumsum(ns) - ns
        opens = np.flatnonzero(starts_of_runs(stretch[firsts]))
        sizes = np.diff(opens, append=len(firsts))
        began = short.start[starts_of_runs(stretch)]
        start = np.repeat(began - before[opens], sizes) + before
        labels = {
            column: np.where(counts > 1, UNKNOWN, getattr(joined, column))
            for column in ("name", "operator", "layer")
        }
        lane = joined.lane.clip(max=0)
        joined = replace(joined, start=start, ns=ns, count=counts, lane=lane, **labels)
        fewer = _Bars.concatenate([joined, bars.take(~is_short)])
        fewer, width = fewer.sorted_by(fewer.start), width * 2
    return fewer
