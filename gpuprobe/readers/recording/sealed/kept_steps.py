"""The single steps that are still there of one process, wherever they are stored."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from gpuprobe.model.recording_format import Records
from gpuprobe.readers.recording.sealed import records
from gpuprobe.readers.recording.sealed.frames import Content, Frame
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from gpuprobe.readers.recording.sealed.side_files import SideFiles
from gpuprobe.util.columns import uncovered

_STRETCHES_AT_ONCE = 32
_FILES_CHECKED = 2


def within(spans: Records, steps: range) -> Records:
    """With the spans between those steps and on either side."""
    number = spans["number"]
    return records.take(spans, (number >= steps.start) & (number + spans["is_step"] <= steps.stop))


class KeptSteps:
    def __init__(self, file: ProcessFile, side: SideFiles) -> None:
        self.file, self.side = file, side
        #: Of all the spans that it has given.
        self.names = dict(file.names)

    def spans_of(self, content: Content) -> Records:
        self.names |= content.texts("names")
        return content.table("spans")

    def _join(self, frames: Iterable[Frame]) -> Records:
        return records.join(self.spans_of(frame.unpacked()) for frame in frames)

    @cached_property
    def first(self) -> tuple[int, int] | None:
        """The index and start of the first step after which none has been dropped."""
        ring = self.file.ring
        found = [(int(s["number"]), int(s["start"])) for s in ring[ring["is_step"] == 1][:1]]
        return min(found + [(f.first_step, f.start) for f in self.side.steps[:1]], default=None)

    def read(self, steps: range) -> Records:
        return records.join(self.parts(steps))

    def parts(self, steps: range, at_least: int = 0) -> Iterator[Records]:
        """In order, a few at a time. With `at_least`, perhaps only those that took so long."""
        # Side files may have come further than the ring by now. They mend any gap in it.
        ring = self.file.ring
        after_gap = np.flatnonzero(np.diff(ring["serial"], append=self.file.spans) > 1) + 1
        ring = ring[
            after_gap.max(
                initial=0, where=ring["serial"][after_gap - 1] + 1 < self.file.sealed_until
            ) :
        ]
        newest = int(ring["serial"][0]) if len(ring) else self.file.spans
        is_in_ring = len(ring) and ring["number"][0] < steps.start
        stretches = () if is_in_ring else self.side.stretches(steps)
        wanted = (frame for frame in stretches if frame.longest_duration >= at_least)
        while frames := list(islice(wanted, _STRETCHES_AT_ONCE)):
            spans = self._join(frames)
            yield within(spans[: np.searchsorted(spans["serial"], newest)], steps)
        yield within(ring, steps)

    def excerpts(self, frames: Iterable[Frame], steps: range) -> Records:
        return within(self._join(frame for frame in frames if frame.overlaps(steps)), steps)

    def slowest_in(self, frame: Frame) -> Records:
        return self.spans_of(frame.content)

    def first_step_from(self, time: int) -> range:
        """The first step to begin then or later is one of these, or their end.

        It is known exactly, and the range is empty, unless the steps of that time are gone.
        """
        file, slices = self.file, self.file.slices
        earliest = max((f.end_step for f in slices if f.end < time), default=0)
        latest = min((f.first_step for f in slices if f.start >= time), default=file.steps)
        for spans in self._spans_around(time):
            steps = spans[spans["is_step"] == 1]
            earliest = (
                int(steps["number"].max(initial=earliest - 1, where=steps["start"] < time)) + 1
            )
            latest = int(steps["number"].min(initial=latest, where=steps["start"] >= time))
            if earliest >= latest:
                break
        return range(min(earliest, latest), latest)

    def _spans_around(self, time: int) -> Iterator[Records]:
        yield self.file.ring
        for frame in self.side.stretches_from(time):
            yield frame.unpacked().table("spans")
            if frame.start >= time and frame.end_step > frame.first_step:
                return

    def check_latest(self) -> None:
        """For damage. To check all would cost a long run more than its summary does."""
        for file in self.side.steps[-_FILES_CHECKED:]:
            self.side.frames_in(file.name)

    def gaps(self, steps: range) -> list[range]:
        """What the stretches and the ring lack of these. It finds any damage in them."""
        numbers = self.file.ring["number"][self.file.ring["is_step"] == 1]
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        there = [(frame.first_step, frame.end_step) for frame in self.side.stretches(steps)]
        there += ((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))
        return uncovered(steps, there)
