"""GitHub's Markdown. An input's text cannot make a link, an image, a mention or a new cell."""

import re
from collections.abc import Iterable, Iterator, Sequence

from gpuprobe.render.blocks import Block, Fitted, Grid, Item, Prose, Title
from gpuprobe.render.text.terminal import plain

# GitHub finds addresses, mentions and references after it has undone escapes, but not in code.
_SPECIAL = re.compile(
    r"`(?P<code>[^`|]+)`|(?<![^\s`|])(?P<live>[^\s`|]*(?:://|www\.|@|#\d|GH-\d)[^\s`|]*)"
    r"|(?<![^\W_])_|_(?![^\W_])|[\\`*\[\]<>&|~$]",
    re.IGNORECASE,
)
# Where a backslash keeps a paragraph from becoming a heading, a list or a rule.
_BLOCK_START = re.compile(r"^(?=[#+-])|^\d+(?=[.)](?: |$))")


def escaped(text: str) -> str:
    """What is in backticks stays code."""

    def inert(match: re.Match[str]) -> str:
        if not (code := match["code"] or match["live"]):
            return "\\" + match[0]
        # Backticks that touch would be read as one longer run.
        touches = match.start() > 0 and match.string[match.start() - 1] == "`"
        return f"{' ' * touches}`{code}`" + " " * match.string.startswith("`", match.end())

    return _SPECIAL.sub(inert, plain(text))


def _name(name: str) -> str:
    """As code. Parsers disagree on a bar inside code, so that and a backtick stand outside it."""
    parts = filter(None, re.split("([`|])", plain(name)))
    return "".join(f"\\{part}" if part in "`|" else f"`{part}`" for part in parts)


def _paragraph(text: str, lead: str = "") -> str:
    if lead:
        return f"**{escaped(lead)}** {escaped(text)}".rstrip()
    return _BLOCK_START.sub(lambda start: start[0] + "\\", escaped(text).strip(), count=1)


def _indent(cell: str) -> int:
    return len(cell.rstrip()) - len(cell.strip())


def _table(grid: Grid) -> list[str]:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cells) + " |"

    def cell(text: str) -> str:
        return "&emsp;" * (_indent(text) > margin) + escaped(text.strip())

    def row(cells: Sequence[str]) -> str:
        *others, last = cells
        return line([*map(cell, others), _name(last) if grid.ends_in_names else cell(last)])

    head, *body = grid.rows
    # A terminal indents whole tables. Only rows that stand further in are parts of the one above.
    margin = min((_indent(first) for first, *_ in body if first.strip()), default=0)
    rule = line("---" if place in grid.left else "--:" for place in range(len(head)))
    return [line(escaped(title.strip()) for title in head), rule, *map(row, body)]


def markdown_of(blocks: Iterable[Block]) -> str:
    text, in_list = "", False
    for block in _unfitted(blocks):
        if isinstance(block, Title):
            piece = f"#### {escaped(block.text)}"
        elif isinstance(block, Grid):
            piece = "\n".join(_table(block))
        elif isinstance(block, Item):
            piece = f"{'  ' * block.depth}- {_paragraph(block.text, block.lead)}"
        else:
            piece = _paragraph(block.text, block.lead)
        if piece:
            goes_on, in_list = in_list and isinstance(block, Item), isinstance(block, Item)
            text += "\n" * bool(text and not goes_on) + piece + "\n"
    return text


def _unfitted(blocks: Iterable[Block]) -> Iterator[Title | Prose | Item | Grid]:
    for block in blocks:
        yield from _unfitted(block.elsewhere) if isinstance(block, Fitted) else [block]
