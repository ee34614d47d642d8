"""A long recording's steps that were not read singly, as rows that each stand for many."""

import numpy as np

from gpuprobe.model.step_fields import Evidence, StepPath
from gpuprobe.model.trace import Histogram, Process
from gpuprobe.model.wall_clock import unix_times
from gpuprobe.util.columns import UNKNOWN, Ints, constant, joined, pick

Rows = dict[str, Ints]


def counting_columns(steps: Rows) -> Rows:
    """What a single step has in the columns that sum up a folded row."""
    return {
        "count": constant(1, len(steps["index"])),
        "count_with_time": (steps["step_ns"] != UNKNOWN).view(np.int8),
        "total_ns": steps["step_ns"],
        "last_index": steps["index"],
        "most_tokens": steps["tokens"],
    }


def folded_rows(process: Process) -> Rows | None:
    """`index` is that of a row's first step, `time` its slice's, and `step_ns` a mean."""
    if process.folded is None:
        return None
    rows = process.folded.columns
    watched, with_time = rows["path"] != StepPath.UNKNOWN, rows["count_with_time"]
    launched = rows["graph_launches"] + rows["kernel_launches"] > 0
    declared = ~watched & (rows["declared_path"] != StepPath.UNKNOWN)
    return rows | {
        "evidence": np.select(
            [watched & launched, declared], [Evidence.LAUNCHED, Evidence.DECLARED]
        ).astype(np.int8),
        "time": unix_times(process, rows["start"]),
        "step_ns": np.where(with_time > 0, rows["total_ns"] // with_time.clip(min=1), UNKNOWN),
    }


def interleave(singles: Rows, places: Ints, folded: Rows) -> tuple[Rows, Ints]:
    """In order of index. A folded row has no place."""
    order = np.argsort(np.concatenate((singles["index"], folded["index"])), kind="stable")

    def both(own: Ints, name: str) -> Ints:
        unknown = np.broadcast_to(np.int8(UNKNOWN), len(folded["index"]))
        return pick(joined([own, folded.get(name, unknown)]), order)

    return {name: both(column, name) for name, column in singles.items()}, both(places, "place")


def percentiles(histogram: Histogram, wanted: tuple[float, ...]) -> list[float]:
    """As np.percentile would give of the values, each repeated by its count, in any order."""
    order = np.argsort(histogram.values, kind="stable")
    values, ends = histogram.values[order], np.cumsum(histogram.counts[order])
    place = np.array(wanted) / 100 * (ends[-1] - 1)
    low, high = (values[np.searchsorted(ends, f(place), "right")] for f in (np.floor, np.ceil))
    return list(low + (high - low) * (place % 1))
