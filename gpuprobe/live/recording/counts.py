"""Adds up one process's whole life, from its slices and the spans that no slice counts yet."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from gpuprobe.live.recording.snapshot import STEP_TIME_BOUNDS, StepTimes
from gpuprobe.live.recording.steps import had_work
from gpuprobe.model.recording_format import MEASURES, Records
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.readers.recording.sealed.frames import Frame
from gpuprobe.readers.recording.sealed.slices import LAUNCH_TOTALS, Slice
from gpuprobe.util.columns import Ints, sum_by

_LAUNCHES_IN_STEPS = ("graph_launches_in_steps", "kernel_launches_in_steps")
_BOUNDS_NS = np.array([round(float(bound) * 1e9) for bound in STEP_TIME_BOUNDS])

# By a name, or by a table's name, a kind of step and a column.
_Sums = Counter[str | tuple[str, int, int]]


class LifeCounts:
    """None of them ever falls, whatever becomes of the file."""

    def __init__(self) -> None:
        self.sums: _Sums = Counter()
        self.last_working_step = -1
        self._of_slices: dict[tuple[int, int], _Sums] = {}

    def update(self, slices: Sequence[Frame], unsealed: Records, steps_until: int) -> None:
        """Steps from the serial `steps_until` on may still change their path."""
        known, self._of_slices = self._of_slices, {}
        for frame in slices:
            key = frame.first_step, frame.checksum
            self._of_slices[key] = known[key] if key in known else self._sum(Slice.stored_in(frame))
        parts = list(self._of_slices.values())
        # How long the last step took is known only when the next begins.
        settled = int(np.flatnonzero(unsealed["is_step"]).max(initial=0))
        if settled:
            parts.append(self._sum(Slice.of(unsealed[:settled])))
        if len(rest := unsealed[settled:]):
            last = Slice.of(rest)
            parts.append(_of_head(last, LAUNCH_TOTALS))
            parts += [self._steps(last)] if rest["serial"][0] < steps_until else []
        total: _Sums = Counter()
        for part in parts:
            total.update(part)
        self.sums |= total

    def _sum(self, one: Slice) -> _Sums:
        cells, bins = one.cells, one.bins[one.bins["measure"] == MEASURES.index("duration_ns")]
        sums = _of_head(one, LAUNCH_TOTALS) + self._steps(one)
        sums += _table("time", cells["key"]["kind"], np.zeros(len(cells), int), cells["durations"])
        buckets = np.searchsorted(_BOUNDS_NS, bins["value"])
        return sums + _table("bucket", bins["kind"], buckets, bins["steps"])

    def _steps(self, one: Slice) -> _Sums:
        cells, key = one.cells, one.cells["key"]
        last = cells["last_step"].max(initial=self.last_working_step, where=had_work(key))
        self.last_working_step = int(last)
        sums = _of_head(one, _LAUNCHES_IN_STEPS)
        for name in "path", "declared_path":
            sums += _table(name, key["kind"], key[name], cells["steps"])
        return sums

    @property
    def launches(self) -> int:
        return sum(self.sums[name] for name in LAUNCH_TOTALS)

    def steps(self, field: str, first_path: StepPath) -> dict[str, dict[str, int]]:
        named: dict[str, dict[str, int]] = {}
        for kind in StepKind:
            for path in StepPath:
                if path >= first_path and (count := self.sums[field, kind, path]):
                    named.setdefault(kind.label, {})[path.label] = count
        return named

    def step_times(self) -> dict[str, StepTimes]:
        found = {}
        for kind in StepKind:
            buckets = (self.sums["bucket", kind, place] for place in range(len(_BOUNDS_NS) + 1))
            *at_most, steps = accumulate(buckets)
            if steps and kind != StepKind.EMPTY:
                bounded = dict(zip(STEP_TIME_BOUNDS, at_most, strict=True))
                found[kind.label] = StepTimes(steps, self.sums["time", kind, 0], bounded)
        return found


def _of_head(one: Slice, names: Sequence[str]) -> _Sums:
    return Counter({name: int(one.head[name]) for name in names})


def _table(name: str, kinds: Ints, columns: Ints, values: Ints) -> _Sums:
    places, rows = np.unique(kinds.astype(np.int64) << 8 | columns, return_inverse=True)
    sums = zip(places.tolist(), sum_by(rows, len(places), values).tolist(), strict=True)
    return Counter({(name, place >> 8, place & 255): value for place, value in sums})
