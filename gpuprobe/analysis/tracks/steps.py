"""The tracks of a rank's steps, their batches and its start-up."""

from collections.abc import Iterator

import numpy as np

from gpuprobe.analysis.steps import ROW_FIELDS, Rank
from gpuprobe.analysis.tracks.track import Argument, Counter, Details, Flags, Track, Words
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Ints, max_by
from gpuprobe.util.time_of_day import iso_time


def host_steps(rank: Rank, inferred: bool) -> Iterator[Track]:
    if rank.work.calls_are_implied:
        return
    work, start, end = rank.work, rank.markers.start, rank.markers.end
    # The last label of a capture owns all that follows, and so has no end of its own.
    if (endless := np.isin(end, [LATEST, *rank.process.resumed_at])).any():
        last_call = max_by(work.step_of_call, len(start), work.calls.end, EARLIEST)
        end = np.where(endless, np.maximum(start, last_call), end)
    yield Track(
        f"{'Inferred steps' if inferred else 'Steps'} on the host",
        "The span of host time whose calls belong to each step.",
        "slices",
        np.arange(len(rank.places)),
        start[rank.places],
        end[rank.places],
        _StepDetails(rank, "host_step"),
    )


def gpu_steps(rank: Rank, inferred: bool) -> Iterator[Track]:
    rows = np.flatnonzero(rank.bounds.timed[rank.places])
    yield Track(
        f"{'Inferred steps' if inferred else 'Steps'} on the GPU",
        "Timed steps only. Each is as long as its wall_ns.",
        "slices",
        rows,
        rank.bounds.begin[rank.places[rows]],
        rank.bounds.end[rank.places[rows]],
        _StepDetails(rank, "gpu_step"),
    )


class _StepDetails:
    def __init__(self, rank: Rank, category: str) -> None:
        self._rank, self._category = rank, category

    def __call__(self, rows: Ints) -> Details:
        steps, words = self._rank.steps, self._rank.words()

        def argument(name: str) -> Argument:
            values = steps[name][rows]
            if name == "time":
                return Words(values, lambda time: None if time == UNKNOWN else iso_time(time))
            if name not in words:
                return values
            is_flag = words[name].get(1) is True
            return Flags(values) if is_flag else Words(values, words[name].get)

        codes = steps["kind"][rows].astype(np.int64) * len(StepPath) + steps["path"][rows]
        arguments = {name: argument(name) for name in ROW_FIELDS}
        return Details(Words(codes, _step_name), self._category, arguments)


def _step_name(code: int) -> str:
    kind, path = StepKind(code // len(StepPath)), StepPath(code % len(StepPath))
    how = "path not known" if path == StepPath.UNKNOWN else path.label
    return f"{'step' if kind == StepKind.UNKNOWN else kind.label} ({how})"


def batches(rank: Rank) -> Iterator[Counter]:
    for field in ("requests", "tokens"):
        known = rank.steps[field] != UNKNOWN
        yield Counter(
            f"Batch: {field}",
            "Set as each step begins on the host. It stays until the next step that gives it.",
            rank.markers.start[rank.places[known]],
            rank.steps[field][known],
        )


def phases(rank: Rank) -> Iterator[Track]:
    dated = [
        phase
        for phase in rank.process.phases
        if EARLIEST < phase.start_ns <= phase.start_ns + (phase.duration_ns or 0) < LATEST
    ]
    names = [p.name + (" (no end recorded)" if p.duration_ns is None else "") for p in dated]
    start = np.array([phase.start_ns for phase in dated], np.int64)
    yield Track(
        "Start-up",
        "The phases that the engine's hooks saw.",
        "slices",
        np.arange(len(dated)),
        start,
        start + np.array([phase.duration_ns or 0 for phase in dated], np.int64),
        lambda rows: Details(Words(rows, names.__getitem__), "phase"),
    )
