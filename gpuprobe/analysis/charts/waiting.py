"""Who waits in collectives, and in which of them."""

from collections.abc import Mapping, Sequence
from statistics import median

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.collectives import RankCollectives
from gpuprobe.analysis.summary.compute import Floats, Part
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.util.columns import UNKNOWN, Ints, sum_by

_MOST_CELLS = 20_000
_MOST_POSITIONS = 400
_MOST_KERNELS = 8


class RankWait(msgspec.Struct):
    """Of the collectives that were matched across ranks."""

    rank: int
    wait_ns_per_step: float
    transfer_ns_per_step: float
    came_last: float  # as a share of them
    # The mean wait of one collective, in the steps that run the rank's commonest sequence.
    wait_ns_by_position: Ints


class KernelWait(msgspec.Struct):
    """Means over a rank's steps, and then the median over the ranks that ran it."""

    name: str
    short_name: str
    kind: str
    backend: str | None
    count_per_step: float
    ns_per_step: float
    wait_ns_per_step: float | None  # null if none was matched
    wait_is_lower_bound: bool


class Waiting(msgspec.Struct):
    ranks: list[RankWait]
    positions: int  # collectives in the longest of the sequences
    positions_per_cell: int
    kernels: list[KernelWait]
    kernels_left_out: int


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
    kernels = _kernels(seen)
    return Waiting(
        ranks=[one.summary(per_cell) for one in split],
        positions=int(positions),
        positions_per_cell=per_cell,
        kernels=[_kernel(*item, seen) for item in kernels[:_MOST_KERNELS]],
        kernels_left_out=max(len(kernels) - _MOST_KERNELS, 0),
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

    def described(self, name: str) -> tuple[Collective, str | None] | None:
        """Its kind and backend, which the name alone may not tell. None if it did not run."""
        work, names, rows = self.rank.work, self.rank.process.names, self.found.rows[self.rows]
        numbers = [number for number, text in enumerate(names) if text == name]
        for row in rows[np.isin(work.operations.name[rows], numbers)][:1].tolist():
            return Collective(work.collective[row]), work.backend(row, names)
        return None

    def by_name(self) -> dict[str, list[float]]:
        """For each step: the count, the time, the count of those matched, and their wait."""
        names = self.rank.process.names
        name = self.rank.work.operations.name[self.found.rows[self.rows]]
        columns = (None, self.found.duration[self.rows], self.split, self.wait)
        sums = np.array([sum_by(name, len(names), values) for values in columns]) / len(self.steps)
        totals: dict[str, Floats] = {}
        for number in np.flatnonzero(sums[0]).tolist():
            # A source may list one name twice.
            totals[names[number]] = sums[:, number] + totals.get(names[number], 0)
        return {text: values.tolist() for text, values in totals.items()}


def _kernels(seen: Sequence[_Seen]) -> list[tuple[str, list[list[float]]]]:
    """The costliest first, each with the figures of the ranks that ran it."""
    of_ranks: dict[str, list[list[float]]] = {}
    for one in seen:
        for name, figures in one.by_name().items():
            of_ranks.setdefault(name, []).append(figures)
    return sorted(of_ranks.items(), key=lambda item: -median(row[1] for row in item[1]))


def _kernel(name: str, of_ranks: Sequence[Sequence[float]], seen: Sequence[_Seen]) -> KernelWait:
    count, ns, split, wait = map(median, zip(*of_ranks, strict=True))
    kind, backend = next(filter(None, (one.described(name) for one in seen)))
    return KernelWait(
        name=demangled(name),
        short_name=short_name(name),
        kind=kind.name.lower(),
        backend=backend,
        count_per_step=count,
        ns_per_step=ns,
        wait_ns_per_step=wait if split else None,
        wait_is_lower_bound=split < count,
    )
