"""When decode's path or step time changed during the input."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from gpuprobe.analysis.changes.pace import pace_turns, shift_at
from gpuprobe.analysis.changes.paths import path_turns
from gpuprobe.analysis.changes.rows import DecodeRows, Turn
from gpuprobe.analysis.changes.windows import BeforeAndAfter, before_and_after
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.replay import steps_in_a_state
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.times import time_of_row
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import UNKNOWN
from gpuprobe.util.time_of_day import clock_text
from gpuprobe.util.words import duration, ranks_text

# Of each sort, so that a path that flaps cannot crowd out a change of step time.
_MOST_LISTED = 10
_NOTABLE_CONTEXTS = 1.25


class Change(msgspec.Struct):
    what: Literal["path", "step_time"]
    ranks: list[int]
    rank: int  # whose indexes and times these are
    index: int  # of the first step after the change
    time: str | None
    # Where steps are missing, it lies somewhere between this one and that.
    earliest_index: int | None
    earliest_time: str | None
    path_before: str
    path_after: str
    before_ns: float | None  # at a like batch
    after_ns: float | None
    breakdown: BeforeAndAfter | None
    message: str = ""
    context_tokens_before: int | None = None
    context_tokens_after: int | None = None
    # An estimate of the range in which `after_ns` would lie if only the contexts had changed.
    expected_ns: tuple[int, int] | None = None


class Changes(NamedTuple):
    latest: list[Change]  # oldest first
    total: int


class _Found(NamedTuple):
    decode: DecodeRows
    turn: Turn
    ranks: list[Rank]

    @property
    def order(self) -> tuple[int, int]:
        steps = self.decode.rank.steps
        return int(steps["time"][self.turn.after]), int(steps["index"][self.turn.after])


def find_changes(case: Case) -> Changes:
    whole = {rank.number: rank for rank in case.analysis.all_ranks}
    groups: dict[int | None, list[DecodeRows]] = defaultdict(list)
    for rank, mask in case.decode.parts:
        own = whole[rank.number]
        chosen = np.isin(own.steps["index"], rank.steps["index"][mask & rank.is_single])
        groups[rank.process.group].append(DecodeRows(own, chosen))
    of_path, of_pace = [], []
    for group in groups.values():
        of_path += _of_path(group, steps_in_a_state(case))
        # The ranks of a group wait for each other, so they have one pace.
        fullest = max(group, key=lambda decode: int(decode.chosen.sum()))
        ranks = [decode.rank for decode in group]
        of_pace += [_Found(fullest, turn, ranks) for turn in pace_turns(fullest)]
    listed = [found for sort in (of_path, of_pace) for found in _in_order(sort)[-_MOST_LISTED:]]
    changes = [_describe(found, of_pace) for found in _in_order(listed)]
    for change in changes:
        change.message = _message(change, case)
    return Changes(changes, len(of_path) + len(of_pace))


def _in_order(found: Sequence[_Found]) -> list[_Found]:
    return sorted(found, key=lambda one: one.order)


def _of_path(group: Sequence[DecodeRows], in_a_row: int) -> list[_Found]:
    """One for all the ranks that made the same change at the same step."""
    found: dict[tuple[int, ...], _Found] = {}
    for decode in group:
        steps = decode.rank.steps
        number = np.where(steps["number"] == UNKNOWN, steps["index"], steps["number"])
        for turn in path_turns(decode, in_a_row):
            key = number[turn.after], steps["path"][turn.before], steps["path"][turn.after]
            found.setdefault(key, _Found(decode, turn, [])).ranks.append(decode.rank)
    return list(found.values())


def _describe(found: _Found, of_pace: Sequence[_Found]) -> Change:
    decode, turn, ranks = found
    rank, steps = decode.rank, decode.rank.steps
    in_gap = decode.stretch[turn.before] != decode.stretch[turn.after]
    shift, contexts = shift_at(decode, turn)
    before_ns, after_ns = shift or (None, None)
    expected = None
    if before_ns and turn.by_contexts:
        least, most = (round(before_ns * math.exp(size)) for size in turn.by_contexts)
        expected = least, most
    others = [other.turn for other in of_pace if other.decode is decode]
    return Change(
        what=turn.what,
        ranks=[member.number for member in ranks],
        rank=rank.number,
        index=int(steps["index"][turn.after]),
        time=time_of_row(rank, turn.after),
        earliest_index=int(steps["index"][turn.before]) if in_gap else None,
        earliest_time=time_of_row(rank, turn.before) if in_gap else None,
        path_before=StepPath(steps["path"][turn.before]).label,
        path_after=StepPath(steps["path"][turn.after]).label,
        before_ns=before_ns and round(before_ns),
        after_ns=after_ns and round(after_ns),
        breakdown=before_and_after(decode, turn, others, ranks),
        context_tokens_before=contexts and contexts[0],
        context_tokens_after=contexts and contexts[1],
        expected_ns=expected,
    )


def _message(change: Change, case: Case) -> str:
    whose = "the" if case.kinds_are_unknown else "decode's"
    is_all = len(change.ranks) == len(case.analysis.ranks)
    where = "" if is_all else f" on {ranks_text(change.ranks)}"
    times = ""
    if (old := change.before_ns) and (new := change.after_ns):
        times = f"from {duration(old)} to {duration(new)} ({new / old - 1:+.0%})"
    has_batch = case.decode.mostly(lambda rank: rank.steps["requests"] != UNKNOWN)
    step_time = (
        "step time at a similar batch size" if has_batch else "step time (batch size not known)"
    )
    if change.what == "step_time":
        return f"{_when(change)}, {whose} {step_time} went {times}{where}.{_contexts(change)}"
    paths = f"{whose} path went from {change.path_before} to {change.path_after}{where}"
    and_time = f", and its {step_time} {times}" if times else ""
    return f"{_when(change)}, {paths}{and_time}.{_contexts(change)}"


def _contexts(change: Change) -> str:
    old, new = change.context_tokens_before, change.context_tokens_after
    if not (old and new) or max(old / new, new / old) < _NOTABLE_CONTEXTS:
        return ""
    went = f" A step's contexts went from {old:,} to {new:,} tokens"
    if not change.expected_ns:
        return f"{went}."
    times = " to ".join(dict.fromkeys(map(duration, change.expected_ns)))
    return f"{went}, which alone would give an estimated {times}."


def _when(change: Change) -> str:
    time, earliest = change.time, change.earliest_time
    if change.earliest_index is None:
        step = f"step {change.index:,}"
        return f"At {clock_text(time, dated=True)} ({step})" if time else f"At {step}"
    steps = f"steps {change.earliest_index:,} and {change.index:,}"
    if not (time and earliest):
        return f"Between {steps}"
    end = clock_text(time, dated=time[:10] != earliest[:10])
    return f"Between {clock_text(earliest, dated=True)} and {end} ({steps})"
