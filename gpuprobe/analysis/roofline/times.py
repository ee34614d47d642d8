"""One rank's kernel time in some steps, by operator, layer and kernel."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.layers import Labels
from gpuprobe.analysis.roofline.result import DRAFT, OperatorCost, OperatorKernel
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.compute import Floats
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.model.operators import Operator
from gpuprobe.model.trace import OperationKind
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, blocks

ROWS = (*(operator.label for operator in Operator), DRAFT)


@dataclass(frozen=True)
class Times:
    layers: int
    operators: list[OperatorCost]  # the slowest first, and with no bytes yet
    # [step, layer, row of ROWS]: whether a kernel was given to it. The last layer is the outside.
    seen: Bools
    passes: int  # through the layers, in most steps
    widths: dict[str, int]  # of an operator's widest product, where the trace has shapes


def layers_of(rank: Rank, rows: Bools, labels: Labels) -> int:
    """The commonest count, or 0 if most of these steps have no layers."""
    counts = labels.layers[rank.places[rows]]
    found = counts[counts > 0]
    return int(np.bincount(found).argmax()) if 2 * len(found) >= len(counts) else 0


def time_operators(rank: Rank, rows: Bools, labels: Labels, layers: int) -> Times:
    """Of the same kernels as `compute`: those with a name that are not collectives."""
    work, steps, names = rank.work, int(rows.sum()), len(rank.process.names)
    operations, places = work.operations, rank.places[rows]
    # The last entry is for operations outside any step.
    position = np.full(len(rank.markers) + 1, UNKNOWN)
    position[places] = np.arange(steps)
    # Layer numbers mean something else in a step that has more or fewer, as when it is cut off.
    is_whole = np.append(labels.layers == layers, False)
    seen = np.zeros((steps, layers + 1, len(ROWS)), bool)
    by_layer, marked = np.zeros((layers + 1) * len(ROWS)), np.zeros(len(ROWS))
    name_ns, name_counts = np.zeros(names * len(ROWS)), np.zeros(names * len(ROWS))
    widths = np.zeros(len(ROWS), np.int64)
    for block in blocks(len(operations)):
        step = work.step_of_operation[block]
        is_kernel = operations.kind[block] == int(OperationKind.KERNEL)
        kept = np.flatnonzero(is_kernel & (work.collective[block] == 0) & (position[step] >= 0))
        step, kept = step[kept], kept + block.start
        is_draft, layer = labels.is_draft[kept], labels.layer[kept].astype(np.int64)
        row = np.where(is_draft, ROWS.index(DRAFT), labels.operator[kept] * is_whole[step])
        layer[is_draft | (layer < 0) | ~is_whole[step]] = layers
        ns: Ints = operations.end[kept] - operations.start[kept]
        cell, key = (
            layer * len(ROWS) + row,
            operations.name[kept].astype(np.int64) * len(ROWS) + row,
        )
        seen.reshape(steps, -1)[position[step], cell] = True
        by_layer += np.bincount(cell, ns, len(by_layer))
        marked += np.bincount(row, labels.is_marked[kept], len(ROWS))
        name_ns += np.bincount(key, ns, len(name_ns))
        name_counts += np.bincount(key, minlength=len(name_counts))
        if (operations.output_width[block] > 0).any():
            np.maximum.at(widths, row, operations.output_width[kept])

    layer_ns = by_layer.reshape(-1, len(ROWS)).T / steps
    ns_of, counts_of = (sums.reshape(-1, len(ROWS)).T for sums in (name_ns, name_counts))
    operators = [
        OperatorCost(
            name=name,
            ns_per_step=float(ns_of[row].sum()) / steps,
            count_per_step=float(counts_of[row].sum()) / steps,
            inferred=bool(row and marked[row] < counts_of[row].sum()),
            ns_by_layer=layer_ns[row, :-1].tolist(),
            kernels=_kernels(rank.process.names, ns_of[row] / steps, counts_of[row] / steps),
        )
        for row, name in enumerate(ROWS)
        if counts_of[row].any() or row == Operator.UNASSIGNED
    ]
    return Times(
        layers,
        sorted(operators, key=lambda cost: -cost.ns_per_step),
        seen,
        passes=int(np.bincount(labels.passes[places]).argmax()),
        widths={name: width for name, width in zip(ROWS, widths.tolist(), strict=True) if width},
    )


def _kernels(names: list[str], ns: Floats, counts: Floats) -> list[OperatorKernel]:
    found: dict[str, OperatorKernel] = {}
    for index in np.flatnonzero(counts).tolist():
        name = names[index]  # A source may list one name twice.
        kernel = found.setdefault(name, OperatorKernel(demangled(name), short_name(name), 0, 0))
        kernel.ns_per_step += float(ns[index])
        kernel.count_per_step += float(counts[index])
    return sorted(found.values(), key=lambda kernel: (-kernel.ns_per_step, kernel.name))
