"""Where a decode step's time went, in one process's latest timing window that holds any."""

import contextlib
import time
from dataclasses import replace
from itertools import groupby, islice

import numpy as np

from gpuprobe.analysis.steps import Rank, analyse
from gpuprobe.analysis.summary.headlines import headlines_of
from gpuprobe.analysis.summary.selection import KindSteps
from gpuprobe.live.recording.snapshot import Breakdown
from gpuprobe.live.recording.steps import LATEST_DECODE_STEPS, is_decoding
from gpuprobe.model.selection import Choice
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import Process, Trace
from gpuprobe.readers.common.facts import Facts
from gpuprobe.readers.recording.sealed import records
from gpuprobe.readers.recording.sealed.kept_steps import KeptSteps
from gpuprobe.readers.recording.sealed.reader import Reader
from gpuprobe.util.columns import UNKNOWN, max_by

_MOST_WINDOWS, _FILES_OF_A_WINDOW = 4, 2
# Under `--timing full` the window never stops growing, and each of many ranks has one.
_QUICK_SECONDS, _REST_PER_WORK = 0.1, 40


class LastWindow:
    """Its times are on the process's time line."""

    def __init__(self) -> None:
        self.breakdown: Breakdown | None = None
        self.allreduce_ns: float | None = None
        self.allreduce_timed_ns: int | None = None
        self.uses_several_gpus = False
        self._last_traced = -1
        self._read: dict[int, object] = {}  # by window, how much there was of it
        self._next_read = 0.0

    def update(self, outline: Process, kept: KeptSteps, facts: Facts) -> None:
        if time.monotonic() < self._next_read:
            return
        began, ring = time.thread_time(), kept.file.ring
        is_traced = records.finished_steps(ring) & (ring["window"] != 0)
        self._last_traced = int(ring["serial"].max(initial=self._last_traced, where=is_traced))
        newest_first = groupby(reversed(kept.side.windows), lambda file: file.window)
        read, self._read = self._read, {}
        for window, group in islice(newest_first, _MOST_WINDOWS):
            files, state = list(group)[:_FILES_OF_A_WINDOW][::-1], None
            with contextlib.suppress(FileNotFoundError):
                size = (kept.side.folder / files[-1].name).stat().st_size
                state = files[-1].name, size, self._last_traced
            self._read[window] = state
            if state == read.get(window):
                break
            trace = Trace(engine=facts.engine, world_size=facts.world_size)
            Reader(outline, kept, Choice(), None).read_windows(files, trace)
            if self.take_from(trace):
                break
        if (spent := time.thread_time() - began) > _QUICK_SECONDS:
            self._next_read = time.monotonic() + _REST_PER_WORK * spent

    def take_from(self, trace: Trace) -> bool:
        """Whether it has a timed decode step."""
        self.uses_several_gpus |= len(trace.processes) > 1
        ranks = analyse(replace(trace, processes=trace.processes[:1])).ranks
        if not (ranks and (rank := _last_timed_steps(ranks[0]))):
            return False
        starts, allreduces = rank.steps["start"], rank.steps["allreduce_ns"]
        if (known := allreduces != UNKNOWN).any():
            self.allreduce_ns = float(np.median(allreduces[known]))
            self.allreduce_timed_ns = int((starts + rank.steps["wall_ns"])[known][-1])
        basis = KindSteps.of([rank], StepKind(rank.steps["kind"][-1])).basis
        wall, requests = basis.spread("wall_ns"), basis.spread("requests")
        assert wall
        self.breakdown = Breakdown(
            timed_ns=int(starts[-1] + rank.steps["wall_ns"][-1]),
            steps=basis.size,
            requests=requests.median if requests else None,
            wall_ns=wall.median,
            headlines=headlines_of(basis),
        )
        return True


def _last_timed_steps(rank: Rank) -> Rank | None:
    work, steps = rank.work, rank.steps
    if not len(timed := np.flatnonzero((steps["wall_ns"] != UNKNOWN) & is_decoding(steps["kind"]))):
        return None
    keys = max_by(work.step_of_call, len(rank.markers), work.calls.correlation, UNKNOWN)
    windows = keys[rank.places[timed]] >> 32
    rows = timed[windows == windows[-1]][-LATEST_DECODE_STEPS:]
    return rank.take(np.isin(np.arange(len(rank.places)), rows))
