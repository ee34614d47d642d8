"""Narrows an analysis to some ranks and steps. Their values were found from the whole input."""

from dataclasses import replace

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.columns import Bools
from gpuprobe.errors import GpuprobeError
from gpuprobe.options import KINDS, Choice, Indexes
from gpuprobe.vocabulary import StepKind
from gpuprobe.words import counted, ranks_text


class Chosen(msgspec.Struct):
    """What was asked for. A field that is null did not narrow it."""

    ranks: list[int] | None
    kinds: list[str] | None
    first_index: int | None
    last_index: int | None
    description: str


def choose(analysis: Analysis, choice: Choice) -> Analysis:
    if choice.ranks:
        analysis = analysis.only(choice.ranks)
    if not choice.narrows_steps:
        return analysis
    ranks = [rank.take(_matching(rank, choice)) for rank in analysis.ranks]
    if not any(len(rank.places) for rank in ranks):
        raise GpuprobeError(f"there are no {choice}; {_what_exists(analysis)}")
    return replace(analysis, ranks=ranks, choice=choice)


def describe_choice(analysis: Analysis) -> Chosen | None:
    choice = analysis.choice
    if not any(choice):
        return None
    first, last = choice.indexes or (None, None)
    return Chosen(
        sorted(set(choice.ranks)) or None, [*choice.kinds] or None, first, last, f"{choice}"
    )


def _matching(rank: Rank, choice: Choice) -> Bools:
    index = rank.steps["index"]
    first, last = choice.indexes or Indexes(0, None)
    rows = (index >= first) & (index <= (len(index) if last is None else last))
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
