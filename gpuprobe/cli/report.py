from collections.abc import Iterable, Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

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
from gpuprobe.cli.suffixes import chosen_format
from gpuprobe.model.selection import checked_target
from gpuprobe.util.errors import GpuprobeError, InputError

if TYPE_CHECKING:
    from gpuprobe.loading import Given, Input
    from gpuprobe.model.floor import Floor


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"
    MARKDOWN = "markdown"
    HTML = "html"
    PERFETTO = "perfetto"


ReportFormatOption = Annotated[
    Format | None,
    typer.Option(
        "--format",
        help="Output format.  [default: text, or from the -o suffix: .json, .md, .html, .pftrace]",
    ),
]
TargetOption = Annotated[
    float | None,
    typer.Option(
        metavar="N",
        help=(
            "Plan how to reach N tokens/s per request: list the changes that would gain most, "
            "with estimates. --model and --floor let it weigh more of them."
        ),
    ),
]
FloorOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help=(
            "Compare the run's allreduces with a benchmark: the JSON of `gpuprobe allreduce`, or "
            "the output of all_reduce_perf."
        ),
        readable=False,
    ),
]
ModelOption = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help=(
            "The model that ran, for the bytes that each operator reads: a Hugging Face folder, a "
            "config.json or a GGUF file. A recording does not need it."
        ),
        readable=False,
    ),
]
BandwidthOption = Annotated[
    str | None,
    typer.Option(
        metavar="RATE",
        help="One GPU's peak memory bandwidth, such as 1792GB/s.  [default: from the input]",
    ),
]
TpOption = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="With --model: the tensor-parallel size, if the input does not give it."
    ),
]
PpOption = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="With --model: the pipeline stages, if the input does not give them."
    ),
]
AllOption = Annotated[
    bool,
    typer.Option(
        "--all", help="Print every finding and caveat, even if they do not fit on one screen."
    ),
]


def report(
    inputs: Inputs,
    output_format: ReportFormatOption = None,
    output: OutputOption = None,
    target: TargetOption = None,
    floor: FloorOption = None,
    model: ModelOption = None,
    bandwidth: BandwidthOption = None,
    tp: TpOption = None,
    pp: PpOption = None,
    whole: AllOption = False,
    step: StepOption = None,
    rank: RankOption = None,
    kind: KindOption = None,
    index: IndexOption = None,
    last: LastOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
) -> None:
    """Show where a step's time goes, and what to try.

    The report has the CUDA graph verdict, findings with advice, and a breakdown of step time.

    \b
    Examples:
      gpuprobe report run
      gpuprobe report trace.nsys-rep -o report.html
      gpuprobe report trace.json.gz --model ~/models/Qwen3-8B
    """
    reporter = Reporter.checked("report", inputs, output_format, output, target, floor, whole)
    choice = choice_of(rank, kind, index).in_time(last, since, until)
    from gpuprobe.loading import Input

    with showing_progress(output) as write:
        given = read_given(output, model, bandwidth, tp, pp)
        write(reporter.render(Input(inputs, step, choice, given)))


def read_given(
    output: Path | None,
    model: Path | None,
    bandwidth: str | None,
    tp: int | None = None,
    pp: int | None = None,
) -> "Given":
    from gpuprobe.loading import Given
    from gpuprobe.readers.checkpoint.folder import is_of_the_model

    if model and output and output.is_file() and is_of_the_model(output, model):
        raise InputError(output, "it is part of the model", "choose another file with -o")
    return Given.read(model, bandwidth, tp, pp)


class Reporter(NamedTuple):
    form: Format
    target: float | None
    floor: "Floor | None"
    whole: bool

    @classmethod
    def checked(
        cls,
        command: str,
        inputs: Sequence[Path],
        form: Format | None,
        output: Path | None,
        target: float | None,
        floor: Path | None,
        whole: bool,
    ) -> "Reporter":
        form = chosen_format(command, Format, form, output)
        for name, given in (("--target", target), ("--floor", floor)):
            if given is not None and form == Format.PERFETTO:
                raise GpuprobeError(f"{name} does not apply to a Perfetto file; leave it out")
        target = checked_target(target)
        protect_inputs(output, [*inputs, floor] if floor else inputs)
        if floor is None:
            return cls(form, target, None, whole)
        from gpuprobe.hardware.allreduce.floor_file import read_floor

        return cls(form, target, read_floor(floor), whole)

    def render(self, source: "Input") -> Iterable[str | bytes]:
        if self.form == Format.PERFETTO:
            from gpuprobe.render.perfetto import render_perfetto

            return render_perfetto(source.singles)
        from gpuprobe.analysis.report import build_report

        built = build_report(source.summary, self.target, self.floor)
        if self.form == Format.HTML:
            from gpuprobe.analysis.charts import build_charts
            from gpuprobe.render.html import render_html

            return [render_html(built, build_charts(source.summary, built)).encode()]
        if self.form == Format.MARKDOWN:
            from gpuprobe.render.report_markdown import render_report_markdown

            return [render_report_markdown(built, self.whole)]
        from gpuprobe.render.json_text import render_document
        from gpuprobe.render.text.report import render_report

        is_json = self.form == Format.JSON
        return [render_document(built) if is_json else render_report(built, self.whole)]
