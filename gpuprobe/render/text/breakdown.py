"""Where the main kind of step's time goes: its shares, and what timing cost."""

from collections.abc import Callable
from itertools import compress

from gpuprobe.analysis.findings.ceilings import Ceilings
from gpuprobe.analysis.report import Report
from gpuprobe.analysis.summary.headlines import Headline
from gpuprobe.analysis.summary.kinds import KindSummary
from gpuprobe.analysis.summary.selection import Spread
from gpuprobe.analysis.summary.timing_cost import Distortion
from gpuprobe.render.blocks import Block, Grid, Prose
from gpuprobe.render.text.terminal import NOT_KNOWN, at_least, milliseconds
from gpuprobe.util.words import at_most, counted, number, percent, step_noun

_BAR_CELLS = 20
_COMMUNICATION_PARTS = {
    "comm_transfer_ns": "transfer",
    "comm_wait_ns": "waiting",
    "comm_unsplit_ns": "unsplit",
}


def part_names(dispatch_includes_waits: bool) -> dict[str, str]:
    return {
        "compute": "Compute",
        "communication": "Communication",
        "transfer": "Transfer",
        "waiting": "Waiting",
        "unsplit": "Communication, unsplit",
        "launches": "Launches and waits" if dispatch_includes_waits else "Launches",
        "gpu_gaps": "GPU gaps",
        "host": "Host",
        "not_visible": "Not visible",
    }


def median_text(spread: Spread | None, show: Callable[[float], str] = number) -> str:
    return show(spread.median) if spread else NOT_KNOWN


def left_out_text(kind: KindSummary) -> str:
    counts = {
        "edge step": kind.edge_steps_left_out,
        "warm-up step": kind.cold_steps_left_out,
    }
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    return f"{' and '.join(parts)} left out" if parts else ""


def step_title(kind: KindSummary, label: str) -> str:
    if (wall := kind.wall_ns) is None:
        return ""
    basis = counted(kind.timed_steps, "timed step")
    if kind.rests_on_edge_steps:
        basis += " that may include a wait for unrecorded work"
    elif left_out := left_out_text(kind):
        basis += f" ({left_out})"
    rate = ""
    if label == "decode" and wall.median and not kind.rests_on_edge_steps:
        rate = f" ({1000000000.0 / wall.median:,.0f} steps/s)"
    name = step_noun(label).capitalize()
    if kind.timed_requests:
        name += f" of {counted(kind.timed_requests.median, 'request')}"
    title = f"{name}: {milliseconds(wall.median)} ms{rate}, median of {basis}"
    if kind.timed_steps_are_atypical:
        title += ". NOT TYPICAL: most steps differ from the timed ones in batch size or path."
    return title


def breakdown_blocks(report: Report, label: str) -> list[Block]:
    kind = report.kinds[label]
    wall = kind.wall_ns
    if not (wall and kind.headlines and kind.budget):
        return [Prose(f"No {step_noun(label)} has GPU records, so there is no breakdown.")]
    ceilings = report.ceilings
    rows = [["", "ms", "", "", "tok/s if 0 ms", "p10-p90 steps", "range of ranks"]]
    for key, headline in kind.headlines.items():
        waits = key == "launches" and report.dispatch_includes_waits
        name = "Launches+waits" if waits else part_names(False)[key]
        rows.append([f"  {name}", *_bar(headline), _ceiling(ceilings, key), *_ranges(headline.ns)])
        if key == "communication":
            parts = {text: kind.budget[column] for column, text in _COMMUNICATION_PARTS.items()}
            rows += (
                [f"    {text}", milliseconds(part.median), "", "", "", *_ranges(part)]
                for text, part in parts.items()
                if part.highest_rank
            )
    rows.append(["  Whole step", milliseconds(wall.median), "", "", "", *_ranges(wall)])
    wanted = (True, True, True, True, ceilings is not None, True, len(report.ranks) > 1)
    rows = [list(compress(row, wanted)) for row in rows]
    return [
        Prose(step_title(kind, label)),
        Grid(rows, left=(0, 3)),
        Prose(_about_ceilings(ceilings), "  "),
    ]


def _ceiling(ceilings: Ceilings | None, key: str) -> str:
    if ceilings is None or key not in ceilings.without:
        return ""
    rate = ceilings.without[key].tokens_per_second
    return NOT_KNOWN if rate is None else f"<={at_most(rate)}"


def _about_ceilings(ceilings: Ceilings | None) -> str:
    if ceilings is None:
        return ""
    assumption = f", {ceilings.assumption}" if ceilings.assumption else ""
    floor = ceilings.floor_tokens_per_second
    limit = f" Memory bandwidth allows at most {at_most(floor)}." if floor else ""
    return f"tok/s if 0 ms: an upper bound per request with that part removed{assumption}.{limit}"


def _ranges(spread: Spread | None) -> list[str]:
    if spread is None:
        return ["", ""]
    pairs = ((spread.p10, spread.p90), (spread.lowest_rank, spread.highest_rank))
    return [f"{milliseconds(low)}-{milliseconds(high)}" for low, high in pairs]


def _bar(headline: Headline) -> list[str]:
    if headline.ns is None:
        return [NOT_KNOWN, "", headline.why_unknown or ""]
    share = headline.share or 0
    time, part = milliseconds(headline.ns.median), percent(share)
    if headline.lower_bound:
        time, part = at_least(headline.ns.median), f">={int(100 * share)}%"
    return [time, part, ("█" * round(share * _BAR_CELLS)).ljust(_BAR_CELLS)]


def distortion_text(found: Distortion) -> str:
    if not (found.ratio and found.inside_ns and found.outside_ns):
        return f"Profiler overhead: not known, since {found.why_unknown}."
    closing, first_steps = found.closing_ns, bool(found.includes_first_window)
    return (
        f"Profiler overhead: {found.ratio - 1:+.1%} while timing kernels "
        f"({milliseconds(found.inside_ns)} ms per step in "
        f"{counted(found.inside_steps, 'timed step')}, {milliseconds(found.outside_ns)} ms in "
        f"{found.outside_steps:,} similar untimed)."
        + ("" if closing is None else f" Closing a timing window adds {milliseconds(closing)} ms.")
        + (" These were the first steps, so that may include warm-up." * first_steps)
    )
