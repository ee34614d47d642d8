import sys
from enum import Enum
from typing import Annotated

import typer

from gpuprobe.cli.common import (
    Inputs,
    KindOption,
    LastOption,
    OutputOption,
    RankOption,
    SinceOption,
    StepOption,
    UntilOption,
    choice_of,
    protect_inputs,
    showing_progress,
)
from gpuprobe.cli.suffixes import chosen_format
from gpuprobe.model.selection import checked_slowest


class StepsFormat(str, Enum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def steps(
    inputs: Inputs,
    output_format: Annotated[
        StepsFormat | None,
        typer.Option(
            "--format", help="Output format.  [default: text, or from the -o suffix: .json, .csv]"
        ),
    ] = None,
    output: OutputOption = None,
    step: StepOption = None,
    rank: RankOption = None,
    kind: KindOption = None,
    index: Annotated[
        str | None,
        typer.Option(
            metavar="N|A-B",
            help="Show one step in detail (100), or list a range of steps (100-199 or 100-).",
        ),
    ] = None,
    last: LastOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    slowest: Annotated[
        int | None,
        typer.Option(metavar="N", help="Only the N slowest steps, slowest first."),
    ] = None,
) -> None:
    """List every step, or show one step in detail.

    The list has one row for each step and rank.

    \b
    Examples:
      gpuprobe steps run --slowest 10
      gpuprobe steps run --index 100
    """
    from gpuprobe.analysis.listing import build_listing, missing_rows, rows_of
    from gpuprobe.analysis.step_detail import describe_step
    from gpuprobe.analysis.step_detail.same_step import same_step_on_each_rank
    from gpuprobe.loading import Input
    from gpuprobe.render.json_text import render_with_steps
    from gpuprobe.render.steps_csv import render_csv
    from gpuprobe.render.text.step_detail import render_step_detail
    from gpuprobe.render.text.steps import render_steps
    from gpuprobe.render.text.terminal import wrap

    output_format = chosen_format("steps", StepsFormat, output_format, output)
    choice = choice_of(rank, kind, index).in_time(last, since, until)
    protect_inputs(output, inputs)
    with showing_progress(output) as write:
        source = Input(inputs, step, choice._replace(slowest=checked_slowest(slowest)))
        analysis, detail, gaps = source.summary, None, source.gaps()
        rows = rows_of(analysis, source.ranks_in_parts())
        if index is not None and index.isdigit() and any(len(r.places) for r in analysis.ranks):
            same = same_step_on_each_rank(analysis)
            analysis, detail, rows = same.analysis, describe_step(same), rows_of(same.analysis)
        listing = build_listing(analysis, detail, gaps)
        if output_format == StepsFormat.JSON:
            write(render_with_steps(listing, rows))
        elif output_format == StepsFormat.CSV:
            write(render_csv(rows))
        else:
            write(
                render_step_detail(listing, detail, rows) if detail else render_steps(listing, rows)
            )
    if not any(len(chosen.places) for chosen in analysis.ranks):
        notice = " ".join(["No steps were found.", *listing.caveats])
        print(*wrap(notice), sep="\n", file=sys.stderr)
    elif output_format != StepsFormat.JSON and (notes := missing_rows(analysis, gaps)):
        print(*wrap(" ".join(notes), rest=""), sep="\n", file=sys.stderr)
