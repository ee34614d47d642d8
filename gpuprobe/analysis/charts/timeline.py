"""The path, batch and time of every step, by its index on its rank."""

from collections.abc import Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.charts.buckets import Buckets, around_largest, choose_edges, rounded
from gpuprobe.analysis.charts.clock import Clock
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import spread_of
from gpuprobe.model.engine import Engine
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import Histogram
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, pick, uncovered

# Over all ranks. A number takes up to about three bytes of the page.
_MOST_NUMBERS = 1_200_000
_NUMBERS_BESIDE_LANES = 15
_SLOWEST_LISTED = 3
_DRAFT = "draft"
_KINDS = ("decode", _DRAFT, "unknown", "mixed", "prefill", "dummy", "empty")
_PATHS = ("full", "graph", "piecewise", "partial", "eager", "unknown", "empty")

LaneKey = tuple[str, str]


class Lane(msgspec.Struct):
    """The steps of one kind that took one path. A draft model's paths have lanes of their own."""

    kind: str
    path: str
    judged: bool  # whether it should replay: prefill need not
    ranks: list[int]
    steps: int  # on `rank`, which has the most
    rank: int
    first_index: int
    last_index: int
    latest_index: int  # on any rank
    reason: str | None  # that the engine gave for the first


class Measures(msgspec.Struct):
    """For each bucket."""

    least_batch: Ints
    most_batch: Ints
    with_time: Ints  # steps whose time is known
    mean_ns: Ints
    slowest_ns: Ints
    slowest_index: Ints


class RankLine(msgspec.Struct):
    rank: int
    # Of each bucket's first step: the clock's seconds, or else ms since the rank's first step.
    time: Ints
    kept_from: int | None  # A recording has dropped most single steps before this index.
    steps: Ints
    lane_steps: list[Ints]  # for each lane, and then each bucket
    lane_first: list[Ints]  # counted from the bucket's edge
    main: Measures
    other: Measures


class SlowStep(msgspec.Struct):
    rank: int
    index: int
    kind: str
    path: str
    ns: int
    times_median: float | None  # of its rank's main steps
    timed: bool


class Timeline(msgspec.Struct):
    edges: Ints  # of the buckets, as indexes
    lanes: list[Lane]
    lines: list[RankLine]
    main_is_decode: bool  # or else all steps are main ones
    batch_unit: str | None
    largest_captured: int | None  # in the same unit
    slowest: list[SlowStep]
    is_folded: bool  # not every step was read singly


def timeline(ranks: Sequence[Rank], engine: Engine, clock: Clock | None) -> Timeline | None:
    ranks = [rank.counted for rank in ranks if rank.step_count]
    if not ranks:
        return None
    decodes = any((r.not_empty & (r.steps["kind"] == StepKind.DECODE)).any() for r in ranks)
    known = (u for u in ("tokens", "requests") if any((r.steps[u] > 0).any() for r in ranks))
    unit = next(known, None)
    series = [_Series(rank, decodes, unit or "requests") for rank in ranks]
    keys = sorted(
        {key for one in series for key in one.lanes},
        key=lambda key: (_KINDS.index(key[0]), _PATHS.index(key[1])),
    )
    edges = _edges(series, keys)
    largest = max(engine.advice.decode_sizes, default=None)
    if largest and unit != "tokens":
        largest = largest // (engine.tokens_per_request or 1)
    return Timeline(
        edges=edges,
        lanes=[_lane(key, series) for key in keys],
        lines=[one.line(keys, edges, clock) for one in series],
        main_is_decode=decodes,
        batch_unit=unit,
        largest_captured=largest,
        slowest=_slowest(series),
        is_folded=any(rank.process.folded for rank in ranks),
    )


