"""Joins GPU operations to the calls that launched them, and calls to their steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuprobe.analysis.steps.intervals import covered_before
from gpuprobe.model.kernels.collectives import Collective, classify, fused_with
from gpuprobe.model.kernels.columns import Members, collective_kinds, find_members, of_names
from gpuprobe.model.trace import CallKind, Calls, Markers, OperationKind, Operations, Process
from gpuprobe.util.columns import (
    EARLIEST,
    LATEST,
    UNKNOWN,
    Bools,
    Ints,
    any_by,
    at,
    constant,
    find,
    group_rows,
    is_constant,
    max_by,
    previous,
    row_type,
    sum_by,
    sum_known_by,
)


@dataclass(frozen=True)
class Work:
    """One rank's operations, in order of their adjusted start, and its calls."""

    process: Process
    operations: Operations
    collective: Ints  # of each operation; UNKNOWN where a kernel's name is not known
    members: Members
    is_fused: Bools  # kernels that communicate as they compute, which count as compute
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
    def begins_collective(self) -> Bools:
        """Of a collective that is made of several operations, only the first."""
        return _begins(self.members, len(self.operations))

    def first_operations(self, rows: Ints) -> Ints:
        """Of the collectives that these operations belong to."""
        return self.members.first[np.searchsorted(self.members.rows, rows)]

    def main_operations(self, rows: Ints) -> Ints:
        """Those that name the collectives that these operations belong to."""
        if self.members.main is self.members.rows:
            return rows
        return self.members.main[np.searchsorted(self.members.rows, rows)]

    def backend(self, row: int, names: Sequence[str]) -> str | None:
        """Of the collective that this operation belongs to. None if no name tells."""
        if self.collective[row] <= 0:
            return None
        main = self.main_operations(np.array([row]))[0]
        if self.operations.kind[main] == OperationKind.MEMORY:
            return "copy engine"
        name = self.operations.name[main]
        return None if name == UNKNOWN else classify(names[name])[1]

    @cached_property
    def busy_ns(self) -> int:
        start, end = self.operations.start, self.operations.end
        return int(covered_before(np.array([LATEST]), start, end, np.ones(len(start), bool))[0])

    @cached_property
    def lost(self) -> Bools:
        """Launches that should have GPU records, and lack some."""
        return self.calls.is_launch & ~self.recorded & (self.calls.correlation != UNKNOWN)

    def allreduce_bytes(self) -> Ints:
        """Of each call: from its GPU records, or else from what was seen at launch."""
        calls, rows = self.calls, np.flatnonzero(self.begins_collective)
        rows = rows[self.collective[rows] == Collective.ALLREDUCE]
        sizes = self.operations.message_bytes[rows]
        if not (sizes > 0).any():
            return _where(
                self.allreduces == 0, np.zeros(len(calls), np.int8), calls.allreduce_bytes
            )
        in_records = sum_known_by(self.call_of_operation[rows], len(calls), sizes)
        known = self.recorded & ~self.opaque & (self.allreduces > 0) & (in_records > 0)
        return np.where(known | (self.allreduces == 0), in_records, calls.allreduce_bytes)

    def in_steps(self, markers: Markers) -> "Work":
        last_begun = np.searchsorted(markers.start, self.calls.start, side="right") - 1
        inside = self.calls.start < at(markers.end, last_begun, EARLIEST)
        step = np.where(inside, last_begun, UNKNOWN).astype(row_type(len(markers)))
        work, of_operation = self, at(step, self.call_of_operation)
        rows, first, _ = self.members
        if first is not rows and (of_operation[rows] != of_operation[first]).any():
            # Names alone have joined the last collective of a step to the first of the next.
            work = join(self.process, self.calls_are_implied, step)
        return replace(work, step_of_call=step, step_of_operation=of_operation)


