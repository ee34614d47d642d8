from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuprobe.cli.common import (
    IndexOption,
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

if TYPE_CHECKING:
    from gpuprobe.upgrade.diff.document import Comparison


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"
    MARKDOWN = "markdown"
    HTML = "html"


def _one_side(option: str, side: str) -> Any:
    return typer.Option(metavar="TIME", help=f"Like {option}, but only for {side}.")


def diff(
    old: Annotated[
        Path,
        typer.Argument(
            metavar="OLD",
            readable=False,
            help=(
                "The baseline: a result of `accept` or `vllm bench serve`, or any input that "
                "`report` takes."
            ),
        ),
    ],
    new: Annotated[
        Path,
        typer.Argument(
            metavar="NEW",
            readable=False,
            help="The run to compare with the baseline, in any of the same forms.",
        ),
    ],
    max_regression: Annotated[
        str, typer.Option(metavar="PERCENT", help="Fail if time grows by more than this.")
    ] = "5%",
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROW=PATH",
            help="Accept this fallback and its cost, such as mixed=piecewise. May be repeated.",
        ),
    ] = None,
    output_format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            help="Output format.  [default: text, or from the -o suffix: .json, .md, .html]",
        ),
    ] = None,
    output: OutputOption = None,
    whole: Annotated[
        bool, typer.Option("--all", help="Print every kernel that changed, setting and caveat.")
    ] = False,
    step: StepOption = None,
    rank: RankOption = None,
    kind: KindOption = None,
    index: IndexOption = None,
    last: LastOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    old_since: Annotated[str | None, _one_side("--since", "OLD")] = None,
    old_until: Annotated[str | None, _one_side("--until", "OLD")] = None,
    new_since: Annotated[str | None, _one_side("--since", "NEW")] = None,
    new_until: Annotated[str | None, _one_side("--until", "NEW")] = None,
) -> None:
    """Compare two runs, and fail on a regression.

    Checks whether CUDA graph use, the answers or the time got worse from OLD to NEW.

    \b
    Example:
      gpuprobe diff old new --max-regression 3%

    Exit codes: 0 no regression, 1 a regression, 3 cannot tell.
    """
    from gpuprobe.upgrade.diff.document import EXIT_CODES
    from gpuprobe.upgrade.diff.request import Request

    form = chosen_format("diff", Format, output_format, output)
    choice = choice_of(rank, kind, index).in_time(last, since, until)
    times = (old_since, old_until), (new_since, new_until)
    request = Request.checked(max_regression, allow or [], step, choice, *times)
    protect_inputs(output, [old, new])
    with showing_progress(output) as write:
        comparison = request.compare(old, new)
        write([_render(comparison, form, whole)])
    raise typer.Exit(EXIT_CODES[comparison.verdict])


def _render(comparison: "Comparison", form: Format, whole: bool) -> str | bytes:
    if form == Format.HTML:
        from gpuprobe.render.html.comparison import render_comparison_html

        return render_comparison_html(comparison).encode()
    from gpuprobe.render.comparison_markdown import render_markdown
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.text.comparison import render_comparison

    if form == Format.JSON:
        return render_document(comparison)
    return (render_markdown if form == Format.MARKDOWN else render_comparison)(comparison, whole)
