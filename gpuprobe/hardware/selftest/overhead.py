"""What each timing mode adds to a step, against no recorder."""

import math
import shutil
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

import msgspec

from gpuprobe.hardware.harness.observed import observe
from gpuprobe.hardware.harness.runner import RECORDING, Framework, Runner
from gpuprobe.hardware.selftest.count_checks import check_attached, check_outcome
from gpuprobe.hardware.selftest.evidence import WINDOW_INTERVAL, Run, WrongError, timed
from gpuprobe.hardware.workload.plan import ANSWERS, MODEL_SHAPES, Plan
from gpuprobe.util.student_t import student_t

BASELINE = "none"
MODES = (BASELINE, "off", "sampled", "full")
# The first lap warms up and holds the long first window. Each later one holds one sampled window.
# Kernels take no time, so that nothing hides the cost of a launch.
PLAN = Plan(
    steps=WINDOW_INTERVAL * (1 + len(MODEL_SHAPES)),
    shapes=("full", *MODEL_SHAPES),
    lap_steps=WINDOW_INTERVAL,
    spin_ns=0,
    marks_layers=False,
)

# For each mode, the time of a step of each shape.
Round = Mapping[str, Mapping[str, float]]


class Cost(msgspec.Struct):
    timing: str
    path: str
    kernels: int  # in a step
    baseline_ns: float  # a step with no recorder
    added_ns: float
    noise_ns: float  # half of the 95% interval of `added_ns`
    above_noise: bool
    added_ns_by_round: list[float]


class Overhead(msgspec.Struct):
    framework: str | None = None
    rounds: int = 0
    costs: list[Cost] = []
    skipped: str | None = None


def order_of(round_number: int) -> tuple[str, ...]:
    """Each round starts one mode later, so that drift does not always fall on the same one."""
    first = round_number % len(MODES)
    return MODES[first:] + MODES[:first]


def measure_round(runner: Runner, framework: Framework, number: int) -> Round:
    times = {}
    for mode in order_of(number):
        name = f"overhead/{number + 1}-{mode}"
        options = None if mode == BASELINE else ["--timing", mode]
        run = Run(name, PLAN, runner.run(name, framework, PLAN, options))
        check_outcome(run)
        if options:
            recording = runner.folder / name / RECORDING
            run.observed = observe(recording)
            check_recorder_worked(run, mode)
            shutil.rmtree(recording)  # Large, and the same as the runs that are kept.
        laps = zip(MODEL_SHAPES, run.outcome.laps_ns[1:], strict=True)
        times[mode] = {shape: lap / WINDOW_INTERVAL for shape, lap in laps}
    return times


def check_recorder_worked(run: Run, mode: str) -> None:
    """One that gave up would seem to cost nothing."""
    check_attached(run)
    last_lap = run.steps()[-WINDOW_INTERVAL:]
    if any(step["path"] != run.answer(step).path for step in last_lap):
        raise WrongError(f"{run.name} run: the recorder stopped counting")
    if mode != "off" and not timed(last_lap):
        raise WrongError(f"{run.name} run: the recorder stopped timing")


def summarise(rounds: Sequence[Round]) -> list[Cost]:
    """Each mode is set against the baseline of its own round. Needs two rounds or more."""
    t = student_t(0.95, len(rounds) - 1)

    def cost(mode: str, shape: str) -> Cost:
        added = [times[mode][shape] - times[BASELINE][shape] for times in rounds]
        noise = t * stdev(added) / math.sqrt(len(added))
        return Cost(
            timing=mode,
            path=shape,
            kernels=ANSWERS[shape].kernels,
            baseline_ns=round(fmean(times[BASELINE][shape] for times in rounds), 1),
            added_ns=round(fmean(added), 1),
            noise_ns=round(noise, 1),
            above_noise=abs(fmean(added)) > noise,
            added_ns_by_round=[round(value, 1) for value in added],
        )

    return [cost(mode, shape) for mode in MODES[1:] for shape in MODEL_SHAPES]
