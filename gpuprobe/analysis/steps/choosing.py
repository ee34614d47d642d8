"""Narrows an analysis to some ranks and steps. Their values were found from the whole input."""

from dataclasses import replace

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.times import coverage_text, require_wall_clock, rows_in_time
from gpuprobe.analysis.summary.selection import kind_steps
from gpuprobe.analysis.summary.slowest import keep_slowest
from gpuprobe.model.selection import KINDS, Choice, Indexes
from gpuprobe.model.wall_clock import trace_end
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.time_of_day import iso_time
from gpuprobe.util.words import counted, ranks_text


class NothingChosenError(GpuprobeError):
    pass


class Chosen(msgspec.Struct):
    """What was asked for. A field that is null did not narrow it."""

    ranks: list[int] | None
    kinds: list[str] | None
    first_index: int | None
    last_index: int | None
    description: str
    # The steps began from `since` until before `until`. With `last_ns`, `since` is worked out.
    since: str | None = None
    until: str | None = None
    last_ns: int | None = None
    slowest: int | None = None


def choose(analysis: Analysis, choice: Choice) -> Analysis:
    """From all of its ranks and steps, whatever was chosen before."""
    if choice.ranks:
        analysis = analysis.only(choice.ranks)
    else:
        analysis = replace(analysis, ranks=analysis.all_ranks, choice=Choice())
    if not choice.narrows_steps:
        return analysis
    require_wall_clock(analysis, choice)
    end = trace_end(analysis.trace) if choice.narrows_time else None
    ranks = [_narrowed(rank, analysis, choice, end) for rank in analysis.ranks]
    if not any(rank.step_count for rank in ranks):
        raise explain_empty_choice(analysis, choice)
    if choice.slowest:
        ranks = keep_slowest(ranks, choice.slowest)
        if not any(len(rank.places) for rank in ranks):
            raise GpuprobeError(
                "--slowest: every chosen step is empty or has no known duration; leave out "
                "--slowest"
            )
    return replace(analysis, ranks=ranks, choice=choice)


def _narrowed(rank: Rank, analysis: Analysis, choice: Choice, end: int | None) -> Rank:
    """Only the chosen indexes and times were folded in the first place."""
    index, wanted = rank.steps["index"], choice.indexes_on(rank.process.host, rank.process.pid)
    rows = (index >= wanted.start) & (index < wanted.stop)
    if choice.narrows_time:
        rows &= rows_in_time(rank, analysis.trace, choice, end)
    kinds = choice.step_kinds
    narrowed = rank.take(rows & np.isin(rank.steps["kind"], kinds))
    if rank.folded is None:
        return narrowed
    rows = np.isin(rank.folded["kind"], kinds)
    return replace(narrowed, folded={name: column[rows] for name, column in rank.folded.items()})


def explain_empty_choice(analysis: Analysis, choice: Choice) -> NothingChosenError:
    analysis = analysis.only(choice.ranks) if choice.ranks else analysis
    exists = _what_exists(analysis)
    if choice.narrows_time and (covers := coverage_text(analysis.ranks)):
        exists += f", and {covers}; choose a time within that"
    return NothingChosenError(f"there are no {choice._replace(slowest=None)}; {exists}")


def describe_choice(analysis: Analysis) -> Chosen | None:
    choice = analysis.choice
    if not any(choice):
        return None
    first, last = choice.indexes or (None, None)
    is_dated = any(rank.process.wall_clock for rank in analysis.ranks)
    window = choice.window(trace_end(analysis.trace) if is_dated and choice.last else None)
    since, until = (None if time is None else iso_time(max(time, 0)) for time in window)
    return Chosen(
        ranks=sorted(set(choice.ranks)) or None,
        kinds=[*choice.kinds] or None,
        first_index=first,
        last_index=last,
        description=f"{choice}",
        since=since,
        until=until,
        last_ns=choice.last,
        slowest=choice.slowest,
    )


def _what_exists(analysis: Analysis) -> str:
    kinds = []
    for label, kind in kind_steps(analysis.ranks).items():
        first, last = (np.concatenate(kind.every.column(name)) for name in ("index", "last_index"))
        counts = kind.every.counts
        steps = counted(max(counts), f"{label} step")
        span = Indexes(int(first.min()), int(last.max()))
        kinds.append(
            (KINDS.index(label), f"{'up to ' * (len(set(counts)) > 1)}{steps} (index {span})")
        )
    where = f" on {ranks_text(analysis.choice.ranks)}" if analysis.choice.ranks else ""
    if not kinds:
        return f"no step was found{where}; run `gpuprobe report` with no filter to see why"
    return f"the input has {', '.join(text for _, text in sorted(kinds))}{where}"
