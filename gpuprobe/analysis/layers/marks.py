"""Joins what marks say of a step's kernels to what was inferred. The marks win."""

import numpy as np

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.reading import Reading
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at

_PROJECTIONS = [operator for operator in Operator if operator.name.endswith("_PROJ")]
# The role that a mark gives to a kernel whose name tells nothing.
_ROLES = {
    **dict.fromkeys((*_PROJECTIONS, Operator.ROUTER, Operator.LM_HEAD), r.PRODUCT),
    Operator.NORM: r.NORM,
    Operator.ROPE: r.ROPE,
    Operator.KV_WRITE: r.KV_WRITE,
    Operator.ATTENTION: r.ATTENTION,
    Operator.ACTIVATION: r.ACTIVATION,
    Operator.EXPERTS: r.EXPERT_PRODUCT,
    Operator.INDEXER: r.INDEXER,
    Operator.LINEAR_CONV: r.CONVOLUTION,
    Operator.LINEAR_ATTENTION: r.SCAN,
    Operator.EMBEDDING: r.EMBEDDING,
    Operator.SAMPLER: r.PICKING,
}
_ROLE_OF_MARK = np.array([ord(_ROLES.get(o, r.UNKNOWN_ROLE)) for o in Operator], np.uint8)
# A custom operation is marked as a whole, and one class of module serves several mixers.
_WITHIN = {
    Operator.ATTENTION: (Operator.KV_WRITE, Operator.ROPE, Operator.KV_B_PROJ, Operator.INDEXER),
    Operator.QKV_PROJ: (Operator.Q_B_PROJ, Operator.LINEAR_IN_PROJ),
    Operator.O_PROJ: (Operator.LINEAR_OUT_PROJ,),
    Operator.EXPERTS: (Operator.ROUTER, Operator.SHARED_EXPERTS),
    Operator.LINEAR_ATTENTION: (
        Operator.LINEAR_IN_PROJ,
        Operator.LINEAR_CONV,
        Operator.LINEAR_OUT_PROJ,
    ),
}
_OUTSIDE_LAYERS = (Operator.EMBEDDING, Operator.LM_HEAD, Operator.SAMPLER)
_MAY_HOLD = np.array([[inner in _WITHIN.get(o, ()) for inner in Operator] for o in Operator])


def known_marks(operator: Ints) -> Ints:
    """A later release may mark operators that this one lacks."""
    return np.where((operator > 0) & (operator < len(Operator)), operator, 0).astype(np.int8)


def roles_with_marks(roles: Ints, marks: Ints, output_width: Ints) -> Ints:
    is_unknown = roles == ord(r.UNKNOWN_ROLE)
    roles = np.where(is_unknown, _ROLE_OF_MARK[marks], roles).astype(np.int8)
    roles[is_unknown & (output_width != UNKNOWN)] = ord(r.PRODUCT)
    roles[(roles == ord(r.PRODUCT)) & (output_width == 1)] = ord(r.GATE)
    # Attention may be computed by plain products. In MLA they are a projection's.
    if not r.is_among(roles, r.ATTENTION + r.LATENT_ATTENTION).any():
        roles[(marks == Operator.ATTENTION) & (roles == ord(r.PRODUCT))] = ord(r.ATTENTION)
    return roles


def apply_marks(reading: Reading, roles: Ints, layer: Ints, marks: Ints) -> Bools:
    """Its layers become those of the whole model. Returns which operators the marks gave."""
    is_marked = (marks > 0) & ~_MAY_HOLD[marks, reading.operator]
    is_product = r.is_among(roles, r.PRODUCT + r.PRODUCT_TAIL + r.GATE)
    # Rows are picked and logits are scaled under the same mark.
    is_marked &= is_product | (marks != Operator.LM_HEAD)
    is_marked &= ~is_product | (marks != Operator.ATTENTION)  # They are MLA's projections.
    if (roles == ord(r.EXPERT_PRODUCT)).any():
        # The experts have products of their own, so a plain one may be the router.
        is_plain = is_product | (roles == ord(r.ACTIVATION))
        is_marked &= ~(is_plain & (marks == Operator.EXPERTS) & (reading.operator == 0))
    reading.operator[is_marked] = marks[is_marked]
    reading.layer[is_marked & np.isin(marks, _OUTSIDE_LAYERS)] = UNKNOWN
    own = ~reading.is_draft
    has_layer = (layer != UNKNOWN) & own
    if has_layer.any():
        numbers = _numbers(reading.layers, reading.layer[has_layer], layer[has_layer])
        reading.layer[own] = at(numbers, reading.layer[own])
        reading.layer[has_layer] = layer[has_layer]
        known = reading.layer[own & (reading.layer != UNKNOWN)]
        reading.layers = int(known.max() - known.min()) + 1
    return is_marked


def _numbers(layers: int, inferred: Ints, marked: Ints) -> Ints:
    """The marked number of each inferred layer, where all the marks in it and around it agree."""
    places = np.arange(layers)
    shift = (marked - inferred)[inferred != UNKNOWN]
    inferred = inferred[inferred != UNKNOWN]
    if not len(shift):
        return np.full(layers, UNKNOWN)
    if shift.min() == shift.max():
        return np.maximum(places + shift[0], UNKNOWN)
    least, most = np.full(layers, shift.max()), np.full(layers, shift.min())
    np.minimum.at(least, inferred, shift)
    np.maximum.at(most, inferred, shift)
    return np.where(least == most, places + least, UNKNOWN)
