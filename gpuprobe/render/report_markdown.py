"""The report for an issue, a pull request or a wiki. No screen limits it."""

from itertools import chain

from gpuprobe.analysis.report import Report
from gpuprobe.render.markdown import markdown_of
from gpuprobe.render.text.report import every_section
from gpuprobe.render.text.verdict import TITLES


def render_report_markdown(report: Report, whole: bool = False) -> str:
    """With `whole`, it lists every kernel too."""
    body = markdown_of(chain.from_iterable(every_section(report, whole)))
    return f"### gpuprobe report: {TITLES[report.verdict.verdict]}\n\n{body}"
