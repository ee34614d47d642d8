"""How long the host takes to issue a step. Faster kernels would only wait for it."""

import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.launches import Work
from gpuprobe.util.columns import Bools, at

# Longer intervals between launches may hold a wait for the GPU.
_USUAL_INTERVALS = 0.95
_LONG_KERNEL = 3  # times a short interval


def issuing_ns(rank: Rank, rows: Bools) -> float | None:
    """A mean over these steps. None if the host keeps no pace of its own."""
    work, step = rank.work, rank.work.step_of_call
    chosen = np.zeros(len(rank.markers), bool)
    chosen[rank.places[rows]] = True
    launches = np.flatnonzero(work.calls.is_launch & at(chosen, step, False))
    intervals = np.diff(work.calls.start[launches])[np.diff(step[launches]) == 0]
    if not len(intervals) or _follows_the_gpu(work, chosen, float(np.quantile(intervals, 0.25))):
        return None
    return float(intervals.clip(0, np.quantile(intervals, _USUAL_INTERVALS)).sum() / rows.sum())


def _follows_the_gpu(work: Work, chosen: Bools, interval: float) -> bool:
    """Whether it never launches while a kernel runs, even a long one, as when launches block."""
    rows = np.flatnonzero(at(chosen, work.step_of_operation, False))
    start, end, call = (
        work.operations.start[rows],
        work.operations.end[rows],
        work.call_of_operation[rows],
    )
    is_ahead = (call[1:] != call[:-1]) & (at(work.calls.start, call[1:]) < end[:-1])
    return not is_ahead.any() and bool((end - start > _LONG_KERNEL * interval).any())
