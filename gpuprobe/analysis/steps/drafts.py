"""Joins the ranges of a draft model's passes to the steps that an engine's labels mark.

SGLang labels each forward pass, and a speculative step has several: drafts, the target's
verification, and a pass that extends the draft's cache. csrc/recorder.cpp joins them as they come.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.steps.labels import Label, any_label, draft_range
from gpuprobe.model.engine import DraftRange
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import Calls, Markers, Process, Ranges
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Bools, Ints, at, constant

# Older versions label the draft's passes by their mode, as they do the target's.
_OLD_VERIFY = "step[TARGET_VERIFY"
_VERIFY = ("step[VERIFY", _OLD_VERIFY)
# Where the trace has this range, it holds all the passes of one step.
_BATCH = "scheduler.run_batch"


class _Pass(NamedTuple):
    row: int
    start: int
    end: int
    batch: int
    name: str
    label: Label
    draft: DraftRange | None

    def as_draft(self, may_lead: bool) -> "_Pass":
        return self._replace(draft=DraftRange(may_lead, is_label=True))


@dataclass(frozen=True)
class Drafts:
    # For each of the process's ranges:
    is_part: Bools  # it is a draft's, or lies inside one
    step_start: Ints  # for a target's label, where its first draft begins
    unfinished_after: Ints  # for a draft whose target never came, the previous label's row
    # The stretches whose calls are the draft's, in order.
    start: Ints
    end: Ints

    def join_steps(self, ranges: Ranges, chosen: Bools) -> tuple[Ranges, Bools]:
        """Each step begins with its drafts, and drafts that were cut off are an open step."""
        unfinished = at(chosen, self.unfinished_after, False)
        joined = replace(ranges, start=self.step_start, closed=ranges.closed * ~unfinished)
        if (self.is_part & (ranges.closed == 1)).any():
            # An earlier release recorded each pass as a step, with a number and a period.
            unknown = constant(UNKNOWN, len(ranges))
            joined = replace(joined, index=unknown, period=unknown, follows_on=unknown)
        return joined, (chosen & ~self.is_part) | unfinished

    def mark(self, calls: Calls) -> Calls:
        inside = _holder(self.start, self.end, calls.start) != UNKNOWN
        return replace(calls, draft=(inside | (calls.draft == 1)).astype(np.int8))

    def note_in(self, markers: Markers) -> Markers:
        first, beyond = (np.searchsorted(self.start, edge) for edge in (markers.start, markers.end))
        return replace(markers, drafted=np.where(beyond > first, 1, markers.drafted))


def find_drafts(process: Process) -> Drafts | None:
    ranges = process.ranges
    names = {i: process.names[i] for i in np.unique(ranges.name).tolist() if i >= 0}
    if not any(draft_range(name) or name.startswith(_VERIFY) for name in names.values()):
        return None
    meanings = {i: (name, any_label(name), draft_range(name)) for i, name in names.items()}
    meanings = {i: m for i, m in meanings.items() if m[1].owns_until_next or m[2]}
    # Any program may name a range "draft".
    if not any(label.owns_until_next for _, label, _ in meanings.values()):
        return None

    end = np.where(ranges.closed == 1, ranges.end, ranges.start + 1)
    in_order = np.lexsort((-end, ranges.start))
    rows = in_order[np.isin(ranges.name[in_order], list(meanings))]
    batch_ids = [i for i, name in names.items() if name.startswith(_BATCH)]
    batches = in_order[np.isin(ranges.name[in_order], batch_ids)]
    batch = _holder(ranges.start[batches], end[batches], ranges.start[rows])
    table = np.stack((rows, ranges.start[rows], end[rows], batch, ranges.name[rows]), axis=1)
    passes = [_Pass._make((*row[:-1], *meanings[row[-1]])) for row in table.tolist()]
    passes = _with_old_drafts(list(_one_target_a_batch(_outside_drafts(passes))))

    is_part = np.zeros(len(ranges), bool)
    is_part[rows] = True
    is_part[[one.row for one in passes if not one.draft]] = False
    step_start, unfinished_after = ranges.start.copy(), np.full(len(ranges), UNKNOWN)
    stretches: list[tuple[int, int]] = []
    capture_ends = [*process.resumed_at, LATEST]
    for number, grouped in groupby(passes, lambda one: bisect_right(process.resumed_at, one.start)):
        capture = list(grouped)
        for before, first, after in _first_drafts(capture):
            if after:
                step_start[after.row] = first.start
            elif before:
                unfinished_after[first.row] = before.row
        stretches += _stretches(capture, capture_ends[number])
    if not stretches:
        return None
    return Drafts(is_part, step_start, unfinished_after, *np.array(stretches, np.int64).T)


def _holder(start: Ints, end: Ints, times: Ints) -> Ints:
    last_begun = np.searchsorted(start, times, side="right") - 1
    return np.where(times < at(end, last_begun, EARLIEST), last_begun, UNKNOWN)


def _outside_drafts(passes: list[_Pass]) -> Iterator[_Pass]:
    draft_ends = EARLIEST
    for one in passes:
        if one.start >= draft_ends:
            draft_ends = one.end if one.draft else draft_ends
            yield one


def _one_target_a_batch(passes: Iterable[_Pass]) -> Iterator[_Pass]:
    """Some drafts have a target's label, as UNO's do. A verification comes after its drafts."""
    for batch, grouped in groupby(passes, lambda one: one.batch):
        some = list(grouped)
        targets = [one for one in some if not one.draft]
        if batch != UNKNOWN and len(targets) > 1:
            target = targets[-1 if targets[-1].name.startswith(_VERIFY) else 0]
            some = [one if one.draft or one is target else one.as_draft(True) for one in some]
        yield from some


def _with_old_drafts(passes: list[_Pass]) -> list[_Pass]:
    """Where no stage or batch encloses them, the draft's passes are known by their place."""
    if any(one.batch != UNKNOWN or (one.draft and not one.draft.is_label) for one in passes):
        return passes
    is_old = before_verify = False
    for index, one in reversed(list(enumerate(passes))):
        if before_verify and one.name.startswith("step[DECODE"):
            passes[index] = one.as_draft(may_lead=True)
        else:
            before_verify = one.name.startswith(_OLD_VERIFY)
            is_old |= before_verify
    if is_old and any(one.draft for one in passes):
        # The draft model prefills the same batch just after the target.
        for index, one in enumerate(passes[1:], 1):
            target = passes[index - 1]
            if one.label.kind == StepKind.PREFILL and one.name == target.name and not target.draft:
                passes[index] = one.as_draft(may_lead=False)
    return passes


