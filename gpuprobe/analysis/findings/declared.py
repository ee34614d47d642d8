"""The engine's word against what the driver saw."""

from collections.abc import Iterator

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_of_lost_replay
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary import Selection
from gpuprobe.columns import Bools
from gpuprobe.vocabulary import StepPath
from gpuprobe.words import counted, ranks_text, shares_text


def declared_mismatch(case: Case) -> Iterator[Finding]:
    def contradicted(rank: Rank) -> Bools:
        declared, path = rank.steps["declared_path"], rank.steps["path"]
        chose_graph = np.isin(declared, (StepPath.FULL, StepPath.PIECEWISE))
        saw_graph = np.isin(path, (StepPath.FULL, StepPath.PIECEWISE))
        saw_none = np.isin(path, (StepPath.EAGER, StepPath.EMPTY))
        # Full against piecewise is no contradiction: a drafter's graphs shift the sizes.
        return (chose_graph & saw_none) | ((declared == StepPath.EAGER) & saw_graph)

    steps = Selection(case.analysis.ranks, contradicted)
    if not steps.parts:
        return
    ranks = [rank.number for rank, _ in steps.parts]
    declared, seen = steps.shares("declared_path", StepPath), steps.shares("path", StepPath)
    first = min(int(indexes[0]) for indexes in steps.column("index"))
    yield Finding(
        id="declared-mismatch",
        severity="warning",
        rank=ranks[0] if len(ranks) == 1 else None,
        message=(
            f"In {counted(steps.size, 'step')} on {ranks_text(ranks)}, from step {first:,}, the "
            f"engine chose {shares_text(declared)} and the driver saw {shares_text(seen)}."
        ),
        evidence={
            "ranks": ranks,
            "steps": steps.size,
            "first_step": first,
            "declared_paths": declared,
            "paths": seen,
        },
        advice="Unless a draft model explains it, try another engine version or graph mode.",
        cost=cost_of_lost_replay(case, steps),
    )