class _Series:
    def __init__(self, rank: Rank, decodes: bool, unit: str) -> None:
        self.rank, self.index = rank, rank.steps["index"]
        self.batch, self.ns = (
            rank.steps[unit.replace("tokens", "most_tokens")],
            rank.steps["step_ns"],
        )
        self.count, self.weight = rank.steps["count"], rank.steps["count_with_time"]
        self.main = rank.not_empty & ((rank.steps["kind"] == StepKind.DECODE) | (not decodes))
        self.other = rank.not_empty & ~self.main
        self.lanes: dict[LaneKey, Ints] = {}  # their rows
        codes = rank.steps["kind"].astype(np.int16) * len(StepPath) + rank.steps["path"]
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            kind, path = divmod(code, len(StepPath))
            self.lanes[StepKind(kind).label, StepPath(path).label] = np.flatnonzero(codes == code)
        for drafted in StepPath:
            if len(rows := np.flatnonzero(self.main & (rank.steps["draft_path"] == drafted))):
                self.lanes[_DRAFT, drafted.label] = rows

    def indexes(self, key: LaneKey) -> Ints:
        return self.index[self.lanes.get(key, slice(0))]

    def with_time(self, group: Bools) -> Ints:
        return np.flatnonzero(group & (self.ns != UNKNOWN))

    def line(self, keys: Sequence[LaneKey], edges: Ints, clock: Clock | None) -> RankLine:
        counts, firsts = [], []
        for key in keys:
            lane = Buckets(indexes := self.indexes(key), edges)
            counts.append(lane.total(self.count[self.lanes.get(key, slice(0))]))
            firsts.append(np.where(lane.count, lane.first(indexes) - edges[:-1], UNKNOWN))
        every, starts = Buckets(self.index, edges), self.rank.steps["start"]
        if clock:
            time = clock.seconds(every.first(self.rank.steps["time"]))
        else:
            first = self.rank.markers.start.min(initial=starts.min(), where=self.rank.finished)
            time = every.first((starts - first) // 10**6)
        recording, steps = self.rank.process.recording, every.total(self.count)
        kept_from = recording.single_steps_from_index if recording else None
        measures = (self._measures(group, edges) for group in (self.main, self.other))
        return RankLine(self.rank.number, time, kept_from, steps, counts, firsts, *measures)

    def _measures(self, group: Bools, edges: Ints) -> Measures:
        sized, rows = np.flatnonzero(group & (self.batch != UNKNOWN)), self.with_time(group)
        batch, ns, index = self.batch[sized], self.ns[rows], self.index[rows]
        batches, times = Buckets(self.index[sized], edges), Buckets(index, edges)
        # A folded row has only a mean. Above all single steps, it shows a slower one unread.
        singles = np.where(self.rank.is_single[rows], ns, UNKNOWN)
        is_read = (slowest := times.most(singles)) == times.most(ns)
        return Measures(
            least_batch=batches.least(batch),
            most_batch=batches.most(batch),
            with_time=times.total(self.weight[rows]),
            mean_ns=rounded(times.mean(ns, self.weight[rows])),
            slowest_ns=np.where(is_read, rounded(slowest), UNKNOWN),
            slowest_index=np.where(is_read, times.label_of_most(singles, index), UNKNOWN),
        )


def _edges(series: Sequence[_Series], keys: Sequence[LaneKey]) -> Ints:
    """The slowest steps stand alone, and so does each stretch of the lanes that have fewest."""
    most = _MOST_NUMBERS // (len(series) * (_NUMBERS_BESIDE_LANES + 2 * len(keys)))
    slowest = [
        around_largest(one.index[rows], one.ns[rows], most // (40 * len(series)))
        for one in series
        for rows in map(one.with_time, (one.main, one.other))
    ]
    stretches = sorted((_ends_of_runs(one.indexes(key)) for one in series for key in keys), key=len)
    first = min(int(one.index[0]) for one in series)
    end = max(int(one.rank.steps["last_index"].max()) for one in series) + 1
    if not (folded := next(filter(None, (one.rank.process.folded for one in series)), None)):
        return choose_edges(first, end, most, [*slowest, *stretches])
    # A slice is one bucket, since nothing says where in it its steps lie.
    edges = [[first, end], *([steps.start, steps.stop] for steps in folded.steps)]
    between = uncovered(range(first, end), [(steps.start, steps.stop) for steps in folded.steps])
    room = most // max(len(between), 1)
    edges += (choose_edges(steps.start, steps.stop, room, []).tolist() for steps in between)
    return np.unique(np.concatenate(edges).clip(first, end))


def _ends_of_runs(indexes: Ints) -> Ints:
    breaks = np.flatnonzero(np.diff(indexes) > 1)
    return np.concatenate([indexes[:1], indexes[breaks + 1], indexes[breaks] + 1, indexes[-1:] + 1])


def _lane(key: LaneKey, series: Sequence[_Series]) -> Lane:
    holders = [one for one in series if key in one.lanes]
    one = max(holders, key=lambda one: int(one.count[one.lanes[key]].sum()))
    rows, (kind, path) = one.lanes[key], key
    reason = int(one.rank.steps["reason"][rows[0]])
    return Lane(
        kind=kind,
        path=path,
        judged=kind in ("decode", _DRAFT, "unknown"),
        ranks=[holder.rank.number for holder in holders],
        steps=int(one.count[rows].sum()),
        rank=one.rank.number,
        first_index=int(one.index[rows[0]]),
        last_index=int(one.rank.steps["last_index"][rows].max()),
        latest_index=max(int(o.rank.steps["last_index"][o.lanes[key]].max()) for o in holders),
        reason=None if reason == UNKNOWN or kind == _DRAFT else one.rank.process.names[reason],
    )


def _slowest(series: Sequence[_Series]) -> list[SlowStep]:
    """Of the main steps. An index is listed once, on the rank where it took longest."""
    found = []
    for one in series:
        rows, steps = one.with_time(one.main), one.rank.steps
        usual = spread_of([Histogram(one.ns[rows], pick(one.count, rows))])
        if usual is None or len(rows := rows[one.rank.is_single[rows]]) <= _SLOWEST_LISTED:
            continue
        median = usual.median
        for row in rows[np.argpartition(one.ns[rows], -_SLOWEST_LISTED)[-_SLOWEST_LISTED:]]:
            ns = int(one.ns[row])
            found.append(
                SlowStep(
                    rank=one.rank.number,
                    index=int(one.index[row]),
                    kind=StepKind(steps["kind"][row]).label,
                    path=StepPath(steps["path"][row]).label,
                    ns=ns,
                    times_median=ns / median if median else None,
                    timed=bool(steps["wall_ns"][row] != UNKNOWN),
                )
            )
    by_index: dict[int, SlowStep] = {}
    for step in sorted(found, key=lambda step: -step.ns):
        by_index.setdefault(step.index, step)
    return list(by_index.values())[:_SLOWEST_LISTED]
