"""Whether two servers gave the same answers, allowing for floating-point noise."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from gpuprobe.acceptance.result import Answer


class Agreement(msgspec.Struct, kw_only=True):
    name: str
    # `noise` is a divergence that rounding explains, and passes.
    outcome: Literal["same", "noise", "differs", "not-compared"]
    first_difference: int | None = None  # the token's index, from 0
    old_token: str | None = None
    new_token: str | None = None
    message: str


def compare_answers(old: Sequence[Answer], new: Sequence[Answer]) -> list[Agreement]:
    """One for each of `new`."""
    raise NotImplementedError