def _first_drafts(passes: list[_Pass]) -> Iterator[tuple[_Pass | None, _Pass, _Pass | None]]:
    """Each draft that begins a step, between the target's passes before and after it."""
    before: _Pass | None = None
    between: list[_Pass] = []
    for after in (*passes, None):
        if after and after.draft:
            between.append(after)
            continue
        first = None
        while between and _leads(between[-1], before, after):
            first = between.pop()
        if first:
            yield before, first, after
        before, between = after, []


def _leads(one: _Pass, before: _Pass | None, after: _Pass | None) -> bool:
    if one.batch != UNKNOWN:
        return not (before and before.batch == one.batch) and (
            not after or after.batch == one.batch
        )
    if not (one.draft and one.draft.may_lead):
        return False
    if after is None:
        return True
    if after.label.kind not in (StepKind.DECODE, StepKind.DUMMY):
        return False
    # A pass that extends the draft's cache may have the same name as one that drafts.
    return not (before and before.label.requests == one.label.requests != after.label.requests)


def _stretches(passes: list[_Pass], capture_ends: int) -> list[tuple[int, int]]:
    next_starts = [one.start for one in passes[1:]] + [capture_ends]
    return [
        (one.start, next_start if one.draft.is_label else one.end)
        for one, next_start in zip(passes, next_starts, strict=True)
        if one.draft
    ]
