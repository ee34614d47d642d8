"""Which process launched each row of cuda_gpu_trace. The rows do not say.

Correlation ids repeat across processes, and the ranks of one server use the very same ones. So
all the rows of a GPU's context go to one process together: that whose calls came before them,
and soonest before them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gpuprobe.model.trace import CallKind, Calls, OperationKind, Operations
from gpuprobe.util.columns import LATEST, UNKNOWN, Bools, Ints, at

# The GPU's clock is set against the host's only now and then.
_CLOCK_ERROR_NS = 1_000_000
# An idle GPU begins work this soon after the call returns.
_PROMPT_NS = 20_000


@dataclass
class Owners:
    pids: Ints  # of each operation; UNKNOWN where no process fits
    explained: int = 0  # operations whose call was found
    were_guessed: bool = False  # for some GPU, several processes fit alike
    are_mixed: bool = False  # processes shared a GPU, and their rows cannot be told apart
    # The least time from a call to its operation.
    least_delay_ns: int = LATEST


@dataclass(frozen=True)
class _Fit:
    """How one process's calls explain some rows."""

    calls: Ints  # of each row, or UNKNOWN
    matched: int
    in_order: int  # rows that began after their call, with no allowance for the clocks
    prompt: int


@dataclass
class _Candidate:
    calls: Calls  # in order of correlation id
    claimed: Bools = field(init=False)

    def __post_init__(self) -> None:
        self.claimed = np.zeros(len(self.calls), bool)

    def fit(self, rows: Operations) -> _Fit:
        calls = self.calls
        found = np.searchsorted(calls.correlation, rows.correlation).clip(max=len(calls) - 1)
        kind, delay = calls.kind[found], rows.start - calls.start[found]
        # A copy may be made by a kernel, but a kernel's launch never makes a copy.
        possible = (kind != CallKind.KERNEL) | (rows.kind == OperationKind.KERNEL)
        same_id = (calls.correlation[found] == rows.correlation) & (rows.correlation != UNKNOWN)
        matched = same_id & possible & (delay > -_CLOCK_ERROR_NS)
        in_order = matched & (delay >= 0)
        prompt = in_order & (rows.start <= calls.end[found] + _PROMPT_NS)
        counts = (int(selected.sum()) for selected in (matched, in_order, prompt))
        return _Fit(np.where(matched, found, UNKNOWN), *counts)

    def is_free_for(self, fit: _Fit) -> bool:
        return 2 * int(at(self.claimed, fit.calls, False).sum()) < fit.matched


def find_owners(operations: Operations, contexts: Ints, calls: Mapping[int, Calls]) -> Owners:
    """`contexts` numbers each operation's GPU and context. `calls` are by pid."""
    candidates = {
        pid: _Candidate(own.take(np.argsort(own.correlation, kind="stable")))
        for pid, own in sorted(calls.items())
    }
    owners = Owners(np.full(len(operations), UNKNOWN))
    groups = [np.flatnonzero(contexts == context) for context in np.unique(contexts)]
    # What the first owner does not explain may be a second process's, on the same GPU.
    while groups:
        groups = _assign(operations, groups, candidates, owners)
    return owners


def _assign(
    operations: Operations, groups: list[Ints], candidates: dict[int, _Candidate], owners: Owners
) -> list[Ints]:
    """Returns the rows that remain unexplained in the groups that found an owner."""
    rows = dict(enumerate(map(operations.take, groups)))
    fits = {g: {pid: c.fit(rows[g]) for pid, c in candidates.items()} for g in rows}
    remaining = []
    while choices := {g: best for g in fits if (best := _best(fits[g], candidates))}:
        # The surest first: its choice rules that process out for the others.
        group = min(choices, key=lambda g: (len(choices[g]), -fits[g][choices[g][0]].prompt))
        pid, fit = choices[group][0], fits.pop(group)[choices[group][0]]
        own, matched = candidates[pid], fit.calls != UNKNOWN
        owners.explained += fit.matched
        owners.were_guessed |= len(choices[group]) > 1
        is_first = owners.pids[groups[group]] == UNKNOWN
        # A row with no call at all, launched before the capture, stays with its context.
        owners.pids[groups[group][matched | is_first]] = pid

        taken = fit.calls[matched]
        of_kernels = taken[own.calls.kind[taken] == CallKind.KERNEL]
        owners.are_mixed |= len(candidates) > 1 and np.bincount(of_kernels).max(initial=0) > 1
        delay = rows[group].start[matched] - own.calls.start[taken]
        owners.least_delay_ns = min(owners.least_delay_ns, int(delay.min()))
        # One process's graph may span several GPUs.
        own.claimed[taken if len(candidates) > 1 else of_kernels] = True
        if not matched.all():
            remaining.append(groups[group][~matched])
    return remaining


def _best(fits: Mapping[int, _Fit], candidates: Mapping[int, _Candidate]) -> list[int]:
    """The processes that the evidence cannot choose between, the likeliest first."""
    pids = [pid for pid, fit in fits.items() if candidates[pid].is_free_for(fit)]
    if not pids:
        return []
    # The trace may have lost a few calls, and its clocks may differ a little.
    for score, share in (("matched", 0.99), ("in_order", 0.99), ("prompt", 0.5)):
        most = max(getattr(fits[pid], score) for pid in pids)
        pids = [pid for pid in pids if getattr(fits[pid], score) >= share * most]
    return sorted(pids, key=lambda pid: (-fits[pid].in_order, -fits[pid].prompt))
