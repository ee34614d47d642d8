"""The union of intervals, and how much of it lies within given bounds."""

import numpy as np

from gpuprobe.columns import EARLIEST, Ints, previous


class Union:
    def __init__(self, start: Ints, end: Ints) -> None:
        """`start` must be in ascending order."""
        reach = np.maximum.accumulate(end)
        #: For each merged stretch, the interval that opens it.
        self.opener: Ints = np.flatnonzero(start > previous(reach, EARLIEST))
        self.start: Ints = start[self.opener]
        self.end: Ints = np.append(reach[self.opener[1:] - 1], reach[-1:])
        self._covered = np.append(0, np.cumsum(self.end - self.start))

    @property
    def total(self) -> int:
        return int(self._covered[-1])

    def within(self, begin: Ints, end: Ints) -> Ints:
        return self._before(end) - self._before(begin)

    def _before(self, time: Ints) -> Ints:
        begun = np.searchsorted(self.start, time, side="right")
        still_to_come = (np.append(EARLIEST, self.end)[begun] - time).clip(min=0)
        return self._covered[begun] - still_to_come
