"""The most that a step could gain if some of its time were gone."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gpuprobe.analysis.summary.selection import Selection


def gain_without(timed: Selection, columns: Sequence[str]) -> float:
    """In ns, if these budget columns were zero on every rank. Of the median group of ranks.

    A group ends a step together, so it gains no more than the rank that gains least. That rank
    also stops waiting for the others, though not for longer than they all spent on the columns.
    Communication that was not split may all be such waiting.
    """
    own: dict[int, list[float]] = defaultdict(list)
    with_waits: dict[int, list[float]] = defaultdict(list)
    for rank, mask in timed.parts:
        times, and_waits = (
            np.sum([rank.steps[name][mask] for name in names], axis=0)
            for names in (columns, {*columns, "comm_wait_ns", "comm_unsplit_ns"})
        )
        # If another rank is late in each step, no rank's median shows it.
        own[rank.pace_group].append(max(np.median(times), times.mean()))
        with_waits[rank.pace_group].append(np.median(and_waits))
    return float(np.median([min(*with_waits[group], sum(own[group])) for group in own]))
