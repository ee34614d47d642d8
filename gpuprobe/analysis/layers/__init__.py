"""Gives each kernel a layer and an operator. What the evidence does not settle is unassigned."""

from dataclasses import dataclass
from typing import Literal

from gpuprobe.analysis.steps import Rank
from gpuprobe.util.columns import Bools, Ints


@dataclass(frozen=True)
class Labels:
    """A column for each of `rank.work.operations`."""

    layer: Ints  # from 0 on this rank; UNKNOWN outside layers
    operator: Ints  # an Operator; UNASSIGNED for copies and collectives too
    is_marked: Bools  # a mark or a module's range names its operator, which is then not inferred
    is_draft: Bools  # it is a draft model's, whose layers are numbered apart
    layers: Ints  # of the target model, for each step as `work` numbers them; 0 if none were found
    source: Literal["recorded", "inferred"]  # of the layers


def label_kernels(rank: Rank, rows: Bools | None = None) -> Labels | None:
    """Of these rows of `rank.steps`, or of all. None if none of them has layers."""
    return None
