"""Runs a plan, which is one trial or a sweep's rounds of them, and words the result."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from gpuprobe._version import __version__
from gpuprobe.hardware.allreduce import readiness, trials
from gpuprobe.hardware.allreduce.launching import Launcher, Torchrun, launched, rank_environment
from gpuprobe.hardware.allreduce.plan import Plan
from gpuprobe.hardware.allreduce.ranking import rank_settings
from gpuprobe.hardware.allreduce.result import (
    DEFAULT,
    FAULTS,
    Finding,
    Result,
    Setting,
    Sweep,
    Timing,
)
from gpuprobe.hardware.allreduce.run_settings import adopt, changes_to_shell
from gpuprobe.hardware.allreduce.settings import describe_own, list_settings
from gpuprobe.hardware.doctor.nccl_log import Choice, read_choices
from gpuprobe.hardware.harness.runner import RunError
from gpuprobe.model.manifest import describe_run
from gpuprobe.model.nccl_settings import RunSettings
from gpuprobe.util.errors import GpuprobeError, InputError
from gpuprobe.util.files import read_text
from gpuprobe.util.words import counted, duration, percent, some_of

Progress = Callable[[str], None]
_PROBE_SECONDS = 120


def run_benchmark(
    plan: Plan,
    of_run: RunSettings | None,
    python: str,
    folder: Path,
    torchrun: Torchrun | None,
    progress: Progress,
) -> Result:
    context = describe_run([], "off", None)  # It masks secrets, and bytes that are not text.
    from_run = adopt(of_run, context.environment) if of_run else None
    used = rank_environment(torchrun, changes_to_shell(from_run))
    shown = context.environment | (from_run.taken if from_run else {})
    environment = {k: v for k, v in shown.items() if used.get(k) not in (None, "lo")}
    result = Result(
        kind="allreduce",
        backend=plan.backend,
        device="gpu" if plan.backend == "nccl" else "cpu",
        dtype=plan.dtype,
        allreduces_per_step=plan.allreduces,
        environment=environment,
        run_settings=from_run,
        python=python,
        gpuprobe=__version__,
        started=context.started,
    )
    settings = list_settings(environment, plan.rounds is not None)
    rounds: dict[str, list[trials.Trial]] = {}
    try:
        with launched(python, folder, torchrun, used) as launcher:
            progress("starting torch")
            if obstacle := _examine(launcher, plan, settings, result):
                result.findings, result.message = [obstacle], obstacle.message
                result.logs = str(folder) if obstacle.id == "probe" else None
                return result
            _run_trials(launcher, plan, settings, result, rounds, progress)
    except RunError as error:
        advice = "Check that every node runs the same command." if torchrun else readiness.GET_TORCH
        result.findings.append(Finding("launcher", f"{python} failed: {error}.", advice))
    for setting in settings:
        if setting.status == "measured" and rounds.get(setting.name):
            setting.timings = trials.summarise(plan, rounds[setting.name])
        elif setting.status == "measured":
            setting.status, setting.note = "skipped", "not reached"
    if result.findings or "NCCL_DEBUG" in environment:
        result.logs = str(folder)
        result.choices = _logged_choices(folder / _trial_name(0, 0) / "0.log")
    _conclude(plan, settings, result)
    return result


def _trial_name(turn: int, setting: int) -> str:
    return f"round-{turn + 1}-setting-{setting}"


def _logged_choices(log: Path) -> list[Choice] | None:
    """Only rank 0 logs them."""
    try:
        return read_choices(read_text(log)) or None
    except InputError:  # The timings are worth having without it.
        return None


def _examine(
    launcher: Launcher, plan: Plan, settings: Sequence[Setting], result: Result
) -> Finding | None:
    torchrun = launcher.torchrun
    taken = result.run_settings and result.run_settings.taken
    started = launcher.start(plan.timeout, msgspec.to_builtins([plan, settings, taken]))
    if not started["torch"]:
        message = f"torch cannot be imported by {result.python}: {started['why_not']}."
        return Finding("no-torch", message, readiness.GET_TORCH)
    if not started.get("agreed", True):
        raise GpuprobeError(
            "the nodes differ in their options or in the NCCL variables that are swept; start the "
            "same command on each"
        )
    gpus = 1 if torchrun else plan.ranks
    probes = launcher.run("probe", "probe", 1, _PROBE_SECONDS, {}, backend=plan.backend, gpus=gpus)
    result.torch, result.nccl = started["torch"], probes[0].probe.nccl if probes[0].probe else None
    result.hosts = list(dict.fromkeys(ending.host for ending in probes))
    result.gpus = readiness.list_gpus(probes)
    result.synthetic = any(ending.probe and ending.probe.synthetic for ending in probes)
    result.caveats = readiness.gpu_caveats(probes)
    if plan.backend == "nccl" and (found := readiness.find_obstacle(plan, probes, bool(torchrun))):
        return found
    result.ranks = plan.ranks or len(result.gpus)
    return None


def _run_trials(
    launcher: Launcher,
    plan: Plan,
    settings: Sequence[Setting],
    result: Result,
    rounds: dict[str, list[trials.Trial]],
    progress: Progress,
) -> None:
    count, numbered = plan.rounds or 1, list(enumerate(settings))
    for turn in range(count):
        # Each round starts further on, so that drift does not always fall on the same setting.
        first = turn * len(settings) // count
        for number, setting in numbered[first:] + numbered[:first]:
            if setting.status != "measured":
                continue
            progress(f"round {turn + 1} of {count}: {setting.name}" if plan.rounds else "measuring")
            trial = launcher.run(
                _trial_name(turn, number),
                "measure",
                result.ranks or 0,
                plan.timeout,
                setting.variables,
                backend=plan.backend,
                dtype=plan.dtype,
                sizes=list(dict.fromkeys(size.bytes for size in plan.sizes)),
                graphs=plan.graphs,
                duration=plan.duration,
            )
            p2p_is_off = (result.environment | setting.variables).get("NCCL_P2P_DISABLE") == "1"
            if fault := trials.find_fault(trial, plan.timeout, plan.backend, p2p_is_off):
                setting.status, fault.setting = fault.id, setting.name
                result.findings.append(fault)
                progress(f"{setting.name}: {fault.id}")
            else:
                rounds.setdefault(setting.name, []).append(trial)
            if stuck := trials.find_survivors(trial):
                result.findings.append(stuck)
                return


def _conclude(plan: Plan, settings: Sequence[Setting], result: Result) -> None:
    result.timings = settings[0].timings
    faults = [f for f in result.findings if f.id in FAULTS]
    complete = result.timings and not result.findings
    result.verdict = "failed" if faults else "measured" if complete else "unknown"
    sentences = []
    if result.timings:
        sentences.append(_headline(plan, trials.as_served(result.timings), result))
    elif result.findings and not (plan.rounds and result.ranks):
        sentences.append(result.findings[0].message)
    if plan.rounds and result.ranks:
        if failed := [s for s in settings if s.status not in ("measured", "skipped")]:
            named = some_of([f"{setting.name} ({setting.status})" for setting in failed], 3)
            sentences.insert(0, f"{counted(len(failed), 'setting')} gave no timing: {named}.")
        result.sweep, trade_offs = rank_settings(plan, settings)
        result.findings += trade_offs
        sentences.append(_sweep_verdict(plan, result.sweep))
    result.message = " ".join(sentences)
    if any(setting.timings for setting in settings):
        result.caveats += plan.caveats
    if plan.backend == "nccl":
        result.caveats += describe_own(result.environment, plan.rounds is not None)
    if result.ranks == 1:
        result.caveats.insert(
            0,
            "A single rank transfers nothing: this only checks that the benchmark runs, and "
            "is not a baseline.",
        )


def _headline(plan: Plan, timings: Sequence[Timing], result: Result) -> str:
    among = counted(result.ranks or 0, "GPU" if plan.backend == "nccl" else "CPU process")
    first = timings[0]
    step = [t for t, size in zip(timings, plan.sizes, strict=True) if size.per_step] or [first]
    total = duration(sum(timing.ns_per_step or 0 for timing in step))
    calls = f"{sum(timing.calls_per_step or 0 for timing in step):g} allreduces of a decode step"
    in_all = f"or {total} for the {calls}"
    if len(step) > 1:
        in_all = f"and {calls} take {total} at their {len(step)} sizes"
    return (
        f"An allreduce of {first.bytes:,} bytes on {among} takes "
        f"{first.median_ns / 1000.0:,.1f} µs{' in a graph' * (first.mode == 'graph')}, {in_all}."
    )


def _sweep_verdict(plan: Plan, sweep: Sweep) -> str:
    if plan.backend == "gloo":
        return "NCCL variables have no effect on gloo, so the settings differ only by noise."
    best = next((setting for setting in sweep.settings if setting.name == sweep.best), None)
    if best is None:
        if sweep.noise is None:
            return "The settings could not be compared."
        doubt = "" if sweep.is_conclusive else " That noise could hide a gain: raise --rounds."
        return (
            f"No setting beats the {DEFAULT} for decode by more than the noise, which is up to "
            f"{sweep.noise:.0%}.{doubt}"
        )
    change = best.changes[0]
    takes = f"{change.median_ns / 1e3:,.1f} µs"
    if change.change is None:
        return f"With `{best.name}` it works, at {takes} for {change.bytes:,} bytes."
    harms = any(other.effect == "slower" for other in best.changes)
    return (
        f"`{best.name}` takes {percent(-change.change)} less time, "
        f"{takes}{', but is slower at a larger size' * harms}."
    )
