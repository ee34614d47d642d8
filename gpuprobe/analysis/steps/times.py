"""When steps ran: choosing them by time, and the time that they cover."""

from collections.abc import Sequence

import msgspec

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.model.selection import Choice
from gpuprobe.model.trace import Trace
from gpuprobe.model.wall_clock import began_in_time, trace_end
from gpuprobe.util.columns import UNKNOWN, Bools
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.time_of_day import iso_time, period_text
from gpuprobe.util.words import duration, ranks_text


class Covered(msgspec.Struct):
    """From when the first step began until the last one ended."""

    first: str
    last: str


def time_covered(ranks: Sequence[Rank]) -> Covered | None:
    dated = [rank for rank in ranks if rank.process.wall_clock and rank.step_count]
    if not dated:
        return None
    return Covered(*map(iso_time, _ends(dated, "time")))


def length_covered(analysis: Analysis) -> int | None:
    """Ranks with no wall clock may each count from another moment, so the longest is taken."""
    if (log := analysis.trace.log) and log.is_alone:
        first, last = log.state.first_line_time, log.state.last_line_time
        return round((last - first) * 1e9) if first is not None and last and last > first else None
    ranks = [rank for rank in analysis.ranks if rank.step_count]
    if dated := [rank for rank in ranks if rank.process.wall_clock]:
        spans = [_ends(dated, "time")]
    else:
        spans = [_ends([rank], "start") for rank in ranks]
    return max((last - first for first, last in spans), default=None) or None


def _ends(ranks: Sequence[Rank], start: str) -> tuple[int, int]:
    first = min(int(rank.counted.steps[start].min()) for rank in ranks)
    return first, max(_end(rank, start) for rank in ranks)


def _end(rank: Rank, start: str) -> int:
    """A last step that was not read singly is known only to end within its slice."""
    steps, folded = rank.steps, rank.folded
    if folded and folded["last_index"].max(initial=UNKNOWN) > steps["index"].max(initial=UNKNOWN):
        return int((folded[start] + folded["slice_ns"]).max())
    return int((steps[start] + steps["duration_ns"].clip(min=0)).max())


def time_of_row(rank: Rank, row: int) -> str | None:
    time = int(rank.steps["time"][row])
    return None if time == UNKNOWN else iso_time(time)


def coverage_text(ranks: Sequence[Rank]) -> str | None:
    if covered := time_covered(ranks):
        return f"its steps cover {period_text(covered.first, covered.last)}"
    starts = [rank.markers.start[rank.places] for rank in ranks if len(rank.places)]
    longest = max((int(own[-1] - own[0]) for own in starts), default=0)
    return f"its steps cover {duration(longest)}" if longest else None


def require_wall_clock(analysis: Analysis, choice: Choice) -> None:
    undated = [r for r in analysis.ranks if r.process.wall_clock is None and len(r.places)]
    if undated and (choice.since, choice.until) != (None, None):
        is_all = len(undated) == len(analysis.ranks)
        where = "" if is_all else f" for {ranks_text(rank.number for rank in undated)}"
        covers = f" ({text})" if (text := coverage_text(undated)) else ""
        raise GpuprobeError(
            f"the input has no time of day{where}{covers}; choose steps with --last or --index"
        )


def rows_in_time(rank: Rank, trace: Trace, choice: Choice, end: int | None) -> Bools:
    """`end` is the trace's."""
    if rank.process.wall_clock is None and any(process.wall_clock for process in trace.processes):
        end = trace_end(Trace([rank.process]))
    return began_in_time(rank.process, rank.steps["start"], choice, end)
