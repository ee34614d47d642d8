"""Reads the chosen steps of one outlined process."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from gpuprobe.model.recording_format import Records
from gpuprobe.model.selection import Choice
from gpuprobe.model.trace import Folded, Process, Trace
from gpuprobe.model.wall_clock import began_in_time, recent_from, unix_times
from gpuprobe.readers.common.devices import add_process
from gpuprobe.readers.common.workers import forget_numbers_of
from gpuprobe.readers.recording.sealed import folding, records, sampling
from gpuprobe.readers.recording.sealed.kept_steps import KeptSteps, within
from gpuprobe.readers.recording.sealed.outline import all_launches
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from gpuprobe.readers.recording.sealed.side_files import WindowFile, with_neighbours
from gpuprobe.readers.recording.sealed.slices import Slice
from gpuprobe.readers.recording.sealed.tables import Timed, with_tables
from gpuprobe.util.columns import LATEST, Bools, overlap
from gpuprobe.util.time_of_day import iso_time

# A step's values may rest on its neighbours, and empty steps may stand between them.
_CONTEXT_STEPS = 8


@dataclass
class Reader:
    """Of one outlined process."""

    outline: Process
    kept: KeptSteps
    choice: Choice
    end: int | None  # of the whole trace

    @property
    def file(self) -> ProcessFile:
        return self.kept.file

    @property
    def is_short(self) -> bool:
        """It is then read whole, so that totals and neighbours do not depend on the choice."""
        return self.file.spans <= sampling.MOST_SINGLE_STEPS

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        """On its time line. Where the wall clock was set back, all that may match."""
        clock, since, until = self.file.wall_clock, self.choice.since, self.choice.until
        parts = [
            (
                max(begin, (since or 0) - offset),
                min(end, LATEST if until is None else until - offset),
            )
            for (begin, offset), (end, _) in zip(clock, [*clock[1:], (LATEST, 0)], strict=True)
        ]
        parts = [(begin, end) for begin, end in parts if begin < end] or [(LATEST, LATEST)]
        last, end = self.choice.last, self.end
        recent = recent_from(self.outline, last, end) if last and end is not None else 0
        return max(parts[0][0], recent), parts[-1][1]

    @cached_property
    def _ends(self) -> tuple[range, range]:
        begin, end = self._bounds
        return (
            self.kept.first_step_from(begin) if begin else range(0),
            self.kept.first_step_from(end) if end < LATEST else range(LATEST, LATEST),
        )

    @cached_property
    def steps(self) -> range:
        """The chosen ones. Where steps are gone, a time is known only to the nearest slice."""
        by_index = overlap(
            self.choice.indexes_on(self.outline.host, self.outline.pid), range(self.file.steps)
        )
        return overlap(by_index, range(self._ends[0].start, self._ends[1].stop))

    def _are_chosen(self, spans: Records) -> Bools:
        chosen = (spans["number"] >= self.steps.start) & (spans["number"] < self.steps.stop)
        chosen &= began_in_time(self.outline, spans["start"], self.choice, self.end)
        return chosen & records.finished_steps(spans)

    def windows_of(self, steps: range) -> list[WindowFile]:
        """The files of the windows that may hold some of these."""
        windows = self.kept.side.windows
        if steps.start <= 0 and steps.stop >= self.file.steps:
            return windows
        begin, end = self._time_before(steps.start), self._time_after(steps.stop)
        first = sum(window.start < begin for window in windows)
        stop = sum(window.start <= end for window in windows)
        # The one before may still have been open.
        was_open = self.kept.read(range(steps.start, steps.start + 1))["window"]
        if first and (not len(was_open) or windows[first - 1].window in was_open):
            first -= 1
        return with_neighbours(windows, first, stop)

    def _time_before(self, step: int) -> int:
        if len(spans := self.kept.read(range(step, step + 1))):
            return int(spans["start"][0])
        return max((f.start for f in self.file.slices if f.first_step <= step), default=0)

    def _time_after(self, step: int) -> int:
        if len(spans := self.kept.read(range(step, step + 1))):
            return int(spans["start"][-1])
        return min((f.end for f in self.file.slices if f.end_step >= step), default=LATEST)

    def read(self, steps: range, trace: Trace) -> list[WindowFile]:
        """Adds the process to `trace`, with all that is kept of these steps. Gives its windows."""
        spans, timed, windows = self._read_all(steps)
        self._add(trace, spans, timed, None)
        return windows

    def _read_all(self, steps: range) -> tuple[Records, Timed, list[WindowFile]]:
        kept, around = self.kept, range(steps.start - _CONTEXT_STEPS, steps.stop + _CONTEXT_STEPS)
        windows = self.windows_of(around)
        timed = Timed.read(kept, windows)
        # Its last span shows that it is a worker, whatever was chosen.
        parts = [kept.read(around), within(timed.spans, around), self.file.ring[-1:]]
        if kept.gaps(steps):
            parts.append(kept.excerpts(self.file.excerpts, around))
            frames = (frame for frame in self.file.slices if frame.overlaps(steps))
            parts += (within(kept.slowest_in(frame), steps) for frame in frames)
        return self._in_order(parts), timed, windows

    def _in_order(self, parts: Sequence[Records]) -> Records:
        spans = records.first_of_each(records.join(parts), "serial")
        return spans[: np.searchsorted(spans["serial"], self.file.spans)]

    def read_windows(self, windows: Sequence[WindowFile], trace: Trace) -> None:
        """Adds the process with only the steps of these."""
        timed = Timed.read(self.kept, windows)
        self._add(trace, self._in_order([self.file.ring, timed.spans]), timed, None)

    def summarise(self, trace: Trace, sampled_windows: Sequence[range]) -> None:
        kept, steps = self.kept, self.steps
        is_sample = not self.is_short and (
            len(steps) > sampling.MOST_SINGLE_STEPS or not self.file.steps
        )
        if is_sample:
            windows = sampling.windows_in(self.windows_of(steps), sampled_windows)
            timed = Timed.read(kept, windows)
            parts = [*sampling.sample_steps(kept, steps), timed.spans, self.file.ring[-1:]]
            spans = self._in_order(parts)
        else:
            spans, timed, _ = self._read_all(range(self.file.steps) if self.is_short else steps)
        sums = folding.sum_up(kept, steps, spans["number"][records.finished_steps(spans)])
        parts = [spans, *sampling.sample_slowest(sums, self.outline.pauses)]
        may_lack_slowest = False
        if self.choice.slowest:
            found, may_lack_slowest = sampling.find_slowest(
                kept, sums, steps, self.choice.slowest, self.choice.step_kinds
            )
            parts.append(found)
        spans = self._in_order(parts)
        unchosen = sums.unchosen_steps + sum(len(overlap(end, steps)) for end in self._ends)
        folded = None
        if sums.slices:
            folded = Folded(
                steps=[one.steps for one in sums.slices],
                histograms=dict(folding.histograms(sums.slices)),
                is_sample=is_sample,
                widened_to=self._period_of(sums.slices) if unchosen else None,
                unchosen_steps=unchosen,
                may_lack_slowest=may_lack_slowest,
            )
        self._add(trace, spans, timed, folded, sums)

    def _period_of(self, slices: Sequence[Slice]) -> tuple[int, int]:
        times = [(int(one.head["start"]), int(one.head["end"])) for one in slices]
        first, last = unix_times(self.outline, np.array([min(times)[0], max(times)[1]])).tolist()
        return first, last

    def _add(
        self,
        trace: Trace,
        spans: Records,
        timed: Timed,
        folded: Folded | None,
        sums: folding.Sums | None = None,
    ) -> None:
        process, devices, name_ids = with_tables(self.outline, spans, self.kept.names, timed)
        assert process.recording
        if folded and sums:
            singles = records.take(spans, self._are_chosen(spans))
            folded.columns = folding.folded_columns(sums.slices, singles, name_ids)
        process.folded, process.lost_steps = folded, sums.lost_steps if sums else 0
        if sums and len(spans) < self.file.spans:
            process.all_launches = all_launches(self.file)
        if (first := self.kept.first) and first[0]:
            time = iso_time(int(unix_times(process, np.array([first[1]]))[0]))
            process.recording = msgspec.structs.replace(
                process.recording, single_steps_from_index=first[0], single_steps_from=time
            )
        if self.outline.steps_are_unnumbered:
            forget_numbers_of(process)
        self.kept.names = dict(self.file.names)
        add_process(trace, process, devices)
