"""What the commands that read inputs share."""

import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.errors import GpuprobeError, InputError

if TYPE_CHECKING:
    from gpuprobe.analysis.steps import Analysis


class TextOrJson(str, Enum):
    TEXT = "text"
    JSON = "json"


Inputs = Annotated[
    list[Path],
    typer.Argument(
        metavar="INPUT",
        help="Run folders, nsys SQLite exports, torch profiler traces, or folders of these.",
        readable=False,  # The reader's own error names the remedy.
    ),
]
StepOption = Annotated[
    str | None,
    typer.Option(
        "--step", metavar="REGEX", help="Mark steps by the ranges whose names begin with a match."
    ),
]
RankOption = Annotated[
    list[int] | None,
    typer.Option("--rank", metavar="N", help="Only this rank. May be repeated."),
]
FormatOption = Annotated[TextOrJson, typer.Option("--format", help="Output format.")]
OutputOption = Annotated[
    Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")
]


def compile_step(step: str | None) -> re.Pattern[str] | None:
    if step == "":
        raise GpuprobeError("--step is empty; give the start of a range's name")
    try:
        return None if step is None else re.compile(step)
    except re.error as error:
        raise GpuprobeError(
            f"--step {step}: not a regular expression ({error}); put \\ before [, ( and the like"
        ) from error


def load(
    inputs: Sequence[Path], step: str | None = None, ranks: list[int] | None = None
) -> "Analysis":
    from gpuprobe.analysis.steps import analyse
    from gpuprobe.readers import read_inputs

    pattern = compile_step(step)
    analysis = analyse(read_inputs(inputs), pattern)
    return analysis.only(ranks) if ranks else analysis


def protect_inputs(output: Path | None, inputs: Sequence[Path]) -> None:
    if output is None or not output.is_file():
        return
    from gpuprobe.readers import is_input

    if is_input(output, inputs):
        raise InputError(output, "it is part of the input", "choose another file with -o")


def emit(pieces: Iterable[str], output: Path | None = None) -> None:
    try:
        if output is None:
            sys.stdout.writelines(pieces)
            sys.stdout.flush()
        else:
            with output.open("w", encoding="utf-8") as file:
                file.writelines(pieces)
    except OSError as error:
        if output is None:
            # Otherwise Python tries to flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(128 + signal.SIGPIPE) from error
        raise InputError(
            output or Path("stdout"), f"cannot write ({error.strerror})", "write somewhere else"
        ) from error
