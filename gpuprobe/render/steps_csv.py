import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from gpuprobe.analysis.steps import ROW_FIELDS
from gpuprobe.render.text.terminal import plain


def render_csv(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    """What is not known is an empty cell."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    body = (map(_cell, row.values()) for row in rows)
    for cells in chain([ROW_FIELDS], body):
        writer.writerow(cells)
        yield buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        # A spreadsheet would run it as a formula.
        return ("'" if value.startswith(("=", "+", "-", "@")) else "") + plain(value)
    return value
