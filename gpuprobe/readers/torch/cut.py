"""How much of a torch profiler trace can be trusted when it was cut off.

The profiler writes all operators first, and then CUDA activity in batches that are in no order:
each thread has its own, and a later one may come before an earlier one.
"""

import numpy as np

from gpuprobe.model.trace import CallKind
from gpuprobe.readers.torch.events import Table
from gpuprobe.util.columns import Bools, Ints, at, find

_FAIR_SHARE = 0.05
_MOST_OPERATORS_BETWEEN_CALLS = 500
_BEFORE_ALL = 1


def all_calls_known_until(called: Table, operators: Table) -> int:
    threads = {*_busy(called["thread"]), *_busy(operators["thread"])}
    ends = [called["start"].max(initial=_BEFORE_ALL, where=called["thread"] == t) for t in threads]
    # Where many operators ran with no call among them, a batch is missing.
    times = np.append(_BEFORE_ALL, np.sort(called["start"]))
    between = np.bincount(np.searchsorted(times[1:], operators["start"]), minlength=len(times))
    return int(min(times[-1], *ends, *times[between > _MOST_OPERATORS_BETWEEN_CALLS][:1]))


def _busy(threads: Ints) -> list[int]:
    return np.flatnonzero(np.bincount(threads) >= _FAIR_SHARE * len(threads)).tolist()


def of_last_replay(ran: Table, called: Table) -> Bools:
    """The cut may have fallen among a replay's kernels, and it would pass for a small graph."""
    last = ran["correlation"][-1:]
    is_replay = at(called["role"], find(called["correlation"], last)) == CallKind.GRAPH
    return np.isin(ran["correlation"], last[is_replay])
