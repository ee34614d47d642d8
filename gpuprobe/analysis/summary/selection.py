"""Choosing the steps that a figure rests on, and the spread of a column over them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.folded import percentiles
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.step_fields import Named, StepKind, StepPath
from gpuprobe.model.trace import Histogram
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at, constant, is_constant, pick, sum_by

_KIND_ORDER = ("decode", "mixed", "prefill", "unknown", "dummy", "empty")
_PERCENTILES = (50, 10, 90, 99)
_STEPS_FOR_P99 = 100
_TYPICAL_BATCH_TOLERANCE = 0.25
_FEWEST_WARM_STEPS = 3


class Spread(msgspec.Struct):
    """Each percentile is taken over a rank's steps, and then the median over ranks."""

    median: float
    p10: float
    p90: float
    p99: float | None
    lowest_rank: float  # the range of the ranks' medians
    highest_rank: float


def spread(per_rank: Sequence[NDArray[Any]]) -> Spread | None:
    """Of single steps."""
    return spread_of([Histogram(values, constant(1, len(values))) for values in per_rank])


def spread_of(per_rank: Sequence[Histogram]) -> Spread | None:
    rows, sizes = [], []
    for values, counts in per_rank:
        if (known := values != UNKNOWN).any():
            sizes.append(int(counts.sum(where=known)))
            rows.append(
                np.percentile(values[known], _PERCENTILES).tolist()
                if is_constant(counts)
                else percentiles(Histogram(values[known], counts[known]), _PERCENTILES)
            )
    if not rows:
        return None
    median, p10, p90, p99 = np.median(rows, axis=0).tolist()
    medians = [float(row[0]) for row in rows]
    enough = min(sizes) >= _STEPS_FOR_P99
    return Spread(median, p10, p90, p99 if enough else None, min(medians), max(medians))


