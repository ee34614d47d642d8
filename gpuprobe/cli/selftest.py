import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.cli.common import FormatOption, TextOrJson, emit
from gpuprobe.cli.suffixes import folder_name
from gpuprobe.util.errors import GpuprobeError, InputError, UnwritableFolderError

if TYPE_CHECKING:
    from gpuprobe.hardware.harness.runner import Runner

PythonOption = Annotated[
    str | None,
    typer.Option(
        "--python",
        metavar="PATH",
        help="A Python that has torch or CuPy. It does not need gpuprobe.  [default: this one]",
    ),
]


def selftest(
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            callback=folder_name,
            help="A new folder for the result and the recordings.  [default: temporary]",
        ),
    ] = None,
    python: PythonOption = None,
    rounds: Annotated[
        int, typer.Option(metavar="N", help="Rounds of overhead measurement; 0 for none.")
    ] = 3,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="S",
            help="Time limit for the whole test, in seconds. Runs that do not fit are skipped.",
        ),
    ] = 600,
    output_format: FormatOption = TextOrJson.TEXT,
) -> None:
    """Test the recorder on this GPU, and measure its overhead.

    Records a small workload whose counts and times are known, and checks the results.

    \b
    Example:
      gpuprobe selftest --python VENV/bin/python

    Exit codes: 0 passed, 1 failed, 3 cannot tell.
    """
    import tempfile

    from gpuprobe.hardware.selftest.result import EXIT_CODES, RESULT_FILE
    from gpuprobe.hardware.selftest.suite import run_selftest
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.text.selftest import render_selftest

    if rounds < 0 or rounds == 1:
        raise GpuprobeError(
            f"--rounds {rounds}: give 2 or more, so that noise can be measured, or 0 to skip"
        )
    if not timeout > 0:
        raise GpuprobeError(f"--timeout {timeout:g}: give a number of seconds above 0")
    interpreter = find_python(python)
    folder = output or Path(tempfile.mkdtemp(prefix="gpuprobe-selftest-"))
    runner = start_runner(interpreter, folder, timeout)
    try:
        result = run_selftest(runner, rounds)
        document = render_document(result)
        (folder / RESULT_FILE).write_text(document)
    except OSError as error:
        raise UnwritableFolderError(folder, error) from error
    emit([document if output_format == TextOrJson.JSON else render_selftest(result)])
    raise typer.Exit(EXIT_CODES[result.verdict])


def find_python(given: str | None) -> str:
    found = sys.executable if given is None else shutil.which(given)
    if not found:
        raise GpuprobeError(f"--python {given}: not a program; give one such as VENV/bin/python")
    # Not resolved: a virtual environment's interpreter is a link to another.
    return os.path.abspath(found)


def start_runner(python: str, folder: Path, seconds: float) -> "Runner":
    from gpuprobe.hardware.harness.runner import Runner

    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
    except FileExistsError:
        raise InputError(
            folder, "it exists, and is never overwritten", "choose a new name with -o"
        ) from None
    except OSError as error:
        raise UnwritableFolderError(folder, error) from error
    # Each run has a session of its own. Leaving by an exception lets the runner end it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    return Runner(python, folder.absolute(), time.monotonic() + seconds, _show_progress)


def _show_progress(run: str) -> None:
    print(f"gpuprobe: running {run}", file=sys.stderr, flush=True)
