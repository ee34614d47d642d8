import textwrap
from itertools import zip_longest

from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.render import comparison_tables as tables
from gpuprobe.render.comparison_tables import Table
from gpuprobe.render.text.terminal import WIDTH, bullets, paragraphs, plain, table, wrap
from gpuprobe.render.text.verdict import caveat_lines
from gpuprobe.upgrade.diff.document import Comparison

_MOST_SETTINGS = 8
_MOST_CAVEATS = 4
_MARKS = {"passed": "ok", "failed": "FAIL", "unknown": "?"}


def render_comparison(comparison: Comparison, whole: bool = False) -> str:
    head = [SYNTHETIC] if comparison.synthetic else []
    head += wrap(f"{tables.TITLES[comparison.verdict]}: {comparison.message}")
    for side, run in (("old", comparison.old), ("new", comparison.new)):
        head += wrap(tables.run_text(run), f"  {side}: ", " " * 7)
    lines = tables.judgement_lines(comparison)
    width = max((len(plain(line.subject)) for line in lines), default=0)
    judged = []
    for line in lines:
        lead = f"{plain(line.subject):{width}}  {_MARKS[line.verdict]:4}  "
        judged += wrap(line.text, lead, " " * len(lead))
    settings = tables.settings_table(comparison.differences, None if whole else _MOST_SETTINGS)
    return paragraphs(
        head,
        _lines(tables.path_table(comparison), titled=False),
        judged,
        *map(_lines, tables.time_tables(comparison, whole)),
        _lines(settings),
        ["Warnings", *bullets(comparison.warnings)] if comparison.warnings else [],
        caveat_lines(tables.caveats(comparison), None if whole else _MOST_CAVEATS),
    )


def _lines(shown: Table, titled: bool = True) -> list[str]:
    indent = "  " * titled
    rows = [[plain(cell) for cell in row] for row in (shown.head, *shown.rows)]
    body = table(_fitted(rows, WIDTH - len(indent)), shown.left) if shown.rows else []
    notes = [line for note in shown.notes for line in wrap(note, indent, indent)]
    return [*[shown.title] * titled, *(indent + line for line in body), *notes]


def _fitted(rows: list[list[str]], room: int) -> list[list[str]]:
    """The widest columns are narrowed, and their cells go on below."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    while sum(widths) + 2 * (len(widths) - 1) > room:
        widths[widths.index(max(widths))] -= max(1, (max(widths) - room) // 2)
    fitted: list[list[str]] = []
    for row in rows:
        cells = [
            textwrap.wrap(cell, width, subsequent_indent="    " * cell.startswith("  "))
            if len(cell) > width
            else [cell]
            for cell, width in zip(row, widths, strict=True)
        ]
        fitted += map(list, zip_longest(*cells, fillvalue=""))
    return fitted
