"""A report or a comparison in a few lines, for Python's prompt and for notebooks."""

from html import escape
from typing import TYPE_CHECKING, NamedTuple

from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.analysis.report import Report
from gpuprobe.render.text.breakdown import part_names, step_title
from gpuprobe.render.text.changes import headline_text
from gpuprobe.render.text.heading import heading_facts
from gpuprobe.render.text.terminal import milliseconds, plain, wrap
from gpuprobe.render.text.verdict import TITLES
from gpuprobe.util.words import counted, shares_text, some_of

if TYPE_CHECKING:
    from gpuprobe.upgrade.diff.document import Comparison

_LONGEST_FACT = 400
_MOST_ROWS = 6
# With these, MathJax 2 and 3 leave the text between two dollar signs alone.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"
_CELL = 'style="text-align:left;vertical-align:top"'


class Summary(NamedTuple):
    title: str
    synthetic: bool
    facts: list[tuple[str, str]]
    more: str  # where the rest is

    def text(self) -> str:
        facts = self._printable()
        width = max(len(label) for label, _ in facts)
        lines = [self.title, *[SYNTHETIC] * self.synthetic]
        for label, text in facts:
            lines += wrap(text, f"  {label:{width}}  ", " " * (width + 4))
        return "\n".join([*lines, self.more])

    def html(self) -> str:
        rows = "".join(
            f"<tr><th {_CELL}>{escape(label)}</th><td {_CELL}>{escape(text)}</td></tr>"
            for label, text in self._printable()
        )
        notice = f"<p><strong>{SYNTHETIC}</strong></p>" * self.synthetic
        return (
            f'<div class="{_NO_MATHS}"><p><strong>{self.title}</strong></p>{notice}'
            f"<table>{rows}</table><p><small>{escape(self.more)}</small></p></div>"
        )

    def _printable(self) -> list[tuple[str, str]]:
        """The end of a long verdict says which steps were chosen, so its middle gives way."""
        half = _LONGEST_FACT // 2
        texts = ((plain(label), plain(text)) for label, text in self.facts if text)
        return [
            (label, text if len(text) <= _LONGEST_FACT else f"{text[:half]} [...] {text[-half:]}")
            for label, text in texts
        ]


def summary_of_report(title: str, report: Report, more: str) -> Summary:
    facts = heading_facts(report)
    facts["Verdict"] = f"{TITLES[report.verdict.verdict]}: {report.verdict.message}"
    facts["Steps"] = "; ".join(
        f"{kind.steps:,} {label} (path: {shares_text(kind.paths)})"
        for label, kind in report.kinds.items()
    )
    if (label := report.main_kind) and (headlines := report.kinds[label].headlines):
        names = part_names(report.dispatch_includes_waits)
        facts["Timed"] = step_title(report.kinds[label], label)
        facts["Median ms"] = ", ".join(
            f"{names[name]} {headline_text(headline)}" for name, headline in headlines.items()
        )
    facts["Target"] = report.target.message if report.target else ""
    facts["Findings"] = some_of([finding.id for finding in report.findings], _MOST_ROWS)
    if caveats := sum(caveat != SYNTHETIC for caveat in report.caveats):
        facts["Not seen"] = counted(caveats, "caveat")
    return Summary(title, report.synthetic, list(facts.items()), more)


def summary_of_comparison(comparison: "Comparison") -> Summary:
    from gpuprobe.render import comparison_tables as tables
    from gpuprobe.upgrade.diff.wording import relative_change

    facts = [
        ("Old", tables.run_text(comparison.old)),
        ("New", tables.run_text(comparison.new)),
        ("Verdict", f"{tables.TITLES[comparison.verdict]}: {comparison.message}"),
    ]
    for row in comparison.rows[:_MOST_ROWS]:
        text = tables.TITLES[row.verdict]
        if row.step_time and row.step_time.whole and row.step_time.basis != "unlike":
            ns = row.step_time.whole.ns
            text += (
                f", mean of like steps {milliseconds(ns.old)} to {milliseconds(ns.new)} ms, "
                f"{relative_change(ns)}"
            )
        if row.latency and (tpot := row.latency.tpot_ms):
            text += f", mean TPOT {tpot.old:,.2f} to {tpot.new:,.2f} ms, {relative_change(tpot)}"
        facts += [] if comparison.same_run else [(f"Row {tables.row_name(row)}", text)]
    counts = {
        "more row": max(len(comparison.rows) - _MOST_ROWS, 0),
        "changed setting": len(comparison.differences),
        "warning": len(comparison.warnings),
        "caveat": len(tables.caveats(comparison)),
    }
    facts.append(("Also", ", ".join(counted(n, noun) for noun, n in counts.items() if n)))
    more = "Frame: changes. More: the JSON's fields, print(comparison.report_text())."
    return Summary("gpuprobe.Comparison", comparison.synthetic, facts, more)
