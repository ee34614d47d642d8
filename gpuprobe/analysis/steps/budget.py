"""When each step begins and ends, and the one column that each of its nanoseconds goes to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.steps.intervals import covered_before
from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import Markers, OperationKind
from gpuprobe.util.columns import (
    EARLIEST,
    UNKNOWN,
    Bools,
    Columns,
    Ints,
    at,
    blocks,
    max_by,
    order_by,
    previous,
    starts_of_runs,
    sum_by,
)

BUDGET_COLUMNS = (
    "compute_ns",
    "comm_transfer_ns",
    "comm_wait_ns",
    "comm_unsplit_ns",
    "memory_ns",
    "graph_opaque_ns",
    "unknown_ns",
    "queued_gap_ns",
    "launch_ns",
    "dispatch_ns",
    "between_steps_ns",
)
# A step of unknown kind that comes this many periods late was not being waited for.
_PAUSE_IN_PERIODS = 10


@dataclass(frozen=True)
class Bounds:
    """Of each step on the GPU."""

    begin: Ints
    end: Ints
    timed: Bools
    edge: Bools


@dataclass(frozen=True)
class Gaps(Columns):
    """The idle time before each stretch of work. Outside timed steps it has no length."""

    step: Ints
    start: Ints
    end: Ints
    next_operation: Ints
    unknown_ns: Ints
    queued_gap_ns: Ints
    launch_ns: Ints
    dispatch_ns: Ints
    between_steps_ns: Ints

    @property
    def parts(self) -> dict[str, Ints]:
        """By budget column."""
        return {name: part for name, part in vars(self).items() if name in BUDGET_COLUMNS}


def step_bounds(markers: Markers, work: Work, timed: Bools, empty: Bools, resumes: Bools) -> Bounds:
    """A step `resumes` if it is the first of a later capture."""
    begin, end = _intervals(markers, work, timed, resumes)
    last_not_empty = np.maximum.accumulate(np.where(empty, UNKNOWN, np.arange(len(timed))))
    before, capture = previous(last_not_empty, UNKNOWN), np.cumsum(resumes)
    edge = timed & ~(at(timed, before, False) & (at(capture, before) == capture))
    return Bounds(begin, end, timed, edge)


def analyse_budget(markers: Markers, work: Work, bounds: Bounds, transfer: Ints) -> dict[str, Ints]:
    """`transfer` is each operation's share of transfer, or UNKNOWN if it was not split."""
    times = {
        "wall_ns": bounds.end - bounds.begin,
        **_busy(work, transfer, bounds.begin, bounds.end),
    }
    times |= {
        name: np.zeros(len(markers), np.int64) for name in BUDGET_COLUMNS if name not in times
    }
    for gaps in idle_gaps(markers, work, bounds):
        firsts = np.flatnonzero(starts_of_runs(gaps.step))
        for name, part in gaps.parts.items():
            times[name][gaps.step[firsts]] += np.add.reduceat(part, firsts)
    known = {name: np.where(bounds.timed, values, UNKNOWN) for name, values in times.items()}
    return {"edge": bounds.edge.astype(np.int64), **known}


def _intervals(markers: Markers, work: Work, timed: Bools, resumes: Bools) -> tuple[Ints, Ints]:
    """The intervals never overlap and their ends ascend. An untimed step's is empty."""
    last_operation = max_by(work.step_of_operation, len(markers), work.operations.end, EARLIEST)
    earlier_work = previous(np.maximum.accumulate(last_operation), EARLIEST)

    periods = np.diff(markers.start)
    pause = _PAUSE_IN_PERIODS * np.median(periods) if len(periods) else 0
    after_pause = (markers.kind == StepKind.UNKNOWN) & (markers.start - earlier_work > pause)
    assumed = (markers.kind != StepKind.PREFILL) & ~after_pause
    waiting = np.where(markers.request_waiting == UNKNOWN, assumed, markers.request_waiting == 1)
    follows_on = waiting & previous(timed, False) & ~resumes

    not_before = np.where(timed & ~follows_on, markers.start, EARLIEST)
    end = np.maximum.accumulate(np.maximum(last_operation, not_before))
    return np.where(timed, np.maximum(previous(end, EARLIEST), not_before), end), end


