"""Who waits in collectives, and in which of them."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.collectives import RankCollectives
from gpuprobe.analysis.summary.compute import Part
from gpuprobe.util.columns import UNKNOWN, Ints, sum_by

_MOST_CELLS = 20_000
_MOST_POSITIONS = 400


class RankWait(msgspec.Struct):
    """Of the collectives that were matched across ranks."""

    rank: int
    wait_ns_per_step: float
    transfer_ns_per_step: float
    came_last: float  # as a share of them
    # The mean wait of one collective, in the steps that run the rank's commonest sequence.
    wait_ns_by_position: Ints


class Waiting(msgspec.Struct):
    ranks: list[RankWait]
    positions: int  # collectives in the longest of the sequences
    positions_per_cell: int


def waiting(parts: Sequence[Part], matched: Mapping[int, RankCollectives]) -> Waiting | None:
    seen = [
        one
        for rank, mask in parts
        if len((one := _Seen(rank, matched[rank.number], rank.places[mask])).rows)
    ]
    if not seen:
        return None
    split = [one for one in seen if one.split.any()]
    positions = max((one.found.count[one.usual[0]] for one in split), default=0)
    cells = max(1, min(_MOST_POSITIONS, _MOST_CELLS // len(seen)))
    per_cell = max(1, -(-int(positions) // cells))
    return Waiting(
        ranks=[one.summary(per_cell) for one in split],
        positions=int(positions),
        positions_per_cell=per_cell,
    )


class _Seen:
    """One rank's collectives in some steps."""

    def __init__(self, rank: Rank, found: RankCollectives, steps: Ints) -> None:
        self.rank, self.found = rank, found
        self.steps = steps[found.identified[steps]]
        self.rows = found.rows_of(self.steps)
        self.split = found.transfer[self.rows] != UNKNOWN
        self.wait = (found.duration - found.transfer)[self.rows] * self.split
        self.met = np.unique(found.step[self.rows[self.split]])
        self.usual = self.met
        if len(self.met):
            sequences, times = np.unique(found.sequence[self.met], return_counts=True)
            self.usual = self.met[found.sequence[self.met] == sequences[times.argmax()]]

    def summary(self, per_cell: int) -> RankWait:
        found, split = self.found, self.rows[self.split]
        rows = found.rows_of(self.usual)
        rows = rows[found.transfer[rows] != UNKNOWN]
        cell = (rows - found.first[found.step[rows]]) // per_cell
        cells = int(cell.max()) + 1
        count = sum_by(cell, cells)
        waits = sum_by(cell, cells, found.duration[rows] - found.transfer[rows])
        return RankWait(
            rank=self.rank.number,
            wait_ns_per_step=float(self.wait.sum()) / len(self.met),
            transfer_ns_per_step=float(found.transfer[split].sum()) / len(self.met),
            came_last=float(found.came_last[split].sum() / found.begins[split].sum()),
            wait_ns_by_position=np.where(count, waits // np.maximum(count, 1), UNKNOWN),
        )
