"""Checks on GPU records and their times. Each returns what it found, or raises."""

from collections.abc import Sequence
from statistics import median

from gpuprobe.hardware.harness.observed import Step
from gpuprobe.hardware.selftest.evidence import (
    WINDOWS,
    CannotTellError,
    Evidence,
    Run,
    WrongError,
    compare,
    timed,
)
from gpuprobe.hardware.workload.plan import LAYER_GRAPH_KERNELS, LAYERS, MODEL_SHAPES
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import UNKNOWN
from gpuprobe.util.words import counted

# The GPU's timer may tick once a microsecond, and a kernel takes a few to start and to end.
SHORTER_NS, LONGER_NS = 2_000, 10_000
# Tracing that stops under a running kernel is reported to make it milliseconds longer.
SPOILED_NS = 500_000
CLOCK_SKEW_NS = 50_000
_HOST_CLOCK_SHARE, _HOST_CLOCK_NS = 0.03, 1_000_000
_SHARED_GPU = "another process on this GPU can cause that"


def microseconds(ns: float) -> str:
    return f"{ns / 1000:,.1f} µs"


def spins_of(steps: Sequence[Step]) -> list[int]:
    return [duration for step in steps for duration in step["spins_ns"]]


def _check_records(run: Run, steps: Sequence[Step]) -> int:
    return compare(
        run, steps, lambda step: {"evidence": "executed", "kernels": run.answer(step).kernels}
    )


def _check_median(run: Run, steps: Sequence[Step], where: str) -> float:
    spins, known = spins_of(steps), run.plan.spin_ns
    if not spins:
        raise CannotTellError(f"no kernel of known duration was timed in {where}")
    middle = median(spins)
    if not known - SHORTER_NS <= middle <= known + LONGER_NS:
        raise WrongError(
            f"a kernel of {microseconds(known)} was measured as {microseconds(middle)} in {where}"
        )
    return middle


def kernel_records(evidence: Evidence) -> str:
    run = evidence.watched("full")
    return f"all kernels of {counted(_check_records(run, run.steps()), 'step')}"


def layer_marks(evidence: Evidence) -> str:
    """Steps that lack records are left to the checks of those."""
    run = evidence.watched("full")
    steps = [step for step in run.steps(*MODEL_SHAPES) if step["spins_ns"]]
    if not steps:
        raise CannotTellError("no layer's kernels were timed")
    # A mark is a layer, an operator, and whether it is on a spin. Layers run one after another.
    spins = [(layer, Operator.ATTENTION, True) for layer in range(LAYERS)]
    others = [(layer, UNKNOWN, False) for layer in range(LAYERS)] * (LAYER_GRAPH_KERNELS - 1)
    for step in steps:
        marks, where = step["marks"], f"{run.plan.shape(step['index'])} step {step['index']}"
        if not marks:
            raise WrongError(f"no kernel of {where} has a mark, so layers can only be inferred")
        is_whole = step["kernels"] == run.answer(step).kernels
        in_order = [mark for mark in marks if mark[2]] == spins
        if is_whole and not (in_order and sorted(marks) == sorted(spins + others)):
            raise WrongError(f"the kernels of {where} have wrong marks, or lack some")
    return f"{counted(LAYERS, 'layer')} in each of {counted(len(steps), 'step')}"


def nothing_lost(evidence: Evidence) -> str:
    for run in evidence.each_mode():
        if run.seen.unmatched_kernels:
            kernels = counted(run.seen.unmatched_kernels, "kernel")
            raise WrongError(f"{run.name} run: {kernels} had no launch call")
        discarded = run.seen.recording.discarded if run.seen.recording else {}
        # Sampled mode discards the records of start-up by design.
        if lost := {why: n for why, n in discarded.items() if n and why != "outside_window"}:
            raise WrongError(f"{run.name} run: records were discarded: {lost}")
    return "none dropped, without times, or without a call"


