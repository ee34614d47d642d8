import sys
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.cli.common import (
    IndexOption,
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
from gpuprobe.errors import GpuprobeError
from gpuprobe.options import checked_target

if TYPE_CHECKING:
    from gpuprobe.floor import Floor
    from gpuprobe.loading import Input


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"
    HTML = "html"
    PERFETTO = "perfetto"


_SUFFIXES = {Format.JSON: ".json", Format.HTML: ".html", Format.PERFETTO: ".pftrace"}


def report(
    inputs: Inputs,
    output_format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            help="Output format.  [default: text, or by -o's suffix: .json, .html, .pftrace]",
        ),
    ] = None,
    output: OutputOption = None,
    target: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="Say whether N tokens/s for each request is within reach of launches and "
            "communication alone.",
        ),
    ] = None,
    floor: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Set the allreduces beside the JSON of `gpuprobe allreduce`, or the output of "
            "all_reduce_perf.",
            readable=False,
        ),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--all", help="Print every finding and caveat, past one screen.")
    ] = False,
    step: StepOption = None,
    rank: RankOption = None,
    kind: KindOption = None,
    index: IndexOption = None,
    last: LastOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
) -> None:
    """The verdict, what to try, and where a step's time goes."""
    chosen = output_format or _format_of(output)
    if chosen in (Format.HTML, Format.PERFETTO) and output is None and sys.stdout.isatty():
        raise GpuprobeError(
            f"--format {chosen.value} is not for a terminal; add -o report{_SUFFIXES[chosen]}"
        )
    for name, given in (("--target", target), ("--floor", floor)):
        if given is not None and chosen == Format.PERFETTO:
            raise GpuprobeError(f"{name} has no place in a Perfetto file; leave it out")
    target = checked_target(target)
    protect_inputs(output, [*inputs, floor] if floor else inputs)
    measured = None
    if floor is not None:
        from gpuprobe.readers.floor_file import read_floor

        measured = read_floor(floor)
    from gpuprobe.loading import Input

    with showing_progress(output) as write:
        source = Input(inputs, step, choice_of(rank, kind, index).in_time(last, since, until))
        write(_render(source, chosen, target, measured, whole))


def _format_of(output: Path | None) -> Format:
    suffix = output.suffix.lower() if output else ""
    suffix = {".htm": ".html", ".perfetto-trace": ".pftrace"}.get(suffix, suffix)
    return next((form for form, own in _SUFFIXES.items() if own == suffix), Format.TEXT)


def _render(
    source: "Input", form: Format, target: float | None, floor: "Floor | None", whole: bool
) -> Iterable[str | bytes]:
    if form == Format.PERFETTO:
        from gpuprobe.render.perfetto import render_perfetto

        return render_perfetto(source.singles)
    from gpuprobe.analysis.report import build_report

    built = build_report(source.summary, target, floor)
    if form == Format.HTML:
        from gpuprobe.analysis.charts import build_charts
        from gpuprobe.render.html import render_html

        return [render_html(built, build_charts(source.summary)).encode()]
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.report_text import render_report

    return [render_document(built) if form == Format.JSON else render_report(built, whole)]
