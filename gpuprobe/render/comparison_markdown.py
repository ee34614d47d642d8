"""A comparison for a pull request."""

from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.render import comparison_tables as tables
from gpuprobe.render.blocks import Grid, Prose, Title
from gpuprobe.render.comparison_tables import Table
from gpuprobe.render.markdown import escaped, markdown_of
from gpuprobe.render.text.terminal import paragraphs
from gpuprobe.upgrade.diff.document import Comparison

_MARKS = {"passed": "ok", "failed": "**FAIL**", "unknown": "cannot tell"}
_MOST_SETTINGS = 40  # A comment's length is limited.


def render_markdown(comparison: Comparison, whole: bool = False) -> str:
    runs = (("Old", comparison.old), ("New", comparison.new))
    judged = [
        f"- Row {escaped(line.subject)}, {_MARKS[line.verdict]}: {escaped(line.text)}"
        if line.is_row
        else f"- {line.subject.capitalize()}, {_MARKS[line.verdict]}: {escaped(line.text)}"
        for line in tables.judgement_lines(comparison)
    ]
    settings = tables.settings_table(comparison.differences, None if whole else _MOST_SETTINGS)
    caveats = [f"- {escaped(caveat)}" for caveat in tables.caveats(comparison)]
    folded = ["<details><summary>What could not be seen</summary>", "", *caveats, "", "</details>"]
    return paragraphs(
        [f"### gpuprobe diff: {tables.TITLES[comparison.verdict]}"],
        [f"**{SYNTHETIC}**"] if comparison.synthetic else [],
        [escaped(comparison.message[:1].upper() + comparison.message[1:])],
        [f"- {side}: {escaped(tables.run_text(run))}" for side, run in runs],
        _table(tables.path_table(comparison)),
        judged,
        *map(_table, [*tables.time_tables(comparison, whole), settings]),
        [f"> **Warning:** {escaped(warning)}\n>" for warning in comparison.warnings],
        folded if caveats else [],
    )


def _table(table: Table) -> list[str]:
    grid = [Grid([table.head, *table.rows], table.left)] if table.rows else []
    return markdown_of([Title(table.title), *grid, *map(Prose, table.notes)]).splitlines()
