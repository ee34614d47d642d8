import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.cli.common import FormatOption, TextOrJson, emit
from gpuprobe.cli.record import tell, unused_name
from gpuprobe.cli.status import StallOption
from gpuprobe.cli.suffixes import folder_name
from gpuprobe.model.phases import DEFAULT_STALL_SECONDS
from gpuprobe.model.step_fields import DEFAULT_MIN_SHARE
from gpuprobe.upgrade.accept.options import WORKLOADS, Options
from gpuprobe.util.errors import GpuprobeError, InputError

if TYPE_CHECKING:
    from gpuprobe.live.status import Status
    from gpuprobe.upgrade.results.result import Answer

_EXIT_CODES = {"passed": 0, "failed": 1, "unknown": 3}
_WATCH_BEFORE_A_STALL_SECONDS = 20


def _count(text: str, least: int, most: int) -> object:
    return typer.Option(metavar="N", min=least, max=most, help=text)


def accept(
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CMD | RUN",
            help=(
                "The command that starts the server. With --url, the run folder that the server "
                "is being recorded into."
            ),
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            callback=folder_name,
            help="A new folder for the result.  [default: gpuprobe-DATE-TIME]",
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Test a server that is already running at this address."
        ),
    ] = None,
    requests: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help=(
                "Check answers to the requests in this JSON Lines file, instead of the built-in "
                "prompts."
            ),
        ),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(
            metavar="OLD", help="An earlier `accept` result. The answers must agree with it."
        ),
    ] = None,
    long_context: Annotated[
        bool,
        typer.Option(
            "--long-context", help="Also send the longest request that the server allows."
        ),
    ] = False,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND=PATH",
            help=(
                "The path that a kind of step must take, as in `verify`.  [default: decode=graph]"
            ),
        ),
    ] = None,
    min_share: Annotated[
        float,
        typer.Option(
            metavar="X", help="The fraction of steps that must meet --require on every rank."
        ),
    ] = DEFAULT_MIN_SHARE,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"Run only this workload: {', '.join(WORKLOADS)}. May be repeated.",
        ),
    ] = None,
    repeats: Annotated[int, _count("Measured passes of each workload.", 1, 1000)] = Options.repeats,
    input_tokens: Annotated[
        int, _count("Tokens in each prompt.", 1, 1 << 24)
    ] = Options.input_tokens,
    output_tokens: Annotated[
        int, _count("Tokens in each answer.", 2, 1 << 17)
    ] = Options.output_tokens,
    concurrency: Annotated[
        int, _count("Concurrent requests in the batch and mixed workloads.", 2, 512)
    ] = Options.concurrency,
    rate: Annotated[
        float | None,
        typer.Option(
            metavar="R",
            help="Requests per second in the mixed workload.  [default: paced by tokens]",
        ),
    ] = None,
    seed: Annotated[
        int, _count("Random seed for the prompts and arrival times.", 0, 2**32)
    ] = Options.seed,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The model name to request.  [default: the first that the server lists]",
        ),
    ] = None,
    request_timeout: Annotated[
        float, typer.Option(metavar="S", help="Treat a request as hung after this many seconds.")
    ] = Options.request_timeout,
    start_timeout: Annotated[
        float, typer.Option(metavar="S", help="Seconds to wait for the server to start.")
    ] = 1800,
    stall_after: StallOption = DEFAULT_STALL_SECONDS,
    show_output: Annotated[
        bool, typer.Option("--show-output", help="Copy the server's output to stderr.")
    ] = False,
    output_format: FormatOption = TextOrJson.TEXT,
) -> None:
    """Test a server's answers, CUDA graph use and latency.

    Run it before and after an upgrade, then compare the two results with `diff`. If the server
    needs an API key, put it in GPUPROBE_API_KEY.

    \b
    Examples:
      gpuprobe accept -o old -- vllm serve MODEL
      gpuprobe accept -o new --baseline old -- vllm serve MODEL

    Exit codes: 0 passed, 1 failed, 3 cannot tell.
    """
    from gpuprobe.analysis.requirement import Requirement
    from gpuprobe.live.phase.stalls import Patience
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.text.acceptance import render_acceptance
    from gpuprobe.upgrade.accept.client import checked_url
    from gpuprobe.upgrade.accept.questions import read_questions
    from gpuprobe.upgrade.accept.session import AlreadyUp, Session, ToStart

    for name, value in (
        *(("rate", rate), ("request-timeout", request_timeout)),
        *(("start-timeout", start_timeout), ("stall-after", stall_after)),
    ):
        if value is not None and not 0 < value < math.inf:
            raise GpuprobeError(f"--{name} {value:g}: give a number above 0")
    if not 0 < min_share <= 1:
        raise GpuprobeError(
            f"--min-share {min_share:g}: give a fraction above 0 and up to 1, such as 0.95"
        )
    if strange := set(workload or ()) - set(WORKLOADS):
        raise GpuprobeError(f"--workload {min(strange)}: give one of {', '.join(WORKLOADS)}")
    target: ToStart | AlreadyUp
    if url is not None:
        if command and command[1:]:
            raise GpuprobeError(
                "--url is for a running server: give only its run folder, or leave out --url to "
                "start a command"
            )
        target = AlreadyUp(checked_url(url), Path(command[0]) if command else None)
    elif command:
        patience = Patience(stall_after, min(stall_after, _WATCH_BEFORE_A_STALL_SECONDS))
        target = ToStart(command, start_timeout, patience, show_output)
    else:
        raise GpuprobeError("no server was given; end with `-- vllm serve MODEL`, or give --url")
    options = Options(
        workloads=tuple(workload or WORKLOADS),
        repeats=repeats,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency,
        rate=rate,
        seed=seed,
        model=model,
        questions=read_questions(requests) if requests else None,
        baseline=_answers_in(baseline) if baseline else None,
        long_context=long_context,
        requirements=tuple(map(Requirement.parse, require or ())),
        min_share=min_share,
        request_timeout=request_timeout,
    )
    folder = output or unused_name()
    session = Session(target, folder, options, tell, _telling_changes())
    result = session.run()
    document = render_document(result)
    try:
        session.save(document)
    finally:
        emit([document if output_format == TextOrJson.JSON else render_acceptance(result)])
    old = baseline or "BASELINE"
    tell(f"to compare: {shlex.join(['gpuprobe', 'diff', str(old), str(folder)])}")
    if result.interrupted:
        raise typer.Exit(128 + session.interruption.received[0])
    raise typer.Exit(_EXIT_CODES[result.verdict])


def _answers_in(baseline: Path) -> "tuple[Answer, ...]":
    from gpuprobe.upgrade.results.read import read_result

    result = read_result(baseline) if baseline.exists() else None
    if result is None or not result.answers:
        cause = "it holds no answers" if baseline.exists() else "no such file"
        raise InputError(
            baseline, cause, "give the folder of an earlier accept, or its accept.json"
        )
    return tuple(result.answers)


def _telling_changes() -> "Callable[[Status], None]":
    from gpuprobe.render.text.status import progress_line

    told = None

    def show(status: "Status") -> None:
        nonlocal told
        if status.phase != "unknown" and (line := progress_line(status)) != told:
            tell(told := line)

    return show
