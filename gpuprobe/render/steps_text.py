"""One line for each step and rank, with the budget folded into its headlines."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.analysis.headlines import headlines_of_row
from gpuprobe.analysis.listing import Listing
from gpuprobe.render.terminal import NOT_KNOWN, milliseconds, table, wrap
from gpuprobe.vocabulary import INFERRED

_COUNTS = {
    "rank": "rank",
    "index": "step",
    "kind": "kind",
    "requests": "reqs",
    "tokens": "tokens",
    "path": "path",
    "graph_launches": "graphs",
    "kernel_launches": "kernels",
    "allreduces": "allred",
}
_TIMES = ("ms", "compute", "comm", "launch", "gaps", "host", "hidden")
_LEGEND = "graphs, kernels: launches. Times in ms. a+b: target+draft. *: edge step. ?: not known."
_NOT_MARKED = "Nothing marks these steps: they are inferred from the repeating launch pattern."


def render_steps(listing: Listing, rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    cells = [[*_COUNTS.values(), *_TIMES], *map(_cells, rows)]
    lines = [SYNTHETIC] if listing.synthetic else []
    if len(cells) > 1:
        lines += [*table(cells, left=(2, 5), gap=" "), _LEGEND]
        lines += [_NOT_MARKED] if listing.step_source == INFERRED else []
        if listing.chosen and not listing.detail:
            lines += wrap(f"Only {listing.chosen.description} were chosen.")
    yield from (line + "\n" for line in lines)


def _cells(row: dict[str, Any]) -> list[str]:
    cells = [NOT_KNOWN if row[field] is None else str(row[field]) for field in _COUNTS]
    if row["draft_path"]:
        cells[list(_COUNTS).index("path")] += f"+{row['draft_path']}"
    if row["wall_ns"] is None:
        return cells + ["" if row["path"] == "empty" else NOT_KNOWN] * len(_TIMES)
    times = headlines_of_row(row)
    wall = ("*" if row["edge"] else "") + milliseconds(row["wall_ns"])
    return [*cells, wall, *map(milliseconds, times.values())]
