"""Counts over a whole input, in and out of steps."""

from collections.abc import Collection

import msgspec

from gpuprobe.analysis.steps import Rank
from gpuprobe.model.trace import CallKind, Counts, OperationKind


class Totals(msgspec.Struct):
    graph_launches: int | None
    kernel_launches: int | None
    captured_launches: int | None
    kernels: int | None
    collectives: int | None
    gpu_busy_ns: int | None
    complete: bool  # if false, `kernels` and `collectives` are lower bounds


def rank_totals(rank: Rank) -> Totals:
    work, process = rank.work, rank.process
    if process.counts:
        return _from_counts(process.counts)
    calls, operations = work.calls, work.operations
    # A trace that was cut off still has every launch of the part that it holds.
    is_cut_off = process.ends_early and process.recording is None
    watched = process.watched and (is_cut_off or not process.watched_until)
    lacks_rows = (calls.is_launch & (~work.recorded | work.opaque)).any()
    complete = watched and not (process.ends_early or lacks_rows or process.all_launches)

    def launches(kind: CallKind) -> int | None:
        if process.all_launches and watched:
            return getattr(process.all_launches, f"{kind.name.lower()}_launches")
        return int(calls.count.sum(where=calls.kind == kind)) if watched else None

    return Totals(
        graph_launches=launches(CallKind.GRAPH),
        kernel_launches=launches(CallKind.KERNEL),
        captured_launches=launches(CallKind.CAPTURED),
        kernels=_lower_bound(int((operations.kind == OperationKind.KERNEL).sum()), complete),
        collectives=_lower_bound(int(work.begins_collective.sum()), complete),
        gpu_busy_ns=_lower_bound(work.busy_ns, complete),
        complete=complete,
    )


def _from_counts(counts: Counts) -> Totals:
    """Counts cannot show that every launch has its kernels, or which kernels overlapped."""
    return Totals(
        graph_launches=counts.graph_launches,
        kernel_launches=counts.kernel_launches,
        captured_launches=counts.captured_launches,
        kernels=counts.kernels or None,
        collectives=counts.collectives or None,
        gpu_busy_ns=None,
        complete=False,
    )


def add_up(parts: Collection[Totals]) -> Totals:
    complete = bool(parts) and all(part.complete for part in parts)

    def exact(name: str) -> int | None:
        counts = [getattr(part, name) for part in parts]
        return sum(counts) if counts and None not in counts else None

    def at_least(name: str) -> int | None:
        return _lower_bound(sum(getattr(part, name) or 0 for part in parts), complete)

    return Totals(
        graph_launches=exact("graph_launches"),
        kernel_launches=exact("kernel_launches"),
        captured_launches=exact("captured_launches"),
        kernels=at_least("kernels"),
        collectives=at_least("collectives"),
        gpu_busy_ns=at_least("gpu_busy_ns"),
        complete=complete,
    )


def _lower_bound(count: int, complete: bool) -> int | None:
    return count if count or complete else None
