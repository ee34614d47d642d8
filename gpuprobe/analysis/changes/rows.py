"""One rank's decode steps, among rows that may have gaps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from gpuprobe.analysis.changes.contexts import Explained
from gpuprobe.analysis.steps import Rank
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, previous

# Batches are alike within 9%. A power of two ends a class, as it ends a kernel's tile.
_CLASSES_PER_DOUBLING = 8
_CLASSES = 512


class Turn(NamedTuple):
    """Where something changed: the last row before it, and the first after."""

    what: Literal["path", "step_time"]
    before: int
    after: int
    by_contexts: Explained | None = None


@dataclass(frozen=True)
class DecodeRows:
    rank: Rank  # with all its rows, so that a choice of kinds makes no gaps
    chosen: Bools  # the decode steps among them that were asked for

    @cached_property
    def stretch(self) -> Ints:
        """A number that rows share unless steps are missing between them."""
        return np.cumsum(np.diff(self.rank.steps["index"], prepend=UNKNOWN) != 1)

    @cached_property
    def steady(self) -> Ints:
        """The rows whose time can be compared.

        The host may run a step ahead of the GPU, so a time is a step's own only among its like.
        """
        steps = self.rank.steps
        follows = self.chosen & previous(self.chosen, False)
        for column in (self.stretch, steps["traced"]):
            follows &= column == previous(column, UNKNOWN)
        inner = follows & np.append(follows[1:], False)
        return np.flatnonzero(inner & (steps["step_ns"] > 0) & (steps["cold"] == 0))

    def likeness(self, rows: Ints, of_path: bool) -> Ints:
        """A number that rows share if they had a like batch, and timing cost them the same."""
        steps = self.rank.steps
        key = steps["traced"][rows].astype(np.int64)
        names = ["requests", "tokens"]
        if of_path:
            key = key * _CLASSES + steps["path"][rows]
            names.append("padded_tokens")  # An eager step is not padded.
        for name in names:
            key = key * _CLASSES + batch_class(steps[name][rows])
        return key


def batch_class(sizes: Ints) -> Ints:
    return np.ceil(np.log2(sizes.clip(min=1), dtype=float) * _CLASSES_PER_DOUBLING).astype(np.int64)
