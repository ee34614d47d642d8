"""The sizes of the allreduces in one real step, since a mean or a median may be no call's size."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.identities import message_bytes
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.util.columns import pick

_SMALLEST_VALUE_BYTES = 2


class StepSizes(NamedTuple):
    shares: dict[int, float]  # of the step's allreduces, by their bytes; the commonest first
    tokens: int | None
    is_mean: bool  # only their sum is known, and it divides as if they were all alike


def sizes_in_median_step(steps: Selection) -> StepSizes | None:
    """By the bytes that it reduces, on the first rank that knows them."""
    sized = steps.where(lambda rank: rank.steps["allreduce_bytes"] > 0)
    if not (parts := sized.where(lambda rank: rank.steps["allreduces"] > 0).parts):
        return None
    rank, mask = parts[0]
    rows = np.flatnonzero(mask)
    rows = rows[np.argsort(rank.steps["allreduce_bytes"][rows], kind="stable")]
    so_far = np.cumsum(pick(rank.steps["count"], rows))
    row = int(rows[np.searchsorted(so_far, so_far[-1] / 2)])
    total, count, padded, tokens = (
        max(int(rank.steps[name][row]), 0)
        for name in ("allreduce_bytes", "allreduces", "padded_tokens", "tokens")
    )
    tokens = padded or tokens
    if own := _own_sizes(rank, row):
        shares = {size: times / len(own) for size, times in Counter(sorted(own)).most_common()}
        return StepSizes(shares, tokens or None, False)
    if count > 1 and total % (count * (tokens or 1) * _SMALLEST_VALUE_BYTES):
        return None
    return StepSizes({total // count: 1}, tokens or None, count > 1)


def _own_sizes(rank: Rank, row: int) -> list[int]:
    """Empty unless each of the step's allreduces has one."""
    if not rank.is_single[row]:
        return []
    work = rank.work
    rows = np.flatnonzero(work.step_of_operation == rank.places[row])
    rows = rows[(work.collective[rows] == Collective.ALLREDUCE) & work.begins_collective[rows]]
    sizes = message_bytes(work, rows)
    is_whole = len(rows) == rank.steps["allreduces"][row] and (sizes > 0).all()
    return sizes.tolist() if is_whole else []
