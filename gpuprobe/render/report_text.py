"""The report, on one screen of 100 columns."""

from collections.abc import Callable

from gpuprobe.analysis.distortion import Distortion
from gpuprobe.analysis.report import Report
from gpuprobe.analysis.summary import Allreduce, Headline, KindSummary, Spread
from gpuprobe.analysis.totals import Totals
from gpuprobe.render.compute_text import category_lines, top_kernel_lines
from gpuprobe.render.terminal import (
    NOT_KNOWN,
    WIDTH,
    microseconds,
    milliseconds,
    paragraphs,
    table,
    wrap,
)
from gpuprobe.render.verdict_text import caveat_lines, finding_lines, verdict_lines
from gpuprobe.trace import Engine
from gpuprobe.vocabulary import INFERRED
from gpuprobe.words import counted, number, percent, shares_text

SCREEN_LINES = 40
# Caveats come in order of weight. Only those after these give way to the categories of compute.
_IMPORTANT_CAVEATS = 3
_BAR_CELLS = 28
_HEADLINE_NAMES = {
    "compute": "Compute",
    "communication": "Communication",
    "launches": "Launches",
    "gpu_gaps": "GPU gaps",
    "host": "Host",
    "not_visible": "Not visible",
}
_COMMUNICATION_PARTS = {
    "comm_transfer_ns": "transfer",
    "comm_wait_ns": "waiting",
    "comm_unsplit_ns": "unsplit",
}


def render_report(report: Report, whole: bool = False) -> str:
    verdict = verdict_lines(report.verdict, report.synthetic) + _engine(report.engine)
    overview = _kinds(report.kinds) if report.kinds else []
    if report.ranks and not report.kinds:
        overview = _totals(report)
    breakdown: list[str] = []
    kernels: list[str] = []
    allreduce: list[str] = []
    compute = None
    if label := report.main_kind:
        breakdown = _breakdown(report, label)
        allreduce = _allreduce(report, label) + _distortion(report.distortion)
        compute = report.kinds[label].compute
    blocks = [verdict, overview, breakdown, kernels, allreduce, finding_lines(report.findings)]

    def room() -> int:
        return SCREEN_LINES - sum(len(block) + 1 for block in blocks if block)

    def add_if_room(block: list[str], lines: list[str], caveats: list[str]) -> None:
        if len(lines) + (not block) + len(caveats) <= room():
            block += lines

    every_caveat = caveat_lines(report.caveats)
    important = caveat_lines(report.caveats, most=_IMPORTANT_CAVEATS)
    if compute:
        add_if_room(kernels, category_lines(compute, len(report.ranks) > 1), important)
    if report.step_source == INFERRED and report.kinds:
        add_if_room(overview, _totals_in_brief(report.totals), every_caveat)
    for line in top_kernel_lines(compute) if compute and kernels else ():
        add_if_room(kernels, [line], every_caveat)
    return paragraphs(*blocks, caveat_lines(report.caveats, room()))


def _median(spread: Spread | None, show: Callable[[float], str] = number) -> str:
    return show(spread.median) if spread else NOT_KNOWN


def _engine(engine: Engine) -> list[str]:
    if not (engine.version or engine.effective_mode):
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
        facts.append("--disable-cuda-graph" if engine.name == "sglang" else "--enforce-eager")
    if engine.speculative_method:
        facts.append(f"speculation {engine.speculative_method}")
    if sizes := engine.captured_sizes:
        facts.append(f"captured {counted(len(sizes), 'size')} up to {max(sizes):,} tokens")
    elif engine.capture_finished is False:
        facts.append("no capture finished")
    return wrap(f"The engine says: {', '.join(facts)}.", "  ")


def _kinds(kinds: dict[str, KindSummary], paths_shown: int = 2) -> list[str]:
    rows: list[tuple[str, ...]] = [
        ("", "", "", "", "graph", "kernel", "all-", "period", "step"),
        ("Kind", "steps", "path", "requests", "launches", "launches", "reduces", "ms", "ms"),
    ]
    for label, kind in kinds.items():
        commonest = dict(list(kind.paths.items())[:paths_shown])
        allreduces = kind.allreduce.per_step if kind.allreduce else None
        counts = (kind.requests, kind.graph_launches, kind.kernel_launches, allreduces)
        wall = None if kind.timed_steps_are_atypical else kind.wall_ns
        times = [_median(spread, milliseconds) for spread in (kind.period_ns, wall)]
        if label == "empty":
            times = ["", ""]
        rows.append(
            (label, f"{kind.steps:,}", shares_text(commonest), *map(_median, counts), *times)
        )
        if kind.draft_paths and label == "decode":
            drafts = shares_text(dict(list(kind.draft_paths.items())[:paths_shown]))
            for name, paths, *launches in (
                ("target", rows[-1][2], kind.target_graph_launches, kind.target_kernel_launches),
                ("draft", drafts, kind.draft_graph_launches, kind.draft_kernel_launches),
            ):
                rows.append((f"  {name}", "", paths, "", *map(_median, launches), "", "", ""))
    lines = table(rows, left=(0, 2))
    return _kinds(kinds, 1) if paths_shown > 1 and max(map(len, lines)) > WIDTH else lines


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


def _step_noun(label: str) -> str:
    return "step" if label == "unknown" else f"{label} step"


