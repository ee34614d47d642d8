from typing import Annotated

import typer

from gpuprobe.cli.common import (
    FormatOption,
    IndexOption,
    Inputs,
    KindOption,
    LastOption,
    RankOption,
    SinceOption,
    StepOption,
    TextOrJson,
    UntilOption,
    choice_of,
    load,
    showing_progress,
)
from gpuprobe.model.step_fields import DEFAULT_MIN_SHARE
from gpuprobe.util.errors import GpuprobeError


def verify(
    inputs: Inputs,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND=PATH",
            help=(
                "The path that a kind of step must take. May be repeated. KIND: decode, prefill, "
                "mixed, dummy, unknown, draft or any. PATH: graph, full, piecewise, partial or "
                "eager.  [default: decode=graph, or graph for each --kind]"
            ),
        ),
    ] = None,
    min_share: Annotated[
        float,
        typer.Option(
            metavar="X", help="The fraction of steps that must meet --require on every rank."
        ),
    ] = DEFAULT_MIN_SHARE,
    step: StepOption = None,
    rank: RankOption = None,
    kind: KindOption = None,
    index: IndexOption = None,
    last: LastOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    output_format: FormatOption = TextOrJson.TEXT,
) -> None:
    """Check whether decode steps replay CUDA graphs.

    The verdict comes from what was launched, not from what the engine claims.

    \b
    Examples:
      gpuprobe verify run
      gpuprobe verify run --require decode=full --last 5m

    Exit codes: 0 proven, 1 failed, 3 cannot tell.
    """
    from gpuprobe.analysis.report import build_verification
    from gpuprobe.analysis.requirement import Requirement
    from gpuprobe.analysis.verify import EXIT_CODES
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.text.verdict import render_verification

    if not 0 < min_share <= 1:
        raise GpuprobeError(
            f"--min-share {min_share:g}: give a fraction above 0 and up to 1, such as 0.95"
        )
    requirements = [Requirement.parse(text) for text in require or ()]
    render = render_document if output_format == TextOrJson.JSON else render_verification
    with showing_progress() as write:
        analysis = load(inputs, step, choice_of(rank, kind, index).in_time(last, since, until))
        result = build_verification(analysis, requirements, min_share)
        write([render(result)])
    raise typer.Exit(EXIT_CODES[result.verdict])
