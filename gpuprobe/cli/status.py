import contextlib
import math
import signal
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.cli.common import emit
from gpuprobe.model.phases import DEFAULT_STALL_SECONDS
from gpuprobe.util.errors import GpuprobeError, InputError

if TYPE_CHECKING:
    from gpuprobe.live.status import Status
    from gpuprobe.live.watcher import Watcher

_REDRAW = "\x1b[H\x1b[J"
# A download or a lock may pause a start-up for a few seconds.
_WATCH_BEFORE_A_STALL_SECONDS = 20

TargetArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[TARGET]", help="A run folder, a server's log, or - for stdin.", readable=False
    ),
]
PidOption = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, max=1 << 22, help="The server's process. TARGET may then be its log."
    ),
]
UnitOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The server's systemd unit, either a system or a user unit."),
]
UserOption = Annotated[
    bool, typer.Option("--user", help="Look for --unit only among your user units.")
]
StallOption = Annotated[
    float,
    typer.Option(
        metavar="S",
        help="Report a stall after this many seconds with unfinished work and no progress.",
    ),
]


class StatusFormat(str, Enum):
    TEXT = "text"
    JSON = "json"
    PROMETHEUS = "prometheus"


def status(
    target: TargetArgument = None,
    pid: PidOption = None,
    unit: UnitOption = None,
    user: UserOption = False,
    stall_after: StallOption = DEFAULT_STALL_SECONDS,
    watch: Annotated[bool, typer.Option("--watch", help="Keep refreshing until Ctrl-C.")] = False,
    output_format: Annotated[
        StatusFormat, typer.Option("--format", help="Output format.")
    ] = StatusFormat.TEXT,
) -> None:
    """Show what a server is doing, and whether it has stalled.

    Use it when a server is silent: it tells loading, compiling and graph capture from a hang.

    \b
    Examples:
      gpuprobe status run --watch
      gpuprobe status server.log --pid 4242

    Exit codes: 0 fine, 1 failed, 3 unknown, 4 stalled.
    """
    from gpuprobe.live.polling import look_once
    from gpuprobe.live.status import EXIT_CODES

    watcher = watcher_of(target, pid, unit, user, stall_after, goes_on=watch)
    with ending_on_signals():
        if watch:
            result = _watch(watcher, output_format)
        else:
            with contextlib.closing(watcher):
                result = look_once(watcher)
                if target is not None and pid is None:
                    refuse_other_files(target, watcher, result)
            emit([renderer(output_format.value)(result)])
    raise typer.Exit(EXIT_CODES.get(result.phase, 0))


def watcher_of(
    target: Path | None,
    pid: int | None,
    unit: str | None,
    user: bool,
    stall_after: float,
    goes_on: bool,
) -> "Watcher":
    from gpuprobe.live.phase.stalls import Patience
    from gpuprobe.live.watcher import Watcher

    if not 0 < stall_after < math.inf:
        raise GpuprobeError(f"--stall-after {stall_after:g}: give seconds above 0, such as 120")
    patience = Patience(stall_after, *[_WATCH_BEFORE_A_STALL_SECONDS] * goes_on)
    if unit is not None and target is None and pid is None:
        return Watcher.of_unit(unit, user, patience)
    if unit is not None or user:
        raise GpuprobeError("give --unit without TARGET or --pid, and --user only with --unit")
    if pid is not None:
        return Watcher.of_pid(pid, target, patience)
    if target is None:
        raise GpuprobeError("no server was given; give a run folder, a log, -, --pid or --unit")
    return Watcher.of_path(target, patience)


def refuse_other_files(path: Path, watcher: "Watcher", result: "Status") -> None:
    remedy = "give a run folder or a log of vLLM or SGLang; `gpuprobe wait` waits for one"
    if watcher.target is None:
        raise InputError(path, "not a run folder" if path.exists() else "no such file", remedy)
    if result.phase == "unknown" and not result.sources and watcher.target.folder is None:
        raise InputError(path, "it has no line from vLLM or SGLang", remedy)


def renderer(output_format: str) -> "Callable[[Status], str]":
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.text.status import render_status

    if output_format == StatusFormat.PROMETHEUS:
        from gpuprobe.render.prometheus import render_prometheus

        return render_prometheus
    return render_document if output_format == StatusFormat.JSON else render_status


@contextlib.contextmanager
def ending_on_signals() -> Iterator[None]:
    """With a shell's exit code, and with the sampler's folder removed."""

    def end(number: int, _: object) -> None:
        raise typer.Exit(128 + number)

    heeded = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = [signal.signal(number, end) for number in heeded]
    try:
        yield
    finally:
        for number, handler in zip(heeded, before, strict=True):
            signal.signal(number, handler)


def _watch(watcher: "Watcher", output_format: StatusFormat) -> "Status":
    """It goes on through a failure, since the server may be started again."""
    import json

    from gpuprobe.live.polling import looks
    from gpuprobe.render.text.status import progress_line

    render, shown = renderer(output_format.value), None
    with looks(watcher, math.inf) as results:
        for result in results:
            # A stall's summary counts the seconds.
            state = result.phase if result.phase == "stalled" else progress_line(result)
            if output_format == StatusFormat.JSON:
                emit([json.dumps(json.loads(render(result))), "\n"])
            elif sys.stdout.isatty():
                emit([_REDRAW + render(result)])
            elif output_format == StatusFormat.PROMETHEUS or state != shown:
                emit([render(result), "\n"])
            shown = state
            if watcher.is_final:
                break
    return result
