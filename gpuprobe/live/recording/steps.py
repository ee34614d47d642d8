"""What the latest steps that had work say of one process."""

from collections.abc import Callable

import numpy as np

from gpuprobe.live.recording.snapshot import RecentDecode
from gpuprobe.model.recording_format import Records
from gpuprobe.model.step_fields import REPLAYED_PATHS, StepKind, StepPath
from gpuprobe.readers.recording.sealed import records
from gpuprobe.util.columns import Bools, Ints

RECENT_NS = 10_000_000_000
LATEST_DECODE_STEPS = 100
_MOST_STEPS = 4096


def had_work(steps: Records) -> Bools:
    """By its kind, or if that is not known, by its launches."""
    is_of_work = np.isin(steps["kind"], (StepKind.DECODE, StepKind.PREFILL, StepKind.MIXED))
    return is_of_work | ((steps["kind"] == StepKind.UNKNOWN) & (steps["path"] != StepPath.EMPTY))


def is_decoding(kind: Ints) -> Bools:
    """Timing windows, too, take a step of unknown kind for a decode step."""
    return np.isin(kind, (StepKind.DECODE, StepKind.UNKNOWN))


class RecentSteps:
    def __init__(self) -> None:
        self._steps = records.join([])
        self._settled_until = 0
        self._has_all = True

    def update(self, read: Callable[[range], Records], last_working_step: int) -> None:
        end = last_working_step + 1
        if not (wanted := range(max(self._settled_until, end - _MOST_STEPS), end)):
            return
        spans = read(wanted)
        new = records.take(spans, records.finished_steps(spans))
        # Only a stretch with no step missing gives a rate.
        if len(new) < end - self._settled_until and len(new):
            self._steps, self._has_all = self._steps[:0], False
        both = records.join([records.take(new, had_work(new)), self._steps])
        self._steps = records.first_of_each(both, "number")[-_MOST_STEPS:]
        self._has_all &= len(self._steps) < _MOST_STEPS
        self._settled_until = end - int(len(new) > 0 and new["period"][-1] < 0)

    @property
    def last_end(self) -> int | None:
        return int(self._steps["end"][-1]) if len(self._steps) else None

    def per_second(self, now: int) -> float:
        """Of the last ten seconds, or of as much of them as the kept steps cover."""
        ends, now = self._steps["end"], max(now, self.last_end or 0)
        since = now - RECENT_NS
        if len(ends) and not self._has_all:
            since = max(since, int(self._steps["start"][0]))
        return int((ends > since).sum()) * 1e9 / max(now - since, 1)

    @property
    def _decoding(self) -> Ints:
        steps = self._steps
        return np.flatnonzero(is_decoding(steps["kind"]) & (steps["path"] != StepPath.EMPTY))

    def replayed_share(self) -> float | None:
        paths = self._steps["path"][self._decoding[-LATEST_DECODE_STEPS:]]
        paths = paths[paths != StepPath.UNKNOWN]
        return float(np.isin(paths, REPLAYED_PATHS).mean()) if len(paths) else None

    def decode(self, now: int) -> RecentDecode | None:
        rows = self._decoding
        recent = int((self._steps["end"][rows] > now - RECENT_NS).sum())
        if not len(rows := rows[-max(recent, LATEST_DECODE_STEPS) :]):
            return None
        requests = self._steps["requests"][rows]
        requests = requests[requests >= 0]
        p50, p99 = np.percentile(records.durations(self._steps)[rows], (50, 99)).tolist()
        batch = float(np.median(requests)) if len(requests) else None
        return RecentDecode(
            len(rows), batch, p50, p99 if len(rows) >= LATEST_DECODE_STEPS else None
        )
