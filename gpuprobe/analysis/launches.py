"""Joins GPU operations to the calls that launched them, and calls to their steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuprobe.analysis.intervals import Union
from gpuprobe.columns import (
    EARLIEST,
    UNKNOWN,
    Bools,
    Ints,
    at,
    constant,
    find,
    starts_of_runs,
    sum_by,
)
from gpuprobe.kernel_names import Collective, classify
from gpuprobe.trace import CallKind, Calls, Markers, OperationKind, Operations, Process


@dataclass(frozen=True)
class Work:
    """One rank's operations, in order of their adjusted start, and its calls."""

    operations: Operations
    collective: Ints  # of each operation; UNKNOWN where a kernel's name is not known
    call_of_operation: Ints
    step_of_operation: Ints
    calls: Calls
    step_of_call: Ints
    recorded: Bools  # the call has all its GPU records
    # What each call holds: from its GPU records, or else from what was seen at launch.
    kernels: Ints
    largest_launch: Ints
    collectives: Ints
    allreduces: Ints
    opaque: Bools
    calls_are_implied: bool  # by GPU records: their times and kinds say nothing of the host

    @cached_property
    def busy(self) -> Union:
        return Union(self.operations.start, self.operations.end)

    def in_steps(self, markers: Markers) -> "Work":
        last_begun = np.searchsorted(markers.start, self.calls.start, side="right") - 1
        inside = self.calls.start < at(markers.end, last_begun, EARLIEST)
        step = np.where(inside, last_begun, UNKNOWN)
        return replace(self, step_of_call=step, step_of_operation=at(step, self.call_of_operation))


def join(process: Process, imply_calls: bool = False) -> Work:
    """With `imply_calls`, a source that has only GPU records gets a call for each launch."""
    operations = _in_running_order(process.operations)
    implied = imply_calls and not process.watched and len(operations) > 0
    calls = _implied_calls(operations) if implied else process.calls
    call_of = find(calls.correlation, operations.correlation)
    collective = _collective_kinds(operations, process.names)

    def per_call(selected: Bools) -> Ints:
        return sum_by(call_of[selected], len(calls))

    kernel_rows = per_call(operations.kind == OperationKind.KERNEL)
    opaque = per_call(operations.kind == OperationKind.OPAQUE_GRAPH) > 0
    # A replay with fewer rows than its graph has kernels lost some of them.
    recorded = (sum_by(call_of, len(calls)) > 0) & (opaque | (kernel_rows >= calls.kernels))
    recorded &= opaque | ~_is_replay_where_records_stop(calls, recorded)
    seen = recorded & ~opaque
    named = seen & (per_call(collective == UNKNOWN) == 0)
    told_apart = named & (per_call(collective == Collective.AMBIGUOUS) == 0)
    return Work(
        operations=operations,
        collective=collective,
        call_of_operation=call_of,
        step_of_operation=constant(UNKNOWN, len(operations)),
        calls=calls,
        step_of_call=constant(UNKNOWN, len(calls)),
        recorded=recorded,
        kernels=np.where(seen, kernel_rows, calls.kernels),
        largest_launch=np.where(seen, kernel_rows, calls.largest_launch),
        collectives=np.where(named, per_call(collective > 0), calls.collectives),
        allreduces=np.where(
            told_apart, per_call(collective == Collective.ALLREDUCE), calls.allreduces
        ),
        opaque=opaque,
        calls_are_implied=implied,
    )


def _implied_calls(operations: Operations) -> Calls:
    """Correlation ids rise in the order of the calls, and a replay's operations share one."""
    ids, first, rows = np.unique(operations.correlation, return_index=True, return_counts=True)
    kind = operations.kind[first]
    is_replay = (rows > 1) | (kind == OperationKind.OPAQUE_GRAPH)
    single = np.where(kind == OperationKind.MEMORY, CallKind.MEMORY, CallKind.KERNEL)
    # No call came later than its own operations, or than those of a later call.
    latest = np.minimum.accumulate(operations.start[first][::-1])[::-1]
    kinds = np.where(is_replay, CallKind.GRAPH, single)
    calls = Calls.of(len(ids), start=latest, end=latest, kind=kinds, correlation=ids, count=1)
    return calls.take(ids != UNKNOWN)


def _is_replay_where_records_stop(calls: Calls, recorded: Bools) -> Bools:
    """A profiler may stop in the middle of a replay, whose rows then understate its size."""
    last_recorded = calls.start[recorded].max(initial=EARLIEST)
    launches_follow = (calls.start[calls.is_launch] > last_recorded).any()
    unsized_replay = (calls.kind == CallKind.GRAPH) & (calls.kernels == UNKNOWN)
    return unsized_replay & (calls.start == last_recorded) & launches_follow


def _collective_kinds(operations: Operations, names: list[str]) -> Ints:
    is_kernel = operations.kind == OperationKind.KERNEL
    kind_of_name = np.full(len(names), UNKNOWN)
    for name in np.flatnonzero(sum_by(operations.name[is_kernel], len(names))):
        if names[name]:
            kind_of_name[name] = classify(names[name])[0]
    return np.where(is_kernel, at(kind_of_name, operations.name), Collective.NONE)


def _in_running_order(operations: Operations) -> Operations:
    """With dependent launch a kernel starts early, and waits for its predecessor on the stream."""
    # Every column breaks ties, so that the order of the source's rows never matters.
    keys = ("name", "kind", "correlation", "end", "start", "stream")
    ordered = operations.take(np.lexsort([getattr(operations, key) for key in keys]))
    start = ordered.start.copy()
    firsts = np.flatnonzero(starts_of_runs(ordered.stream))
    for first, stop in zip(firsts, [*firsts[1:], len(start)], strict=False):
        free_at = np.maximum.accumulate(ordered.end[first : stop - 1])
        start[first + 1 : stop] = np.maximum(start[first + 1 : stop], free_at)
    adjusted = Operations(**vars(ordered) | {"start": np.minimum(start, ordered.end)})
    return adjusted.take(np.argsort(adjusted.start, kind="stable"))
