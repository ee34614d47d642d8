"""The change in what a client sees. Its noise is that between repeats of the workload."""

import msgspec
import numpy as np

from gpuprobe.upgrade.diff.noise import Change, Estimate, change_between, mean_of_independent
from gpuprobe.upgrade.diff.sides import SideRow
from gpuprobe.upgrade.results.latency import Distribution, Latency


class LatencyChange(msgspec.Struct):
    ttft_ms: Change | None
    tpot_ms: Change | None
    itl_ms: Change | None
    output_throughput: Change | None


def compare_latency(old: SideRow, new: SideRow) -> LatencyChange | None:
    if not (old.latency and new.latency):
        return None
    changes, sides = {}, (old.repeats or [old.latency], new.repeats or [new.latency])
    for name in LatencyChange.__struct_fields__:
        before, after = (_estimate(repeats, name) for repeats in sides)
        changes[name] = change_between(before, after) if before and after else None
    return LatencyChange(**changes)


def _estimate(repeats: list[Latency], name: str) -> Estimate | None:
    repeats = [repeat for repeat in repeats if getattr(repeat, name) is not None]
    figures = [getattr(repeat, name) for repeat in repeats]
    if not figures:
        return None
    if not isinstance(first := figures[0], Distribution):
        return mean_of_independent(np.array(figures, float))
    if len(figures) == 1 and first.std and (spare := repeats[0].completed - 1) > 0:
        # Requests that share a batch share its luck, so a lone pass counts as one request.
        return Estimate(first.mean, first.std**2 * (spare + 1) / spare, spare)
    return mean_of_independent(np.array([figure.mean for figure in figures]))
