import sys
from enum import Enum
from typing import Annotated

import typer

from gpuprobe.cli.common import (
    Inputs,
    OutputOption,
    RankOption,
    StepOption,
    emit,
    load,
    protect_inputs,
)


class StepsFormat(str, Enum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def steps(
    inputs: Inputs,
    output_format: Annotated[
        StepsFormat, typer.Option("--format", help="Output format.")
    ] = StepsFormat.TEXT,
    output: OutputOption = None,
    step: StepOption = None,
    rank: RankOption = None,
) -> None:
    """One row for each step and rank."""
    from gpuprobe.analysis.caveats import list_caveats
    from gpuprobe.analysis.report import SCHEMA
    from gpuprobe.render.json_text import render_with_steps
    from gpuprobe.render.steps_csv import render_csv
    from gpuprobe.render.steps_text import render_steps
    from gpuprobe.render.terminal import wrap

    protect_inputs(output, inputs)
    analysis = load(inputs, step, rank)
    caveats, synthetic = list_caveats(analysis), analysis.trace.synthetic
    rows = (row for chosen in analysis.ranks for row in chosen.rows())
    if output_format == StepsFormat.JSON:
        head = {
            "schema": SCHEMA,
            "synthetic": synthetic,
            "step_source": analysis.step_source,
            "caveats": caveats,
        }
        emit(render_with_steps(head, rows), output)
    else:
        as_csv = output_format == StepsFormat.CSV
        emit(render_csv(rows) if as_csv else render_steps(rows, synthetic), output)
    if not any(len(chosen.steps["index"]) for chosen in analysis.ranks):
        print(*wrap(" ".join(["No steps were found.", *caveats])), sep="\n", file=sys.stderr)
