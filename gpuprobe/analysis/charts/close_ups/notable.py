"""The steps that a reader is likely to open, the most wanted first."""

from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np

from gpuprobe.analysis.changes.paths import paths_differ
from gpuprobe.analysis.charts.timeline import Timeline
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.report import Report
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import UNKNOWN, Bools

_MOST_TURNS = 12


class Notable(msgspec.Struct):
    role: Literal["only", "median", "slowest", "slowest_timed", "change", "linked"]
    rank: int
    index: int
    word: str = ""  # the path that a change led to, or the kind of the only one


def notable_steps(case: Case, report: Report, timeline: Timeline) -> list[Notable]:
    """One step may have several roles."""
    found = list(_of_main_kind(case, report))
    found += (
        Notable("change", change.rank, change.index, change.path_after or "")
        for change in report.changes
        if change.what == "path"
    )
    known = {step.index for step in found if step.role == "change"}
    found += (step for step in _turns(case) if step.index not in known)
    linked = [(step.rank, step.index) for step in timeline.slowest]
    for change in report.changes:
        sides = (change.breakdown.before, change.breakdown.after) if change.breakdown else ()
        linked += ((change.rank, one.index) for one in (change, *sides))
    linked += filter(None, (first_step_of(finding.evidence) for finding in report.findings))
    lanes = [lane for lane in timeline.lanes if lane.kind != "empty"]
    linked += (
        (lane.rank, index) for lane in lanes for index in (lane.first_index, lane.last_index)
    )
    return found + [Notable("linked", *step) for step in linked]


def first_step_of(evidence: dict[str, object]) -> tuple[int, int] | None:
    """The rank and index of the step that a finding names."""
    match evidence:
        case {"longest": [{"rank": int(rank), "step": int(index)}, *_]}:
            return rank, index
        case {"first_rank": int(rank), "first_step": int(index)}:
            return rank, index
    return None


def timed_steps(case: Case, most: int) -> Iterator[Notable]:
    """Up to `most` of each rank and kind, the slowest first."""
    for _, kind in sorted(case.steps_by_kind.items(), key=lambda item: item[0] != case.main_kind):
        candidates = []
        for rank, mask in kind.every.where(_is_timed).parts:
            wall, indexes = rank.steps["wall_ns"][mask], rank.steps["index"][mask]
            rows = np.argsort(-wall, kind="stable")[:most]
            candidates += [(-int(wall[row]), rank.number, int(indexes[row])) for row in rows]
        yield from (Notable("linked", number, index) for _, number, index in sorted(candidates))


def _is_timed(rank: Rank) -> Bools:
    return rank.steps["wall_ns"] != UNKNOWN


def _of_main_kind(case: Case, report: Report) -> Iterator[Notable]:
    if case.main_kind is None:
        return
    kind, summary = case.steps_by_kind[case.main_kind], report.kinds[case.main_kind]
    if max(kind.every.counts) == 1:
        index, rank = kind.every.first()
        yield Notable("only", rank, index, case.main_kind.replace("unknown", ""))
        return
    if summary.wall_ns:
        yield Notable("median", *_nearest(kind.basis, "wall_ns", summary.wall_ns.median))
    elif summary.duration_ns:
        known = kind.every.where(lambda r: r.is_single & (r.steps["duration_ns"] != UNKNOWN))
        if known.parts:
            yield Notable("median", *_nearest(known, "duration_ns", summary.duration_ns.median))
    if slowest := report.slowest_step:
        yield Notable("slowest", slowest.rank, slowest.index)
        same = kind.every.where(lambda rank: rank.steps["index"] == slowest.index)
        if kind.inner.parts and not same.where(_is_timed).parts:
            longest = max(int(wall.max()) for wall in kind.inner.column("wall_ns"))
            yield Notable("slowest_timed", *_nearest(kind.inner, "wall_ns", longest))


def _nearest(steps: Selection, column: str, ns: float) -> tuple[int, int]:
    found = []
    for rank, mask in steps.parts:
        distance = abs(rank.steps[column][mask] - ns)
        found.append((distance.min(), rank.number, rank.steps["index"][mask][distance.argmin()]))
    _, number, index = min(found)
    return number, int(index)


def _turns(case: Case) -> list[Notable]:
    """Even a change of one step's length, which `changes` leaves out. New paths come first."""
    found: dict[int, Notable] = {}
    seen = case.decode.where(lambda r: r.is_single & (r.steps["path"] != StepPath.UNKNOWN))
    for rank, mask in seen.parts:
        path, index = rank.steps["path"][mask], rank.steps["index"][mask]
        # Across steps that were not read, nothing says where the change lies.
        in_a_row = np.diff(rank.stretch[mask]) == 0
        turns = np.flatnonzero(paths_differ(path[:-1], path[1:]) & in_a_row) + 1
        firsts = turns[np.sort(np.unique(path[turns], return_index=True)[1])]
        labels = rank.words()["path"]
        for row in (*firsts, *turns[:_MOST_TURNS]):
            step = Notable("change", rank.number, int(index[row]), labels[path[row]])
            found.setdefault(step.index, step)
    return sorted(list(found.values())[:_MOST_TURNS], key=lambda step: step.index)
