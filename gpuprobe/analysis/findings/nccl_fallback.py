"""Decode's allreduces that run on NCCL where an engine's custom allreduce would be usual."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import unknown_cost
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.findings.shares import is_bound_by_allreduces, sweep_command
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.communication import identify_in_steps
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at, sum_by
from gpuprobe.util.words import counted, number

_LIBRARIES = ("NCCL", "RCCL")
_OWN_GROUPS = (None, "tp", "attention_tp")
# Of a step's allreduces. Fewer are not its layers': replicas agree on their batch size by one.
_LEAST_SHARE = 1 / 3
_CAUSES = {
    "flag": "`--disable-custom-all-reduce` is set",
    "topology": "more than two GPUs need NVLink between every pair",
    "p2p": "the GPUs have no P2P access",
    "world-size": "it has no kernel for this number of GPUs",
    "nodes": "the group spans several nodes",
}
_REMEDIES = {
    "flag": "Compare one run without that flag. `gpuprobe doctor` says if these GPUs allow it.",
    "topology": "Run `gpuprobe doctor` to see the links, and what else these GPUs can use.",
    "p2p": "Run `gpuprobe doctor` to see why there is no P2P.",
    "world-size": "If the model allows, compare a TP size of 2, 4 or 8.",
    "nodes": "If the model fits, keep TP within one node, and span the nodes with PP.",
}


class _Allreduces(NamedTuple):
    """Those of one rank's timed decode steps."""

    step: Ints  # the row of its step
    size: Ints
    on_nccl: Bools
    backends: list[str]  # the others


def nccl_fallback(case: Case) -> Iterator[Finding]:
    timed = case.decode.where(
        lambda r: (r.steps["wall_ns"] != UNKNOWN) & (r.steps["allreduces"] > 0)
    )
    if not timed.parts:
        return
    # All ranks of a group choose alike.
    rank, rows = max(timed.parts, key=lambda part: int(part[1].sum()))
    found = _allreduces(rank, rows)
    largest_custom = int(found.size[~found.on_nccl].max(initial=UNKNOWN))
    fallen = found.on_nccl & ((found.size == UNKNOWN) | (found.size > largest_custom))
    in_step, fallen_in_step = (sum_by(found.step[own], len(rows)) for own in (slice(None), fallen))
    fell = (fallen_in_step > 0) & (fallen_in_step >= _LEAST_SHARE * in_step)
    if not fell.any():
        return
    sizes = found.size[fallen & fell[found.step] & (found.size != UNKNOWN)]
    smallest = int(sizes.min()) if len(sizes) else None
    explained: _Explained | None
    if found.backends:
        explained = _seen_to_fall(case, rank, fell, (in_step > 0) & ~fell, found, smallest)
    else:
        explained = _said_to_fall(case, smallest)
    if explained is None:
        return
    message, advice, evidence = explained
    yield Finding(
        id="nccl-fallback",
        severity="info",
        rank=None,
        message=message,
        evidence={
            "ranks": [part[0].number for part in timed.parts],
            "steps": int(fell.sum()),
            "smallest_nccl_bytes": smallest,
            "declared_max_bytes": case.engine.custom_allreduce_max_bytes,
            **evidence,
        },
        advice=advice,
        cost=unknown_cost("the custom allreduce was not timed on the same messages"),
    )


def _allreduces(rank: Rank, rows: Bools) -> _Allreduces:
    seen = identify_in_steps(rank, rank.places[rows])
    in_own_group = np.array([name in _OWN_GROUPS for name in seen.groups], bool)
    kept = (seen.kind == Collective.ALLREDUCE) & rank.work.begins_collective[seen.rows]
    kept &= at(in_own_group, seen.group, True)
    kept &= at(np.array([name is not None for name in seen.backends], bool), seen.backend, False)
    row_of_step = np.full(len(rank.markers), UNKNOWN)
    row_of_step[rank.places[rows]] = np.flatnonzero(rows)
    backend = seen.backend[kept]
    used = {seen.backends[own] or "" for own in np.flatnonzero(np.bincount(backend)).tolist()}
    return _Allreduces(
        step=row_of_step[rank.work.step_of_operation[seen.rows[kept]]],
        size=seen.size[kept],
        on_nccl=np.array([name in _LIBRARIES for name in seen.backends], bool)[backend],
        backends=sorted(used.difference(_LIBRARIES)),
    )


