"""An idle replica whose dummy steps run eager, and set the pace of those that decode."""

from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.causes import NEARLY_ALL
from gpuprobe.analysis.findings.costs import cost_of_lost_replay
from gpuprobe.analysis.findings.evidence import ran_eager
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.util.words import counted, ranks_text

_FEWEST_STEPS = 50


def eager_while_idle(case: Case) -> Iterator[Finding]:
    dummy = Selection(case.analysis.ranks, lambda rank: rank.steps["kind"] == StepKind.DUMMY)
    eager = dummy.where(ran_eager)
    working = Selection(
        case.analysis.ranks, lambda r: r.not_empty & (r.steps["kind"] != StepKind.DUMMY)
    )
    # Beside a prefill, they are eager as it is.
    beside_decode = working.parts and working.mostly(lambda r: r.steps["kind"] == StepKind.DECODE)
    if not (beside_decode and case.engine.advice.decode_sizes):
        return
    if eager.size < max(_FEWEST_STEPS, NEARLY_ALL * dummy.size):
        return
    ranks = [rank.number for rank, _ in eager.parts]
    is_seen = eager.mostly(lambda rank: rank.steps["path"] != StepPath.UNKNOWN)
    yield Finding(
        id="eager-decode",
        severity="warning",
        rank=ranks[0] if len(ranks) == 1 else None,
        message=(
            f"With no requests, {ranks_text(ranks)} ran {counted(eager.size, 'dummy step')} "
            f"eager{'' if is_seen else ', according to the engine'}. That may slow the replicas "
            "that are decoding."
        ),
        evidence={
            "ranks": ranks,
            "steps": eager.size,
            "kind": "dummy",
            "declared_only": not is_seen,
        },
        advice="Compare per-request speed while every replica has a request.",
        cost=cost_of_lost_replay(case, eager),
    )
