"""When the steps ran, the slowest of them, and what changed meanwhile."""

from gpuprobe.analysis.changes import Change
from gpuprobe.analysis.changes.windows import BeforeAndAfter, TimedSide
from gpuprobe.analysis.report import Report
from gpuprobe.analysis.summary.headlines import Headline
from gpuprobe.render.blocks import Block, Grid, Item, Prose, Title
from gpuprobe.render.text.breakdown import part_names
from gpuprobe.render.text.terminal import NOT_KNOWN, at_least, milliseconds
from gpuprobe.util.time_of_day import clock_text
from gpuprobe.util.words import counted, step_noun


def slowest_text(report: Report) -> str:
    if not ((slowest := report.slowest_step) and (label := report.main_kind)):
        return ""
    spread = report.kinds[label].duration_ns
    p99 = f"p99 {milliseconds(spread.p99)} ms" if spread and spread.p99 else "too few for a p99"
    where = f"step {slowest.index:,} on rank {slowest.rank}"
    if slowest.time and (covered := report.covered):
        dated = covered.first[:10] != covered.last[:10]
        where += f" at {clock_text(slowest.time, 3, dated)}"
    if slowest.traced and report.distortion.outside_steps:
        where += ", in a timing window"
    return (
        f"{step_noun(label).capitalize()}s: {p99}, slowest "
        f"{milliseconds(slowest.duration_ns)} ms ({where})."
    )


def change_blocks(report: Report, most: int, breakdowns: int) -> list[Block]:
    """The latest `most` changes, with the latest `breakdowns` that they have."""
    total = report.changes_total
    if not total:
        return []
    shown = report.changes[-most:]
    detailed = [change for change in shown if change.breakdown][::-1][:breakdowns]
    title = "Changes" if len(shown) == total else f"Changes ({len(shown)} of {total:,})"
    hidden = sum(bool(change.breakdown) for change in report.changes) > len(detailed)
    if len(shown) < len(report.changes) or hidden:
        title += f"; --all shows more{', with breakdowns before and after' * hidden}"
    blocks: list[Block] = [Title(title)]
    for change in shown:
        blocks.append(Item(change.message))
        if change in detailed:
            blocks += _breakdown(change, report.dispatch_includes_waits)
    return blocks


def _breakdown(change: Change, dispatch_includes_waits: bool) -> list[Block]:
    if (both := change.breakdown) is None:
        return []
    names = part_names(dispatch_includes_waits)
    rows = [["    ms", "from step", "step", *(names[key] for key in both.before.headlines)]]
    for name, side in (("before", both.before), ("after", both.after)):
        parts = map(headline_text, side.headlines.values())
        rows.append([f"    {name}", f"{side.index:,}", milliseconds(side.wall_ns), *parts])
    return [Grid(rows), Prose(basis_text(both), "    ", "    ")]


def headline_text(headline: Headline) -> str:
    if headline.ns is None:
        return NOT_KNOWN
    ns = headline.ns.median
    return at_least(ns) if headline.lower_bound else milliseconds(ns)


def basis_text(both: BeforeAndAfter) -> str:
    text = f"Medians of {_steps(both.before)} before and {_steps(both.after)} after."
    text += " THE BATCH SIZES DIFFER." * (both.like_batch is False)
    return (
        text
        + " The steps before are the server's first, and may include warm-up." * both.before.cold
    )


def _steps(side: TimedSide) -> str:
    batch = "" if side.requests is None else f" of {counted(side.requests, 'request')}"
    return counted(side.steps, "timed step") + batch
