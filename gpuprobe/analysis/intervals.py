"""The union of intervals, and how much of it lies within given bounds."""

import numpy as np

from gpuprobe.columns import EARLIEST, Bools, Ints, blocks, previous


def covered_before(times: Ints, start: Ints, end: Ints, selected: Bools) -> Ints:
    """How much the selected intervals cover before each time. `times` and `start` must ascend."""
    covered = np.empty(len(times), np.int64)
    total, reach, answered = 0, EARLIEST, 0
    for block in blocks(len(start)):
        if not len(rows := np.flatnonzero(selected[block])):
            continue
        # Each interval is cut down to the piece that no earlier one covers.
        piece_end = np.maximum.accumulate(end[block].take(rows).clip(min=reach))
        piece_start = np.maximum(start[block].take(rows), previous(piece_end, reach))
        so_far = total + np.cumsum(piece_end - piece_start)
        total, reach = int(so_far[-1]), int(piece_end[-1])
        asked = slice(answered, answered := int(np.searchsorted(times, reach, side="right")))
        piece = np.searchsorted(piece_end, times[asked])
        still_to_come = piece_end[piece] - np.maximum(times[asked], piece_start[piece])
        covered[asked] = so_far[piece] - still_to_come
    covered[answered:] = total
    return covered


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
