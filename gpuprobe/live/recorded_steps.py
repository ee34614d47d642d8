"""Adds up one process's steps, a stretch at a time, by the analysis that `steps` uses."""

from collections import deque
from statistics import median

import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.columns import LATEST, UNKNOWN, Bools, Ints, any_by, max_by
from gpuprobe.readers.recording_file import first_of
from gpuprobe.vocabulary import StepKind, StepPath

RATE_SECONDS = 10
LATEST_DECODE_STEPS = 100
# Timing windows take a step of unknown kind for a decode step too.
_DECODING = (StepKind.DECODE, StepKind.UNKNOWN)
_REPLAYED = (StepPath.FULL, StepPath.PIECEWISE, StepPath.GRAPH)
# GPU records are flushed ten times a second. Any that take this long are given up.
PATIENCE_NS = 5_000_000_000
# The last of an engine's labels goes on gaining launches, since the sampler runs after it closes.
_SAMPLER_NS = 1_000_000_000


class StepTally:
    def __init__(self) -> None:
        self._paths = np.zeros((len(StepKind), len(StepPath)), np.int64)
        self._declared = np.zeros_like(self._paths)
        self._counted_until = 0  # the start of the last step that was counted
        self._last_launches = np.zeros(2, np.int64)  # and its graph and kernel launches
        self._recent_ends = np.zeros(0, np.int64)
        self._decode_paths: deque[int] = deque(maxlen=LATEST_DECODE_STEPS)
        self._window = UNKNOWN
        self._allreduce_ns: dict[int, int] = {}  # of that window's steps, by their end
        self.graph_launches = self.kernel_launches = 0
        self.last_step_ns: int | None = None
        self.last_requests: int | None = None

    def add(self, rank: Rank, ended: Ints, complete_until: int, now: int) -> int:
        """Returns the start of the first step that may yet change, and has to be given again.

        `ended` is when each row's step closed. No GPU record is awaited before `complete_until`.
        """
        work, start = rank.work, rank.markers.start[rank.places]
        lacks_records = any_by(work.step_of_call, len(rank.markers), work.lost)[rank.places]
        waits = lacks_records & (ended > complete_until)
        grows = rank.markers.end[rank.places] == LATEST
        # GPU records change a path only by giving the size of a graph that hides its kernels.
        unsure = waits & (rank.steps["path"] == StepPath.GRAPH) & (ended > now - PATIENCE_NS)
        unsure |= grows & (ended > now - _SAMPLER_NS)
        first = int(np.searchsorted(start, self._counted_until, side="right"))
        if first and start[first - 1] == self._counted_until:
            self._count_launches(rank, slice(first - 1, first), self._last_launches)
        if new := first_of(unsure[first:]):
            rows = slice(first, first + new)
            self._count_launches(rank, rows, counted=0)
            self._count_steps(rank, rows, ended[rows])
            self._counted_until = int(start[rows][-1])
        self._time_allreduces(rank, ended)
        return int(start.min(initial=LATEST, where=waits | grows))

    def _count_launches(self, rank: Rank, rows: slice, counted: Ints | int) -> None:
        found = np.stack([rank.steps[f"{kind}_launches"][rows] for kind in ("graph", "kernel")])
        more = (found.clip(min=0).sum(axis=1) - counted).clip(min=0)
        self.graph_launches += int(more[0])
        self.kernel_launches += int(more[1])
        self._last_launches = np.maximum(found[:, -1], counted)

    def _count_steps(self, rank: Rank, new: slice, end: Ints) -> None:
        kind, path, declared = (rank.steps[n][new] for n in ("kind", "path", "declared_path"))
        for table, paths in (self._paths, path), (self._declared, declared):
            cells = np.bincount(kind * len(StepPath) + paths, minlength=table.size)
            table += cells.reshape(table.shape)

        had_work = (rank.not_empty | rank.silent)[new] & (kind != StepKind.DUMMY)
        requests = int(rank.steps["requests"][new][-1]) if had_work[-1] else 0
        self.last_requests = None if requests == UNKNOWN else requests
        if had_work.any():
            self.last_step_ns = int(end[had_work][-1])
            ends = np.concatenate((self._recent_ends, end[had_work]))
            self._recent_ends = ends[ends > self.last_step_ns - RATE_SECONDS * 10**9]
        decoding = _is_decoding(kind) & rank.not_empty[new]
        self._decode_paths.extend(path[decoding][-LATEST_DECODE_STEPS:].tolist())

    def _time_allreduces(self, rank: Rank, ended: Ints) -> None:
        times, work = rank.steps["allreduce_ns"], rank.work
        timed = np.flatnonzero((times != UNKNOWN) & _is_decoding(rank.steps["kind"]))
        if not len(timed):
            return
        keys = max_by(work.step_of_call, len(rank.markers), work.calls.correlation, UNKNOWN)
        windows = keys[rank.places[timed]] >> 32
        timed = timed[windows == windows[-1]][-LATEST_DECODE_STEPS:]
        found = dict(zip(ended[timed].tolist(), times[timed].tolist(), strict=True))
        if windows[-1] == self._window:
            found = self._allreduce_ns | found
        self._window = int(windows[-1])
        self._allreduce_ns = dict(sorted(found.items())[-LATEST_DECODE_STEPS:])

    def steps(self) -> dict[str, dict[str, int]]:
        return _named(self._paths, first_path=StepPath.UNKNOWN)

    def declared_steps(self) -> dict[str, dict[str, int]]:
        return _named(self._declared, first_path=StepPath.FULL)

    def steps_per_second(self, now: int) -> float:
        return int((self._recent_ends > now - RATE_SECONDS * 10**9).sum()) / RATE_SECONDS

    def replayed_share(self) -> float | None:
        known = [path in _REPLAYED for path in self._decode_paths if path != StepPath.UNKNOWN]
        return sum(known) / len(known) if known else None

    def allreduce_ns_per_step(self) -> float | None:
        return float(median(self._allreduce_ns.values())) if self._allreduce_ns else None

    def allreduce_timed_ns(self) -> int | None:
        return max(self._allreduce_ns, default=None)


def _is_decoding(kind: Ints) -> Bools:
    return np.isin(kind, _DECODING)


def _named(table: Ints, first_path: StepPath) -> dict[str, dict[str, int]]:
    named: dict[str, dict[str, int]] = {}
    for kind, path in np.argwhere(table).tolist():
        if path >= first_path:
            paths = named.setdefault(StepKind(kind).label, {})
            paths[StepPath(path).label] = int(table[kind, path])
    return named
