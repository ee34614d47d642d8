"""The report, on one screen of 100 columns."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from gpuprobe.analysis.findings.finding import Finding, with_effects
from gpuprobe.analysis.findings.floor import FloorComparison
from gpuprobe.analysis.log import LogSummary
from gpuprobe.analysis.report import Report
from gpuprobe.analysis.summary.kinds import KindSummary
from gpuprobe.analysis.summary.totals import Totals
from gpuprobe.model.engine import Engine
from gpuprobe.model.step_fields import INFERRED
from gpuprobe.render.blocks import Block, Fitted, Grid, Item, Prose, Title
from gpuprobe.render.text.breakdown import (
    breakdown_blocks,
    distortion_text,
    median_text,
)
from gpuprobe.render.text.changes import change_blocks, slowest_text
from gpuprobe.render.text.communication import (
    FEWEST_ROWS_SHOWN,
    MOST_ROWS_SHOWN,
    allreduce_text,
    communication_blocks,
)
from gpuprobe.render.text.compute import (
    TOP_KERNELS_SHOWN,
    category_text,
    mean_step_text,
    top_kernel_blocks,
)
from gpuprobe.render.text.findings import finding_label, finding_lines
from gpuprobe.render.text.heading import heading_block
from gpuprobe.render.text.log import log_facts, log_lines, log_sentence
from gpuprobe.render.text.operators import (
    FEWEST_OPERATORS_SHOWN,
    every_kernel_blocks,
    operator_blocks,
)
from gpuprobe.render.text.plan import plan_blocks
from gpuprobe.render.text.terminal import (
    NOT_KNOWN,
    WIDTH,
    lines_of,
    milliseconds,
    paragraphs,
    table,
)
from gpuprobe.render.text.verdict import caveat_blocks, synthetic_notice, verdict_blocks
from gpuprobe.util.words import counted, shares_text

SCREEN_LINES = 48
# Caveats come in order of weight. Only those after these give way to the categories of compute.
_IMPORTANT_CAVEATS = 3
_IMPORTANT_CHANGES = 3
_ALL = sys.maxsize
_NO_ROOM = "Add --all to see the breakdown of all the timed steps together."


class _Shown(NamedTuple):
    """What gives way on a full screen."""

    findings: tuple[Finding, ...]
    effects: bool = False  # the findings that follow from another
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
    every_kernel: bool = False
    plan: bool = False


def render_report(report: Report, whole: bool = False) -> str:
    """Unless `whole`, the least weighty parts give way until it fits a screen."""
    return _text(every_section(report, True) if whole else _sections(report, _fitting(report)))


def every_section(report: Report, every_kernel: bool) -> list[list[Block]]:
    shown = _Shown(
        findings=tuple(finding for finding in report.findings if not finding.explained_by),
        effects=True,
        caveats=_ALL,
        times=True,
        changes=_ALL,
        breakdowns=_ALL,
        collectives=_ALL,
        notes_on_collectives=True,
        categories=True,
        totals=True,
        kernels=TOP_KERNELS_SHOWN,
        operators=_ALL,
        every_kernel=every_kernel,
        plan=True,
    )
    return _sections(report, shown)


def _text(sections: list[list[Block]]) -> str:
    return paragraphs(*map(lines_of, sections))


def _fitting(report: Report) -> _Shown:
    """The slowest operators and a plan are shown in any case, and push out no finding."""
    findings = [finding for finding in report.findings if not finding.explained_by]
    caveats = len(report.caveats)
    shown = _Shown(tuple(findings[:1]))

    def show_if_room(more: _Shown) -> bool:
        nonlocal shown
        fits = _text(_sections(report, more)).count("\n") <= SCREEN_LINES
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
    show_caveats(min(caveats, SCREEN_LINES))
    main = report.kinds.get(report.main_kind or "")
    if main and main.model:
        shown = shown._replace(operators=FEWEST_OPERATORS_SHOWN)
        if not show_if_room(shown):  # One gives way, if that alone keeps to the screen.
            show_if_room(shown._replace(operators=FEWEST_OPERATORS_SHOWN - 1))
    rows = len(main.communication or ()) if main else 0
    show_if_room(shown._replace(notes_on_collectives=True))
    for count in range(shown.collectives, min(rows, MOST_ROWS_SHOWN)):
        show_if_room(shown._replace(collectives=count + 1))
    if main and main.model:
        for count in range(shown.operators, len(main.model.operators)):
            show_if_room(shown._replace(operators=count + 1))
    if shown.caveats >= caveats and len(shown.findings) == len(findings):
        show_if_room(shown._replace(totals=True))
        for count in range(TOP_KERNELS_SHOWN):
            show_if_room(shown._replace(kernels=count + 1))
    return shown._replace(plan=True)


def _sections(report: Report, shown: _Shown) -> list[list[Block]]:
    has_totals = report.ranks and not (report.log and report.log.is_alone)
    overview = [_kinds(report.kinds)] if report.kinds else _totals(report) if has_totals else []
    overview += [Prose(slowest_text(report))] * shown.times
    if shown.totals and report.step_source == INFERRED and report.kinds:
        overview.append(Prose(_totals_in_brief(report.totals)))
    plan = plan_blocks(report.plan) if report.plan and shown.plan else []
    said = " ".join(f"{finding.message} {finding.advice}" for finding in shown.findings)
    verdict = [*verdict_blocks(report.verdict), Prose(_engine(report.engine), "  ")]
    return [
        [*synthetic_notice(report.synthetic), heading_block(report), *_titled("Verdict", verdict)],
        _titled("Target", [Prose(report.target.message), *plan] if report.target else []),
        _findings(report.findings, shown),
        _floor(report.floor, said) if report.floor else [],
        change_blocks(report, shown.changes, shown.breakdowns),
        _titled("Steps", overview) if report.kinds else overview,
        *(_of_the_main_kind(report, report.main_kind, shown) if report.main_kind else []),
        _log(report.log) if report.log else [],
        caveat_blocks([caveat for caveat in report.caveats if caveat not in said], shown.caveats),
    ]


def _titled(title: str, blocks: Sequence[Block]) -> list[Block]:
    return [Title(title, on_terminal=False), *blocks] if blocks else []


def _of_the_main_kind(report: Report, label: str, shown: _Shown) -> list[list[Block]]:
    kind, several_ranks = report.kinds[label], len(report.ranks) > 1
    compute, model = kind.compute, kind.model
    kernels: list[Block] = []
    if shown.operators and compute and model:
        kernels = operator_blocks(model, compute, several_ranks, shown.operators)
    elif shown.categories and compute and not model:
        kernels = [
            category_text(compute, several_ranks),
            *top_kernel_blocks(compute, shown.kernels),
        ]
    collectives: list[Block] = []
    if shown.details:
        collectives = communication_blocks(kind, shown.collectives, shown.notes_on_collectives)
    if means := kernels or collectives:
        means.insert(0, Prose(mean_step_text(kind)))
    collectives.append(Prose(allreduce_text(report, label, shown.details)))
    overhead: list[Block] = [Prose(distortion_text(report.distortion))] * shown.details
    breakdown = breakdown_blocks(report, label) if shown.main_breakdown else [Prose(_NO_ROOM)]
    return [
        _titled("Breakdown", breakdown),
        _titled("Compute", kernels),
        every_kernel_blocks(model) if model and shown.every_kernel else [],
        _titled("Collectives", collectives) + _titled("Profiler overhead", overhead),
    ]


def _findings(findings: list[Finding], shown: _Shown) -> list[Block]:
    items: list[Block] = []
    for cause, effects in with_effects(findings):
        for depth, one in [(0, cause), *((1, effect) for effect in effects)]:
            lead = finding_label(one)
            items.append(Item(f"{one.message} {one.cost.description}".strip(), depth, lead))
            items.append(Item(one.advice, depth + 1, "Try:"))
    lines = finding_lines(findings, shown.findings, effects_too=shown.effects)
    return [Fitted(lines, _titled("Findings", items))]


def _log(log: LogSummary) -> list[Block]:
    facts = [Item(text, lead=f"{title}:") for title, text in log_facts(log).items()]
    return [Fitted(log_lines(log), _titled("Log", [Prose(log_sentence(log)), *facts]))]


def _floor(floor: FloorComparison, said: str) -> list[Block]:
    """A finding's advice may have given the figures already."""
    source = {"gpuprobe": "gpuprobe allreduce"}.get(floor.source, floor.source)
    blocks: list[Block] = [] if floor.message in said else [Prose(floor.message, "  ")]
    blocks += (Prose(note, "  ", "    ") for note in floor.notes)
    return [Title(f"Allreduce floor (benchmark time), from {source}"), *blocks] if blocks else []


