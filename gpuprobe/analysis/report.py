"""The documents that `report` and `verify` print. Their fields are the JSON names."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from gpuprobe.analysis.caveats import list_caveats, waits_for_other_ranks
from gpuprobe.analysis.changes import Change, find_changes
from gpuprobe.analysis.findings import list_findings, list_graph_findings
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.ceilings import Ceilings, Target, find_ceilings, judge_target
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.findings.floor import FloorComparison, compare_with_floor
from gpuprobe.analysis.findings.hardware.load import sample_caveats
from gpuprobe.analysis.log import LogSummary, summarise_log
from gpuprobe.analysis.past_starts import with_earlier_starts
from gpuprobe.analysis.plan import make_plan
from gpuprobe.analysis.plan.findings import estimated_gains
from gpuprobe.analysis.plan.result import Plan
from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.roofline.fit import unused_model_caveats
from gpuprobe.analysis.setup import Setup, describe_setup
from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.choosing import Chosen, describe_choice
from gpuprobe.analysis.steps.times import Covered, length_covered, time_covered
from gpuprobe.analysis.summary.kinds import KindSummary
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.analysis.summary.slowest import SlowStep, slowest_step
from gpuprobe.analysis.summary.timing_cost import Distortion
from gpuprobe.analysis.summary.totals import Totals, add_up, rank_totals
from gpuprobe.analysis.verify import Verdict, verify, worst_outcome
from gpuprobe.model.engine import Engine, Phase
from gpuprobe.model.floor import Floor
from gpuprobe.model.manifest import Manifest
from gpuprobe.model.selection import Choice
from gpuprobe.model.step_fields import DEFAULT_MIN_SHARE, StepPath
from gpuprobe.model.trace import Recording
from gpuprobe.util.words import counted, shares_text

SCHEMA = 1


class RankSummary(msgspec.Struct):
    rank: int
    host: str | None
    pid: int | None
    device: int | None
    steps: int | None  # a log cannot know
    totals: Totals
    phases: list[Phase]
    recording: Recording | None


class Report(msgspec.Struct):
    schema: int
    synthetic: bool
    step_source: str | None
    verdict: Verdict
    totals: Totals
    ranks: list[RankSummary]
    kinds: dict[str, KindSummary]
    main_kind: str | None  # decode, or else the kind with most timed steps
    dispatch_includes_waits: bool
    distortion: Distortion
    findings: list[Finding]
    caveats: list[str]
    engine: Engine
    setup: Setup
    chosen: Chosen | None
    ceilings: Ceilings | None  # of `main_kind`
    target: Target | None
    plan: Plan | None
    floor: FloorComparison | None
    manifests: list[Manifest]  # one for each run folder
    log: LogSummary | None
    covered: Covered | None  # by the chosen steps
    slowest_step: SlowStep | None  # of `main_kind`
    changes: list[Change]  # the latest of `changes_total`
    changes_total: int
    inputs: list[str]  # without their folders
    given_model: str | None  # the name of `--model`
    covered_ns: int | None  # by the chosen steps, or by a log that is alone


class Verification(Verdict, kw_only=True):
    schema: int
    synthetic: bool
    findings: list[Finding]
    caveats: list[str]
    chosen: Chosen | None


def build_report(
    analysis: Analysis, target: float | None = None, floor: Floor | None = None
) -> Report:
    """`target` is in tokens a second for each request."""
    case = Case(analysis, floor)
    totals = {rank.number: rank_totals(rank) for rank in analysis.all_ranks}
    changes, main = find_changes(case), case.steps_by_kind.get(case.main_kind or "")
    on_the_model = unused_model_caveats(
        analysis.ranks,
        [kind.compute for kind in case.kinds.values() if kind.compute],
        has_layers=any(kind.model for kind in case.kinds.values()),
    )
    plan = None if target is None else make_plan(case, target)
    return Report(
        schema=SCHEMA,
        synthetic=analysis.trace.synthetic,
        step_source=analysis.step_source,
        verdict=_verdict(analysis, partial(_of_a_report, choice=analysis.choice)),
        totals=add_up(totals.values()),
        ranks=[_summarise_rank(rank, totals[rank.number], analysis) for rank in analysis.ranks],
        kinds=case.kinds,
        main_kind=case.main_kind,
        dispatch_includes_waits=waits_for_other_ranks(analysis),
        distortion=case.distortion,
        findings=list_findings(case, [] if plan and plan.changes else estimated_gains(case)),
        caveats=[*on_the_model, *list_caveats(analysis), *sample_caveats(analysis)],
        engine=case.engine,
        setup=describe_setup(analysis),
        chosen=describe_choice(analysis),
        ceilings=find_ceilings(case),
        target=None if target is None else judge_target(case, target),
        plan=plan,
        floor=None if floor is None else compare_with_floor(case, floor),
        manifests=analysis.trace.manifests,
        log=summarise_log(analysis.trace.log) if analysis.trace.log else None,
        covered=time_covered(analysis.ranks),
        slowest_step=slowest_step(main.every.where(lambda rank: rank.not_empty)) if main else None,
        changes=changes.latest,
        changes_total=changes.total,
        inputs=list(analysis.inputs),
        given_model=analysis.given_model,
        covered_ns=length_covered(analysis),
    )


def build_verification(
    analysis: Analysis,
    requirements: Sequence[Requirement] = (),
    min_share: float = DEFAULT_MIN_SHARE,
) -> Verification:
    wanted = requirements or _of_kinds(analysis.choice)
    verdict = _verdict(analysis, partial(verify, requirements=wanted, min_share=min_share))
    return Verification(
        **msgspec.structs.asdict(verdict),
        schema=SCHEMA,
        synthetic=analysis.trace.synthetic,
        findings=list_graph_findings(Case(analysis)),
        caveats=list_caveats(analysis, on_times_too=False),
        chosen=describe_choice(analysis),
    )


def _of_kinds(choice: Choice) -> list[Requirement]:
    return [Requirement(kind, "graph") for kind in choice.kinds if kind != "empty"]


def _of_a_report(analysis: Analysis, choice: Choice) -> Verdict:
    """Whoever looks at other steps than decode's has not asked that they replay."""
    verdict = verify(analysis, _of_kinds(choice))
    for check in verdict.checks:
        if choice.kinds and check.verdict == "failed" and check.kind not in ("decode", "unknown"):
            wanted = Requirement(check.kind, check.path)
            steps = Selection(analysis.ranks, wanted.matching)
            check.verdict, check.demanded = "unknown", False
            for rank in check.ranks:
                rank.verdict = "unknown" if rank.verdict == "failed" else rank.verdict
            check.message = (
                f"{counted(steps.size, wanted.noun)} took path "
                f"{shares_text(steps.shares('path', StepPath))}. Such steps often run eager, so "
                "that alone is not a fault. For the server's verdict, leave out --kind."
            )
    checks = [check for check in verdict.checks if check.demanded] or verdict.checks
    verdict.verdict = worst_outcome([check.verdict for check in checks])
    verdict.message = next(check.message for check in checks if check.verdict == verdict.verdict)
    return verdict


def _verdict(analysis: Analysis, judge: Callable[[Analysis], Verdict]) -> Verdict:
    """Of a chosen part, every message says so: a script may read nothing else."""
    verdict = with_earlier_starts(judge(analysis), analysis, judge)
    if any(choice := analysis.choice):
        note = f" Only {choice} were chosen."
        verdict.message += note
        for check in verdict.checks:
            check.message += note
    return verdict


def _summarise_rank(rank: Rank, totals: Totals, analysis: Analysis) -> RankSummary:
    process, log = rank.process, analysis.trace.log
    return RankSummary(
        rank=rank.number,
        host=process.host,
        pid=process.pid,
        device=process.device,
        steps=None if log and log.is_alone else rank.step_count,
        totals=totals,
        phases=process.phases,
        recording=process.recording,
    )
