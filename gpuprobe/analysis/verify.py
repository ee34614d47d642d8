"""Were graphs replayed? Only what was launched can prove it, and never what the engine claims."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Literal

import msgspec

from gpuprobe.analysis.coverage import (
    LATEST_OF_ALL_KINDS,
    OTHER_DECODING_KINDS,
    Coverage,
    coverage_of,
    decodes_mostly_in,
    latest_steps,
)
from gpuprobe.analysis.findings.unseen_steps import unseen_steps_text
from gpuprobe.analysis.lapses import (
    LATEST_STEPS,
    Lapse,
    find_lapses,
    lapses_text,
    missed_at_the_end,
)
from gpuprobe.analysis.log import why_a_log_is_no_proof
from gpuprobe.analysis.missing import find_missing
from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.inference.wording import Inference, why_none_match
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.analysis.summary.totals import add_up, rank_totals
from gpuprobe.model.step_fields import DEFAULT_MIN_SHARE, INFERRED, Evidence, StepKind, StepPath
from gpuprobe.util.words import counted, ranks_text, shares_text

Outcome = Literal["proven", "failed", "unknown"]

EXIT_CODES: dict[Outcome, int] = {"proven": 0, "failed": 1, "unknown": 3}

_NO_STEPS = "nothing marks the steps and none could be inferred"
# A mixed step with a long prompt outgrows any graph, so only most of them must replay.
_MOST = 0.5


class RankResult(msgspec.Struct):
    rank: int
    verdict: Outcome
    steps: int
    met: int
    failed: int
    undecided: int
    failed_lately: int = 0  # of its latest steps, if it is they that fail it


class Check(msgspec.Struct):
    kind: str
    path: str
    verdict: Outcome
    message: str
    evidence: dict[str, float]  # shares of the matching steps; a log is all `declared`
    ranks: list[RankResult]
    lapses: list[Lapse] = []  # the longest of `lapses_total`
    lapses_total: int = 0
    demanded: bool = True  # False where `report` only describes steps that need not replay


class StartResult(msgspec.Struct):
    start: int | None  # its number, if `record` counted it
    began: str
    verdict: Outcome | None  # null if it was left out
    message: str
    checks: list[Check] = []


class Verdict(msgspec.Struct):
    verdict: Outcome
    message: str
    min_share: float
    checks: list[Check]
    missing_ranks: list[int]
    by_default: bool | None = None  # nobody gave a requirement
    coverage: Coverage | None = None
    earlier_starts: list[StartResult] = []

    def __repr__(self) -> str:
        return f"<Verdict {self.verdict}: {self.message!r}>"


def verify(
    analysis: Analysis,
    requirements: Sequence[Requirement] = (),
    min_share: float = DEFAULT_MIN_SHARE,
) -> Verdict:
    """Of one start."""
    note, by_default = "", not requirements
    if by_default:
        judged = Selection(analysis.ranks, Requirement("any", "graph").matching)
        kinds_unknown = list(judged.shares("kind", StepKind)) == ["unknown"]
        requirements = [Requirement("any" if kinds_unknown else "decode", "graph")]
        note = " No step has a known kind, so all steps were judged." if kinds_unknown else ""
    inference = Inference(analysis.ranks) if analysis.step_source == INFERRED else None
    note = inference.note() if inference else note
    missing = [] if analysis.ranks_were_chosen else analysis.missing_ranks
    checks = [_check(analysis, wanted, min_share, inference) for wanted in requirements]
    if by_default and checks[0].kind == "decode":
        checks = [_with_other_decoding(checks[0], analysis, min_share)]
        requirements = [*requirements, Requirement(checks[0].kind, "graph")]
    gap = find_missing(analysis)
    for check in checks:
        if gap and check.verdict == "proven":
            check.verdict, check.message = "unknown", f"{gap.preface} {check.message}"
        check.message += note
    outcome = worst_outcome([check.verdict for check in checks])
    return Verdict(
        verdict=outcome,
        message=next(check.message for check in checks if check.verdict == outcome),
        min_share=min_share,
        checks=checks,
        missing_ranks=missing,
        by_default=by_default,
        coverage=coverage_of(analysis, requirements),
    )


def _with_other_decoding(decode: Check, analysis: Analysis, min_share: float) -> Check:
    """The worse of it and a check of the steps that do most of the decoding, if others do."""
    parts = {
        "": analysis.ranks,
        f"in the latest {LATEST_OF_ALL_KINDS:,} steps, ": latest_steps(analysis.ranks),
    }
    for (when, every), kind in product(parts.items(), OTHER_DECODING_KINDS):
        if ranks := [rank for rank in every if decodes_mostly_in(rank, kind)]:
            wanted = Requirement(kind, "graph")
            other = _check(replace(analysis, ranks=ranks), wanted, min(min_share, _MOST), None)
            if worst_outcome([decode.verdict, other.verdict]) != decode.verdict:
                steps = "steps of unknown kind" if kind == "unknown" else f"{kind} steps"
                why = f"there are more {steps} than decode steps"
                if any(decodes_mostly_in(rank, kind, or_by_steps=False) for rank in ranks):
                    why = f"most decoding happens in {steps}"
                other.message = f"{when}{why}: {other.message}"
                if any(rank.steps for rank in decode.ranks):
                    other.message += f" Apart from those, {decode.message}"
                return other
    return decode


def worst_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    if "failed" in outcomes:
        return "failed"
    return "unknown" if "unknown" in outcomes or not outcomes else "proven"


def _judge(rank: Rank, wanted: Requirement, min_share: float) -> RankResult:
    steps, met, undecided = (
        rank.counted.count(select(rank.counted))
        for select in (wanted.matching, wanted.met, wanted.undecided)
    )
    failed = steps - met - undecided
    # The verdict must hold whichever of the counted steps were not chosen.
    folded = rank.process.folded if rank.folded else None
    unchosen = min(folded.unchosen_steps if folded else 0, steps - 1)
    outcome: Outcome = "unknown"
    if steps and max(met - unchosen, 0) / (steps - unchosen) >= min_share:
        outcome = "proven"
    elif steps and (met + undecided) / (steps - min(unchosen, failed)) < min_share:
        outcome = "failed"
    result = RankResult(rank.number, outcome, steps, met, failed, undecided)
    if outcome == "failed" or met == steps:
        return result
    # However long it was good before, the latest steps must reach the share too.
    rank, tolerated = rank.counted, round((1 - min_share) * LATEST_STEPS, 6)
    missed = wanted.matching(rank) & ~wanted.met(rank) & (rank.is_single | (not unchosen))
    failed_lately = missed_at_the_end(rank, wanted, missed & wanted.failed(rank))
    if failed_lately > tolerated:
        result.verdict, result.failed_lately = "failed", failed_lately
    elif missed_at_the_end(rank, wanted, missed) > tolerated:
        result.verdict = "unknown"
    return result


def _check(
    analysis: Analysis, wanted: Requirement, min_share: float, inference: Inference | None
) -> Check:
    results = [_judge(rank, wanted, min_share) for rank in analysis.ranks]
    if (log := analysis.trace.log) and log.is_alone:
        message = why_a_log_is_no_proof(log)
        return Check(wanted.kind, wanted.path, "unknown", message, {"declared": 1.0}, results)
    phases = (phase for process in analysis.trace.processes for phase in process.phases)
    # What repeats in a warm-up may pass for steps.
    if (start_up := analysis.trace.start_up) and any(p.duration_ns is None for p in phases):
        return Check(wanted.kind, wanted.path, "unknown", start_up, {}, results)
    outcome = worst_outcome([result.verdict for result in results])
    culprits = [
        (rank, result)
        for rank, result in zip(analysis.ranks, results, strict=True)
        if result.verdict == outcome
    ]
    if outcome == "unknown":
        message = _why_unknown(analysis, wanted, culprits)
    else:
        message = _what_was_seen(analysis, wanted, culprits, min_share)
    if outcome != "failed" and (unseen := unseen_steps_text(analysis)):
        has_steps = any(result.steps for result in results)
        outcome, message = "unknown", f"{unseen}." + f" Until then, {message}" * has_steps
    doubt = inference and inference.doubt([result.met for result in results], min_share)
    if outcome == "proven" and doubt and wanted.path != "eager":
        outcome, message = "unknown", f"{doubt} Apart from that, {message}"
    lapses, total = find_lapses(analysis.ranks, wanted)
    message += lapses_text(lapses, total, wanted, len(analysis.ranks))
    evidence = Selection(analysis.ranks, wanted.matching).shares(
        "evidence", Evidence, skip=Evidence.NONE
    )
    return Check(wanted.kind, wanted.path, outcome, message, evidence, results, lapses, total)


def _launches_text(steps: Selection, wanted: Requirement) -> str:
    graphs, kernels = (
        steps.spread_by(partial(wanted.launches, kind=kind)) for kind in ("graph", "kernel")
    )
    assert graphs and kernels, "only watched steps are described by their launches"
    return (
        f"{counted(graphs.median, 'graph launch')} against "
        f"{counted(kernels.median, 'kernel launch')} per step"
    )


def _draft_text(steps: Selection, wanted: Requirement) -> str:
    paths = steps.draft_paths()
    if wanted.kind == "draft" or not paths:
        return ""
    return f" That is the target model; the draft's path is {shares_text(paths)}."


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
    claim = f"{worst.met:,} of {counted(worst.steps, wanted.noun)} {wanted.deed}"
    if worst.verdict == "proven":
        met = Selection(ranks, wanted.met)
        paths = shares_text(met.shares(wanted.path_field, StepPath))
        seen = f"{claim}{where} (path: {paths}), at {_launches_text(met, wanted)}."
        return seen + _draft_text(met, wanted)
    failed = Selection(ranks, wanted.failed)
    why = f"and {min_share * 100:g}% must"
    if worst.failed_lately:
        why = f"but {worst.failed_lately} of the latest {min(LATEST_STEPS, worst.steps)} do not"
    message = (
        f"{claim}{where}, {why}; {worst.failed:,} took path "
        f"{shares_text(failed.shares(wanted.path_field, StepPath))}, at "
        f"{_launches_text(failed, wanted)}.{_draft_text(failed, wanted)}"
    )
    reasons = {} if wanted.kind == "draft" else failed.reasons()
    # Where the engine chose a graph, its reason explains nothing about the lack of one.
    reasons.pop("graph-matches", None)
    return message + (f" The engine's reason: {shares_text(reasons)}." if reasons else "")


def _why_unknown(
    analysis: Analysis, wanted: Requirement, culprits: list[tuple[Rank, RankResult]]
) -> str:
    if analysis.trace.start_up and not any(rank.step_count for rank in analysis.ranks):
        return analysis.trace.start_up
    ranks = [rank for rank, _ in culprits]
    where = ""
    if len(ranks) < len(analysis.ranks):
        where = f" on {ranks_text(rank.number for rank in ranks)}"
    widened = [r for rank, r in culprits if rank.process.folded and rank.process.folded.widened_to]
    if mixed := next((result for result in widened if result.failed), None):
        return (
            "the records of the chosen steps were dropped. In the time slices that contain them, "
            f"{mixed.met:,} of {counted(mixed.steps, wanted.noun)} {wanted.deed}{where}, and the "
            "rest may be among the chosen steps."
        )
    undecided = Selection(ranks, wanted.undecided)
    paths = undecided.shares(wanted.path_field, StepPath)
    if "unknown" in paths:
        declared = undecided.shares("declared_path", StepPath, skip=StepPath.UNKNOWN)
        claim = f" The engine declares {shares_text(declared)}, which is not proof."
        steps = counted(undecided.size, wanted.noun)
        claimed = declared and wanted.kind != "draft"
        return f"launches were not being watched in {steps}{where}." + (claim if claimed else "")
    if "empty" in paths:
        return (
            f"no launch was seen in {counted(undecided.size, wanted.noun)}{where}. The work may "
            "have run elsewhere, or another tool may have taken CUPTI."
        )
    if (disowned := Selection(ranks, wanted.disowned)).size:
        ran = f"graphs ran in {counted(disowned.size, wanted.noun)}{where}"
        if "eager" in disowned.shares("declared_path", StepPath):
            return f"{ran} that the engine says it ran eager. They may be a draft model's."
        return (
            f"{ran}, but they may be the draft model's. Only steps marked by gpuprobe's hooks "
            "tell draft from target, so "
            + (
                "leave out --step."
                if analysis.step_source != INFERRED and any(r.process.was_recorded for r in ranks)
                else "use `gpuprobe record`."
            )
        )
    if paths:
        return (
            f"{counted(undecided.size, wanted.noun)}{where} launched graphs of unknown size, at "
            f"{_launches_text(undecided, wanted)}. Record again with `gpuprobe record`, or with "
            "nsys and --cuda-graph-trace=node."
        )
    if not any(rank.process.used_gpu for rank in analysis.ranks):
        return "the input holds no CUDA activity."
    if analysis.step_source is None:
        totals = add_up([rank_totals(rank) for rank in analysis.ranks])
        graphs, kernels = totals.graph_launches, totals.kernel_launches
        if any(rank.process.counts for rank in analysis.ranks):
            seen = "" if graphs is None else f", with {counted(graphs, 'graph launch')} among them"
            return f"the input holds only totals{seen}."
        if graphs is None or kernels is None:
            return f"{_NO_STEPS}, and launches were not always being watched."
        return (
            f"{_NO_STEPS}. The totals are {counted(graphs, 'graph launch')} against "
            f"{counted(kernels, 'kernel launch')}."
        )
    if analysis.step_source == INFERRED:
        return why_none_match(wanted.noun, wanted.path, where)
    if wanted.kind == "draft":
        return f"no decode step has a draft model's launches marked{where}."
    others = Selection(ranks, lambda rank: rank.not_empty).shares("kind", StepKind)
    if list(others) == ["dummy"]:
        return (
            f"there were only dummy steps{where}: the replica was idle. Send more load, or judge "
            "its steps too with --require any=graph."
        )
    kind = next(iter(others), "")
    advice = (
        f" `report --kind {kind}` shows the other steps, and `verify --require "
        f"{kind}={wanted.path}` judges them."
    )
    return f"no {wanted.noun} launched anything{where}." + (advice if others else "")
