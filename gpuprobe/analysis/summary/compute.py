"""Where compute goes: kernel time by category and by name.

A kernel's time begins when its predecessor on the stream has ended. Kernels that overlap on
different streams each count in full, so the sum may exceed the budget's `compute_ns`.
"""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.steps import Rank
from gpuprobe.model.kernels.categories import CATEGORIES, category_of
from gpuprobe.model.kernels.collectives import fused_with
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.model.trace import OperationKind
from gpuprobe.util.columns import Bools, blocks

_TOP_KERNELS = 10

Part = tuple[Rank, Bools]  # a rank, and some of its rows
Floats = NDArray[np.float64]


class Category(msgspec.Struct):
    """Null if none was seen and some kernels are hidden."""

    ns_per_step: float | None
    count_per_step: float | None
    share: float | None  # of `kernel_ns_per_step`


class TopKernel(msgspec.Struct):
    name: str
    short_name: str
    category: str
    ns_per_step: float
    count_per_step: float
    share: float | None
    fused_with: str | None = None  # the kind of collective that it also performs


class Compute(msgspec.Struct):
    """Means over the timed steps of the rank with the median compute time, without collectives."""

    rank: int
    steps: int
    kernel_ns_per_step: float | None
    hidden_ns_per_step: float  # in graphs that hide their kernels, and in kernels with no name
    complete: bool  # if false, the categories are lower bounds
    categories: dict[str, Category]  # the largest first
    top_kernels: list[TopKernel]
    wall_ns_per_step: float  # the mean of the same steps


def summarise_compute(bases: Mapping[str, Sequence[Part]]) -> dict[str, Compute]:
    """For each set of timed steps that is not empty. The sets must not share steps."""
    medians = {label: _median_part(parts) for label, parts in bases.items() if parts}
    summaries = {}
    for rank in {rank.number: rank for rank, _ in medians.values()}.values():
        masks = {label: mask for label, (owner, mask) in medians.items() if owner is rank}
        counts, times = _by_name(rank, list(masks.values()))
        for (label, mask), count, time in zip(masks.items(), counts, times, strict=True):
            summaries[label] = _summarise(rank, mask, count, time)
    return summaries


def _median_part(parts: Sequence[Part]) -> Part:
    ordered = sorted(parts, key=lambda part: part[0].steps["compute_ns"][part[1]].mean())
    return ordered[(len(ordered) - 1) // 2]


def _by_name(rank: Rank, masks: Sequence[Bools]) -> tuple[Floats, Floats]:
    """Counts and times [mask, 1 + name], in one pass. What has no name is at 0."""
    work, slots = rank.work, len(rank.process.names) + 1
    operations, size = work.operations, (len(masks) + 1) * slots
    # Row 0 takes all that is not wanted. The last entry is for operations outside any step.
    row_of_step = np.zeros(len(rank.markers) + 1, np.int64)
    for row, mask in enumerate(masks, 1):
        row_of_step[rank.places[mask]] = row
    counts, times = np.zeros(size), np.zeros(size)
    for block in blocks(len(operations)):
        kind = operations.kind[block]
        computes = (kind != int(OperationKind.MEMORY)) & (work.collective[block] <= 0)
        key = row_of_step[work.step_of_operation[block]] * computes
        key *= slots
        key += (operations.name[block].astype(np.int64) + 1) * (kind == int(OperationKind.KERNEL))
        counts += np.bincount(key, minlength=size)
        times += np.bincount(key, operations.end[block] - operations.start[block], size)
    return counts.reshape(-1, slots)[1:], times.reshape(-1, slots)[1:]


def _summarise(rank: Rank, rows: Bools, counts: Floats, times: Floats) -> Compute:
    steps, names = int(rows.sum()), ["", *rank.process.names]
    # A source may list one name twice.
    sums: dict[str, Floats] = {}
    for slot in np.flatnonzero(counts).tolist():
        sums[names[slot]] = sums.get(names[slot], 0) + np.array([times[slot], counts[slot]])
    complete, hidden = "" not in sums, sums.pop("", np.zeros(2))
    of_category = {category: np.zeros(2) for category in CATEGORIES}
    kernels = list(sums)
    for name, found in sums.items():
        of_category[category_of(name)] += found
    whole = float(sum(of_category[category][0] for category in CATEGORIES))

    def per_step(found: Floats) -> tuple[float, float, float | None]:
        time, count = found.tolist()
        return time / steps, count / steps, time / whole if whole else None

    categories = {
        name: Category(*per_step(found)) if complete or found[1] else Category(None, None, None)
        for name in sorted(CATEGORIES, key=lambda name: -of_category[name][0])
        for found in [of_category[name]]
    }
    kernels.sort(key=lambda name: (-sums[name][0], name))
    return Compute(
        rank=rank.number,
        steps=steps,
        kernel_ns_per_step=whole / steps if complete or kernels else None,
        hidden_ns_per_step=float(hidden[0]) / steps,
        complete=complete,
        categories=categories,
        top_kernels=[
            TopKernel(
                demangled(name),
                short_name(name),
                category_of(name),
                *per_step(sums[name]),
                fused.name.lower() if (fused := fused_with(name)) else None,
            )
            for name in kernels[:_TOP_KERNELS]
        ],
        wall_ns_per_step=float(rank.steps["wall_ns"][rows].mean()),
    )
