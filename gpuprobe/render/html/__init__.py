"""The report as one page that opens offline."""

import jinja2

from gpuprobe import __version__
from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.analysis.charts import Charts
from gpuprobe.analysis.report import Report
from gpuprobe.render.html import wording
from gpuprobe.render.html.embedding import embed


def render_html(report: Report, charts: Charts) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=wording.visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(wording.FILTERS)
    environment.globals.update(wording.NAMES)
    names = wording.part_names(report.dispatch_includes_waits)
    return environment.get_template("page.html").render(
        report=report,
        charts=charts,
        main=report.kinds.get(report.main_kind or ""),
        part_names=names,
        synthetic_notice=SYNTHETIC,
        version=__version__,
        embedded=embed({"charts": charts, "part_names": names, "synthetic": report.synthetic}),
    )
