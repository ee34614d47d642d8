"""Means with intervals that allow for neighbouring steps being alike."""

import math
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuprobe.util.student_t import student_t

Floats = NDArray[np.float64]

# A row has a whole and up to five parts. At this level about one row in twenty misleads.
CONFIDENCE = 0.99
FEWEST_STEPS = 5
_LEVEL_SHARE = 0.05
# Few enough that a block outlasts most drift, and enough to measure the blocks' own spread.
_BLOCKS = 24
_MOST_CORRELATION = 0.95
# A steady drift, as from growing contexts, would otherwise leave an interval that says nothing.
_FEWEST_INDEPENDENT = 3


class Estimate(NamedTuple):
    mean: float
    variance: float | None = None  # of the mean
    freedom: float = math.inf


class Trend(NamedTuple):
    """Steps differ by their batch and along a line in their context, and the rest is noise.

    A stratum of like contexts is often one short stretch of time. Its own mean would take up the
    drift, and the interval would be far too narrow.
    """

    batches: NDArray[np.intp]
    contexts: Floats  # Time grows at most in proportion to these.


class Change(msgspec.Struct):
    """New minus old, in the unit that its field names."""

    old: float
    new: float
    change: float
    low: float | None  # null where the noise could not be measured
    high: float | None

    @property
    def is_measurable(self) -> bool:
        if self.low is None or self.high is None:
            return False
        # Sums of equal numbers in another order differ in their last bits.
        rounding = 1e-9 * max(abs(self.old), abs(self.new))
        return self.low > rounding or self.high < -rounding

    def is_level(self, of: float | None = None) -> bool:
        """Whether the interval is so narrow that finding no change means something."""
        ends, bound = (self.low, self.high), _LEVEL_SHARE * abs(self.old if of is None else of)
        return all(end is not None and abs(end) <= bound for end in ends)

    def could_hide(self, other: "Change") -> bool:
        """Whether its interval holds as large a change as the other was measured to have."""
        if self.low is None or self.high is None or not (other.is_measurable and other.old):
            return False
        return self.low <= self.old * other.change / other.old <= self.high

    def relative(self, value: float | None) -> float | None:
        """A wide interval stops at -100%, since no time or rate is negative."""
        return None if value is None or not self.old else max(value / self.old, -1)


def change_between(old: Estimate, new: Estimate, confidence: float = CONFIDENCE) -> Change:
    change = new.mean - old.mean
    if old.variance is None or new.variance is None:
        return Change(old.mean, new.mean, change, None, None)
    variance = old.variance + new.variance
    # Welch's degrees of freedom.
    doubt = old.variance**2 / old.freedom + new.variance**2 / new.freedom
    freedom = variance**2 / doubt if doubt else math.inf
    margin = student_t(confidence, freedom) * math.sqrt(variance)
    return Change(old.mean, new.mean, change, change - margin, change + margin)


def mean_of_independent(values: Floats) -> Estimate:
    if len(values) < 2:
        return Estimate(float(values[0]))
    return Estimate(float(values.mean()), float(values.var(ddof=1)) / len(values), len(values) - 1)


def _about_means(values: Floats, groups: NDArray[np.intp]) -> Floats:
    return values - (np.bincount(groups, values) / np.bincount(groups))[groups]


def mean_of_series(
    values: Floats, strata: NDArray[np.intp], weights: Floats, trend: Trend | None = None
) -> Estimate:
    """The weighted sum of each stratum's mean. `values` are in the order of time."""
    counts = np.bincount(strata)
    mean = float(weights @ (np.bincount(strata, values) / counts))
    groups = trend.batches if trend else strata
    noise, spare = _about_means(values, groups), len(values) - int(groups.max()) - 1
    if spare < FEWEST_STEPS - 1:
        return Estimate(mean)
    lines = 0
    if trend and (along := _about_means(trend.contexts, groups)).any():
        # A slope that no context could cause is drift.
        steepest = abs(values.mean()) / trend.contexts.mean()
        noise -= along * np.clip(along @ noise / (along @ along), 0, steepest)
        lines, spare = 1, spare - 1
    # What each step adds to the error of the mean.
    errors = noise * (weights / counts)[strata]
    blocks = min(_BLOCKS, len(values))
    sums = np.add.reduceat(errors, np.arange(blocks) * len(values) // blocks)
    if not (squares := float(sums @ sums)):
        return Estimate(mean, 0)
    # Blocks are still alike where drift is slow. A short series understates that (Kendall's bias).
    seen = float(sums[1:] @ sums[:-1]) / squares
    correlation = min(max(seen + (1 + lines + (3 + lines) * seen) / blocks, 0), _MOST_CORRELATION)
    independent = max(blocks * (1 - correlation) / (1 + correlation), _FEWEST_INDEPENDENT)
    # Each stratum's own mean took up some of the noise.
    restored = (len(values) - 1) / spare
    variance = squares * restored * blocks / (independent - 1)
    return Estimate(mean, variance, min(independent - 1, spare))
