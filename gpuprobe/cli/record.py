import contextlib
import os
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.cli.common import load
from gpuprobe.cli.recording_options import (
    DEFAULT_MAX_SIZE,
    MaxSizeOption,
    RangeOption,
    Timing,
    TimingOption,
    checked_options,
)
from gpuprobe.record.environment import Options
from gpuprobe.render.text.terminal import paragraphs, plain
from gpuprobe.util.errors import CommandNotRunError, GpuprobeError

if TYPE_CHECKING:
    from gpuprobe.record.launcher import Launch

_NSYS_STEPS = 100
# A few seconds of reading. A supervisor cannot restart the server until we have exited.
_MOST_BYTES_FOR_A_VERDICT = 100 << 20


def record(
    command: Annotated[
        list[str], typer.Argument(metavar="CMD", help="The program to run, and its arguments.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            help=(
                "The run folder: a new one, or that of a run that has ended.  [default: "
                "gpuprobe-DATE-TIME]"
            ),
        ),
    ] = None,
    timing: TimingOption = Timing.SAMPLED,
    step: RangeOption = None,
    max_size: MaxSizeOption = DEFAULT_MAX_SIZE,
    nvml_interval: Annotated[
        float,
        typer.Option(
            metavar="S",
            help="Seconds between samples of GPU clocks, power and links; 0 turns them off.",
        ),
    ] = 2,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=65535,
            help="Serve Prometheus metrics on this port; 0 picks a free one. A dashboard and "
            "alerts are in share/gpuprobe/monitoring of gpuprobe's environment.",
        ),
    ] = None,
    metrics_host: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="The address to serve metrics on.  [default: 127.0.0.1]"),
    ] = None,
    nsys: Annotated[
        bool,
        typer.Option(
            "--nsys",
            help="Trace a range of steps with Nsight Systems instead of gpuprobe's recorder.",
        ),
    ] = False,
    nsys_skip: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="Steps to skip before the nsys capture.  [default: 0]"
        ),
    ] = None,
    nsys_steps: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help=f"Steps in the nsys capture; 0 for the whole run.  [default: {_NSYS_STEPS}]",
        ),
    ] = None,
) -> None:
    """Run a server or any CUDA program, and record it.

    Launches are counted in every step, and kernels are timed in a sample of steps. Read the run
    folder with `verify`, `report` or `status`, even while the server runs.

    \b
    Example:
      gpuprobe record -o run -- vllm serve MODEL -tp 8

    Exits with the command's exit code.
    """
    from gpuprobe.hardware.topology.survey import surveying
    from gpuprobe.model import manifest
    from gpuprobe.record import environment, gpu_samples, launcher, metrics
    from gpuprobe.record.claim import Claim, DiskFullError
    from gpuprobe.record.output import OutputCopy
    from gpuprobe.record.unrecorded import UnrecordedProcesses
    from gpuprobe.util.masking import find_secrets

    options = checked_options(timing, step, max_size)
    if not (nvml_interval == 0 or 0.1 <= nvml_interval <= 3600):
        raise GpuprobeError(f"--nvml-interval {nvml_interval:g}: give 0.1 to 3600 seconds, or 0")
    if not nsys and (nsys_skip, nsys_steps) != (None, None):
        raise GpuprobeError(
            "--nsys-skip and --nsys-steps apply only to an nsys capture; add --nsys"
        )
    if metrics_port is None and metrics_host is not None:
        raise GpuprobeError("--metrics-host says where metrics are served; add --metrics-port")
    folder = output or unused_name()
    launch = _nsys_launch(folder, options, nsys_skip, nsys_steps) if nsys else launcher.Launch()
    run = manifest.describe_run(command, timing.value, step)
    run.nsys = nsys
    launcher.check_runnable(command[0])
    listener = None if metrics_port is None else metrics.listen(metrics_host, metrics_port)
    share = options.side_file_bytes
    try:
        claim = Claim(folder, run, share, command)
    except DiskFullError as error:
        tell(f"{error}, so the command runs unrecorded; free some space and restart it to record")
        launcher.run_unrecorded(command, folder)
    tell(f"recording to {folder}" + (f", as start {run.start}" if run.start > 1 else ""))
    if claim.is_short_of_room:
        tell("its disk is nearly full, so little or nothing is saved until there is room")
    if listener:
        tell(f"metrics at {metrics.url_of(listener)}")
    if environment.under_nsys(os.environ):
        tell("nsys will trace the launches instead of gpuprobe, with steps marked as NVTX ranges")
    elif not nsys:
        for name in environment.held_by_another_tool(os.environ):
            tell(f"another tool has set {name}, so those calls go to it and not to gpuprobe")

    variables = environment.recording_environment(os.environ, folder, options)
    samples, samples_share = folder / manifest.GPU_SAMPLES, share - claim.history_bytes
    try:
        with (
            surveying(folder, run) as survey,
            gpu_samples.sampling(samples, nvml_interval, samples_share, run.start) as sampler,
            metrics.serving(listener, folder) as metrics_server,
        ):
            copy = OutputCopy(folder, run.start, share, find_secrets(command, os.environ))
            helpers = [helper for helper in (survey, sampler, metrics_server) if helper]
            unrecorded = UnrecordedProcesses(folder)
            run.exit_code = launcher.run(command, variables, copy, launch, helpers, unrecorded)
            run.ended = manifest.now()
    except CommandNotRunError:
        claim.undo()
        raise
    # From here on, nothing may replace the command's exit code.
    try:
        manifest.write_manifest(folder, run)
    except OSError as error:
        tell(f"the manifest was not updated: {error.strerror}")
    claim.release()
    try:
        with launcher.interruptible():
            _say("\n" + _closing_words(folder, timing == Timing.FULL))
    except (Exception, KeyboardInterrupt) as error:
        _say(f"gpuprobe: no verdict yet: {plain(str(error)) or 'interrupted'}\n{_next(folder)}\n")
    raise typer.Exit(run.exit_code)


