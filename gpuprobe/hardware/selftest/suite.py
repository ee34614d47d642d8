"""Makes the runs, and has them judged."""

import shutil
import time
from pathlib import Path

from gpuprobe._version import __version__
from gpuprobe.analysis.report import SCHEMA
from gpuprobe.hardware.harness.machine import Machine, examine
from gpuprobe.hardware.harness.observed import observe, read_profile
from gpuprobe.hardware.harness.runner import (
    RECORDING,
    TORCH_TRACE,
    Framework,
    Outcome,
    OutOfTimeError,
    RunError,
    Runner,
    read_answer,
)
from gpuprobe.hardware.selftest.checks import Check, judge, skip_all
from gpuprobe.hardware.selftest.evidence import (
    MODES,
    NSYS_SKIPPED,
    NSYS_STEPS,
    PLANS,
    Evidence,
    Run,
    WrongError,
)
from gpuprobe.hardware.selftest.overhead import Overhead, Round, measure_round, summarise
from gpuprobe.hardware.selftest.result import Result, conclude
from gpuprobe.model.manifest import now
from gpuprobe.record.nsys import nsys_command
from gpuprobe.util.errors import GpuprobeError

_RECORD_OPTIONS: dict[str, list[str] | None] = {
    **{mode: ["--timing", mode] for mode in MODES},
    "profiler": None,
    "handover": ["--timing", "sampled"],
    "nsys": ["--nsys", "--nsys-skip", str(NSYS_SKIPPED), "--nsys-steps", str(NSYS_STEPS)],
}


def run_selftest(runner: Runner, rounds: int) -> Result:
    started, start = now(), time.monotonic_ns()
    machine = examine(runner)
    checks: list[Check] = []
    synthetic = False
    for framework in machine.frameworks:
        evidence = gather(runner, framework)
        checks += judge(framework.name, evidence)
        synthetic |= any(run.seen.synthetic for run in evidence.runs.values() if run.observed)
    if machine.frameworks:
        for name, reason in machine.unusable.items():
            checks += skip_all(name, f"{name} cannot be used: {reason}")
    checks_were_cut_short = runner.ran_out_of_time
    overhead, harm = measure_overhead(runner, machine, checks, rounds)
    checks += harm
    verdict, message = conclude(checks, checks_were_cut_short)
    return Result(
        schema=SCHEMA,
        gpuprobe=__version__,
        synthetic=synthetic,
        verdict=verdict,
        message=message,
        started=started,
        duration_ns=time.monotonic_ns() - start,
        folder=str(runner.folder),
        machine=machine,
        checks=checks,
        overhead=overhead,
    )


def gather(runner: Runner, framework: Framework) -> Evidence:
    evidence = Evidence()
    for name, plan in PLANS.items():
        if plan.profile_from is not None and framework.name != "torch":
            continue
        if name == "nsys" and not shutil.which(nsys_command()):
            evidence.not_run[name] = "nsys is not on PATH"
            continue
        try:
            evidence.runs[name] = make_run(runner, framework, name)
        except (RunError, GpuprobeError) as error:
            evidence.broken[name] = str(error)
        except OutOfTimeError as error:
            evidence.not_run[name] = str(error)
    return evidence


def make_run(runner: Runner, framework: Framework, name: str) -> Run:
    place = f"{framework.name}/{name}"
    runner.run(place, framework, PLANS[name], _RECORD_OPTIONS[name])
    return read_run(runner.folder / place)


def read_run(folder: Path) -> Run:
    """From the folder alone, so that a kept one can be judged again with no GPU."""
    name = folder.name
    run = Run(name, PLANS[name], read_answer(folder, Outcome))
    if _RECORD_OPTIONS[name] is not None:
        run.observed = observe(folder / RECORDING)
    if run.plan.profile_from is not None:
        run.profile = read_profile(folder / TORCH_TRACE)
    return run


def measure_overhead(
    runner: Runner, machine: Machine, checks: list[Check], wanted: int
) -> tuple[Overhead, list[Check]]:
    """Also a failed check, if the recorder broke one of these longer runs."""
    if not wanted:
        return Overhead(skipped="--rounds is 0"), []
    attached = {c.framework for c in checks if (c.id, c.status) == ("attached", "passed")}
    usable = [framework for framework in machine.frameworks if framework.name in attached]
    if not usable:
        return Overhead(skipped="the recorder has not been seen to work in every mode"), []
    # Every run is a new process, and CuPy is the quicker to start.
    framework = min(usable, key=lambda candidate: candidate.name != "cupy")
    rounds: list[Round] = []
    try:
        for number in range(wanted):
            rounds.append(measure_round(runner, framework, number))
    except OutOfTimeError as error:
        if len(rounds) < 2:
            return Overhead(skipped=str(error)), []
    except (RunError, WrongError, GpuprobeError) as error:
        claim = "The overhead runs finish, and are recorded to the end"
        failure = Check("overhead-runs", framework.name, "failed", claim, str(error))
        return Overhead(skipped="one of its runs failed"), [failure]
    return Overhead(framework.name, len(rounds), summarise(rounds)), []
