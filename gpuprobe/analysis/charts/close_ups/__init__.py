"""Single steps as the page opens them, on each rank. Their number and size are bounded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from gpuprobe.analysis.charts.close_ups.notable import Notable, notable_steps, timed_steps
from gpuprobe.analysis.charts.close_ups.work import Names, RankWork, StepWork
from gpuprobe.analysis.charts.stacks import PartTime, part_times
from gpuprobe.analysis.charts.timeline import Timeline
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.stalls import Stall, find_stalls
from gpuprobe.analysis.report import Report
from gpuprobe.analysis.step_detail.same_step import matching_row
from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.collectives import RankCollectives
from gpuprobe.analysis.summary.headlines import HEADLINES
from gpuprobe.util.columns import UNKNOWN, sum_by

# Over all steps and ranks. A bar takes up to about ten bytes of the page.
_MOST_BARS = 140_000
_FEWEST_BARS = 60  # of one step on one rank
_TABLES_AS_BARS = 60
_MOST_STEPS, _MOST_RANKS, _MOST_PAUSES = 100, 32, 3
_MOST_READ_AGAIN, _BARS_READ_AGAIN = 4, 12_000
_COMMUNICATION = HEADLINES["communication"]
_FIELDS = (
    *("rank", "index", "kind", "path", "draft_path", "reason", "time", "traced", "edge"),
    *("requests", "tokens", "padded_tokens", "graph_launches", "kernel_launches"),
    *("duration_ns", "wall_ns", "allreduces", "allreduce_bytes", "allreduce_ns"),
)


class NearPause(msgspec.Struct):
    kind: str
    name: str | None
    duration_ns: int
    when: Literal["before", "in", "after"]  # the step


class OnRank(msgspec.Struct):
    row: dict[str, Any]
    pauses: list[NearPause]
    # These are null unless it is timed.
    parts: dict[str, PartTime] | None = None
    work: StepWork | None = None
    has_own_clock: bool = False  # its bars count from its own beginning


class CloseUps(msgspec.Struct):
    notable: list[Notable]  # those of them that are in `steps`
    steps: list[list[OnRank]]
    names: list[str]
    most_ranks: int  # of one step


@dataclass(frozen=True)
class _Member:
    rank: Rank
    row: int

    @property
    def place(self) -> int:
        return int(self.rank.places[self.row])

    @property
    def index(self) -> int:
        return int(self.rank.steps["index"][self.row])

    @property
    def is_timed(self) -> bool:
        return bool(self.rank.steps["wall_ns"][self.row] != UNKNOWN)


Step = list[_Member]  # the one that it was asked for on is the first
Matched = Mapping[int, RankCollectives]


class _Kept(NamedTuple):
    step: Step
    role: str  # the first that asked for it
    size: int  # in bars


def build_close_ups(case: Case, report: Report, timeline: Timeline, matched: Matched) -> CloseUps:
    analysis, notable = case.analysis, notable_steps(case, report, timeline)
    kept = _keep(analysis, notable, timed_steps(case, _MOST_STEPS), matched)
    partial = [s for s, role, _ in kept if role != "linked" and _was_read_in_part(s, analysis)]
    names, read, described = Names(), [], list[list[OnRank]]()
    for (step, _, _), bars in zip(kept, _bars_for_each(kept), strict=True):
        is_partial = any(step is other for other in partial[:_MOST_READ_AGAIN])
        if is_partial and (again := _read_again(analysis, step)):
            described += _describe([(again[0], _BARS_READ_AGAIN)], again[1], names, case)
        else:
            read.append((step, bars))
    described += _describe(read, matched, names, case)
    held = {(own.row["rank"], own.row["index"]) for step in described for own in step}
    notable = [step for step in notable if (step.rank, step.index) in held]
    return CloseUps(notable, described, list(names.numbers), _MOST_RANKS)


def _keep(
    analysis: Analysis, notable: Sequence[Notable], others: Iterable[Notable], matched: Matched
) -> list[_Kept]:
    """All the notable steps, and then as many of the others as fit whole."""
    bars = {
        rank.number: sum_by(rank.work.step_of_operation, len(rank.markers))
        + matched[rank.number].count  # for their waits
        for rank in analysis.ranks
    }
    kept: list[_Kept] = []
    held: set[tuple[int, int]] = set()
    met: set[tuple[int, int]] = set()  # with the ranks that there was no room for
    room = _MOST_BARS
    for place, wanted in enumerate([*notable, *others]):
        is_there = (wanted.rank, wanted.index) in (held if place < len(notable) else met)
        if is_there or not (whole := _find(analysis, wanted, matched)):
            continue
        step = whole[:_MOST_RANKS]
        size = sum(int(bars[one.rank.number][one.place]) + _TABLES_AS_BARS for one in step)
        if place >= len(notable) and (size > room or len(kept) >= _MOST_STEPS):
            break
        held |= {(one.rank.number, one.index) for one in step}
        met |= {(one.rank.number, one.index) for one in whole}
        kept.append(_Kept(step, wanted.role, size))
        room -= size
    return kept


def _bars_for_each(kept: Sequence[_Kept]) -> Iterator[int]:
    """If not all fit, the median and the slowest step come first, and the others share alike."""
    room, needed = _MOST_BARS, sum(one.size for one in kept)
    for place, (_, role, size) in enumerate(kept):
        sharing = 3 if role.startswith(("only", "median", "slowest")) else len(kept) - place
        allowed = _MOST_BARS if needed <= room else room // sharing
        yield allowed
        room, needed = room - min(size, allowed), needed - size


def _find(analysis: Analysis, wanted: Notable, matched: Matched) -> Step:
    """Empty if the step has no row of its own. A rank that waited little may be the cause."""
    chosen = {rank.number for rank in analysis.ranks}
    ranks = {rank.number: rank for rank in analysis.all_ranks if rank.number in chosen}
    if (reference := ranks.pop(wanted.rank, None)) is None:
        return []
    if not len(rows := np.flatnonzero(reference.steps["index"] == wanted.index)):
        return []
    own, others = _Member(reference, int(rows[0])), []
    for rank in ranks.values():
        if (row := matching_row(reference, own.place, rank, matched)[1]) is not None:
            others.append(_Member(rank, row))
    if len(others) >= _MOST_RANKS:
        others.sort(key=lambda one: sum(one.rank.steps[name][one.row] for name in _COMMUNICATION))
    return [own, *others]


def _was_read_in_part(step: Step, analysis: Analysis) -> bool:
    """A long recording's summary reads a sample of its windows, and other steps on each rank."""
    process, traced = step[0].rank.process, step[0].rank.steps["traced"][step[0].row]
    peers = sum(rank.process.group == process.group for rank in analysis.ranks)
    is_lacking = (traced == 1 and not step[0].is_timed) or len(step) < min(peers, _MOST_RANKS)
    return bool(process.folded and process.folded.is_sample and is_lacking)


