"""Which steps count as having the same batch."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from gpuprobe.util.columns import UNKNOWN, Ints

Unit = Literal["requests", "tokens"]

# Prompts seldom have equal lengths. This is well under the smallest regression worth a gate.
LIKE_TOKENS = 1.02


def unit_of(
    kind: str | None, requests: Sequence[ArrayLike], tokens: Sequence[ArrayLike]
) -> Unit | None:
    """What measures a batch in all of these columns, or None if nothing does."""
    known: list[tuple[Unit, Sequence[ArrayLike]]] = [("requests", requests), ("tokens", tokens)]
    for unit, columns in known if kind == "decode" else reversed(known):
        if all((np.asarray(column) != UNKNOWN).all() for column in columns):
            return unit
    return None


def like_batches(requests: Ints, tokens: Ints, unit: Unit | None) -> Ints:
    """A number that steps share if their batches are alike."""
    if unit != "tokens":
        return requests if unit else np.zeros_like(requests)
    return np.rint(np.log(tokens.clip(min=1)) / np.log(LIKE_TOKENS)).astype(np.int64)
