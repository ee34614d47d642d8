import math
import os
import sys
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
    load,
    protect_inputs,
    showing_progress,
)
from gpuprobe.model.selection import Choice
from gpuprobe.util.errors import GpuprobeError, InputError, ResultFileError

if TYPE_CHECKING:
    from gpuprobe.upgrade.diff.document import Comparison
    from gpuprobe.upgrade.diff.sides import Side
    from gpuprobe.upgrade.results.result import Acceptance


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"
    MARKDOWN = "markdown"
    HTML = "html"


_BY_SUFFIX = {
    ".json": Format.JSON,
    ".md": Format.MARKDOWN,
    ".html": Format.HTML,
    ".htm": Format.HTML,
}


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
    from gpuprobe.upgrade.diff.allowances import Allow
    from gpuprobe.upgrade.diff.document import EXIT_CODES, compare
    from gpuprobe.upgrade.results.read import read_result

    form = output_format or _BY_SUFFIX.get(output.suffix.lower() if output else "", Format.TEXT)
    if form == Format.HTML and output is None and sys.stdout.isatty():
        raise GpuprobeError("--format html is not for a terminal; add -o diff.html")
    limit, allows = _percent(max_regression), [Allow.parse(text) for text in allow or []]
    choice = choice_of(rank, kind, index).in_time(last, since, until)
    old_choice = choice.in_time(None, old_since, old_until, "--old-")
    new_choice = choice.in_time(None, new_since, new_until, "--new-")
    protect_inputs(output, [old, new])
    with showing_progress(output) as write:
        results = read_result(old), read_result(new)
        if all(results) and (step or choice.ranks or choice.indexes):
            raise GpuprobeError(
                "both inputs are saved results, whose steps cannot be filtered; leave out --step, "
                "--rank and --index"
            )
        for path, result, own in zip((old, new), results, (old_choice, new_choice), strict=True):
            if result and (own != choice or (all(results) and own.narrows_time)):
                cause = "it is a saved result, whose steps cannot be filtered by time"
                raise InputError(path, cause, "leave out the times, or give a run folder")
        before = _side(old, results[0], step, old_choice)
        after = _side(new, results[1], step, new_choice)
        comparison = compare(before, after, limit, allows, old.samefile(new))
        write([_render(comparison, form, whole)])
    raise typer.Exit(EXIT_CODES[comparison.verdict])


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise GpuprobeError(f"--max-regression {text}: give a percentage, such as 5%")
    if 0 < value < 1 and not text.endswith("%"):
        raise GpuprobeError(
            f"--max-regression {text} may mean {value:g}% or {100 * value:g}%; add the % sign"
        )
    return value


def _side(path: Path, result: "Acceptance | None", step: str | None, choice: Choice) -> "Side":
    from gpuprobe.upgrade.diff.sides import side_of_analysis, side_of_result

    name = os.fsencode(path).decode(errors="replace")
    if result is None:
        if times := choice.times_text:
            name += f" {times}"
        try:
            return side_of_analysis(name, load([path], step, choice))
        except ResultFileError as error:  # Its own advice is to run this command.
            cause = f"it holds {error.path.name} among other results or folders"
            raise InputError(path, cause, "name one result, or the folder of one") from error
        except InputError:
            raise
        except GpuprobeError as error:  # Say which of the two it is about.
            raise GpuprobeError(f"{path}: {error}") from error
    side = side_of_result(name, result, choice.kinds)
    if choice.kinds and not side.rows:
        cause = f"it has no workload of {' or '.join(choice.kinds)} steps"
        raise InputError(path, cause, "leave out --kind")
    return side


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
