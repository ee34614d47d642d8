"""Each operator's time in each layer, against its own time in the median layer."""

import msgspec
import numpy as np

from gpuprobe.analysis.roofline.result import Model
from gpuprobe.analysis.summary.compute import Floats
from gpuprobe.model.operators import Operator

_MOST_CELLS = 256  # of one operator
# The order in which a layer runs them. Any other comes last.
_ORDER = [
    operator.label
    for operator in (
        *(Operator.EMBEDDING, Operator.NORM, Operator.QKV_PROJ, Operator.QKV_A_PROJ),
        *(Operator.Q_B_PROJ, Operator.KV_B_PROJ, Operator.ROPE, Operator.KV_WRITE),
        *(Operator.INDEXER, Operator.ATTENTION, Operator.O_PROJ, Operator.LINEAR_IN_PROJ),
        *(Operator.LINEAR_CONV, Operator.LINEAR_ATTENTION, Operator.LINEAR_OUT_PROJ),
        *(Operator.GATE_UP_PROJ, Operator.ACTIVATION, Operator.DOWN_PROJ),
        *(Operator.ROUTER, Operator.EXPERTS, Operator.SHARED_EXPERTS),
    )
]


class LayerTimes(msgspec.Struct):
    name: str
    median_ns: float  # over the layers that have it
    ns: list[float | None]  # of each cell's slowest layer; null where none has it


class LayerMap(msgspec.Struct):
    first_layer: int
    layers: int
    layers_per_cell: int
    whole: LayerTimes
    operators: list[LayerTimes]
    slowest_layer: int
    slowest_ns: float


def layer_map(model: Model) -> LayerMap | None:
    found = {one.name: np.array(one.ns_by_layer) for one in model.operators if any(one.ns_by_layer)}
    if not found:
        return None
    whole = np.sum(list(found.values()), axis=0)
    per_cell = -(-len(whole) // _MOST_CELLS)

    def times(name: str, ns: Floats) -> LayerTimes:
        cells = np.maximum.reduceat(ns, np.arange(0, len(ns), per_cell)).tolist()
        return LayerTimes(name, float(np.median(ns[ns > 0])), [cell or None for cell in cells])

    names = sorted(found, key=lambda name: _ORDER.index(name) if name in _ORDER else len(_ORDER))
    return LayerMap(
        first_layer=model.first_layer,
        layers=len(whole),
        layers_per_cell=per_cell,
        whole=times("Whole layer", whole),
        operators=[times(name, found[name]) for name in names],
        slowest_layer=model.first_layer + int(whole.argmax()),
        slowest_ns=float(whole.max()),
    )