def windows(evidence: Evidence) -> str:
    run = evidence.watched("sampled")
    planned = {index for window in WINDOWS for index in window}
    found = {step["index"] for step in run.steps() if step["kernels"]}
    if untraced := sorted(set(WINDOWS[0]) - found):
        raise WrongError(f"step {untraced[0]} of the first window has no GPU records")
    planned |= {step["index"] for step in run.steps() if step["traced_for"] == "change"}
    if stray := sorted(found - planned):
        raise WrongError(f"step {stray[0]} has GPU records, and is in no window")
    _check_records(run, [step for step in run.steps() if step["index"] in WINDOWS[0]])
    return f"the first {len(WINDOWS[0])} steps are timed, and none between windows"


def later_windows(evidence: Evidence) -> str:
    run = evidence.watched("sampled")
    later = {index for window in WINDOWS[1:] for index in window}
    steps = _check_records(run, [step for step in run.steps() if step["index"] in later])
    return f"all kernels of {steps} steps in {len(WINDOWS) - 1} windows"


def kernel_times(evidence: Evidence) -> str:
    run = evidence.watched("full")
    medians = [_check_median(run, run.steps(shape), f"{shape} steps") for shape in MODEL_SHAPES]
    found = ", ".join(f"{value / 1000:.1f}" for value in medians)
    return f"{run.plan.spin_ns / 1000:g} µs measured as {found} ({', '.join(MODEL_SHAPES)})"


def window_times(evidence: Evidence) -> str:
    run = evidence.watched("sampled")
    longest = max(spins_of(run.steps()), default=0)
    if longest > run.plan.spin_ns + SPOILED_NS:
        known = microseconds(run.plan.spin_ns)
        raise WrongError(
            f"a kernel of {known} was measured as {microseconds(longest)}; {_SHARED_GPU}"
        )
    for window in WINDOWS:
        steps = [step for step in run.steps() if step["index"] in window]
        _check_median(run, steps, f"the window at step {window.start}")
    return f"{run.plan.spin_ns / 1000:g} µs measured as {microseconds(longest)} at most"


def _all_timed(evidence: Evidence) -> Run:
    run = evidence.watched("full")
    if len(timed(run.steps())) != run.plan.steps:
        raise CannotTellError("not every step of the full run was timed")
    return run


def step_times(evidence: Evidence) -> str:
    run = _all_timed(evidence)
    for shape in MODEL_SHAPES:
        steps = run.steps(shape)
        answer, compute = run.answer(steps[0]), median(step["compute_ns"] for step in steps)
        least = answer.layers * (run.plan.spin_ns - SHORTER_NS)
        most = answer.layers * run.plan.spin_ns + answer.kernels * LONGER_NS
        if not least <= compute <= most:
            raise WrongError(
                f"{shape} steps have {microseconds(compute)} of compute, not "
                f"{microseconds(least)} to {microseconds(most)}"
            )
    recorded, on_host = sum(step["wall_ns"] for step in run.steps()), sum(run.outcome.laps_ns)
    found = f"steps sum to {recorded / 1e6:.2f} ms; the host measured {on_host / 1e6:.2f}"
    if abs(recorded - on_host) > _HOST_CLOCK_SHARE * on_host + _HOST_CLOCK_NS:
        raise WrongError(found)
    return found


def clocks(evidence: Evidence) -> str:
    # Each of these steps waits for the GPU, so its work lies within its range on the host.
    steps = _all_timed(evidence).steps()
    early = max(step["host_start"] - step["gpu_start"] for step in steps)
    late = max(step["gpu_end"] - step["host_end"] for step in steps)
    if early > CLOCK_SKEW_NS:
        raise WrongError(f"work seems to start {microseconds(early)} before its step began")
    if late > CLOCK_SKEW_NS:
        raise WrongError(f"work seems to end {microseconds(late)} after the host saw it end")
    if max(early, late) <= 0:
        return "all work lies within its step"
    return f"work lies {microseconds(max(early, late))} outside its step at most"
