"""What the commands that read inputs share."""

import os
import signal
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from gpuprobe.model.selection import KINDS, Choice, Indexes, checked_kinds
from gpuprobe.util.errors import InputError

if TYPE_CHECKING:
    from gpuprobe.analysis.steps import Analysis


Piece = str | bytes  # of a result, whose pieces are all of one type


class TextOrJson(str, Enum):
    TEXT = "text"
    JSON = "json"


Inputs = Annotated[
    list[Path],
    typer.Argument(
        metavar="INPUT",
        help="Run folders, .nsys-rep files, nsys SQLite exports, nsys stats CSVs, torch profiler "
        "traces, vLLM or SGLang logs, or folders of these.",
        readable=False,  # The reader's own error names the remedy.
    ),
]
StepOption = Annotated[
    str | None,
    typer.Option(
        "--step",
        metavar="REGEX",
        help="Treat each NVTX or profiler range whose name starts with REGEX as a step.",
    ),
]
RankOption = Annotated[
    list[int] | None,
    typer.Option("--rank", metavar="N", help="Only this rank. May be repeated."),
]
KindOption = Annotated[
    list[str] | None,
    typer.Option(
        "--kind",
        metavar="KIND",
        help=f"Only steps of this kind: {', '.join(KINDS)}. May be repeated.",
    ),
]
IndexOption = Annotated[
    str | None,
    typer.Option(
        "--index", metavar="A-B", help="Only the steps with these indexes: 100-199, 100- or 100."
    ),
]
LastOption = Annotated[
    str | None,
    typer.Option(
        "--last",
        metavar="SPAN",
        help="Only the steps in the last SPAN of the input: 90s, 5m or 1h30m.",
    ),
]
SinceOption = Annotated[
    str | None,
    typer.Option(
        "--since",
        metavar="TIME",
        help='Only the steps from this time on: "2026-12-31 06:30", 06:30:15 or "10 min ago".',
    ),
]
UntilOption = Annotated[
    str | None,
    typer.Option("--until", metavar="TIME", help="Only the steps that began before this time."),
]
FormatOption = Annotated[TextOrJson, typer.Option("--format", help="Output format.")]
OutputOption = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--output",
        metavar="FILE",
        callback=lambda path: None if str(path) == "-" else path,
        help="Write to this file instead of stdout.",
    ),
]


def choice_of(ranks: list[int] | None, kinds: list[str] | None, index: str | None) -> Choice:
    indexes = None if index is None else Indexes.parse(index)
    return Choice(tuple(ranks or ()), checked_kinds(kinds or []), indexes)


def load(
    inputs: Sequence[Path], step: str | None = None, choice: Choice | None = None
) -> "Analysis":
    from gpuprobe.loading import load_analysis

    return load_analysis(inputs, step, choice or Choice())


@contextmanager
def showing_progress(output: Path | None = None) -> Iterator[Callable[[Iterable[Piece]], None]]:
    """Gives the function that writes the result."""
    from gpuprobe.render.text.progress_bar import ProgressBar
    from gpuprobe.util.progress import stage

    def clear_of_the_bar(pieces: Iterable[Piece]) -> Iterator[Piece]:
        remaining = iter(pieces)
        first = next(remaining, "")
        # A pipe may well end on the same terminal.
        if not _is_file(output):
            bar.close()
        yield first
        yield from remaining

    with ProgressBar() as bar, stage("Summarising"):
        yield lambda pieces: emit(clear_of_the_bar(pieces), output)


def _is_file(output: Path | None) -> bool:
    try:
        return stat.S_ISREG(os.stat(output or sys.stdout.fileno()).st_mode)
    except OSError:
        return False


def protect_inputs(output: Path | None, inputs: Sequence[Path]) -> None:
    if output is None or not output.is_file():
        return
    from gpuprobe.readers import is_input

    if is_input(output, inputs):
        raise InputError(output, "it is part of the input", "choose another file with -o")


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """An earlier result is kept until the new one is whole."""
    import tempfile

    target = path.resolve()
    may_replace = os.access(target.parent, os.W_OK) and os.access(target, os.W_OK)
    # /dev/stdout may lead to a file that the shell holds open.
    if not (target.is_file() and may_replace) or path.parts[1:2] in (("dev",), ("proc",)):
        with path.open("wb") as file:
            yield file
        return
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".gpuprobe-") as folder:
        with (draft := Path(folder, target.name)).open("wb") as file:
            yield file
        draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)


def emit(pieces: Iterable[Piece], output: Path | None = None) -> None:
    try:
        if output is None:
            for piece in pieces:
                if isinstance(piece, str):
                    sys.stdout.write(piece)
                else:
                    sys.stdout.buffer.write(piece)
            sys.stdout.flush()
        else:
            with _replacing(output) as file:
                file.writelines(p.encode() if isinstance(p, str) else p for p in pieces)
    except OSError as error:
        if output is None:
            # Otherwise Python tries to flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(128 + signal.SIGPIPE) from error
        raise InputError(
            output or Path("stdout"), f"cannot write ({error.strerror})", "write somewhere else"
        ) from error
