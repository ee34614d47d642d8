"""One line for each step and rank, with the budget folded into its headlines."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.analysis.summary import HEADLINES
from gpuprobe.render.terminal import NOT_KNOWN, milliseconds, table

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


def render_steps(rows: Iterable[dict[str, Any]], synthetic: bool) -> Iterator[str]:
    cells = [[*_COUNTS.values(), *_TIMES], *map(_cells, rows)]
    if synthetic:
        yield SYNTHETIC + "\n"
    if len(cells) > 1:
        yield from (line + "\n" for line in (*table(cells, left=(2, 5), gap=" "), _LEGEND))


def _cells(row: dict[str, Any]) -> list[str]:
    cells = [NOT_KNOWN if row[field] is None else str(row[field]) for field in _COUNTS]
    if row["draft_path"]:
        cells[list(_COUNTS).index("path")] += f"+{row['draft_path']}"
    if row["wall_ns"] is None:
        return cells + ["" if row["path"] == "empty" else NOT_KNOWN] * len(_TIMES)
    times = {name: sum(row[column] for column in columns) for name, columns in HEADLINES.items()}
    if row["collectives"] is None and not times["communication"]:
        times["communication"] = None
    wall = ("*" if row["edge"] else "") + milliseconds(row["wall_ns"])
    return [*cells, wall, *map(milliseconds, times.values())]
