"""A rank's pauses since it began to serve, and how long each kept a request waiting."""

from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import CallKind, Pause
from gpuprobe.util.columns import LATEST, UNKNOWN, any_by, at, find


class Stall(NamedTuple):
    pause: Pause
    step: int  # the index of the last one to have begun
    inside: bool  # that step, rather than after it
    idle: bool  # no request is known to have waited
    stalled_ns: int


def find_stalls(rank: Rank, ready_ns: int | None) -> list[Stall]:
    pauses = rank.process.pauses
    if not any(pause.kind == "capture" for pause in pauses):
        pauses = pauses + _captures_in_calls(rank)
    if not pauses or not len(rank.places):
        return []
    markers = rank.markers
    since = {
        False: _first_request_ns(rank),
        True: _captures_are_late_from(rank),
    }
    pauses = [p for p in pauses if p.start_ns >= max(since[p.kind == "capture"], ready_ns or 0)]
    assumed = ~np.isin(markers.kind, (StepKind.PREFILL, StepKind.EMPTY, StepKind.DUMMY))
    waited_for = np.where(markers.request_waiting == UNKNOWN, assumed, markers.request_waiting == 1)
    has_work = ~np.isin(markers.kind, (StepKind.EMPTY, StepKind.DUMMY))

    pauses = _outermost(pauses)
    places = np.searchsorted(markers.start, [p.start_ns for p in pauses], side="right") - 1
    indexes = at(rank.steps["index"], find(rank.places, places))
    stalls = []
    for pause, place, index in zip(pauses, places.tolist(), indexes.tolist(), strict=True):
        start, end, following = pause.start_ns, pause.start_ns + pause.duration_ns, place + 1
        has_next = following < len(markers)
        if index != UNKNOWN and has_next and markers.index[following] > index + 1:
            # The next step was not read, but this one knows when that began.
            waited = markers.follows_on[place] == 1
            if start < markers.start[place] + markers.period[place]:
                inside = bool(start < markers.end[place])
                idle = not (has_work[place] if inside else waited)
                stalls.append(Stall(pause, index, inside, idle, 0 if idle else pause.duration_ns))
            continue
        # If a whole step ran meanwhile, it was on another thread and held nothing up.
        if index == UNKNOWN or (has_next and markers.end[following] < end):
            continue
        inside = bool(start < markers.end[place])
        idle = not (has_work[place] if inside else has_next and waited_for[following])
        stalls.append(Stall(pause, index, inside, idle, 0 if idle else pause.duration_ns))
    return stalls


def _first_request_ns(rank: Rank) -> int:
    real = rank.finished & ~np.isin(rank.markers.kind, (StepKind.EMPTY, StepKind.DUMMY))
    return int(rank.markers.start[real].min(initial=LATEST))


def _captures_are_late_from(rank: Rank) -> int:
    """A program may well warm up and capture in steps of its own, before it decodes."""
    markers, calls = rank.markers, rank.work.calls
    if (markers.kind != StepKind.UNKNOWN).any():
        return int(markers.start[markers.kind == StepKind.DECODE].min(initial=LATEST))
    # With no kinds to go by, start-up lasts to the end of the first step that replays a graph.
    replays = any_by(rank.work.step_of_call, len(markers), calls.kind == CallKind.GRAPH)
    return int(markers.end[replays & rank.finished].min(initial=LATEST))


def _captures_in_calls(rank: Rank) -> list[Pause]:
    """One for each step or gap, from its first captured launch to its last."""
    calls = rank.work.calls
    rows = np.flatnonzero(calls.kind == CallKind.CAPTURED)
    rows = rows[np.argsort(calls.start[rows], kind="stable")]
    start, end = calls.start[rows], calls.end[rows]
    in_gap = rank.work.step_of_call[rows] == UNKNOWN
    stretch = 2 * np.searchsorted(rank.markers.start, start, side="right") + in_gap
    first = np.unique(stretch, return_index=True)[1]
    spans = zip(start[first].tolist(), np.maximum.reduceat(end, first).tolist(), strict=True)
    return [Pause("capture", begins, ends - begins) for begins, ends in spans]


def _outermost(pauses: list[Pause]) -> list[Pause]:
    """A collection during a compilation is part of it."""
    kept: list[Pause] = []
    for pause in sorted(pauses, key=lambda pause: (pause.start_ns, -pause.duration_ns)):
        if not kept or pause.start_ns >= kept[-1].start_ns + kept[-1].duration_ns:
            kept.append(pause)
    return kept
