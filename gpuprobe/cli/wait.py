import contextlib
import math
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.cli.common import FormatOption, TextOrJson, emit
from gpuprobe.cli.status import (
    PidOption,
    StallOption,
    TargetArgument,
    UnitOption,
    UserOption,
    ending_on_signals,
    renderer,
    watcher_of,
)
from gpuprobe.model.phases import DEFAULT_STALL_SECONDS
from gpuprobe.util.errors import GpuprobeError, InputError

if TYPE_CHECKING:
    from gpuprobe.live.status import Status

_DEFAULT_TIMEOUT_SECONDS = 1800.0
_CLEAR_LINE = "\r\x1b[K"
_REMINDER_SECONDS = 30


def wait(
    target: TargetArgument = None,
    pid: PidOption = None,
    unit: UnitOption = None,
    user: UserOption = False,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Give up after this many seconds; inf for no limit.")
    ] = _DEFAULT_TIMEOUT_SECONDS,
    stall_after: StallOption = DEFAULT_STALL_SECONDS,
    output_format: FormatOption = TextOrJson.TEXT,
) -> None:
    """Wait until a server is ready for requests.

    Returns early if the server fails or stalls.

    \b
    Example:
      gpuprobe wait run --timeout 600 && ./send-traffic.sh

    Exit codes: 0 ready, 1 failed, 3 timed out, 4 stalled.
    """
    from gpuprobe.live.polling import TIMED_OUT, looks, outcome_of

    if math.isnan(timeout) or timeout <= 0:
        raise GpuprobeError(f"--timeout {timeout:g}: give seconds above 0, such as 600")
    watcher = watcher_of(target, pid, unit, user, stall_after, goes_on=True)

    def has_told_all() -> bool:
        return watcher.is_final or watcher.is_other_file

    with ending_on_signals(), looks(watcher, timeout) as results:
        try:
            exit_code, result = outcome_of(_shown(results), has_told_all)
        finally:
            _say(_CLEAR_LINE if sys.stderr.isatty() else "")
        is_final = has_told_all()
    if exit_code == TIMED_OUT:
        if is_final and target and not result.sources:
            raise InputError(target, "it has no line from vLLM or SGLang", "give a server's log")
        _say(f"gpuprobe: {'the log ended' if is_final else f'timed out after {timeout:g} s'}, ")
        was_up = result.phase in ("ready", "serving")
        _say("with no sign that it answers now\n" if was_up else "before it was ready\n")
    emit([renderer(output_format.value)(result)])
    raise typer.Exit(exit_code)


def _shown(results: "Iterable[Status]") -> "Iterator[Status]":
    """A line for each change. What last moved is redrawn below it, or told now and then."""
    from gpuprobe.live.words import time_span
    from gpuprobe.render.text.status import last_move_text, progress_line

    on_terminal, shown = sys.stderr.isatty(), None
    began = told = time.monotonic()
    for result in results:
        now, line, moved = time.monotonic(), progress_line(result), last_move_text(result)
        stamp = f"[{time_span(now - began)}]"
        if line != shown or (not on_terminal and now > told + _REMINDER_SECONDS):
            news = f"{stamp} {line} {moved if line == shown else ''}".rstrip()
            _say(f"{_CLEAR_LINE if on_terminal else ''}{news}\n")
            shown, told = line, now
        if on_terminal:
            _say(_CLEAR_LINE + f"{stamp} {moved}"[: shutil.get_terminal_size().columns - 1])
        yield result


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)