def _nsys_launch(folder: Path, options: Options, skip: int | None, steps: int | None) -> "Launch":
    from gpuprobe.record.nsys import Bounds, NsysLaunch, find_nsys

    if options.timing != Timing.SAMPLED:
        raise GpuprobeError("--nsys times every step that it captures; drop --timing")
    if options.step and (skip or steps):
        raise GpuprobeError(
            "--step ranges cannot start or stop an nsys capture, so it covers the whole run; drop "
            "--nsys-skip and --nsys-steps, or mark steps with gpuprobe.step"
        )
    if skip and steps == 0:
        raise GpuprobeError("--nsys-steps 0 captures the whole run; drop --nsys-skip")
    default_steps = 0 if options.step else _NSYS_STEPS
    bounds = Bounds(skip or 0, default_steps if steps is None else steps)
    return NsysLaunch(find_nsys(), folder, bounds, tell)


def unused_name() -> Path:
    stem = time.strftime("gpuprobe-%Y%m%d-%H%M%S")
    return Path(f"{stem}-{os.getpid()}" if os.path.lexists(stem) else stem)


def _say(text: str) -> None:
    """Unbuffered, to stderr: stdout is the command's, and the terminal may be gone."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(sys.stderr.encoding, "replace"))


def tell(message: str) -> None:
    _say(f"gpuprobe: {plain(message)}\n")


def _next(folder: Path) -> str:
    return f"Next: gpuprobe report {plain(shlex.quote(str(folder)))}"


def _closing_words(folder: Path, is_full: bool) -> str:
    from gpuprobe.analysis.report import build_verification
    from gpuprobe.model.manifest import NSYS_EXPORT, PROCESSES
    from gpuprobe.model.recording_format import SUFFIX, WINDOW_SUFFIX
    from gpuprobe.render.text.verdict import render_verification

    # Sealed steps are not read, however many there are. Timing windows grow as they are unpacked.
    weights = {
        f"{PROCESSES}/*{SUFFIX}": 1,
        NSYS_EXPORT: 1,
        f"{PROCESSES}/*{WINDOW_SUFFIX}": 8 * is_full,
    }
    sizes = (
        weight * f.stat().st_size for name, weight in weights.items() for f in folder.glob(name)
    )
    if sum(sizes) > _MOST_BYTES_FOR_A_VERDICT:
        raise GpuprobeError("the run is large, and reading it now could delay a restart")
    verdict = render_verification(build_verification(load([folder])))
    return paragraphs(verdict.splitlines(), [_next(folder)])
