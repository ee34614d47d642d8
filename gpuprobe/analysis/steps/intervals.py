"""How much time a set of intervals covers, where they may overlap."""

import numpy as np

from gpuprobe.util.columns import EARLIEST, Bools, Ints, blocks, previous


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
