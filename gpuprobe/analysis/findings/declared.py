"""The engine's word against what the driver saw."""

from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_of_lost_replay, unknown_cost
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import Bools
from gpuprobe.util.words import counted, ranks_text, shares_text


def contradicted(rank: Rank) -> Bools:
    declared, path = rank.steps["declared_path"], rank.steps["path"]
    chose_graph = (declared == StepPath.FULL) | (declared == StepPath.PIECEWISE)
    saw_graph = (path == StepPath.FULL) | (path == StepPath.PIECEWISE)
    saw_none = (path == StepPath.EAGER) | (path == StepPath.EMPTY)
    # Full against piecewise is no contradiction: a drafter's graphs shift the sizes.
    return (chose_graph & saw_none) | ((declared == StepPath.EAGER) & saw_graph)


def declared_mismatch(case: Case) -> Iterator[Finding]:
    steps = Selection(case.analysis.ranks, contradicted)
    if not steps.parts:
        return
    ranks = [rank.number for rank, _ in steps.parts]
    declared, seen = steps.shares("declared_path", StepPath), steps.shares("path", StepPath)
    first, first_rank = steps.first()
    eager = steps.where(lambda rank: rank.steps["path"] == StepPath.EAGER)
    yield Finding(
        id="declared-mismatch",
        severity="warning",
        rank=ranks[0] if len(ranks) == 1 else None,
        message=(
            f"In {counted(steps.size, 'step')} on {ranks_text(ranks)}, from step {first:,}, the "
            f"engine chose {shares_text(declared)} but the driver saw {shares_text(seen)}."
        ),
        evidence={
            "ranks": ranks,
            "steps": steps.size,
            "first_step": first,
            "first_rank": first_rank,
            "declared_paths": declared,
            "paths": seen,
        },
        advice="Unless a draft model explains it, try another engine version or graph mode.",
        cost=(
            cost_of_lost_replay(case, eager)
            if eager.parts
            else unknown_cost("none of those steps was seen to run eager")
        ),
    )
