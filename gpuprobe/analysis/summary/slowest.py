"""The steps that took longest. One that the ranks of a group share counts once."""

from collections.abc import Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.times import time_of_row
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.util.columns import LATEST, UNKNOWN, Ints


class SlowStep(msgspec.Struct):
    rank: int
    index: int
    time: str | None
    duration_ns: int
    traced: bool | None


def slowest_step(steps: Selection) -> SlowStep | None:
    worst = [
        (rank, int(np.where(mask, rank.steps["duration_ns"], UNKNOWN).argmax()))
        for rank, mask in steps.parts
        if (rank.steps["duration_ns"][mask] != UNKNOWN).any()
    ]
    if not worst:
        return None
    rank, row = max(worst, key=lambda found: int(found[0].steps["duration_ns"][found[1]]))
    index, duration, traced = (int(rank.steps[n][row]) for n in ("index", "duration_ns", "traced"))
    is_traced = None if traced == UNKNOWN else bool(traced)
    return SlowStep(rank.number, index, time_of_row(rank, row), duration, is_traced)


def keep_slowest(ranks: Sequence[Rank], count: int) -> list[Rank]:
    """Each step stays on the rank where it took longest."""
    candidates = []
    for place, rank in enumerate(ranks):
        duration = rank.steps["duration_ns"]
        rows = np.flatnonzero(rank.not_empty & (duration != UNKNOWN))
        rows = rows[np.argsort(-duration[rows], kind="stable")[:count]]
        found = zip(duration[rows].tolist(), rows.tolist(), _names(rank, rows, ranks), strict=True)
        candidates += [(ns, place, row, name) for ns, row, name in found]
    seen: set[tuple[object, ...]] = set()
    kept = [np.zeros(len(rank.places), bool) for rank in ranks]
    for _, place, row, name in sorted(candidates, key=lambda candidate: -candidate[0]):
        if name not in seen and len(seen) < count:
            seen.add(name)
            kept[place][row] = True
    return [rank.take(rows) for rank, rows in zip(ranks, kept, strict=True)]


def _names(rank: Rank, rows: Ints, ranks: Sequence[Rank]) -> list[tuple[object, ...]]:
    """A step has the same name on all the ranks that share it."""
    process, numbers = rank.process, rank.steps["number"][rows]
    if (numbers != UNKNOWN).all():
        return [("number", process.group, number) for number in numbers.tolist()]
    peers = [r for r in ranks if (r.process.group, r.process.host) == (process.group, process.host)]
    leader = max(peers, key=lambda peer: len(peer.places))
    mine, theirs = (r.markers.start[r.places] for r in (rank, leader))
    match = _nearest(theirs, mine[rows])
    overlap = (theirs[match] < mine[rows] + rank.steps["duration_ns"][rows]) & (
        mine[rows] <= theirs[match] + leader.steps["duration_ns"][match]
    )
    shared = overlap & (_nearest(mine, theirs[match]) == rows)
    owners, places = np.where(shared, leader.number, rank.number), np.where(shared, match, rows)
    return [("row", *name) for name in zip(owners.tolist(), places.tolist(), strict=True)]


def _nearest(starts: Ints, wanted: Ints) -> Ints:
    halfway = np.append(starts[:-1] + np.diff(starts) // 2, LATEST)
    return np.searchsorted(halfway, wanted)
