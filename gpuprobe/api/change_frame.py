"""A comparison as a pandas frame. What is not known is missing, never zero."""

from collections.abc import Iterator

import pandas as pd

from gpuprobe.upgrade.diff.document import Comparison
from gpuprobe.upgrade.diff.noise import Change
from gpuprobe.upgrade.diff.rows import Row

_FIGURES = Change.__struct_fields__
_LATENCIES = {"ttft_ms": "ms", "tpot_ms": "ms", "itl_ms": "ms", "output_throughput": "tokens/s"}


def changes_frame(comparison: Comparison) -> pd.DataFrame:
    records = [
        (
            row.name,
            name,
            unit,
            *(getattr(change, figure, None) for figure in _FIGURES),
            None if change is None or change.low is None else change.is_measurable,
            comparison.synthetic,
        )
        for row in comparison.rows
        for name, unit, change in _changes(row)
    ]
    types = dict.fromkeys(("row", "metric", "unit"), "string") | dict.fromkeys(_FIGURES, "Float64")
    types |= dict.fromkeys(("measurable", "synthetic"), "boolean")
    return pd.DataFrame(records, columns=list(types)).astype(types)


def _changes(row: Row) -> Iterator[tuple[str, str, Change | None]]:
    if (time := row.step_time) and time.whole:
        yield "step", "ns", None if time.basis == "unlike" else time.whole.ns
    if time and time.attribution:
        yield "timed_step", "ns", time.attribution.whole.ns
        yield from ((name, "ns", change) for name, change in time.attribution.parts.items())
    for name, unit in _LATENCIES.items():
        if change := getattr(row.latency, name, None):
            yield name, unit, change
