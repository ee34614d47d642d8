import math
import sys
import time as clock
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.cli.common import OutputOption, showing_progress
from gpuprobe.cli.report import (
    AllOption,
    BandwidthOption,
    FloorOption,
    ModelOption,
    Reporter,
    ReportFormatOption,
    TargetOption,
    read_given,
)
from gpuprobe.cli.status import ending_on_signals
from gpuprobe.util.errors import GpuprobeError, InputError
from gpuprobe.util.words import counted

if TYPE_CHECKING:
    from gpuprobe.loading import Given, Input
    from gpuprobe.model.selection import Choice

# A large model's steps would otherwise spend the budget of GPU records in one go.
_MOST_STEPS = 1000
_RECORDS_SECONDS = 5


def time(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="The run folder of a live server.", readable=False)
    ],
    steps: Annotated[int, typer.Option(metavar="N", help="How many decode steps to time.")] = 20,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Give up after this many seconds.")
    ] = 60,
    output_format: ReportFormatOption = None,
    output: OutputOption = None,
    target: TargetOption = None,
    floor: FloorOption = None,
    model: ModelOption = None,
    bandwidth: BandwidthOption = None,
    whole: AllOption = False,
) -> None:
    """Time the next decode steps of a running server.

    Prints a report on those steps. The server must be running under the recorder.

    \b
    Example:
      gpuprobe time run --steps 50

    Exits 3 if no step could be timed, such as when the server is idle.
    """
    from gpuprobe.live.recording.timing_now import time_next_steps

    if not 1 <= steps <= _MOST_STEPS:
        raise GpuprobeError(f"--steps {steps}: give 1 to {_MOST_STEPS} decode steps")
    if not 0 < timeout < math.inf:
        raise GpuprobeError(f"--timeout {timeout:g}: give seconds above 0, such as 60")
    reporter = Reporter.checked("time", [run], output_format, output, target, floor, whole)
    given = read_given(output, model, bandwidth)
    with ending_on_signals():
        try:
            timed = time_next_steps(run, steps, timeout)
        except OSError as error:
            raise InputError(run, (error.strerror or "").lower(), "check the path") from error
    with showing_progress(output) as write:
        source, got = _when_stored(run, timed.choice, given)
        write(reporter.render(source))
    if got < steps and not (timed.is_whole and got):
        why = "the others were of another kind, or lost their GPU records"
        print(
            f"gpuprobe: only {got} of {counted(steps, 'decode step')} could be timed: "
            + (why if timed.is_whole else f"no more ran in {timeout:g} s"),
            file=sys.stderr,
        )
        raise typer.Exit(3)


def _when_stored(run: Path, choice: "Choice", given: "Given") -> tuple["Input", int]:
    """GPU records come a moment after their steps. Also the most decode steps that a rank has."""
    from gpuprobe.analysis.steps.choosing import NothingChosenError
    from gpuprobe.live.recording.steps import is_decoding
    from gpuprobe.loading import Input
    from gpuprobe.util.columns import UNKNOWN

    deadline = clock.monotonic() + _RECORDS_SECONDS
    expected = sum((own.last or 0) - own.first + 1 for *_, own in choice.by_process)
    while True:
        clock.sleep(0.2)
        source, is_late = Input([run], None, choice, given), clock.monotonic() > deadline
        try:
            ranks = source.summary.ranks
        except NothingChosenError:
            if is_late:
                raise
            continue
        timed = [(rank, rank.steps["wall_ns"] != UNKNOWN) for rank in ranks]
        if is_late or sum(int((own | ~rank.not_empty).sum()) for rank, own in timed) >= expected:
            return source, max(int(is_decoding(r.steps["kind"][own]).sum()) for r, own in timed)
