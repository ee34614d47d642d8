"""A line for each step and rank, with the budget folded into its headlines."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.analysis.listing import Listing
from gpuprobe.analysis.summary.headlines import headlines_of_row, lower_bounds_of_row
from gpuprobe.model.step_fields import INFERRED
from gpuprobe.render.text.terminal import NOT_KNOWN, WIDTH, at_least, milliseconds, wrap
from gpuprobe.util.time_of_day import clock_text

_COUNTS = {
    "rank": "rank",
    "index": "step",
    "time": "time",
    "kind": "kind",
    "requests": "reqs",
    "tokens": "tokens",
    "path": "path",
    "graph_launches": "graphs",
    "kernel_launches": "kernels",
    "allreduces": "allred",
}
_PARTS = ("compute", "comm", "launch", "gaps", "host", "hidden")
_COLUMNS = (*_COUNTS.values(), "ms", *_PARTS)
# While a line is too long, these move to a second one, a group at a time.
_MOVABLE = (_PARTS, ("allred",), ("kernels",), ("graphs",))
_PAGE_ROWS = 500
_LEGEND = (
    "graphs, kernels: launch counts. Times in ms. a+b: target+draft. *: edge step. ?: not known.",
    "~: host time, from this step's start to the next, or to its own end if the server then went "
    "idle.",
)
_NOT_MARKED = (
    "The input has no step markers, so these steps are inferred from the repeating launch pattern."
)

Cells = dict[str, str]


def render_steps(listing: Listing, rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Only a page is held at a time. The header comes again when a width or the date changes."""
    if listing.synthetic:
        yield SYNTHETIC + "\n"
    by_duration = bool(listing.chosen and listing.chosen.slowest)
    remaining = (_cells(row, by_duration) for row in rows)
    widths: dict[str, int] = {}
    has_periods = False
    headed = None
    while page := list(islice(remaining, _PAGE_ROWS)):
        widths = _widened(widths, page)
        layout, lines = _Layout(widths), []
        for cells in page:
            if headed != (heading := (widths, cells.get("date"))):
                titles = {name: name for name in widths} | {"time": cells.get("date", "time")}
                lines += layout.lines(titles)
                headed = heading
            lines += layout.lines(cells)
            has_periods |= cells["ms"].startswith("~")
        yield "\n".join(lines) + "\n"
    if widths:
        lines = [*_LEGEND[: 1 + has_periods]]
        lines += [_NOT_MARKED] if listing.step_source == INFERRED else []
        if listing.chosen and not listing.detail:
            lines += wrap(f"Showing only {listing.chosen.description}.")
        yield "\n".join(lines) + "\n"


def _cells(row: dict[str, Any], by_duration: bool) -> Cells:
    cells = {name: NOT_KNOWN if row[f] is None else str(row[f]) for f, name in _COUNTS.items()}
    if time := row["time"]:
        cells |= {"time": clock_text(time, 3), "date": time[:10]}
    else:
        del cells["time"]
    if row["draft_path"]:
        cells["path"] += f"+{row['draft_path']}"
    wall, duration = row["wall_ns"], row["duration_ns"]
    if wall is not None:
        bounds = lower_bounds_of_row(row)
        for part, (name, ns) in zip(_PARTS, headlines_of_row(row).items(), strict=True):
            cells[part] = at_least(ns) if ns and name in bounds else milliseconds(ns)
    if wall is not None and (wall == duration or not by_duration):
        cells["ms"] = ("*" if row["edge"] else "") + milliseconds(wall)
    elif row["path"] == "empty":
        cells["ms"] = ""
    else:
        cells["ms"] = NOT_KNOWN if duration is None else f"~{milliseconds(duration)}"
    return cells


def _widened(widths: dict[str, int], page: Sequence[Cells]) -> dict[str, int]:
    """Columns only appear and grow, so that the table soon settles."""
    needed = {name: max(len(cells.get(name, "")) for cells in page) for name in _COLUMNS}
    return {
        name: max(len(name), width, widths.get(name, 0))
        for name, width in needed.items()
        if width or name in widths
    }


class _Layout:
    def __init__(self, widths: dict[str, int]) -> None:
        self._widths, first = widths, list(widths)
        for names in _MOVABLE:
            if len(self._line(first, {})) > WIDTH:
                first = [name for name in first if name not in names]
        self._first, self._second = first, [name for name in widths if name not in first]

    def lines(self, cells: Cells) -> list[str]:
        first = self._line(self._first, cells)
        if not any(name in cells for name in self._second):
            return [first.rstrip()]
        return [first.rstrip(), self._line(self._second, cells).rjust(len(first)).rstrip()]

    def _line(self, names: Sequence[str], cells: Cells) -> str:
        absent = NOT_KNOWN if cells.get("ms") else ""
        return " ".join(
            (str.ljust if name in ("time", "kind", "path") else str.rjust)(
                cells.get(name, absent), self._widths[name]
            )
            for name in names
        )
