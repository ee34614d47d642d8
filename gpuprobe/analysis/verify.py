"""Were graphs replayed? Only what was launched can prove it, and never what the engine claims."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.summary import Selection
from gpuprobe.analysis.totals import total_up
from gpuprobe.columns import Bools
from gpuprobe.errors import GpuprobeError
from gpuprobe.vocabulary import Evidence, StepKind, StepPath
from gpuprobe.words import counted, ranks_text, shares_text

Outcome = Literal["proven", "failed", "unknown"]

DEFAULT_MIN_SHARE = 0.99
EXIT_CODES: dict[Outcome, int] = {"proven": 0, "failed": 1, "unknown": 3}
# Beyond this, a graph of unknown size may be a small one beside an eager model.
MAX_KERNELS_PER_UNSIZED_GRAPH = 200

_KINDS = ("any", *(kind.label for kind in StepKind if kind != StepKind.EMPTY))
_WHAT_STEPS_DO = {
    "graph": "replay CUDA graphs",
    "full": "replay one full graph",
    "piecewise": "replay piecewise graphs",
    "partial": "replay graphs for a minor part",
    "eager": "run eager",
}


@dataclass(frozen=True)
class Requirement:
    kind: str
    path: str

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        kind, _, path = text.lower().partition("=")
        if kind not in _KINDS or path not in _WHAT_STEPS_DO:
            raise GpuprobeError(
                f"--require {text}: write KIND=PATH, with KIND one of {', '.join(_KINDS)} and "
                f"PATH one of {', '.join(_WHAT_STEPS_DO)}"
            )
        return cls(kind, path)

    @property
    def noun(self) -> str:
        return "step" if self.kind == "any" else f"{self.kind} step"

    def matching(self, rank: Rank) -> Bools:
        if self.kind == "any":
            return rank.not_empty
        return rank.not_empty & (rank.steps["kind"] == StepKind[self.kind.upper()])

    def met(self, rank: Rank) -> Bools:
        steps = rank.steps
        if self.path != "graph":
            return self.matching(rank) & (steps["path"] == StepPath[self.path.upper()])
        dominant = steps["kernel_launches"] <= (
            MAX_KERNELS_PER_UNSIZED_GRAPH * steps["graph_launches"]
        )
        replayed = np.isin(steps["path"], (StepPath.FULL, StepPath.PIECEWISE))
        return self.matching(rank) & (replayed | ((steps["path"] == StepPath.GRAPH) & dominant))

    def undecided(self, rank: Rank) -> Bools:
        open_paths = [StepPath.UNKNOWN] + ([] if self.path == "eager" else [StepPath.GRAPH])
        return self.matching(rank) & ~self.met(rank) & np.isin(rank.steps["path"], open_paths)

    def failed(self, rank: Rank) -> Bools:
        return self.matching(rank) & ~self.met(rank) & ~self.undecided(rank)


class RankResult(msgspec.Struct):
    rank: int
    verdict: Outcome
    steps: int
    met: int
    failed: int
    undecided: int


class Check(msgspec.Struct):
    kind: str
    path: str
    verdict: Outcome
    message: str
    evidence: dict[str, float]  # shares of the matching steps
    ranks: list[RankResult]


class Verdict(msgspec.Struct):
    verdict: Outcome
    message: str
    min_share: float
    checks: list[Check]
    missing_ranks: list[int]


def verify(
    analysis: Analysis,
    requirements: Sequence[Requirement] = (),
    min_share: float = DEFAULT_MIN_SHARE,
) -> Verdict:
    note = ""
    if not requirements:
        kinds = {kind for r in analysis.ranks for kind in np.unique(r.steps["kind"][r.not_empty])}
        kinds_unknown = kinds == {StepKind.UNKNOWN}
        requirements = [Requirement("any" if kinds_unknown else "decode", "graph")]
        note = " No step has a known kind, so all steps were judged." if kinds_unknown else ""
    missing = [] if analysis.ranks_were_chosen else analysis.missing_ranks
    checks = [_check(analysis, wanted, min_share, missing, note) for wanted in requirements]
    outcome = _worst([check.verdict for check in checks])
    message = next(check.message for check in checks if check.verdict == outcome)
    return Verdict(outcome, message, min_share, checks, missing)


def _worst(outcomes: Sequence[Outcome]) -> Outcome:
    if "failed" in outcomes:
        return "failed"
    return "unknown" if "unknown" in outcomes or not outcomes else "proven"


def _judge(rank: Rank, wanted: Requirement, min_share: float) -> RankResult:
    steps, met, undecided = (
        int(select(rank).sum()) for select in (wanted.matching, wanted.met, wanted.undecided)
    )
    outcome: Outcome = "unknown"
    if steps and met / steps >= min_share:
        outcome = "proven"
    elif steps and (met + undecided) / steps < min_share:
        outcome = "failed"
    return RankResult(rank.number, outcome, steps, met, steps - met - undecided, undecided)


def _check(
    analysis: Analysis, wanted: Requirement, min_share: float, missing: list[int], note: str
) -> Check:
    results = [_judge(rank, wanted, min_share) for rank in analysis.ranks]
    outcome = _worst([result.verdict for result in results])
    culprits = [
        (rank, result)
        for rank, result in zip(analysis.ranks, results, strict=True)
        if result.verdict == outcome
    ]
    if outcome == "unknown":
        message = _why_unknown(analysis, wanted, culprits)
    else:
        message = _what_was_seen(analysis, wanted, culprits, min_share)
    if outcome == "proven" and missing:
        outcome = "unknown"
        message = (
            f"the input lacks {ranks_text(missing)}. Give every rank's file, or choose with "
            f"--rank. Of what is here, {message}"
        )
    evidence = Selection(analysis.ranks, wanted.matching).shares(
        "evidence", Evidence, skip=Evidence.NONE
    )
    return Check(wanted.kind, wanted.path, outcome, message + note, evidence, results)


def _launches_text(steps: Selection) -> str:
    graphs, kernels = steps.spread("graph_launches"), steps.spread("kernel_launches")
    assert graphs and kernels, "only watched steps are described by their launches"
    return (
        f"{counted(graphs.median, 'graph launch')} against "
        f"{counted(kernels.median, 'kernel launch')} per step"
    )


def _what_was_seen(
    analysis: Analysis,
    wanted: Requirement,
    culprits: list[tuple[Rank, RankResult]],
    min_share: float,
) -> str:
    ranks = [rank for rank, _ in culprits]
    results = [result for _, result in culprits]
    worst = min(results, key=lambda result: result.met / result.steps)
    where = ""
    if len(analysis.all_ranks) > 1 or analysis.missing_ranks:
        alike = all((r.met, r.steps) == (worst.met, worst.steps) for r in results)
        named = ranks_text(rank.number for rank in ranks)
        where = f" on {named}" if alike else f" on rank {worst.rank}, the lowest share of {named}"
    claim = f"{worst.met:,} of {counted(worst.steps, wanted.noun)} {_WHAT_STEPS_DO[wanted.path]}"
    if worst.verdict == "proven":
        met = Selection(ranks, wanted.met)
        paths = shares_text(met.shares("path", StepPath))
        return f"{claim}{where} (path: {paths}), at {_launches_text(met)}."
    failed = Selection(ranks, wanted.failed)
    message = (
        f"{claim}{where}, and {min_share * 100:g}% must; {worst.failed:,} took path "
        f"{shares_text(failed.shares('path', StepPath))}, at {_launches_text(failed)}."
    )
    reasons = failed.reasons()
    # Where the engine chose a graph, its reason explains nothing about the lack of one.
    reasons.pop("graph-matches", None)
    return message + (f" The engine's reason: {shares_text(reasons)}." if reasons else "")


def _why_unknown(
    analysis: Analysis, wanted: Requirement, culprits: list[tuple[Rank, RankResult]]
) -> str:
    ranks = [rank for rank, _ in culprits]
    where = ""
    if len(ranks) < len(analysis.ranks):
        where = f" on {ranks_text(rank.number for rank in ranks)}"
    undecided = Selection(ranks, wanted.undecided)
    paths = undecided.shares("path", StepPath)
    if "unknown" in paths:
        declared = undecided.shares("declared_path", StepPath, skip=StepPath.UNKNOWN)
        claim = f" The engine declares {shares_text(declared)}, which is not proof."
        steps = counted(undecided.size, wanted.noun)
        return f"launches were not being watched in {steps}{where}." + (claim if declared else "")
    if paths:
        return (
            f"{counted(undecided.size, wanted.noun)}{where} launched graphs of unknown size, at "
            f"{_launches_text(undecided)}. Record again with `gpuprobe record`, or with nsys and "
            "--cuda-graph-trace=node."
        )
    if not any(rank.process.used_gpu for rank in analysis.ranks):
        return "the input holds no CUDA activity."
    if analysis.step_source is None:
        totals = total_up(analysis.ranks)
        graphs, kernels = totals.graph_launches, totals.kernel_launches
        if graphs is None or kernels is None:
            return "nothing marks the steps, and launches were not always being watched."
        return (
            f"nothing marks the steps. The totals are {counted(graphs, 'graph launch')} against "
            f"{counted(kernels, 'kernel launch')}."
        )
    others = Selection(ranks, lambda rank: rank.not_empty).shares("kind", StepKind)
    advice = f" Choose another kind, as in --require {next(iter(others), '')}={wanted.path}."
    return f"no {wanted.noun} launched anything{where}." + (advice if others else "")
