"""Narrows an analysis to some ranks and steps. Their values were found from the whole input."""

from dataclasses import replace

import msgspec
import numpy as np

from gpuprobe.analysis.slowest import keep_slowest
from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.times import began_in_time, coverage_text, require_wall_clock
from gpuprobe.columns import LATEST, Bools
from gpuprobe.errors import GpuprobeError
from gpuprobe.options import KINDS, Choice, Indexes
from gpuprobe.time_of_day import iso_time
from gpuprobe.vocabulary import StepKind
from gpuprobe.wall_clock import trace_end
from gpuprobe.words import counted, ranks_text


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
    if choice.ranks:
        analysis = analysis.only(choice.ranks)
    if not choice.narrows_steps:
        return analysis
    require_wall_clock(analysis, choice)
    ranks = [rank.take(_matching(rank, choice)) for rank in analysis.ranks]
    if choice.narrows_time:
        end = trace_end(analysis.trace)
        ranks = [rank.take(began_in_time(rank, analysis.trace, choice, end)) for rank in ranks]
    if not any(len(rank.places) for rank in ranks):
        choice = choice._replace(slowest=None)
        exists = _what_exists(analysis)
        if choice.narrows_time and (covers := coverage_text(analysis.ranks)):
            exists += f", and {covers}; choose a time within that"
        raise GpuprobeError(f"there are no {choice}; {exists}")
    if choice.slowest:
        ranks = keep_slowest(ranks, choice.slowest)
        if not any(len(rank.places) for rank in ranks):
            raise GpuprobeError(
                "--slowest: each chosen step is empty, or its duration is not known; leave it out"
            )
    return replace(analysis, ranks=ranks, choice=choice)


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


def _matching(rank: Rank, choice: Choice) -> Bools:
    index = rank.steps["index"]
    first, last = choice.indexes or Indexes(0, None)
    rows = (index >= first) & (index <= (LATEST if last is None else last))
    if choice.kinds:
        rows &= np.isin(rank.steps["kind"], [StepKind[kind.upper()] for kind in choice.kinds])
    return rows


def _what_exists(analysis: Analysis) -> str:
    kinds = []
    for kind in (StepKind[label.upper()] for label in KINDS):
        found = [rank.steps["index"][rank.steps["kind"] == kind] for rank in analysis.ranks]
        if found := [indexes for indexes in found if len(indexes)]:
            span = Indexes(int(min(i[0] for i in found)), int(max(i[-1] for i in found)))
            bound = "up to " if len(set(map(len, found))) > 1 else ""
            steps = counted(max(map(len, found)), f"{kind.label} step")
            kinds.append(f"{bound}{steps} (index {span})")
    where = f" on {ranks_text(analysis.choice.ranks)}" if analysis.choice.ranks else ""
    if not kinds:
        return f"no step was found{where}, and `gpuprobe report` with no choice says why"
    return f"the input has {', '.join(kinds)}{where}"
