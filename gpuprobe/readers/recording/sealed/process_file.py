"""One process's file at one moment: all that lasts its whole life, and its latest spans."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuprobe.model import recording_format as layout
from gpuprobe.model.recording_format import FrameType, Records
from gpuprobe.model.step_fields import StepKind
from gpuprobe.readers.common.facts import merge_facts
from gpuprobe.readers.recording.sealed import records
from gpuprobe.readers.recording.sealed.frames import find_frames
from gpuprobe.util.columns import Bools
from gpuprobe.util.errors import DamagedFileError

# What is overwritten while it is read fails its checksum, and will not do so again and again.
_ATTEMPTS = 4


def intact_headers(head: bytes) -> Records:
    """Of its two copies."""
    size = layout.HEADER.itemsize
    head = head[: layout.RING_OFFSET].ljust(layout.RING_OFFSET, b"\0")
    copies = np.frombuffer(head[:size] + head[layout.HEADER_COPY_BYTES :][:size], layout.HEADER)
    return copies[records.has_its_checksum(copies)]


def read_bytes(path: Path, most: int = -1) -> bytes:
    # Without waiting, should it be a pipe.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(most) or b""


class ProcessFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        for _ in range(_ATTEMPTS):
            # The writer puts a slice on disk before it reuses its slots, so none is missed.
            data = read_bytes(path)
            headers = intact_headers(data)
            slots = _slots(data, int(headers["ring_slots"].max(initial=0)))
            is_sound = records.has_its_checksum(slots)
            is_spoiled = ~is_sound & records.words(slots).any(axis=1)
            if len(headers) == 2 and not is_spoiled.any():
                break
        if not len(headers):
            raise DamagedFileError(path, "the recording is damaged")
        self.header: np.void = headers[0]
        header = self.header
        life = np.frombuffer(
            data[: layout.HEADER_COPY_BYTES].ljust(layout.HEADER_COPY_BYTES, b"\0"),
            layout.LIFE,
            offset=layout.HEADER_COPY_BYTES - layout.LIFE.itemsize,
        )
        self.life: np.void | None = life[0] if records.has_its_checksum(life)[0] else None
        ring_end = layout.RING_OFFSET + int(header["ring_slots"]) * layout.SPAN.itemsize
        frames, damaged_frames = find_frames(data[ring_end:])
        self._notes, self.slices, self.excerpts = (
            [frame for frame in frames if frame.type == kind]
            for kind in (FrameType.NOTES, FrameType.SLICE, FrameType.SPANS)
        )
        sealed = self.slices[-1].content.table("head")[0] if self.slices else None
        #: Spans with a lower serial are counted in a slice.
        self.sealed_until = 0 if sealed is None else int(sealed["end_serial"])
        #: The latest spans, sealed or not, in order. The last may be open.
        self.ring = _settled(self._without_later_writes(slots, is_sound, is_spoiled))
        latest = self.ring[-1:]
        self.spans = max(self.sealed_until, int(latest["serial"].max(initial=-1)) + 1)
        begun = (self.ring["number"] + self.ring["is_step"]).max(initial=0)
        finished = (self.ring["number"] + records.finished_steps(self.ring)).max(initial=0)
        sealed_steps = 0 if sealed is None else sealed["end_step"]
        self.steps_begun, self.steps = (int(max(n, sealed_steps)) for n in (begun, finished))

        documents, self.problems = self.texts("facts"), list(self.texts("problems").values())
        self.facts, facts_are_whole = merge_facts(documents.values())
        lacks_notes = len(documents) + len(self.problems) < header["notes"] or not facts_are_whole
        spoiled, last_start = slots[is_spoiled], latest["start"].max(initial=0)
        lacks_last = (np.minimum(spoiled["start"], spoiled["end"]) > last_start).any()
        #: Its latest steps, or what it said of itself, are lost.
        self.ends_early = bool(lacks_notes or lacks_last or header["spans"] > self.spans)
        self.is_damaged = bool(
            damaged_frames or len(spoiled) or len(headers) < 2 or len(data) < ring_end
        ) or (self.ends_early and not header["stop"])

    def _without_later_writes(self, slots: Records, sound: Bools, spoiled: Bools) -> Records:
        """A live ring is not read all at once, so its newest spans may come with gaps."""
        spans = records.first_of_each(records.take(slots, sound), "serial")
        serial, known = spans["serial"], max(int(self.header["spans"]), self.sealed_until)
        before = np.maximum(np.append(-1, serial[:-1]), known - 1)
        is_explained = spoiled[(serial - 1) % max(len(slots), 1)]
        follows_gap = (serial > before + 1) & ~is_explained
        was_open = np.append(False, spans["end"][:-1] == 0) & (serial >= known)
        spans = spans[: np.append(follows_gap | was_open, True).argmax()]
        # An open span in an older slot was never written again, so nothing is known of it.
        is_last = spans["serial"] + 1 >= max(known, int(spans["serial"].max(initial=0)) + 1)
        return records.take(
            spans, (spans["end"] != 0) | (is_last & (serial[: len(spans)] >= self.sealed_until))
        )

    def texts(self, name: str) -> dict[int, str]:
        found = {n: text for frame in self._notes for n, text in frame.content.texts(name).items()}
        return dict(sorted(found.items()))

    def _table(self, name: str, dtype: np.dtype[np.void], key: str) -> Records:
        """A later record replaces an earlier one with its key."""
        parts = (frame.content.table(name) for frame in reversed(self._notes))
        return records.first_of_each(records.join(filter(len, parts), dtype), key)

    @cached_property
    def names(self) -> dict[int, str]:
        """Of reasons, and of the ring's ranges."""
        return self.texts("names")

    @cached_property
    def graphs(self) -> Records:
        return self._table("graphs", layout.GRAPH, "id")

    @cached_property
    def captures(self) -> Records:
        parts = (frame.content.table("captures") for frame in self._notes)
        rows = np.unique(records.words(records.join(filter(len, parts), layout.CAPTURE)), axis=0)
        return records.from_words(rows, layout.CAPTURE)

    @cached_property
    def wall_clock(self) -> list[tuple[int, int]]:
        return [(0, 0), *self._table("clock_steps", layout.CLOCK_STEP, "time").tolist()]

    @cached_property
    def unsealed(self) -> Records:
        return self.ring[np.searchsorted(self.ring["serial"], self.sealed_until) :]


def _slots(data: bytes, count: int) -> Records:
    whole = min(count, max(len(data) - layout.RING_OFFSET, 0) // layout.SPAN.itemsize)
    return np.frombuffer(data, layout.SPAN, whole, layout.RING_OFFSET * bool(whole))


def _settled(spans: Records) -> Records:
    """As `settle` in csrc/tally.cpp."""
    rows = np.flatnonzero(spans["is_step"])
    follows = np.diff(spans["number"][rows]) == 1
    own, following = rows[:-1][follows], rows[1:][follows]
    waiting = spans["request_waiting"][following]
    assumed = ~np.isin(spans["kind"][following], (StepKind.PREFILL, StepKind.EMPTY))
    spans["period"][own] = spans["start"][following] - spans["start"][own]
    spans["follows_on"][own] = np.where(waiting < 0, assumed, waiting == 1)
    return spans
