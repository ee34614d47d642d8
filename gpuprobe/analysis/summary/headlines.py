"""How the budget's columns fold into headlines, and when a headline is not known."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from gpuprobe.analysis.summary.selection import Selection, Spread, spread
from gpuprobe.util.columns import UNKNOWN, Bools, Ints

HEADLINES = {
    "compute": ("compute_ns", "memory_ns"),
    "communication": ("comm_transfer_ns", "comm_wait_ns", "comm_unsplit_ns"),
    "launches": ("launch_ns", "dispatch_ns"),
    "gpu_gaps": ("queued_gap_ns",),
    "host": ("between_steps_ns",),
    "not_visible": ("graph_opaque_ns", "unknown_ns"),
}
# Hidden kernels may be compute or communication, with gaps between them: a zero is no finding.
NEED_KERNELS = ("compute", "communication", "gpu_gaps")
# Only the calls tell why the GPU was idle.
NEED_CALLS = ("launches", "gpu_gaps", "host")


class Headline(msgspec.Struct):
    ns: Spread | None
    share: float | None  # of the sum of the headlines' medians
    lower_bound: bool
    why_unknown: str | None = None


def headlines_of(basis: Selection) -> dict[str, Headline]:
    spreads = {
        name: spread(
            [np.sum(parts, axis=0) for parts in zip(*map(basis.column, columns), strict=True)]
        )
        for name, columns in HEADLINES.items()
    }
    whole = sum(part.median for part in spreads.values() if part)
    hidden, lacks_calls = (
        any((values == UNKNOWN).any() for values in basis.column(name))
        for name in ("collectives", "kernel_launches")
    )
    at_edge = basis.mostly(lambda rank: rank.steps["edge"] == 1)
    doubt = why_communication_is_in_doubt(basis)
    headlines = {}
    for name, part in spreads.items():
        lower_bound = hidden and name in NEED_KERNELS
        if lacks_calls and name in NEED_CALLS:
            headlines[name] = Headline(None, None, False, "the input has no calls")
        elif name == "host" and at_edge and not (part and part.median):
            headlines[name] = Headline(None, None, False, "no step before it")
        elif part is None or (lower_bound and not part.median):
            headlines[name] = Headline(None, None, lower_bound, "hidden inside graphs")
        elif name == "communication" and doubt and not part.median:
            headlines[name] = Headline(None, None, True, doubt)
        else:
            lower_bound |= name == "communication" and doubt is not None
            headlines[name] = Headline(part, part.median / whole if whole else None, lower_bound)
    return headlines


def why_communication_is_in_doubt(basis: Selection) -> str | None:
    """Why some of it may count as compute. A few such steps do not move a median."""
    doubtful = basis.where(lambda rank: rank.steps["maybe_comm_ns"] > 0)
    if not doubtful.size or 2 * doubtful.size < basis.size:
        return None
    if doubtful.mostly(lambda rank: (rank.steps["collectives"] == 0) & bool(rank.has_peers)):
        return "no collective was recognised"
    is_fused = any(rank.work.is_fused.any() for rank, _ in doubtful.parts)
    return "fused with compute" if is_fused else "a kernel was not recognised"


def lower_bounds_of_row(row: Mapping[str, Any]) -> tuple[str, ...]:
    """The headlines of which a graph or a kernel may hide more."""
    if row["collectives"] is None:
        return NEED_KERNELS
    return ("communication",) if row.get("maybe_comm_ns") else ()


def headlines_of_row(row: Mapping[str, Any]) -> dict[str, int | None]:
    """Of a timed step."""
    times: dict[str, int | None] = {
        name: sum(row[column] for column in columns) for name, columns in HEADLINES.items()
    }
    times |= {name: times[name] or None for name in lower_bounds_of_row(row)}
    if row["kernel_launches"] is None:
        times |= dict.fromkeys(NEED_CALLS)
    if row["edge"]:  # The idle time before it is not explained.
        times["host"] = times["host"] or None
    return times


def may_hold_more(steps: Mapping[str, Ints]) -> dict[str, Bools]:
    """For each headline, the steps in which some of it may be hidden, or lie in another."""
    hidden = steps["collectives"] == UNKNOWN
    doubts = {name: hidden & (name in NEED_KERNELS) for name in HEADLINES}
    doubts["communication"] |= steps["maybe_comm_ns"] > 0
    doubts["host"] |= steps["edge"] == 1
    return doubts


def headline_columns(steps: Mapping[str, Ints]) -> tuple[dict[str, Ints], dict[str, Ints]]:
    """`headlines_of_row` for all of a rank's steps, and which of its times are lower bounds."""
    untimed, doubts = steps["wall_ns"] == UNKNOWN, may_hold_more(steps)
    times = {}
    for name, columns in HEADLINES.items():
        total = np.sum([steps[column] for column in columns], axis=0, dtype=np.int64)
        unknown = untimed | ((total == 0) & doubts[name])
        unknown |= (steps["kernel_launches"] == UNKNOWN) & (name in NEED_CALLS)
        times[name] = np.where(unknown, UNKNOWN, total)
    return times, {n: np.where(times[n] == UNKNOWN, UNKNOWN, doubts[n]) for n in NEED_KERNELS}
