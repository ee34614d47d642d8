"""The report as one page that opens offline."""

from gpuprobe.analysis.charts import Charts
from gpuprobe.analysis.report import Report


def render_html(report: Report, charts: Charts) -> str:
    raise NotImplementedError
