"""The command line. Commands import the analysis only when they run, so that --help is quick."""

import codecs
import gc
import io
import os
import sys
from typing import Annotated

import typer

from gpuprobe._version import __version__
from gpuprobe.cli import (
    accept,
    allreduce,
    demo,
    diff,
    doctor,
    env,
    record,
    report,
    selftest,
    status,
    steps,
    time,
    verify,
    wait,
)
from gpuprobe.render.text.terminal import plain
from gpuprobe.util.errors import GpuprobeError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
# Whatever follows the command's name is the command's, with or without "--".
_STARTS_A_COMMAND = (record.record, accept.accept)
for command in (
    *(record.record, env.env, verify.verify, report.report, steps.steps, time.time),
    *(status.status, wait.wait),
    *(accept.accept, diff.diff, doctor.doctor, allreduce.allreduce, selftest.selftest, demo.demo),
):
    if command in _STARTS_A_COMMAND:
        settings = {"allow_interspersed_args": False}
        app.command(options_metavar="[OPTIONS] --", context_settings=settings)(command)
    else:
        app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuprobe {__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Prove whether CUDA graphs are replayed, and see where each decode step's time goes.

    \b
    Example:
      gpuprobe record -o run -- vllm serve MODEL
      gpuprobe report run

    Exit codes: 0 fine or proven, 1 a check failed, 2 bad usage or input, 3 cannot tell,
    4 stalled.
    """


def _as_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lookalikes = {"█": "#", "µ": "u", "…": "..."}
    return "".join(lookalikes.get(c, "?") for c in error.object[error.start : error.end]), error.end


def _fail(message: str, exit_code: int) -> None:
    print(f"gpuprobe: {plain(message)}", file=sys.stderr)
    sys.exit(exit_code)


def _fill_closed_streams() -> None:
    """Otherwise the next file that we open would become stdout."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))


def main() -> None:
    """The one place where errors become exit codes."""
    gc.set_threshold(100_000)  # By default, importing the analysis sets off hundreds of passes.
    _fill_closed_streams()
    codecs.register_error("gpuprobe", _as_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="gpuprobe")
    try:
        app(prog_name="gpuprobe")
    except GpuprobeError as error:
        _fail(str(error), error.exit_code)
    except MemoryError:
        _fail("out of memory; give fewer or shorter traces", 2)
    except Exception:
        import traceback

        # Python's own exit code, 1, would read as "the check failed".
        traceback.print_exc()
        _fail("this is a bug in gpuprobe; please report it with the lines above", 2)
