"""Which steps a finding is about, for its evidence and for its message."""

from typing import Any

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Severity
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import DEFAULT_MIN_SHARE, REPLAYED_PATHS, StepPath
from gpuprobe.util.columns import Bools, Ints
from gpuprobe.util.words import counted, ranks_text

_FEWEST_IN_A_STRETCH = 4


def path_of(rank: Rank) -> Ints:
    """The engine's word stands in where launches were not watched. `Affected` then says so."""
    path = rank.steps["path"]
    return np.where(path == StepPath.UNKNOWN, rank.steps["declared_path"], path)


def ran_eager(rank: Rank) -> Bools:
    path = path_of(rank)
    return (path == StepPath.EAGER) | (path == StepPath.PARTIAL)


def replayed(rank: Rank) -> Bools:
    return np.isin(path_of(rank), REPLAYED_PATHS)


def stands_alone(rank: Rank) -> Bools:
    """Steps that were read for being the slowest, and so are no fair sample."""
    if not rank.process.folded:
        return np.zeros(len(rank.places), bool)
    stretch = rank.stretch
    return np.bincount(stretch, rank.is_single)[stretch] < _FEWEST_IN_A_STRETCH


class Affected:
    """Some of the decode steps. The counts are those of the rank with the largest share."""

    def __init__(self, case: Case, steps: Selection) -> None:
        self.case, self.steps = case, steps
        self.ranks = [rank.number for rank, _ in steps.parts]
        every = {rank.number: rank.count(mask) for rank, mask in case.decode.parts}
        counts = [(rank.count(mask), every[rank.number]) for rank, mask in steps.parts]
        self.count, self.of = max(counts, key=lambda pair: pair[0] / pair[1])
        self.alike = len(set(counts)) == 1
        self.first_step, self.first_rank = steps.first()
        self.is_declared = steps.mostly(lambda rank: rank.steps["path"] == StepPath.UNKNOWN)

    @property
    def rank(self) -> int | None:
        return self.ranks[0] if len(self.ranks) == 1 else None

    @property
    def severity(self) -> Severity:
        """A warning where `verify` would fail."""
        return "warning" if (self.of - self.count) / self.of < DEFAULT_MIN_SHARE else "info"

    @property
    def where(self) -> str:
        """Nothing, if it is every rank."""
        on_all = len(self.ranks) == len(self.case.analysis.all_ranks)
        return "" if on_all else f" on {ranks_text(self.ranks)}"

    @property
    def counted(self) -> str:
        """For example "120 of 400 decode steps on rank 3"."""
        bound = "" if self.alike else "up to "
        return f"{bound}{self.count:,} of {counted(self.of, self.case.noun)}{self.where}"

    def sentence(self, text: str) -> str:
        if self.is_declared:
            return f"According to the engine (not proven), {text}"
        return text[0].upper() + text[1:]

    def evidence(self, **more: Any) -> dict[str, Any]:
        return {
            "ranks": self.ranks,
            "steps": self.count,
            "of_steps": self.of,
            "first_step": self.first_step,
            "first_rank": self.first_rank,
            "declared_only": self.is_declared,
            **more,
        }
