from gpuprobe.cli.common import (
    FormatOption,
    IndexOption,
    Inputs,
    KindOption,
    OutputOption,
    RankOption,
    StepOption,
    TextOrJson,
    choice_of,
    load,
    protect_inputs,
    showing_progress,
)


def report(
    inputs: Inputs,
    output_format: FormatOption = TextOrJson.TEXT,
    output: OutputOption = None,
    step: StepOption = None,
    rank: RankOption = None,
    kind: KindOption = None,
    index: IndexOption = None,
) -> None:
    """The verdict, and where a step's time goes."""
    from gpuprobe.analysis.report import build_report
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.report_text import render_report

    protect_inputs(output, inputs)
    render = render_document if output_format == TextOrJson.JSON else render_report
    with showing_progress(output) as write:
        write([render(build_report(load(inputs, step, choice_of(rank, kind, index))))])
