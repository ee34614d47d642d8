"""The part of the model that each collective comes after."""

import numpy as np

from gpuprobe.analysis.layers import Labels
from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import UNKNOWN, Ints, at, previous

_OPERATORS_OF_PART = {
    "attention": (
        *(Operator.QKV_PROJ, Operator.ROPE, Operator.KV_WRITE, Operator.ATTENTION, Operator.O_PROJ),
        *(Operator.QKV_A_PROJ, Operator.Q_B_PROJ, Operator.KV_B_PROJ, Operator.INDEXER),
        *(Operator.LINEAR_IN_PROJ, Operator.LINEAR_CONV, Operator.LINEAR_ATTENTION),
        Operator.LINEAR_OUT_PROJ,
    ),
    "mlp": (
        *(Operator.GATE_UP_PROJ, Operator.ACTIVATION, Operator.DOWN_PROJ),
        *(Operator.ROUTER, Operator.EXPERTS, Operator.SHARED_EXPERTS),
    ),
    "embedding": (Operator.EMBEDDING,),
    "lm_head": (Operator.LM_HEAD, Operator.SAMPLER),
}
PARTS = tuple(_OPERATORS_OF_PART)


def parts_before(work: Work, labels: Labels, collectives: Ints) -> Ints:
    """For these operations, which ascend: an index into PARTS, or UNKNOWN. Norms are skipped."""
    part_of_operator = np.full(len(Operator), UNKNOWN, np.int8)
    for part, operators in enumerate(_OPERATORS_OF_PART.values()):
        part_of_operator[list(operators)] = part
    parts = part_of_operator.take(labels.operator)
    labelled = np.flatnonzero(parts != UNKNOWN)
    last = at(labelled, np.searchsorted(labelled, collectives) - 1)
    is_known = at(work.step_of_operation, last) == work.step_of_operation[collectives]
    # Two allreduces with no known operator between them have a block there that was not read.
    sums = np.flatnonzero(work.collective[collectives] == Collective.ALLREDUCE)
    is_known[sums] &= last[sums] != previous(last[sums], UNKNOWN)
    return np.where(is_known, at(parts, last), UNKNOWN)