class Selection:
    """Some of the steps of each rank. A row may stand for many, so count them with this."""

    def __init__(self, ranks: Sequence[Rank], choose: Callable[[Rank], Bools]) -> None:
        masks = ((rank.counted, choose(rank.counted)) for rank in ranks)
        self.parts = [(rank, mask) for rank, mask in masks if mask.any()]

    def where(self, choose: Callable[[Rank], Bools]) -> "Selection":
        masks = {rank.number: mask for rank, mask in self.parts}
        return Selection([rank for rank, _ in self.parts], lambda r: masks[r.number] & choose(r))

    def mostly(self, choose: Callable[[Rank], Bools]) -> bool:
        return 2 * self.where(choose).size >= self.size

    def column(self, name: str) -> list[Ints]:
        return [rank.steps[name][mask] for rank, mask in self.parts]

    def first(self) -> tuple[int, int]:
        """The lowest index, and a rank that has it."""
        return min((int(r.steps["index"][mask.argmax()]), r.number) for r, mask in self.parts)

    def spread(self, name: str) -> Spread | None:
        return self.spread_by(lambda rank: rank.steps[name])

    def spread_by(self, values: Callable[[Rank], NDArray[Any]]) -> Spread | None:
        return spread_of([histogram_of(rank, mask, values(rank)) for rank, mask in self.parts])

    def spread_of_ratio(self, name: str, per: str) -> Spread | None:
        def ratio(rank: Rank) -> NDArray[np.float64]:
            a, b = rank.steps[name], rank.steps[per]
            return np.where((a != UNKNOWN) & (b > 0), a / b.clip(min=1), UNKNOWN)

        return self.spread_by(ratio)

    @property
    def counts(self) -> list[int]:
        return [rank.count(mask) for rank, mask in self.parts]

    @property
    def size(self) -> int:
        """On the median rank."""
        sizes = sorted(self.counts)
        return sizes[(len(sizes) - 1) // 2] if sizes else 0

    def _shares(self, name: str, label: Callable[[Rank, int], str | None]) -> dict[str, float]:
        counts: Counter[str | None] = Counter()
        for rank, mask in self.parts:
            values, times = tally(*histogram_of(rank, mask, rank.steps[name]))
            for value, count in zip(values.tolist(), times.tolist(), strict=True):
                counts[label(rank, value)] += count
        return {key: count / counts.total() for key, count in counts.most_common() if key}

    def shares(self, name: str, words: type[Named], skip: Named | None = None) -> dict[str, float]:
        """Most frequent first."""
        return self._shares(name, lambda _, value: None if value == skip else words(value).label)

    def draft_paths(self) -> dict[str, float]:
        """Of the steps that have a draft part."""
        drafted = self.where(lambda rank: rank.steps["draft_path"] != UNKNOWN)
        return drafted.shares("draft_path", StepPath)

    def backends(self, kind: Collective | None = None) -> list[str]:
        """Of the collectives that ran, or of one kind of them."""
        backends = set()
        for rank, mask in self.parts:
            chosen = np.zeros(len(rank.finished), bool)
            chosen[rank.places[mask & rank.is_single]] = True
            work = rank.work
            rows = np.flatnonzero(work.collective == int(kind) if kind else work.collective > 0)
            rows = rows[at(chosen, work.step_of_operation[rows], False)]
            rows = work.main_operations(rows)
            for row in rows[np.unique(work.operations.name[rows], return_index=True)[1]].tolist():
                backends.add(work.backend(row, rank.process.names) or "unknown")
        return sorted(backends)

    def reasons(self) -> dict[str, float]:
        return self._shares(
            "reason", lambda rank, value: None if value == UNKNOWN else rank.process.names[value]
        )


def histogram_of(rank: Rank, rows: Bools, values: NDArray[Any]) -> Histogram:
    return Histogram(values[rows], pick(rank.steps["count"], np.flatnonzero(rows)))


def tally(values: Ints, counts: Ints) -> Histogram:
    """Each value once."""
    if is_constant(counts):
        return Histogram(*np.unique(values, return_counts=True))
    distinct, places = np.unique(values, return_inverse=True)
    return Histogram(distinct, sum_by(places, len(distinct), counts))


class KindSteps(NamedTuple):
    every: Selection
    inner: Selection  # the timed steps that are not at an edge
    edges: Selection
    basis: Selection  # those that times rest on
    atypical: bool

    @property
    def steps_like_basis(self) -> int:
        """How many steps the timed ones stand for."""
        return (self.basis if self.atypical else self.every).size

    @property
    def cold_steps_left_out(self) -> int:
        return 0 if self.basis.where(_is_cold).size else self.inner.where(_is_cold).size

    @classmethod
    def of(cls, ranks: Sequence[Rank], kind: StepKind) -> "KindSteps":
        every = Selection(ranks, lambda rank: rank.steps["kind"] == kind)
        timed = every.where(lambda rank: rank.steps["wall_ns"] != UNKNOWN)
        inner = timed.where(lambda rank: rank.steps["edge"] == 0)
        edges = timed.where(lambda rank: rank.steps["edge"] == 1)
        # Timing windows are a sample, and the first may hold a smoke test and not the real load.
        is_typical = _typical_of(every)
        is_sample = inner.size + edges.size < every.size
        basis = (
            (_basis_of_sample(inner, is_typical) if is_sample else inner) if inner.size else edges
        )
        atypical = bool(is_sample and basis.size and not basis.mostly(is_typical))
        return cls(every, inner, edges, basis, atypical)


def _is_cold(rank: Rank) -> Bools:
    return rank.steps["cold"] == 1


def _basis_of_sample(timed: Selection, is_typical: Callable[[Rank], Bools]) -> Selection:
    """Typical steps are preferred, and then warm ones."""

    def typical_of(steps: Selection) -> Selection:
        typical = steps.where(is_typical)
        return typical if typical.size and not steps.mostly(is_typical) else steps

    basis, warm = typical_of(timed), typical_of(timed.where(lambda rank: ~_is_cold(rank)))
    is_enough = warm.size >= _FEWEST_WARM_STEPS and len(warm.parts) >= len(basis.parts)
    return warm if is_enough and warm.mostly(is_typical) >= basis.mostly(is_typical) else basis


def kind_steps(ranks: Sequence[Rank]) -> dict[str, KindSteps]:
    """Of the kinds that have steps."""
    kinds = {label: KindSteps.of(ranks, StepKind[label.upper()]) for label in _KIND_ORDER}
    return {label: kind for label, kind in kinds.items() if kind.every.size}


def has_commonest_path(every: Selection) -> Callable[[Rank], Bools]:
    commonest = StepPath[next(iter(every.shares("path", StepPath)), "unknown").upper()]
    return lambda rank: (rank.steps["path"] == commonest) | (commonest == StepPath.UNKNOWN)


def _typical_of(every: Selection) -> Callable[[Rank], Bools]:
    """Selects the steps that have the commonest path, and about the median batch."""
    has_path, batch = has_commonest_path(every), every.spread("requests")

    def is_typical(rank: Rank) -> Bools:
        same_path = has_path(rank)
        if batch is None:
            return same_path
        tolerance = max(1, _TYPICAL_BATCH_TOLERANCE * batch.median)
        return same_path & (abs(rank.steps["requests"] - batch.median) <= tolerance)

    return is_typical
