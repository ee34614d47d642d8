"""The run folder of `record --nsys`: nsys saw the launches, and our hooks know the rest."""

import re
from pathlib import Path

import numpy as np

from gpuprobe.engines.known import SPAWN_SETTINGS
from gpuprobe.model.manifest import NSYS_EXPORT, NSYS_LOG, NSYS_REPORT
from gpuprobe.model.trace import Process, Trace
from gpuprobe.readers.common.merging import FolderTrace
from gpuprobe.readers.nsys import export as nsys_export
from gpuprobe.util.words import counted

_NO_CUDA = "nsys saw no CUDA call. There may be no GPU here, or nsys is older than the driver."


def adopt_nsys_capture(folder: Path, trace: FolderTrace, step: re.Pattern[str] | None) -> None:
    """Puts the processes that nsys saw in place of the recorded ones."""
    if not (folder / NSYS_EXPORT).exists():
        trace.silence = [_why_no_export(folder, trace)]
        return
    capture = nsys_export.read(folder / NSYS_EXPORT)
    ran = {process.pid: _steps_run(process) for process in trace.processes}
    if max(trace.starts.values(), default=1) > 1:
        capture.processes = [process for process in capture.processes if process.pid in ran]
    recorded = {process.pid: process for process in trace.processes}
    for process in capture.processes:
        # The ranges hold only the facts that fit, and only up to the last step's start.
        if own := recorded.get(process.pid):
            process.pauses, process.pauses_left_out = own.pauses, own.pauses_left_out
            process.weights, process.gpu_uuid = own.weights, own.gpu_uuid
    trace.processes = []
    trace.absorb(capture)
    trace.silence = [_NO_CUDA]

    captured = {process.pid: len(process.hook_steps) for process in trace.processes}
    if absent := [pid for pid, steps in ran.items() if steps and not captured.get(pid)]:
        trace.lacks_processes = True
        trace.caveats.append(
            f"The nsys capture has no step of {counted(len(absent), 'process')} that ran steps. "
            f"nsys can miss forked workers, so set {SPAWN_SETTINGS}."
        )
    most_ran, most_captured = (max(steps.values(), default=0) for steps in (ran, captured))
    if most_captured < most_ran:
        trace.caveats.append(
            f"nsys captured {most_captured:,} of {counted(most_ran, 'step')}; choose others with "
            "--nsys-skip and --nsys-steps."
        )
    if step:
        for process in trace.processes:
            _keep_ranges(process, step)


def _steps_run(process: Process) -> int:
    return process.recording.steps if process.recording and len(process.hook_steps) else 0


def _why_no_export(folder: Path, recorded: Trace) -> str:
    if (folder / NSYS_REPORT).exists():
        return (
            f"The nsys report has not been exported. If `record` has ended, run in the run folder: "
            f"nsys export -t sqlite -o {NSYS_EXPORT} {NSYS_REPORT}"
        )
    if steps := max(map(_steps_run, recorded.processes), default=0):
        return (
            f"nsys has made no report after {counted(steps, 'step')}: its capture has not begun "
            f"or not ended. Check --nsys-skip, and see {NSYS_LOG}."
        )
    return (
        "nsys has made no report, since no step was marked. With --nsys-steps 0 it captures the "
        "whole run."
    )


def _keep_ranges(process: Process, pattern: re.Pattern[str]) -> None:
    names = np.unique(process.ranges.name).tolist()
    wanted = [name for name in names if pattern.match(process.names[name])]
    process.ranges = process.ranges.take(np.isin(process.ranges.name, wanted))
    process.ranges_are_steps = True