_Explained = tuple[str, str, dict[str, Any]]


def _seen_to_fall(
    case: Case, rank: Rank, fell: Bools, kept: Bools, found: _Allreduces, smallest: int | None
) -> _Explained:
    largest = int(found.size[~found.on_nccl].max(initial=0)) or None
    lowest, highest = _batches_apart(rank, fell, kept)
    facts = []
    if smallest and largest:
        facts.append(
            f"messages of {smallest:,} bytes or more do, and those up to {largest:,} do not"
        )
    if lowest and highest:
        facts.append(
            f"steps of {counted(lowest, 'request')} or more do, and those up to {highest:,} do not"
        )
    cause = "size" if facts else None
    steps = (
        f"{number(int(fell.sum()))} of {counted(int((fell | kept).sum()), f'timed {case.noun}')}"
    )
    why = "; ".join(facts) or "neither their size nor the batch is known to be the cause"
    message = (
        f"Allreduces fall from {' and '.join(found.backends)} kernels to NCCL in {steps}: {why}."
    )
    if limit := case.engine.custom_allreduce_max_bytes:
        message += f" The engine says that its custom allreduce takes up to {limit:,} bytes."
    advice = "Compare the backends' times in the rows of `gpuprobe report INPUT --all`."
    if highest and (flag := case.engine.advice.admit_at_most(highest)):
        advice = f"NCCL may be the faster at that size. For latency, compare one run with {flag}."
    evidence = {
        "cause": cause,
        "declared_only": False,
        "backends": found.backends,
        "largest_custom_bytes": largest,
        "fewest_nccl_requests": lowest,
        "most_custom_requests": highest,
    }
    return message, advice, evidence


def _batches_apart(rank: Rank, fell: Bools, kept: Bools) -> tuple[int, int] | tuple[None, None]:
    """The smallest batch that fell and the largest that did not, if the batch tells them apart."""
    requests = rank.steps["requests"]
    if kept.any() and requests[kept].min() > 0 and requests[kept].max() < requests[fell].min():
        return int(requests[fell].min()), int(requests[kept].max())
    return None, None


def _said_to_fall(case: Case, smallest: int | None) -> _Explained | None:
    """Where NCCL does them all, only the engine can say why."""
    engine, fact = case.engine, f"NCCL does all the allreduces of the timed {case.noun}s"
    limit, cause = engine.custom_allreduce_max_bytes, engine.custom_allreduce_off_because
    sweep = sweep_command(case.kinds[case.main_kind or ""])
    advice = f"See whether NCCL's settings can make them faster: {sweep}."
    if engine.custom_allreduce and limit and smallest and smallest >= limit:
        message = (
            f"{fact}, whose smallest has {smallest:,} bytes. The engine says that its custom "
            f"allreduce is on, and takes up to {limit:,} bytes."
        )
        return message, advice, {"cause": "size", "declared_only": True}
    # NCCL may be the only choice, even where a flag asks for it, and is then no fault.
    if engine.custom_allreduce is not False or not is_bound_by_allreduces(case):
        return None
    why = f", since {_CAUSES[cause]}" if cause in _CAUSES else ""
    message = f"{fact}. The engine says that its custom allreduce is off{why}."
    advice = _REMEDIES.get(cause or "", "Run `gpuprobe doctor` to see whether these GPUs allow it.")
    return message, advice, {"cause": cause, "declared_only": True}
