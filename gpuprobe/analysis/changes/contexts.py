"""How much of a change in step time the contexts' lengths account for."""

import math
from typing import NamedTuple

import numpy as np

from gpuprobe.util.columns import Ints, starts_of_runs

# Reading the weights takes longer than reading the KV cache of so many tokens. So a step's time
# grows at most in proportion to its context plus these.
SPARE_TOKENS = 1000
_STANDARD_ERRORS = 3


class Explained(NamedTuple):
    """The range of the change in log time."""

    least: float = 0
    most: float = 0

    def left_of(self, size: float, sign: int) -> float:
        """What surely remains of a change in this direction."""
        return size - self.most if sign > 0 else self.least - size


class Side(NamedTuple):
    """The steps on one side of a change, the nearest first."""

    batch: Ints  # equal for steps that differ only in their contexts
    tokens: Ints
    ns: Ints

    def context_shares(self, nearest: int) -> tuple[float, float]:
        """The range of the share of the nearest steps' time that grows with their contexts.

        Each step is paired with a later one of its batch, and the median slope has its interval.
        """
        order = np.argsort(self.batch, kind="stable")
        firsts = np.flatnonzero(starts_of_runs(self.batch[order]))
        counts = np.diff(firsts, append=len(order))
        half = np.repeat(counts // 2, counts)
        has_partner = np.flatnonzero(np.arange(len(order)) - np.repeat(firsts, counts) < half)
        one, other = order[has_partner], order[has_partner + half[has_partner]]
        growth = self.tokens[other] - self.tokens[one]
        slopes = np.sort((self.ns[other] - self.ns[one])[growth != 0] / growth[growth != 0])
        low = math.floor((len(slopes) - _STANDARD_ERRORS * math.sqrt(len(slopes))) / 2)
        if low <= 0:
            return 0, 1
        per_ns = (np.median(self.tokens[:nearest]) + SPARE_TOKENS) / np.median(self.ns[:nearest])
        least, most = (slopes[[low, -1 - low]] * per_ns).clip(0, 1).tolist()
        return least, most


def explained(ratio: float, before: Side, after: Side, nearest: int) -> Explained:
    """`ratio` is of the contexts with their spare tokens.

    A token may cost less in a long context, as with sliding windows, so both sides' costs count.
    """
    sizes = [math.log1p(share * (ratio - 1)) for share in before.context_shares(nearest)]
    sizes += [-math.log1p(share * (1 / ratio - 1)) for share in after.context_shares(nearest)]
    return Explained(min(sizes), max(sizes))