def join(process: Process, imply_calls: bool = False, step_of_call: Ints | None = None) -> Work:
    """With `imply_calls`, a source that has only GPU records gets a call for each launch."""
    operations = _in_running_order(process.operations)
    implied = imply_calls and not process.watched and len(operations) > 0
    calls = _implied_calls(operations) if implied else process.calls
    call_of = find(calls.correlation, operations.correlation)
    collective = collective_kinds(operations, process.names)

    def scope(rows: Ints) -> Ints:
        call = call_of[rows]
        step = UNKNOWN if step_of_call is None else at(step_of_call, call)
        return np.where(at(calls.kind, call) == CallKind.GRAPH, call, -2 - step)

    members = find_members(operations, process.names, collective, scope)
    collective[members.rows] = collective[members.main]
    operations, begins = _shared_among(members, operations), _begins(members, len(operations))

    def count(selected: Bools) -> Ints:
        return sum_by(call_of[selected], len(calls)).astype(row_type(len(operations)))

    def has(selected: Bools) -> Bools:
        return any_by(call_of, len(calls), selected)

    kernel_rows = count(operations.kind == OperationKind.KERNEL)
    opaque = has(operations.kind == OperationKind.OPAQUE_GRAPH)
    # A replay with fewer rows than its graph has kernels lost some of them.
    recorded = has(call_of != UNKNOWN) & (opaque | (kernel_rows >= calls.kernels))
    recorded &= opaque | ~_is_replay_where_records_stop(calls, recorded, process.resumed_at)
    seen = recorded & ~opaque
    named = seen & ~has(collective == UNKNOWN)
    told_apart = named & ~has(collective == Collective.AMBIGUOUS)
    return Work(
        process=process,
        operations=operations,
        collective=collective,
        members=members,
        is_fused=of_names(operations, process.names, fused_with) > 0,
        call_of_operation=call_of,
        step_of_operation=constant(UNKNOWN, len(operations)),
        calls=calls,
        step_of_call=constant(UNKNOWN, len(calls)),
        recorded=recorded,
        kernels=_where(seen, kernel_rows, calls.kernels),
        largest_launch=_where(seen, kernel_rows, calls.largest_launch),
        collectives=_where(named, count(begins), calls.collectives),
        allreduces=_where(
            told_apart, count(begins & (collective == Collective.ALLREDUCE)), calls.allreduces
        ),
        opaque=opaque,
        calls_are_implied=implied,
    )


def _begins(members: Members, operations: int) -> Bools:
    begins = np.zeros(operations, bool)
    begins[members.first] = True
    return begins


def _shared_among(members: Members, operations: Operations) -> Operations:
    """A collective's size and group may be stated for only one of its operations."""
    rows, first, _ = members
    if first is rows:
        return operations
    place, columns = np.searchsorted(rows, first), {}
    for name in ("message_bytes", "group"):
        if not is_constant(column := getattr(operations, name)):
            columns[name] = column.copy()
            columns[name][rows] = max_by(place, len(rows), column[rows], UNKNOWN)[place]
    return replace(operations, **columns)


def _where(recorded: Bools, from_records: Ints, at_launch: Ints) -> Ints:
    """np.where, but no wider or larger than it has to be."""
    if recorded.all():
        return from_records
    never_known = is_constant(at_launch) and at_launch[0] == UNKNOWN
    return np.where(recorded, from_records, np.int8(UNKNOWN) if never_known else at_launch)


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


def _is_replay_where_records_stop(calls: Calls, recorded: Bools, resumed_at: list[int]) -> Bools:
    """A profiler may stop in the middle of a replay, whose rows then understate its size."""
    is_last = np.zeros(len(calls), bool)
    is_unsized = (calls.kind == CallKind.GRAPH) & (calls.kernels == UNKNOWN)
    for capture_ends in (*resumed_at, LATEST) if (is_unsized & recorded).any() else ():
        so_far = calls.start < capture_ends
        last_recorded = calls.start.max(initial=EARLIEST, where=recorded & so_far)
        if (calls.is_launch & so_far & (calls.start > last_recorded)).any():
            is_last |= calls.start == last_recorded
    return is_last & is_unsized


def _in_running_order(operations: Operations) -> Operations:
    """With dependent launch a kernel starts early, and waits for its predecessor on the stream."""
    # Every column breaks ties, so that the order of the source's rows never matters.
    keys = ("start", "stream", "end", "correlation", "kind", "name")
    ordered = operations.sorted_by(*(getattr(operations, key) for key in keys))
    start = ordered.start
    order, streams = group_rows(ordered.stream)
    for part in streams.values():
        rows = part if order is None else order[part]
        began, end = ordered.start[rows], ordered.end[rows]
        free_at = previous(np.maximum.accumulate(end), EARLIEST)
        if (began < free_at).any():
            start = start.copy() if start is ordered.start else start
            start[rows] = free_at.clip(began, end)
    if start is ordered.start:
        return ordered
    return replace(ordered, start=start).sorted_by(start, ordered.stream)
