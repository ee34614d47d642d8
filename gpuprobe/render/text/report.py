"""The report, on one screen of 100 columns."""

from typing import NamedTuple

from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.findings.floor import FloorComparison
from gpuprobe.analysis.report import Report
from gpuprobe.analysis.summary.kinds import KindSummary
from gpuprobe.analysis.summary.totals import Totals
from gpuprobe.model.engine import Engine
from gpuprobe.model.step_fields import INFERRED
from gpuprobe.render.text.breakdown import (
    breakdown_lines,
    distortion_lines,
    median_text,
)
from gpuprobe.render.text.changes import change_lines, times_text
from gpuprobe.render.text.communication import (
    FEWEST_ROWS_SHOWN,
    MOST_ROWS_SHOWN,
    allreduce_lines,
    communication_lines,
)
from gpuprobe.render.text.compute import TOP_KERNELS_SHOWN, category_lines, top_kernel_lines
from gpuprobe.render.text.findings import finding_lines
from gpuprobe.render.text.log import log_lines
from gpuprobe.render.text.operators import FEWEST_OPERATORS_SHOWN, operator_lines
from gpuprobe.render.text.plan import plan_lines
from gpuprobe.render.text.terminal import (
    NOT_KNOWN,
    WIDTH,
    milliseconds,
    paragraphs,
    table,
    wrap,
)
from gpuprobe.render.text.verdict import caveat_lines, verdict_lines
from gpuprobe.util.words import counted, shares_text

SCREEN_LINES = 48
# Caveats come in order of weight. Only those after these give way to the categories of compute.
_IMPORTANT_CAVEATS = 3
_IMPORTANT_CHANGES = 3
_NO_ROOM = "Add --all to see the breakdown of all the timed steps together."


class _Shown(NamedTuple):
    """What gives way on a full screen."""

    findings: tuple[Finding, ...]
    caveats: int = 1
    times: bool = False
    changes: int = 1
    breakdowns: int = 0  # before and after a change
    # These two give way only to a change.
    main_breakdown: bool = True
    details: bool = True  # of collectives, and the cost of timing
    collectives: int = FEWEST_ROWS_SHOWN
    notes_on_collectives: bool = False
    categories: bool = False
    totals: bool = False
    kernels: int = 0
    operators: int = 0  # in place of categories and kernels
    plan: bool = False


def render_report(report: Report, whole: bool = False) -> str:
    """Unless `whole`, the least weighty parts give way until it fits a screen.

    The slowest operators and a plan are shown in any case, and push out no finding.
    """
    findings = [finding for finding in report.findings if not finding.explained_by]
    caveats = len(report.caveats)
    shown = _Shown(tuple(findings[:1]))

    def show_if_room(more: _Shown) -> bool:
        nonlocal shown
        fits = whole or _text(report, more, whole).count("\n") <= SCREEN_LINES
        shown = more if fits else shown
        return fits

    def show_findings(severity: str) -> None:
        for finding in (found for found in findings[1:] if found.severity == severity):
            if not show_if_room(shown._replace(findings=(*shown.findings, finding))):
                break

    def show_caveats(most: int) -> None:
        for count in range(most, 0, -1):
            if show_if_room(shown._replace(caveats=count)):
                break

    def show_changes(most: int) -> None:
        for count in range(shown.changes, most):
            show_if_room(shown._replace(changes=count + 1))

    if report.changes:
        has_breakdown = report.changes[-1].breakdown is not None
        shown = shown._replace(breakdowns=1, main_breakdown=not has_breakdown, details=False)
    show_if_room(shown._replace(times=True))
    show_if_room(shown._replace(main_breakdown=True))
    show_if_room(shown._replace(details=True))
    show_findings("warning")
    show_changes(_IMPORTANT_CHANGES)
    show_caveats(_IMPORTANT_CAVEATS)
    show_if_room(shown._replace(categories=True))
    show_findings("info")
    show_changes(len(report.changes))
    show_if_room(shown._replace(breakdowns=len(report.changes)))
    show_caveats(caveats if whole else min(caveats, SCREEN_LINES))
    main = report.kinds.get(report.main_kind or "")
    if main and main.model:
        shown = shown._replace(operators=FEWEST_OPERATORS_SHOWN)
    rows = len(main.communication or ()) if main else 0
    show_if_room(shown._replace(notes_on_collectives=True))
    for count in range(shown.collectives, rows if whole else min(rows, MOST_ROWS_SHOWN)):
        show_if_room(shown._replace(collectives=count + 1))
    if main and main.model:
        for count in range(shown.operators, len(main.model.operators)):
            show_if_room(shown._replace(operators=count + 1))
    if shown.caveats >= caveats and len(shown.findings) == len(findings):
        show_if_room(shown._replace(totals=True))
        for count in range(TOP_KERNELS_SHOWN):
            show_if_room(shown._replace(kernels=count + 1))
    return _text(report, shown._replace(plan=True), whole)


