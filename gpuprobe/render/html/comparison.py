"""A comparison as one page, with no script."""

from typing import NamedTuple

from gpuprobe.render import comparison_tables as tables
from gpuprobe.render.html.embedding import page_style
from gpuprobe.render.html.templating import render_template
from gpuprobe.upgrade.diff.document import Comparison
from gpuprobe.upgrade.diff.noise import Change


class Bar(NamedTuple):
    """In percent of the chart's width, with no change at 50."""

    at: float
    low: float
    high: float
    tone: str


def render_comparison_html(comparison: Comparison) -> str:
    return render_template(
        "comparison.html",
        comparison=comparison,
        tables=tables,
        bars=_bars,
        style=page_style(),
    )


def _bars(changes: list[Change | None]) -> list[Bar | None]:
    ends = [abs(end or 0) for c in changes if c for end in (c.change, c.low, c.high)]
    reach = max(ends, default=0) or 1

    def bar(change: Change) -> Bar:
        ends = (change.change if end is None else end for end in (change.low, change.high))
        at, low, high = (50 + 48 * value / reach for value in (change.change, *ends))
        tone = ("slower" if change.change > 0 else "faster") if change.is_measurable else "level"
        return Bar(at, low, high, tone)

    return [bar(change) if change else None for change in changes]
