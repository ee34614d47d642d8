"""The table of collective patterns, applied to a column of operations."""

import numpy as np

from gpuprobe.model.kernels.collectives import Collective, classify
from gpuprobe.model.trace import OperationKind, Operations
from gpuprobe.util.columns import UNKNOWN, Ints, any_by, at


def collective_kinds(operations: Operations, names: list[str]) -> Ints:
    """A Collective for each operation; UNKNOWN where a kernel's name is not known."""
    is_kernel = operations.kind == OperationKind.KERNEL
    kind_of_name = np.full(len(names), UNKNOWN, np.int8)
    for name in np.flatnonzero(any_by(operations.name, len(names), is_kernel)):
        if names[name]:
            kind_of_name[name] = classify(names[name])[0]
    return np.where(is_kernel, at(kind_of_name, operations.name), np.int8(Collective.NONE))
