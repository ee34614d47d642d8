"""The parts of a report, for the terminal and for Markdown to lay out. Their text is unescaped."""

from collections.abc import Sequence
from typing import NamedTuple


class Title(NamedTuple):
    text: str
    on_terminal: bool = True  # A screen has no line to spare for most of them.


class Prose(NamedTuple):
    text: str
    # For a terminal: what its first line and the others begin with, and phrases not to break.
    first: str = ""
    rest: str = "  "
    unbroken: Sequence[str] = ()
    lead: str = ""  # a label before the text, which Markdown sets in bold


class Item(NamedTuple):
    text: str
    depth: int = 0
    lead: str = ""


class Grid(NamedTuple):
    rows: Sequence[Sequence[str]]  # the first is the head
    left: Sequence[int] = (0,)  # the columns that hold words
    ends_in_names: bool = False  # the last column holds kernels' names


class Fitted(NamedTuple):
    """What a terminal's width or height gives another shape."""

    lines: Sequence[str]
    elsewhere: Sequence["Block"]


Block = Title | Prose | Item | Grid | Fitted
