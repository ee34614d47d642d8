"""The report as one page that opens offline."""

from gpuprobe.analysis.charts import Charts
from gpuprobe.analysis.report import Report
from gpuprobe.render.html.embedding import embed
from gpuprobe.render.html.templating import render_template
from gpuprobe.render.text.breakdown import part_names


def render_html(report: Report, charts: Charts) -> str:
    names = part_names(report.dispatch_includes_waits)
    return render_template(
        "page.html",
        report=report,
        charts=charts,
        main=report.kinds.get(report.main_kind or ""),
        part_names=names,
        embedded=embed({"charts": charts, "part_names": names, "synthetic": report.synthetic}),
    )
