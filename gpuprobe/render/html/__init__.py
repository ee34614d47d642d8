"""The report as one page that opens offline."""

from gpuprobe.analysis.charts import Charts
from gpuprobe.analysis.charts.layers import layer_map
from gpuprobe.analysis.report import Report
from gpuprobe.render.html.bandwidth import bandwidth_chart
from gpuprobe.render.html.embedding import embed
from gpuprobe.render.html.templating import render_template
from gpuprobe.render.text.breakdown import part_names


def render_html(report: Report, charts: Charts) -> str:
    names = part_names(report.dispatch_includes_waits)
    main = report.kinds.get(report.main_kind or "")
    model = main.model if main else None
    series = {
        "charts": charts,
        "layers": model and layer_map(model),
        "bandwidth": model and bandwidth_chart(model),
    }
    return render_template(
        "page.html",
        report=report,
        main=main,
        model=model,
        part_names=names,
        embedded=embed({**series, "part_names": names, "synthetic": report.synthetic}),
        **series,
    )