def _busy(work: Work, transfer: Ints, begin: Ints, end: Ints) -> dict[str, Ints]:
    """Each column is what its operations add to the union of all those that outrank them."""
    operations = work.operations
    is_collective, is_split = work.collective > 0, transfer != UNKNOWN
    layers = {
        "compute_ns": (operations.kind == OperationKind.KERNEL) & ~is_collective,
        "comm_transfer_ns": is_split,
        "comm_wait_ns": is_split,
        "comm_unsplit_ns": is_collective & ~is_split,
        "memory_ns": operations.kind == OperationKind.MEMORY,
        "graph_opaque_ns": operations.kind == OperationKind.OPAQUE_GRAPH,
    }
    times = np.stack((begin, end), axis=1).ravel()
    columns = {}
    so_far, covered = np.zeros(len(operations), bool), np.zeros(len(begin), np.int64)
    for name, selected in layers.items():
        before = covered
        if selected.any():
            so_far |= selected
            intervals = operations.start, operations.end, so_far
            if name == "comm_transfer_ns":
                start = np.where(is_split, operations.end - transfer, operations.start)
                order = order_by(start)
                rows = slice(None) if order is None else order
                intervals = start[rows], operations.end[rows], so_far[rows]
            covered = np.diff(covered_before(times, *intervals))[::2]
        columns[name] = covered - before
    return columns


def idle_gaps(markers: Markers, work: Work, bounds: Bounds) -> Iterator[Gaps]:
    """In order of time, a block at a time. Each gap is explained by the operation that ends it."""
    operations, reach = work.operations, EARLIEST
    edge = bounds.edge | _follows_lost_launch(markers, work)
    behind_unseen_work = _first_on_a_stream_of_edge_step(work, edge)
    # A step ends with an operation, so a gap lies in one step at most.
    within_steps = np.searchsorted(operations.start, bounds.end.max(initial=EARLIEST), "right")
    for block in blocks(int(within_steps)):
        busy_until = np.maximum.accumulate(operations.end[:within_steps][block].clip(min=reach))
        idle_from, reach = previous(busy_until, reach), int(busy_until[-1])
        opens = np.flatnonzero(operations.start[:within_steps][block] > idle_from)
        if not len(opens):
            continue
        next_operation = opens + block.start
        gap_end = operations.start.take(next_operation)
        step = np.searchsorted(bounds.end, gap_end)
        gap_start = _within(idle_from.take(opens), bounds.begin.take(step), gap_end)

        call = work.call_of_operation.take(next_operation)
        is_own = work.step_of_operation.take(next_operation) == step
        unknown = (call == UNKNOWN) | (behind_unseen_work.take(next_operation) & is_own)
        unknown |= work.calls_are_implied
        queued = ~unknown & (at(work.calls.end, call) <= gap_start)
        on_host = ~unknown & ~queued
        call_began = _within(at(work.calls.start, call), gap_start, gap_end)
        step_began = _within(markers.start.take(step), gap_start, call_began)
        parts = {
            "unknown_ns": (gap_end - gap_start) * unknown,
            "queued_gap_ns": (gap_end - gap_start) * queued,
            "launch_ns": (gap_end - call_began) * on_host,
            "dispatch_ns": (call_began - step_began) * on_host,
            "between_steps_ns": (step_began - gap_start) * on_host,
        }
        yield Gaps(step, gap_start, gap_end, next_operation, **parts)


def _within(time: Ints, earliest: Ints, latest: Ints) -> Ints:
    return np.minimum(np.maximum(time, earliest), latest)


def _follows_lost_launch(markers: Markers, work: Work) -> Bools:
    """Steps after a launch, outside any step, that has no GPU record. It ran at some time."""
    calls = work.calls
    lost = calls.is_launch & ~work.recorded & (work.step_of_call == UNKNOWN)
    next_step = np.searchsorted(markers.start, calls.start[lost], side="right")
    return sum_by(next_step, len(markers) + 1)[:-1] > 0


def _first_on_a_stream_of_edge_step(work: Work, edge: Bools) -> Bools:
    rows = np.flatnonzero(at(edge, work.step_of_operation, False))
    step, stream = work.step_of_operation[rows], work.operations.stream[rows]
    order = np.lexsort((stream, step))
    first = np.zeros(len(work.operations), bool)
    first[rows[order][starts_of_runs(step[order]) | starts_of_runs(stream[order])]] = True
    return first