def _text(report: Report, shown: _Shown, whole: bool) -> str:
    has_totals = report.ranks and not (report.log and report.log.is_alone)
    overview = _kinds(report.kinds) if report.kinds else _totals(report) if has_totals else []
    overview += wrap(times_text(report)) if shown.times else []
    if shown.totals and report.step_source == INFERRED and report.kinds:
        overview += _totals_in_brief(report.totals)
    breakdown, kernels, collectives = [], [], []
    if label := report.main_kind:
        breakdown = breakdown_lines(report, label) if shown.main_breakdown else [_NO_ROOM]
        if shown.details:
            rows, notes = shown.collectives, shown.notes_on_collectives
            collectives = communication_lines(report.kinds[label], rows, notes)
        collectives += allreduce_lines(report, label, shown.details)
        collectives += distortion_lines(report.distortion) if shown.details else []
        compute, model = report.kinds[label].compute, report.kinds[label].model
        if shown.operators and compute and model:
            kernels = operator_lines(model, compute, len(report.ranks) > 1, shown.operators, whole)
        elif shown.categories and compute and not model:
            kernels = category_lines(compute, len(report.ranks) > 1)
            kernels += top_kernel_lines(compute)[: shown.kernels] if kernels else []
    plan = plan_lines(report.plan) if report.plan and shown.plan else []
    said = " ".join(f"{finding.message} {finding.advice}" for finding in shown.findings)
    return paragraphs(
        verdict_lines(report.verdict, report.synthetic) + _engine(report.engine),
        wrap(report.target.message) + plan if report.target else [],
        finding_lines(report.findings, shown.findings, effects_too=whole),
        _floor(report.floor, said) if report.floor else [],
        change_lines(report, shown.changes, shown.breakdowns),
        overview,
        breakdown,
        kernels,
        collectives,
        log_lines(report.log),
        caveat_lines([caveat for caveat in report.caveats if caveat not in said], shown.caveats),
    )


def _floor(floor: FloorComparison, said: str) -> list[str]:
    """A finding's advice may have given the figures already."""
    source = {"gpuprobe": "gpuprobe allreduce"}.get(floor.source, floor.source)
    message = [] if floor.message in said else wrap(floor.message, "  ")
    notes = [line for note in floor.notes for line in wrap(note, "  ", "    ")]
    return (
        [f"Allreduce floor (benchmark time), from {source}", *message, *notes]
        if message or notes
        else []
    )


