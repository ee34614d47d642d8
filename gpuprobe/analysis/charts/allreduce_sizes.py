"""How long an allreduce takes, by the size of its message."""

from collections.abc import Mapping, Sequence
from statistics import median, median_low
from typing import NamedTuple

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.collectives import RankCollectives
from gpuprobe.analysis.steps.identities import message_bytes
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.util.columns import UNKNOWN, Ints, at, distinct

_MOST_SIZES = 48


class SizeTime(msgspec.Struct):
    """Each figure is taken on a rank, and then the median over ranks."""

    least_bytes: int
    most_bytes: int
    median_bytes: int
    count: int
    median_ns: float
    p10_ns: float
    p90_ns: float
    transfer_ns: float | None


class AllreduceSizes(msgspec.Struct):
    sizes: list[SizeTime]
    some_are_means: bool  # of one replay's allreduces, whose sizes are known only as a sum
    without_size: int  # on the median rank


class _Allreduces(NamedTuple):
    size: Ints
    duration: Ints
    transfer: Ints
    some_are_means: bool
    without_size: int


def allreduce_sizes(
    ranks: Sequence[Rank], matched: Mapping[int, RankCollectives]
) -> AllreduceSizes | None:
    seen = [_allreduces(rank, matched[rank.number]) for rank in ranks]
    seen = [one for one in seen if len(one.size) or one.without_size]
    if not seen:
        return None
    floors = distinct(np.concatenate([distinct(one.size) for one in seen]))
    if len(floors) > _MOST_SIZES:
        steps = np.geomspace(floors[0], floors[-1], _MOST_SIZES, endpoint=False)
        floors = np.unique(steps.astype(np.int64))
    classes: dict[int, list[SizeTime]] = {}
    for one in seen:
        place = np.searchsorted(floors, one.size, side="right") - 1
        for number in np.flatnonzero(np.bincount(place)).tolist():
            classes.setdefault(number, []).append(_on_rank(one, np.flatnonzero(place == number)))
    return AllreduceSizes(
        sizes=[_over_ranks(classes[number]) for number in sorted(classes)],
        some_are_means=any(one.some_are_means for one in seen),
        without_size=median_low(one.without_size for one in seen),
    )


def _allreduces(rank: Rank, found: RankCollectives) -> _Allreduces:
    rows, work = found.rows_of(rank.places), rank.work
    rows = rows[(found.kind[rows] == Collective.ALLREDUCE) & found.begins[rows]]
    own, call = message_bytes(work, found.rows[rows]), work.call_of_operation[found.rows[rows]]
    total, count = at(work.calls.allreduce_bytes, call), at(work.allreduces, call)
    is_mean = (own == UNKNOWN) & (total > 0) & (count > 0)
    size = np.where(is_mean, total // np.maximum(count, 1), own)
    sized = rows[size > 0]
    duration, transfer = (
        found.summed(values)[sized] for values in (found.duration, found.transfer)
    )
    return _Allreduces(
        size[size > 0], duration, transfer, bool(is_mean.any()), len(rows) - len(sized)
    )


def _on_rank(one: _Allreduces, rows: Ints) -> SizeTime:
    size, transfer = one.size[rows], one.transfer[rows]
    transfer = transfer[transfer != UNKNOWN]
    middle, low, high = np.percentile(one.duration[rows], (50, 10, 90)).tolist()
    return SizeTime(
        least_bytes=int(size.min()),
        most_bytes=int(size.max()),
        median_bytes=int(np.sort(size)[(len(size) - 1) // 2]),
        count=len(rows),
        median_ns=middle,
        p10_ns=low,
        p90_ns=high,
        transfer_ns=float(np.median(transfer)) if len(transfer) else None,
    )


def _over_ranks(times: Sequence[SizeTime]) -> SizeTime:
    transfers = [time.transfer_ns for time in times if time.transfer_ns is not None]
    return SizeTime(
        least_bytes=min(time.least_bytes for time in times),
        most_bytes=max(time.most_bytes for time in times),
        median_bytes=median_low(time.median_bytes for time in times),
        count=median_low(time.count for time in times),
        median_ns=median(time.median_ns for time in times),
        p10_ns=median(time.p10_ns for time in times),
        p90_ns=median(time.p90_ns for time in times),
        transfer_ns=median(transfers) if transfers else None,
    )
