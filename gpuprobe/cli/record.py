import contextlib
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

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
from gpuprobe.errors import CommandNotRunError
from gpuprobe.render.terminal import paragraphs, plain


def record(
    command: Annotated[
        list[str], typer.Argument(metavar="CMD", help="The program to run, and its arguments.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="A new run folder.  [default: gpuprobe-DATE-TIME]"
        ),
    ] = None,
    timing: TimingOption = Timing.SAMPLED,
    step: RangeOption = None,
    max_size: MaxSizeOption = DEFAULT_MAX_SIZE,
) -> None:
    """Run a server or any CUDA program under the recorder. Exits as the command did."""
    from gpuprobe.record import environment, launcher, manifest

    options = checked_options(timing, step, max_size)
    folder = output or _unused_name()
    run = manifest.describe_run(command, timing.value, step)
    manifest.create_run_folder(folder, run)
    _say(f"gpuprobe: recording to {plain(str(folder))}\n")
    for name in environment.held_by_another_tool(os.environ):
        _say(f"gpuprobe: another tool has set {name}, so those calls go to it and not to us\n")

    variables = environment.recording_environment(os.environ, folder, options)
    try:
        run.exit_code = launcher.run(command, variables, folder / manifest.OUTPUT)
    except CommandNotRunError:
        manifest.empty_unused_run_folder(folder)
        raise
    run.ended = manifest.now()
    # From here on, nothing may replace the command's exit code.
    try:
        manifest.write_manifest(folder, run)
    except OSError as error:
        _say(f"gpuprobe: the manifest was not updated: {error.strerror}\n")
    try:
        _say("\n" + _closing_words(folder))
    except (Exception, KeyboardInterrupt) as error:
        _say(f"gpuprobe: no verdict yet: {plain(str(error)) or 'interrupted'}\n{_next(folder)}\n")
    raise typer.Exit(run.exit_code)


def _unused_name() -> Path:
    stem = time.strftime("gpuprobe-%Y%m%d-%H%M%S")
    return Path(f"{stem}-{os.getpid()}" if os.path.lexists(stem) else stem)


def _say(text: str) -> None:
    """Unbuffered, to stderr: stdout is the command's, and the terminal may be gone."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(sys.stderr.encoding, "replace"))


def _next(folder: Path) -> str:
    return f"Next: gpuprobe report {plain(shlex.quote(str(folder)))}"


def _closing_words(folder: Path) -> str:
    from gpuprobe.analysis.report import build_verification
    from gpuprobe.render.verdict_text import render_verification

    verdict = render_verification(build_verification(load([folder])))
    return paragraphs(verdict.splitlines(), [_next(folder)])
