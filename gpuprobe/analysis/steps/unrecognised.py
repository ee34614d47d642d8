"""Communication that may lie within compute: fused with it, or under a name that is not known."""

from functools import partial

import numpy as np

from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.kernels.categories import category_of, looks_like_communication
from gpuprobe.model.kernels.columns import of_names
from gpuprobe.model.trace import Process, Trace
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, sum_by


def has_peers(trace: Trace, ranks: int, process: Process) -> bool | None:
    """Whether its steps should exchange data with other ranks; None if nothing tells."""
    engine = trace.engine
    if max(engine.tensor_parallel or 1, engine.pipeline_parallel or 1) > 1:
        return True
    if engine.tensor_parallel == 1:
        # Replicas are independent, unless the engine spreads a model's experts over them.
        shares_experts = engine.traits.sharding(1, engine.data_parallel or 1, 1, {}).experts > 1
        return shares_experts and bool(
            (of_names(process.operations, process.names, _is_of_experts) > 0).any()
        )
    if max(ranks, trace.world_size or 0) > 1:
        return True
    return False if trace.world_size else None


def _is_of_experts(name: str) -> bool:
    return category_of(name) == "moe"


def suspects(work: Work, process: Process, peers: bool | None) -> Bools:
    """Kernels that count as compute, and are named like collectives."""
    looks_so = partial(looks_like_communication, may_have_peers=peers is not False)
    return (of_names(work.operations, process.names, looks_so) > 0) & (work.collective == 0)


def maybe_communication(
    work: Work, process: Process, peers: bool | None, steps: dict[str, Ints]
) -> Ints:
    """For each timed step, how much of its compute and copies may be communication."""
    rows = np.flatnonzero(work.is_fused | suspects(work, process, peers))
    times = work.operations.end[rows] - work.operations.start[rows]
    whole = steps["compute_ns"] + steps["memory_ns"]
    part = sum_by(work.step_of_operation[rows], len(whole), times)
    if peers:
        # Any kernel may then be the collective.
        part = np.where(steps["collectives"] == 0, whole, part)
    return np.where(steps["compute_ns"] == UNKNOWN, UNKNOWN, np.minimum(part, whole))