def _engine(engine: Engine) -> str:
    if not (engine.version or engine.effective_mode or engine.requested_mode):
        return ""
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
    return f"The engine says: {', '.join(facts)}."


def _paths(shares: dict[str, float], most: int) -> str:
    return shares_text(dict(list(shares.items())[:most])) + ", ..." * (len(shares) > most)


def _kinds(kinds: dict[str, KindSummary]) -> Block:
    above = ("Medians", "", "", "", "graph", "kernel", "all-", "period", "step")
    below = ("Kind", "steps", "path", "requests", "launches", "launches", "reduces", "ms", "ms")
    for paths_shown in (3, 2, 1):
        lines = table([above, below, *_kind_rows(kinds, paths_shown)], left=(0, 2))
        if max(map(len, lines)) <= WIDTH:
            break
    head = [f"{a} {b}".replace("- ", "") for a, b in zip(above, below, strict=True)]
    grid = Grid([["Kind", *head[1:]], *_kind_rows(kinds, _ALL)], left=(0, 2))
    return Fitted(lines, [grid, Prose("Requests, launches, allreduces and times are medians.")])


def _kind_rows(kinds: dict[str, KindSummary], paths_shown: int) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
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
    return rows


def _totals_in_brief(totals: Totals) -> str:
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
    return f"In the whole input, all ranks together: {', '.join(parts)}." if parts else ""


def _totals(report: Report) -> list[Block]:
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
    return [Title(f"Totals over {over}"), Fitted(table(rows), [Grid([("", "total"), *rows])])]
