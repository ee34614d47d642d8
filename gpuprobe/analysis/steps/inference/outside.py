"""The work that lies outside a rank's inferred steps, and whether it may hide eager steps."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.steps.inference.selection import HEAVY, LIGHT
from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Bools, Ints, max_by, previous, sum_by

_FEWEST_KERNELS_OF_A_PASS = 8
_LOOSE_KERNELS_PER_PIECE = 16
_PAUSE_IN_PERIODS = 10
# How many kernels one eager pass may launch: by the steps' own, or where those are hidden.
_PASS_IN_STEPS, _LARGEST_PASS = 4, 2500
# Heavy passes that come more often than this, for each step, may be the steps of a larger batch.
_MOST_PREFILLS_PER_STEP = 0.25
_MOST_EARLY_PASSES = 8
_FEWEST_IN_TIME, _MOST_DRAFTS, _MOST = 4, 16, 0.8


@dataclass(frozen=True)
class Outside:
    launches: int
    all_launches: int
    gpu_share: float | None  # of the time of the recorded kernels and graphs
    doubtful_passes: int  # about how many eager passes may be steps


def work_outside(work: Work, is_step: Bools) -> Outside:
    """`is_step` says which markers are steps. The others each hold a stretch of other work."""
    calls, operations, markers = work.calls, work.operations, len(is_step)

    def launches(kind: CallKind) -> Ints:
        return sum_by(work.step_of_call, markers, calls.count * (calls.kind == kind))

    graphs, kernels = launches(CallKind.GRAPH), launches(CallKind.KERNEL)
    duration = (operations.end - operations.start) * (operations.kind != OperationKind.MEMORY)
    gpu_ns = sum_by(work.step_of_operation, markers, duration)
    doubtful = 0
    if is_step.any() and not is_step.all():
        collectives = np.flatnonzero(work.collective > 0)
        step, waits = work.step_of_operation[collectives], duration[collectives]
        compute_ns = gpu_ns - sum_by(step, markers, waits)
        doubtful = _doubtful_passes(work, is_step, graphs, kernels, compute_ns)
    # Launches that have no GPU record took time too.
    lost = sum_by(work.step_of_call, markers, calls.is_launch & ~work.recorded)
    is_timed = (
        gpu_ns[is_step].any() and 2 * lost[~is_step].sum() <= (graphs + kernels)[~is_step].sum()
    )
    return Outside(
        launches=int((graphs + kernels)[~is_step].sum()),
        all_launches=int((graphs + kernels).sum()),
        gpu_share=gpu_ns[~is_step].sum() / gpu_ns.sum() if is_timed else None,
        doubtful_passes=doubtful,
    )


def _doubtful_passes(work: Work, is_step: Bools, graphs: Ints, kernels: Ints, gpu_ns: Ints) -> int:
    """All eager passes, but for those that are plainly start-up or a prefill."""
    loose = float(np.median(kernels[is_step]))
    per_graph = max(_LOOSE_KERNELS_PER_PIECE, loose / max(np.median(graphs[is_step]), 1))
    eager = kernels - graphs * per_graph
    is_pass = ~is_step & (eager >= _FEWEST_KERNELS_OF_A_PASS)
    # A part of a replayed step, cut off by an end of the trace, has no more than a whole one.
    is_pass &= (eager > loose) | (np.median(graphs[is_step]) == 0)
    if not is_pass.any():
        return 0
    passes = np.ceil(eager / _largest_pass(work, is_step)).astype(np.int64) * is_pass

    usual_ns = np.median(gpu_ns[is_step])
    heavy = (usual_ns > 0) & (gpu_ns > HEAVY * usual_ns)
    # Between the last capture and the first step there is room for a few prefills, and no more.
    early = np.cumsum(is_step) == 0
    serving = early & (np.arange(len(early)) > _last_capture(work, early))
    serving &= is_pass & (gpu_ns >= LIGHT * usual_ns)
    like_step = serving & (usual_ns > 0) & ~heavy & (passes == 1)
    too_many = passes[serving].sum() > _MOST_EARLY_PASSES
    is_pass &= ~early | (serving if too_many else like_step & (like_step.sum() > 1))
    passes *= is_pass

    lone = is_pass & (passes == 1) & previous(~is_pass, True) & np.append(~is_pass[1:], True)
    prefill = lone & heavy
    if prefill.sum() > max(1, _MOST_PREFILLS_PER_STEP * is_step.sum()) or _keep_time(
        prefill, is_step
    ):
        prefill[:] = False
    return int(passes[~(prefill | (lone & _follows_pause(work, is_step)))].sum())


def _keep_time(passes: Bools, is_step: Bools) -> bool:
    """As an eager target model does, between its draft's graphs. Prefills come when they will."""
    steps_between = np.diff(np.cumsum(is_step)[passes])
    if len(steps_between) < _FEWEST_IN_TIME:
        return False
    usual = np.median(steps_between)
    return bool(usual <= _MOST_DRAFTS and np.mean(steps_between == usual) >= _MOST)


def _last_capture(work: Work, among: Bools) -> int:
    markers = work.step_of_call[work.calls.kind == CallKind.CAPTURED]
    return int(markers[among[markers]].max(initial=UNKNOWN))


def _largest_pass(work: Work, is_step: Bools) -> float:
    launch_step = np.where(work.calls.is_launch, work.step_of_call, UNKNOWN)
    sized = is_step & (sum_by(launch_step, len(is_step), work.kernels == UNKNOWN) == 0)
    if not sized.any():
        return _LARGEST_PASS
    kernels = sum_by(launch_step, len(is_step), work.kernels)[sized]
    return float(
        min(_PASS_IN_STEPS * max(np.median(kernels), 1), max(_LARGEST_PASS, kernels.max()))
    )


def _follows_pause(work: Work, is_step: Bools) -> Bools:
    """No request was running, so what comes next is a prefill."""
    markers = len(is_step)
    start = -max_by(work.step_of_call, markers, -work.calls.start.astype(np.int64), -LATEST)
    end = np.maximum(
        max_by(work.step_of_call, markers, work.calls.end, EARLIEST),
        max_by(work.step_of_operation, markers, work.operations.end, EARLIEST),
    )
    earlier = previous(np.maximum.accumulate(end), EARLIEST)
    periods = np.maximum(np.diff(start), (end - np.maximum(start, earlier))[:-1])[is_step[:-1]]
    return start - earlier > _PAUSE_IN_PERIODS * (np.median(periods) if len(periods) else np.inf)
