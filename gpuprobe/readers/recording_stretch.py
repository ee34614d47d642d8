"""Cuts a growing recording into stretches of whole steps, each of which reads as a Process."""

from dataclasses import replace

import numpy as np

from gpuprobe.columns import LATEST, UNKNOWN, Bools, at, distinct, find
from gpuprobe.readers.recording import process_of
from gpuprobe.readers.recording_calls import correlation_keys
from gpuprobe.readers.recording_damage import Tables, intact_part
from gpuprobe.readers.recording_file import Records, first_of
from gpuprobe.readers.recording_tail import RecordingTail, TextTail
from gpuprobe.trace import Process

# In the order of reading, so that all that a finished step refers to is read after it.
MOST_RECORDS = {
    "step": 1 << 14,
    "operation": 1 << 18,
    "counts": 1 << 15,
    "draft_counts": 1 << 14,
    "call": 1 << 16,
}


def _through_last(flags: Bools) -> int:
    return len(flags) - first_of(flags[::-1])


class Stretch:
    """What follows the `cursors`, a slot for each kind of record. `scale` makes it longer."""

    def __init__(self, tail: RecordingTail, cursors: dict[str, int], scale: int) -> None:
        self._parts = parts = {
            name: tail.read(name, cursors[name], most * scale)
            for name, most in MOST_RECORDS.items()
        }
        steps, operations, counts, drafts, calls = (part.records for part in parts.values())
        # A step that began during the reading owns some of what was read.
        following = tail.read("step", parts["step"].slot_after(len(steps)), 1).records
        self.header = tail.header()
        self.has_sequel = any(part.more for part in parts.values())

        counted_until = min(self._read_until("counts"), self._read_until("draft_counts"))
        checked = steps[: _through_last(steps["start"] < counted_until)]
        graphs, graphs_damaged = _graphs_replayed(tail, calls)
        damaged = graphs_damaged or any(part.damaged for part in parts.values())
        found = Tables(checked, counts, drafts, calls, operations, graphs, damaged)
        self.tables = intact_part(found, parts["call"].cut_short, self.header, cursors["step"])
        self._call_of = find(correlation_keys(self.tables.calls), correlation_keys(operations))

        sound = self.tables.steps
        whole_until = min(counted_until, self._read_until("call"), self._operations_until())
        #: The steps that have ended, and whose records were all read.
        self.steps = sound[: first_of((sound["end"] == 0) | (sound["end"] > whole_until))]
        later = np.concatenate((steps["start"][len(self.steps) :][:1], following["start"]))
        steps_are_lost = len(sound) < len(checked) or parts["step"].cut_short
        until = 0 if steps_are_lost else int(later.min(initial=whole_until))
        self._until = max(until, int(self.steps["end"].max(initial=0)))

    def _read_until(self, name: str) -> int:
        part = self._parts[name]
        # Threads write their calls as they end, and not quite in the order of their starts.
        last = part.records["start"][-64 if name == "call" else -1 :]
        return int(last.min(initial=LATEST)) if part.more else LATEST

    def _operations_until(self) -> int:
        """They arrive roughly in order, so the last quarter's calls may have more to come."""
        if not self._parts["operation"].more:
            return LATEST
        last = slice(3 * len(self._call_of) // 4, None)
        ran_at = self._parts["operation"].records["start"][last]
        called_at = at(self.tables.calls["start"], self._call_of[last], LATEST)
        return int(np.minimum(called_at, ran_at).min(initial=LATEST))

    def process(self, texts: TextTail) -> Process:
        """Of `steps` and then, as if open, the next: an engine's label owns all until then."""
        tables, end = self.tables, self._until
        steps = tables.steps[: _through_last(tables.steps["start"] <= end)].copy()
        steps["end"][len(self.steps) :] = 0
        calls = _through_last(tables.calls["start"] < end)
        launched = (self._call_of != UNKNOWN) & (self._call_of < calls)
        tables = replace(
            tables,
            steps=steps,
            counts=tables.counts[: first_of(tables.counts["start"] >= end)],
            calls=tables.calls[:calls],
            operations=tables.operations[: _through_last(launched)],
        )
        ids = np.concatenate((steps["range_name"], tables.operations["name"]), dtype=np.int64)
        texts.catch_up()
        return process_of(tables, self.header, texts.names(distinct(ids)))

    def finished_with(self, steps: int) -> dict[str, int]:
        """How many records of each kind are no longer needed, once so many steps are not."""
        tables = self.tables
        until = int(self.steps["start"][steps]) if steps < len(self.steps) else self._until
        done = {
            "step": steps,
            # The last is still being counted into.
            "counts": first_of(tables.counts["start"][:-1] >= until),
            "draft_counts": first_of(tables.draft_counts["start"] >= until),
            "call": first_of(tables.calls["start"] >= until),
        }
        is_old = self._parts["operation"].records["start"] < until
        done["operation"] = min(
            first_of(self._call_of >= done["call"]),
            _through_last(is_old | (self._call_of != UNKNOWN)),
        )
        return {name: min(count, self._parts[name].firm) for name, count in done.items()}

    def cursors_after(self, done: dict[str, int]) -> dict[str, int]:
        return {name: self._parts[name].slot_after(count) for name, count in done.items()}


def _graphs_replayed(tail: RecordingTail, calls: Records) -> tuple[Records, bool]:
    """Also whether they are damaged. Graphs are written in the order of their ids, from 1."""
    ids = calls["graph"][calls["graph"] != 0]
    lowest, highest = (int(ids.min()), int(ids.max())) if len(ids) else (1, 0)
    part = tail.read("graph", lowest - 1, highest - lowest + 1)
    return part.records, part.damaged
