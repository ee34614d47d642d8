"""A time or a rate, held to the gate's limit."""

from typing import NamedTuple

from gpuprobe.upgrade.diff.noise import Change


class Measure(NamedTuple):
    name: str
    change: Change
    can_pass: bool  # it alone is enough to pass a row
    sign: int = 1  # -1 where more is better

    def loss(self, change: float) -> float:
        return self.sign * change / self.change.old

    def exceeds(self, limit: float) -> bool:
        return self.change.is_measurable and self.loss(self.change.change) > limit

    def stays_within(self, limit: float) -> bool:
        ends = (self.change.low, self.change.high)
        return all(end is not None and self.loss(end) <= limit for end in ends)
