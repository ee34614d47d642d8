"""What a recording or a profiler's trace says about the workload, as plain values."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpuprobe.analysis.caveats import list_caveats
from gpuprobe.analysis.steps import Rank, analyse
from gpuprobe.analysis.summary.totals import rank_totals
from gpuprobe.hardware.workload.plan import SPIN_KERNEL, STEP_RANGE
from gpuprobe.model.trace import OperationKind, Recording
from gpuprobe.readers import read_inputs
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, at, max_by, sum_by

# A row of `gpuprobe steps`, with the fields that `_steps` adds.
Step = dict[str, Any]


@dataclass
class Observed:
    synthetic: bool
    caveats: list[str]
    processes: int  # that used the GPU or marked steps; the rest describes the first
    watched: bool = False
    steps: list[Step] = field(default_factory=list)
    captured_launches: int = 0
    unmatched_kernels: int = 0  # with no launch call, from the first step on
    recording: Recording | None = None


def observe(path: Path) -> Observed:
    analysis = analyse(read_inputs([path]))
    observed = Observed(analysis.trace.synthetic, list_caveats(analysis), len(analysis.ranks))
    if analysis.ranks:
        rank = analysis.ranks[0]
        observed.watched = rank.process.watched
        observed.steps = _steps(rank)
        observed.captured_launches = rank_totals(rank).captured_launches or 0
        observed.unmatched_kernels = _unmatched_kernels(rank)
        observed.recording = rank.process.recording
    return observed


@dataclass
class Profile:
    """A torch profiler trace. It lacks some of the driver's calls, so kernels have no steps."""

    kernels: int
    spins_ns: list[int]
    steps: list[Step]


def read_profile(path: Path) -> Profile:
    trace = read_inputs([path])
    if not any(len(process.operations) for process in trace.processes):
        return Profile(0, [], [])
    rank = analyse(trace, re.compile(STEP_RANGE)).ranks[0]
    operations = rank.process.operations
    spins = _is_spin(rank.process.names, operations.name)
    return Profile(
        kernels=int((operations.kind == OperationKind.KERNEL).sum()),
        spins_ns=(operations.end - operations.start)[spins].tolist(),
        steps=list(rank.rows()),
    )


def _is_spin(names: list[str], name_of_operation: Any) -> Any:
    return at(np.array([SPIN_KERNEL in name for name in names], bool), name_of_operation, False)


def _unmatched_kernels(rank: Rank) -> int:
    work = rank.work
    first_step = rank.process.hook_steps.start.min(initial=LATEST)
    kernels = (work.operations.kind == OperationKind.KERNEL) & (work.operations.start >= first_step)
    return int((kernels & (work.call_of_operation == UNKNOWN)).sum())


def _steps(rank: Rank) -> list[Step]:
    operations, step_of = rank.work.operations, rank.work.step_of_operation
    count = len(rank.finished)
    columns: dict[str, list[Any]] = {
        "kernels": sum_by(step_of[operations.kind == OperationKind.KERNEL], count).tolist(),
        "memory_operations": sum_by(
            step_of[operations.kind == OperationKind.MEMORY], count
        ).tolist(),
        "gpu_start": (-max_by(step_of, count, -operations.start, EARLIEST)).tolist(),
        "gpu_end": max_by(step_of, count, operations.end, EARLIEST).tolist(),
        "spins_ns": [[] for _ in range(count)],
        "marks": [[] for _ in range(count)],
    }
    markers = rank.process.hook_steps
    if len(markers) == count:
        order = np.argsort(markers.start)
        columns["host_start"] = markers.start[order].tolist()
        columns["host_end"] = markers.end[order].tolist()
    spins = _is_spin(rank.process.names, operations.name) & (step_of != UNKNOWN)
    durations = (operations.end - operations.start)[spins]
    for step, duration in zip(step_of[spins].tolist(), durations.tolist(), strict=True):
        columns["spins_ns"][step].append(duration)
    marked = np.flatnonzero((operations.layer != UNKNOWN) & (step_of != UNKNOWN))
    for row in marked[np.argsort(operations.start[marked], kind="stable")].tolist():
        mark = int(operations.layer[row]), int(operations.operator[row]), bool(spins[row])
        columns["marks"][step_of[row]].append(mark)
    return [
        row | {name: values[place] for name, values in columns.items()}
        for row, place in zip(rank.rows(), np.flatnonzero(rank.finished).tolist(), strict=True)
    ]
