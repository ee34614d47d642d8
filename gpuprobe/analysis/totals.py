"""Counts over a whole input, in and out of steps."""

from collections.abc import Sequence

import msgspec

from gpuprobe.analysis.intervals import Union
from gpuprobe.analysis.steps import Rank
from gpuprobe.trace import CallKind, OperationKind


class Totals(msgspec.Struct):
    graph_launches: int | None
    kernel_launches: int | None
    captured_launches: int | None
    kernels: int | None
    collectives: int | None
    gpu_busy_ns: int | None
    complete: bool  # if false, `kernels` and `collectives` are lower bounds


def total_up(ranks: Sequence[Rank]) -> Totals:
    works = [rank.work for rank in ranks]
    processes = [rank.process for rank in ranks]
    all_watched = bool(ranks) and all(p.watched and not p.watched_until for p in processes)
    complete = all_watched and all(
        (work.recorded & ~work.opaque)[work.is_launch].all() for work in works
    )

    def launches(kind: CallKind) -> int | None:
        count = sum(int(work.calls.count[work.calls.kind == kind].sum()) for work in works)
        return count if all_watched else None

    def lower_bound(count: int) -> int | None:
        return count if count or complete else None

    return Totals(
        graph_launches=launches(CallKind.GRAPH),
        kernel_launches=launches(CallKind.KERNEL),
        captured_launches=launches(CallKind.CAPTURED),
        kernels=lower_bound(
            sum(int((work.operations.kind == OperationKind.KERNEL).sum()) for work in works)
        ),
        collectives=lower_bound(sum(int((work.collective > 0).sum()) for work in works)),
        gpu_busy_ns=lower_bound(
            sum(Union(work.operations.start, work.operations.end).total for work in works)
        ),
        complete=complete,
    )
