"""The parts of a step's time: for each timed step, and for each rank's median step."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.charts.buckets import Buckets, around_largest, choose_edges, rounded
from gpuprobe.analysis.charts.clock import Clock
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.compute import Part
from gpuprobe.analysis.summary.headlines import HEADLINES, NEED_CALLS, may_hold_more
from gpuprobe.analysis.summary.selection import KindSteps
from gpuprobe.util.columns import UNKNOWN, Bools, Ints

# The headlines, with communication in its three columns: the headline and columns of each part.
PARTS = {
    "compute": ("compute", HEADLINES["compute"]),
    "transfer": ("communication", ("comm_transfer_ns",)),
    "waiting": ("communication", ("comm_wait_ns",)),
    "unsplit": ("communication", ("comm_unsplit_ns",)),
    **{name: (name, HEADLINES[name]) for name in ("launches", "gpu_gaps", "host", "not_visible")},
}
_MOST_NUMBERS = 700_000
_NUMBERS_PER_BUCKET = 17


class Stack(msgspec.Struct):
    """One rank's timed steps of one kind, in order. The arrays have an entry for each bucket."""

    rank: int
    kind: str
    edges: Ints  # of the buckets, counted in timed steps
    first_index: Ints
    last_index: Ints
    clock_s: Ints | None  # of its first step, in a long run
    mean_ns: dict[str, Ints]  # by part
    lower_bound: dict[str, Ints]  # 1 where more of the part may lie in another; absent if nowhere
    at_edge: Ints
    slowest_ns: Ints
    slowest_index: Ints


class PartTime(msgspec.Struct):
    ns: float | None
    lower_bound: bool


class RankStack(msgspec.Struct):
    """Medians over the steps that the report's times rest on."""

    rank: int
    steps: int
    wall_ns: float
    parts: dict[str, PartTime]


def step_stacks(
    kinds: Mapping[str, KindSteps], main_kind: str | None, clock: Clock | None
) -> list[Stack]:
    timed = [
        (rank, label, rows)
        for label, kind in sorted(kinds.items(), key=lambda item: item[0] != main_kind)
        for rank, mask in kind.every.parts
        if label != "empty"
        and len(rows := np.flatnonzero(mask & (rank.steps["wall_ns"] != UNKNOWN)))
    ]
    # What the short series do not need goes to the long ones.
    stacks: dict[int, Stack] = {}
    room = _MOST_NUMBERS // _NUMBERS_PER_BUCKET
    for place in sorted(range(len(timed)), key=lambda place: len(timed[place][2])):
        stacks[place] = _stack(*timed[place], clock, most=room // (len(timed) - len(stacks)))
        room -= len(stacks[place].edges)
    return [stacks[place] for place in sorted(stacks)]


def rank_stacks(parts: Sequence[Part]) -> list[RankStack]:
    stacks = []
    for rank, mask in parts:
        rows = np.flatnonzero(mask)
        wall = float(np.median(rank.steps["wall_ns"][rows]))
        stacks.append(RankStack(rank.number, len(rows), wall, part_times(rank, rows)))
    return stacks


def part_times(rank: Rank, rows: Ints) -> dict[str, PartTime]:
    """Medians over these steps."""
    times = {}
    for name, bounded in _bounded(rank, rows).items():
        median, is_bound = float(np.median(_time_in(name, rank, rows))), bool(bounded.any())
        times[name] = PartTime(None if is_bound and not median else median, is_bound)
    return times


def _time_in(part: str, rank: Rank, rows: Ints) -> Ints:
    return np.sum([rank.steps[column][rows] for column in PARTS[part][1]], axis=0, dtype=np.int64)


def _bounded(rank: Rank, rows: Ints) -> dict[str, Bools]:
    """For each part, the steps in which a zero would be no finding."""
    doubts = may_hold_more(
        {name: rank.steps[name][rows] for name in ("collectives", "maybe_comm_ns", "edge")}
    )
    lacks_calls = rank.steps["kernel_launches"][rows] == UNKNOWN
    bounded = {
        name: doubts[headline] | lacks_calls & (headline in NEED_CALLS)
        for name, (headline, _) in PARTS.items()
    }
    unsplit = rank.steps["comm_unsplit_ns"][rows] > 0
    return bounded | {name: bounded[name] | unsplit for name in ("transfer", "waiting")}


def _stack(rank: Rank, kind: str, rows: Ints, clock: Clock | None, most: int) -> Stack:
    order, index, wall = (
        np.arange(len(rows)),
        rank.steps["index"][rows],
        rank.steps["wall_ns"][rows],
    )
    edges = choose_edges(0, len(rows), most, [around_largest(order, wall, most // 20)])
    buckets = Buckets(order, edges)
    return Stack(
        rank=rank.number,
        kind=kind,
        edges=edges,
        first_index=buckets.least(index),
        last_index=buckets.most(index),
        clock_s=clock.seconds(buckets.first(rank.steps["time"][rows])) if clock else None,
        mean_ns={name: rounded(buckets.mean(_time_in(name, rank, rows))) for name in PARTS},
        lower_bound={
            name: buckets.most(steps.astype(np.int8))
            for name, steps in _bounded(rank, rows).items()
            if steps.any()
        },
        at_edge=buckets.most(rank.steps["edge"][rows]),
        slowest_ns=rounded(buckets.most(wall)),
        slowest_index=buckets.label_of_most(wall, index),
    )