def _breakdown(report: Report, label: str) -> list[str]:
    kind = report.kinds[label]
    wall = kind.wall_ns
    if not (wall and kind.headlines and kind.budget):
        return [f"No {_step_noun(label)} has GPU records, so there is no breakdown."]
    basis = counted(kind.timed_steps, "timed step")
    if kind.rests_on_edge_steps:
        basis += " that may queue behind unrecorded work"
    elif kind.edge_steps_left_out:
        basis += f" ({kind.edge_steps_left_out:,} at an edge left out)"
    rate = ""
    if label == "decode" and wall.median and not kind.rests_on_edge_steps:
        rate = f" ({1e9 / wall.median:,.0f} a second)"
    name = _step_noun(label).capitalize()
    if kind.timed_requests:
        name += f" of {counted(kind.timed_requests.median, 'request')}"
    title = f"{name}: {milliseconds(wall.median)} ms{rate}, median of {basis}"
    if kind.timed_steps_are_atypical:
        title += ". MOST STEPS DIFFER in batch or path: no timing window fell on steps like them."

    several = len(report.ranks) > 1
    rows = [["", "ms", "", "", "p10-p90 of steps", "range of ranks" if several else ""]]
    for key, headline in kind.headlines.items():
        waits = key == "launches" and report.dispatch_includes_waits
        rows.append(_bar_row("Launches+waits" if waits else _HEADLINE_NAMES[key], headline))
        if key == "communication":
            parts = {text: kind.budget[column] for column, text in _COMMUNICATION_PARTS.items()}
            rows += (
                [f"    {text}", milliseconds(part.median), "", "", *_ranges(part)]
                for text, part in parts.items()
                if part.highest_rank
            )
    rows.append(["  Whole step", milliseconds(wall.median), "", "", *_ranges(wall)])
    return [*wrap(title), *table([row if several else row[:-1] for row in rows], left=(0, 3))]


def _ranges(spread: Spread) -> list[str]:
    pairs = ((spread.p10, spread.p90), (spread.lowest_rank, spread.highest_rank))
    return [f"{milliseconds(low)}-{milliseconds(high)}" for low, high in pairs]


def _bar_row(name: str, headline: Headline) -> list[str]:
    if headline.ns is None:
        return [f"  {name}", NOT_KNOWN, "", headline.why_unknown or "", "", ""]
    share = headline.share or 0
    time = milliseconds(headline.ns.median)
    if headline.lower_bound:
        time = f">={headline.ns.median / 1e6:,.2f}"
    bar = ("█" * round(share * _BAR_CELLS)).ljust(_BAR_CELLS)
    return [f"  {name}", time, percent(share), bar, *_ranges(headline.ns)]


def _allreduce(report: Report, label: str) -> list[str]:
    kind = report.kinds[label]
    allreduce = kind.allreduce
    if allreduce is None:
        return ["Allreduce: not known."]
    step = _step_noun(label)
    if not allreduce.per_step.highest_rank:
        return [f"Allreduce: none in a typical {step}."]
    facts = [f"{number(allreduce.per_step.median)} per {step}"]
    if allreduce.backends:
        facts[0] += f" ({', '.join(allreduce.backends)})"
    if allreduce.bytes_each:
        facts.append(f"{allreduce.bytes_each.median:,.0f} bytes each")
    if allreduce.ns_per_step:
        facts.append(f"{milliseconds(allreduce.ns_per_step.median)} ms in all")
    if kind.collectives and kind.collectives_in_graph and kind.collectives_in_graph.median:
        inside, every = _median(kind.collectives_in_graph), _median(kind.collectives)
        facts.append(f"with {inside} of {every} collectives inside graphs")
    of_some_ranks = bool(report.chosen and report.chosen.ranks)
    return wrap(f"Allreduce: {', '.join(facts)}.") + _allreduce_split(allreduce, of_some_ranks)


def _distortion(found: Distortion) -> list[str]:
    if not (found.ratio and found.inside_ns and found.outside_ns):
        return [f"Cost of timing: not known, since {found.why_unknown}."]
    closing, first_steps = found.closing_ns, bool(found.includes_first_window)
    return wrap(
        f"Cost of timing: {found.ratio - 1:+.1%}, a period of {milliseconds(found.inside_ns)} ms "
        f"in {counted(found.inside_steps, 'step')} inside windows against "
        f"{milliseconds(found.outside_ns)} ms in {found.outside_steps:,} like them outside."
        + ("" if closing is None else f" Closing a window adds {milliseconds(closing)} ms.")
        + (" That rests on the first steps, so it may include warm-up." * first_steps)
    )


def _allreduce_split(allreduce: Allreduce, of_some_ranks: bool) -> list[str]:
    if not allreduce.ns_each:
        return []
    each = f"{_median(allreduce.ns_each, microseconds)} µs each"
    transfer, wait = allreduce.transfer_ns_each, allreduce.wait_ns_each
    if not (transfer and wait):
        return [f"  {each}, not split into transfer and waiting."]
    lines = wrap(
        f"{each}: {microseconds(transfer.median)} µs of transfer and "
        f"{microseconds(wait.median)} µs of waiting ({microseconds(wait.lowest_rank)}-"
        f"{microseconds(wait.highest_rank)} µs across ranks).",
        "  ",
    )
    if allreduce.last_rank_share is not None:
        share = percent(allreduce.last_rank_share)
        rank = "Of those chosen, rank" if of_some_ranks else "Rank"
        lines.append(f"  {rank} {allreduce.last_rank} comes last most often: to {share} of them.")
    return lines