def _read_again(analysis: Analysis, step: Step) -> tuple[Step, Matched] | None:
    wanted = Notable("linked", step[0].rank.number, step[0].index)
    if not (own := analysis.read_step(wanted.index) if analysis.read_step else None):
        return None
    matched = own.match_collectives()
    found = _find(own, wanted, matched)[:_MOST_RANKS]
    return (found, matched) if len(found) >= len(step) else None


def _describe(
    steps: Sequence[tuple[Step, int]], matched: Matched, names: Names, case: Case
) -> list[list[OnRank]]:
    """Each step comes with its most bars. Ranks take turns, since their operators take memory."""
    by_rank: dict[int, list[tuple[int, _Member]]] = defaultdict(list)
    for number, (step, _) in enumerate(steps):
        for one in step:
            by_rank[one.rank.number].append((number, one))
    described: list[list[OnRank]] = [[] for _ in steps]
    for _, members in sorted(by_rank.items()):
        rank = members[0][1].rank
        wanted = np.isin(np.arange(len(rank.places)), [one.row for _, one in members])
        rows = {row["index"]: row for row in rank.take(wanted).rows()}
        timed = wanted & (rank.steps["wall_ns"] != UNKNOWN)
        work = RankWork(rank, timed, matched[rank.number], names) if timed.any() else None
        stalls = [stall for stall in find_stalls(rank, case.engine.ready_ns) if not stall.idle]
        for number, one in members:
            own = OnRank({name: rows[one.index][name] for name in _FIELDS}, _near(one, stalls))
            if work and one.is_timed:
                step, bars = steps[number]
                peers = _on_the_same_clock(step, one)
                origin = min(int(peer.rank.bounds.begin[peer.place]) for peer in peers)
                own.parts = part_times(rank, np.array([one.row]))
                own.work = work.of_step(one.place, origin, max(bars // len(step), _FEWEST_BARS))
                first = next(other for other in step if other.is_timed)
                own.has_own_clock = not any(peer is first for peer in peers)
            described[number].append(own)
    return described


def _near(one: _Member, stalls: Sequence[Stall]) -> list[NearPause]:
    """The longest. A finding names the step before a gap, but a timed step holds that gap."""
    found = []
    for stall in stalls:
        pause = stall.pause.kind, stall.pause.name, stall.pause.duration_ns
        if stall.step == one.index:
            found.append(NearPause(*pause, "in" if stall.inside else "after"))
        elif stall.step == one.index - 1 and one.is_timed and not stall.inside:
            found.append(NearPause(*pause, "before"))
    return sorted(found, key=lambda pause: -pause.duration_ns)[:_MOST_PAUSES]


def _on_the_same_clock(step: Step, one: _Member) -> Step:
    """Two files of one host may each count from their own start, so the steps must overlap too."""

    def shares(one: _Member, other: _Member) -> bool:
        mine, theirs = one.rank.bounds, other.rank.bounds
        return one.rank.process.host == other.rank.process.host and bool(
            mine.begin[one.place] <= theirs.end[other.place]
            and theirs.begin[other.place] <= mine.end[one.place]
        )

    timed = [other for other in step if other.is_timed]
    leader = next(other for other in timed if shares(one, other))
    return [other for other in timed if other is one or shares(leader, other)]
