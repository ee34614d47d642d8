"""For a pull request. An input's text cannot make a link, an image, a mention or a new cell."""

import re

from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.render import comparison_tables as tables
from gpuprobe.render.comparison_tables import Table
from gpuprobe.render.text.terminal import paragraphs, plain
from gpuprobe.upgrade.diff.document import Comparison

_MARKS = {"passed": "ok", "failed": "**FAIL**", "unknown": "cannot tell"}
_MOST_SETTINGS = 40  # A comment's length is limited.
# GitHub finds addresses, mentions and references after it has undone escapes, but not in code.
_SPECIAL = re.compile(
    r"`(?P<code>[^`|]+)`|(?P<live>[^\s`|]*(?:://|www\.|@|#\d|GH-\d)[^\s`|]*)"
    r"|(?<![^\W_])_|_(?![^\W_])|[\\`*\[\]<>&|~$]",
    re.IGNORECASE,
)


def _text(text: str) -> str:
    def inert(match: re.Match[str]) -> str:
        if not (code := match["code"] or match["live"]):
            return "\\" + match[0]
        # Backticks that touch would be read as one longer run.
        touches = match.start() > 0 and match.string[match.start() - 1] == "`"
        return f"{' ' * touches}`{code}`" + " " * match.string.startswith("`", match.end())

    return _SPECIAL.sub(inert, plain(text))


def render_markdown(comparison: Comparison, whole: bool = False) -> str:
    runs = (("Old", comparison.old), ("New", comparison.new))
    judged = [
        f"- Row {_text(line.subject)}, {_MARKS[line.verdict]}: {_text(line.text)}"
        if line.is_row
        else f"- {line.subject.capitalize()}, {_MARKS[line.verdict]}: {_text(line.text)}"
        for line in tables.judgement_lines(comparison)
    ]
    settings = tables.settings_table(comparison.differences, None if whole else _MOST_SETTINGS)
    caveats = [f"- {_text(caveat)}" for caveat in tables.caveats(comparison)]
    folded = ["<details><summary>What could not be seen</summary>", "", *caveats, "", "</details>"]
    return paragraphs(
        [f"### gpuprobe diff: {tables.TITLES[comparison.verdict]}"],
        [f"**{SYNTHETIC}**"] if comparison.synthetic else [],
        [_text(comparison.message[:1].upper() + comparison.message[1:])],
        [f"- {side}: {_text(tables.run_text(run))}" for side, run in runs],
        _table(tables.path_table(comparison)),
        judged,
        *map(_table, [*tables.time_tables(comparison, whole), settings]),
        [f"> **Warning:** {_text(warning)}\n>" for warning in comparison.warnings],
        folded if caveats else [],
    )


def _table(table: Table) -> list[str]:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cells) + " |"

    def cell(text: str) -> str:
        return "&emsp;" * text.startswith("  ") + _text(text.strip())

    rule = line(["---" if place in table.left else "--:" for place in range(len(table.head))])
    head, *body = (line(list(map(cell, row))) for row in (table.head, *table.rows))
    notes = [part for note in table.notes for part in ("", _text(note))]
    return [f"#### {_text(table.title)}", *(["", head, rule, *body] if body else []), *notes]