def _engine(engine: Engine) -> list[str]:
    if not (engine.version or engine.effective_mode or engine.requested_mode):
        return []
    facts = [f"{engine.name} {engine.version or ''}".strip()]
    if engine.tensor_parallel:
        facts.append(f"TP={engine.tensor_parallel}")
    others = {"PP": engine.pipeline_parallel, "DP": engine.data_parallel}
    facts += (f"{name}={size}" for name, size in others.items() if size and size > 1)
    if engine.attention_backend:
        facts.append(f"attention {engine.attention_backend}")
    facts.append(f"requested {engine.requested_mode or NOT_KNOWN}")
    facts.append(f"effective {engine.effective_mode or NOT_KNOWN}")
    if engine.enforce_eager:
        facts.append((engine.advice.eager_flag() or "--enforce-eager").strip("`"))
    if engine.speculative_method:
        facts.append(f"speculation {engine.speculative_method}")
    if sizes := engine.captured_sizes:
        facts.append(f"captured {counted(len(sizes), 'size')} up to {max(sizes):,} tokens")
    elif engine.capture_finished is False:
        facts.append("no capture finished")
    return wrap(f"The engine says: {', '.join(facts)}.", "  ")


def _paths(shares: dict[str, float], most: int) -> str:
    return shares_text(dict(list(shares.items())[:most])) + ", ..." * (len(shares) > most)


def _kinds(kinds: dict[str, KindSummary], paths_shown: int = 3) -> list[str]:
    rows: list[tuple[str, ...]] = [
        ("", "", "", "", "graph", "kernel", "all-", "period", "step"),
        ("Kind", "steps", "path", "requests", "launches", "launches", "reduces", "ms", "ms"),
    ]
    for label, kind in kinds.items():
        allreduces = kind.allreduce.per_step if kind.allreduce else None
        counts = (kind.requests, kind.graph_launches, kind.kernel_launches, allreduces)
        wall = None if kind.timed_steps_are_atypical else kind.wall_ns
        times = [median_text(spread, milliseconds) for spread in (kind.period_ns, wall)]
        if label == "empty":
            times = ["", ""]
        rows.append(
            (
                label,
                f"{kind.steps:,}",
                _paths(kind.paths, paths_shown),
                *map(median_text, counts),
                *times,
            )
        )
        if kind.draft_paths and label == "decode":
            drafts = _paths(kind.draft_paths, paths_shown)
            for name, paths, *launches in (
                ("target", rows[-1][2], kind.target_graph_launches, kind.target_kernel_launches),
                ("draft", drafts, kind.draft_graph_launches, kind.draft_kernel_launches),
            ):
                rows.append((f"  {name}", "", paths, "", *map(median_text, launches), "", "", ""))
    lines = table(rows, left=(0, 2))
    return (
        _kinds(kinds, paths_shown - 1)
        if paths_shown > 1 and max(map(len, lines)) > WIDTH
        else lines
    )


def _totals_in_brief(totals: Totals) -> list[str]:
    bound = "" if totals.complete else "at least "
    parts = [
        f"{prefix}{counted(count, noun)}"
        for prefix, count, noun in (
            ("", totals.graph_launches, "graph launch"),
            ("", totals.kernel_launches, "kernel launch"),
            (bound, totals.kernels, "kernel"),
            (bound, totals.collectives, "collective"),
        )
        if count is not None
    ]
    if totals.captured_launches:
        parts.append(f"{counted(totals.captured_launches, 'launch')} captured into graphs")
    if totals.gpu_busy_ns:
        parts.append(f"GPU busy for {bound}{milliseconds(totals.gpu_busy_ns)} ms")
    return wrap(f"In the whole input, all ranks together: {', '.join(parts)}.") if parts else []


def _totals(report: Report) -> list[str]:
    def shown(count: int | None, exact: bool = True) -> str:
        return "not known" if count is None else f"{'' if exact else 'at least '}{count:,}"

    totals = report.totals
    busy = totals.gpu_busy_ns
    rows = [
        ("  Graph launches", shown(totals.graph_launches)),
        ("  Kernel launches", shown(totals.kernel_launches)),
        ("  Launches captured into graphs", shown(totals.captured_launches)),
        ("  Kernels that ran", shown(totals.kernels, totals.complete)),
        ("  Collectives", shown(totals.collectives, totals.complete)),
        ("  GPU busy in recorded work, ms", milliseconds(busy) if busy else "not known"),
    ]
    over = "all ranks, chosen or not" if report.chosen else counted(len(report.ranks), "rank")
    return [f"Totals over {over}", *table(rows)]
