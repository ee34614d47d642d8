"""Layout for a 100-column terminal."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from gpuprobe.render.blocks import Block, Fitted, Grid, Item, Title

WIDTH = 100
NOT_KNOWN = "?"
_GLUE = "\0"  # No plain text holds it.


def plain(text: str) -> str:
    """Names come from traces, and must not reach the terminal as escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def wrap(text: str, first: str = "", rest: str = "  ", unbroken: Sequence[str] = ()) -> list[str]:
    """A command in backticks stays on one line if it can, so that it can be pasted."""

    def glued(code: re.Match[str]) -> str:
        return code[0].replace(" ", _GLUE) if len(code[0]) < WIDTH - len(rest) - 2 else code[0]

    text = re.sub("`[^`]*`", glued, plain(text))
    for phrase in unbroken:
        text = text.replace(phrase, phrase.replace(" ", _GLUE))
    lines = textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
    return [line.replace(_GLUE, " ") for line in lines]


def bullets(sentences: Iterable[str]) -> list[str]:
    return [line for sentence in sentences for line in wrap(sentence, "- ")]


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,), gap: str = "  ") -> list[str]:
    """Columns are aligned to the right, except those in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = ["<" if index in left else ">" for index in range(len(widths))]
    layout = gap.join(f"{{:{a}{width}}}" for a, width in zip(aligns, widths, strict=True))
    return [layout.format(*row).rstrip() for row in rows]


def fitted_table(rows: Sequence[Sequence[str]], left: Sequence[int]) -> list[str]:
    """Its columns move closer if it is too wide."""
    roomy = table(rows, left)
    return roomy if max(map(len, roomy)) <= WIDTH else table(rows, left, gap=" ")


def shorten(text: str, width: int) -> str:
    """Namespaces go first, and then the end."""
    while len(text) > width and "::" in text:
        text = text.partition("::")[2]
    return text if len(text) <= width else text[: max(width - 3, 0)] + "..."


def table_with_names(rows: Sequence[Sequence[str]], left: Sequence[int] = ()) -> list[str]:
    """The last column holds names from a trace, cut to the room that the others leave."""
    heads = table([[*row[:-1], "|"] for row in rows], left)
    return [
        (head[:-1] + shorten(plain(row[-1]), WIDTH + 1 - len(head))).rstrip()
        for head, row in zip(heads, rows, strict=True)
    ]


def lines_of(blocks: Iterable[Block]) -> list[str]:
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, Title):
            lines += [plain(block.text)] * block.on_terminal
        elif isinstance(block, Fitted):
            lines += block.lines
        elif isinstance(block, Grid) and block.ends_in_names:
            lines += table_with_names(block.rows[1:], block.left)  # Their cells have units.
        elif isinstance(block, Grid):
            lines += fitted_table(block.rows, block.left)
        else:
            text = " ".join(filter(None, (block.lead, block.text)))
            if isinstance(block, Item):
                lines += wrap(text, "  " * block.depth + "- ", "  " * (block.depth + 1))
            else:
                lines += wrap(text, block.first, block.rest, block.unbroken)
    return lines


def microseconds(ns: float | None) -> str:
    return NOT_KNOWN if ns is None else f"{ns / 1e3:,.1f}"


def milliseconds(ns: float | None) -> str:
    if ns is None:
        return NOT_KNOWN
    return "<0.01" if 0 < ns < 5_000 else f"{ns / 1e6:,.{2 if ns < 1e9 else 0}f}"


def at_least(ns: float) -> str:
    """In milliseconds."""
    return f">={ns / 1e6:,.2f}"


def paragraphs(*blocks: Sequence[str]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
