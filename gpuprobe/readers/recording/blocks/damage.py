"""The part of a recording that can be believed. A step that lost launches would look eager."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.model.recording_format import Records
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.readers.recording.blocks import layout
from gpuprobe.readers.recording.blocks.file import RecordingFile
from gpuprobe.util.columns import LATEST, UNKNOWN, Bools, Ints, previous


@dataclass(frozen=True)
class Tables:
    steps: Records
    counts: Records
    draft_counts: Records
    calls: Records
    operations: Records
    graphs: Records
    damaged: bool


def read_intact(file: RecordingFile) -> Tables:
    # In this order, so that in a live file all that a finished step refers to is read after it.
    names = ("step", "counts", "draft_counts", "call", "operation", "graph")
    steps, counts, drafts, calls, operations, graphs = map(file.records, names)
    found = Tables(steps, counts, drafts, calls, operations, graphs, file.damaged)
    return _intact_part(found, "call" in file.cut_short, file.header())


def _intact_part(found: Tables, calls_lost: bool, header: np.void) -> Tables:
    steps, counts, drafts, calls, operations, graphs = _tables(found)
    counts, drafts = (_until(table, _sound_counts(table)) for table in (counts, drafts))
    sound_calls = _sound_span(calls) & (calls["kind"] <= max(CallKind))
    calls_lost |= not sound_calls.all()
    calls = _until(calls, sound_calls)
    sound = _sound_span(operations) & (operations["kind"] <= OperationKind.MEMORY)
    operations = operations if sound.all() else operations[sound]
    graphs = graphs[_sound_contents(graphs["contents"])]

    has_counts = _is_among(steps["start"], counts["start"])
    has_counts &= (steps["drafted"] == 0) | _is_among(steps["start"], drafts["start"])
    if calls_lost:
        all_calls_in = steps["end"] <= calls["start"].max(initial=0)
        has_counts &= all_calls_in | (steps["traced"] == layout.TRACED_NO)
    # A step that is open, or came after counting stopped, claims no counts.
    uncounted = (steps["end"] == 0) | (steps["end"] > (header["watched_until"] or LATEST))
    steps = _until(steps, _sound_steps(steps) & (has_counts | uncounted))

    kept = [steps, counts, drafts, calls, operations, graphs]
    dropped = any(len(part) < len(whole) for part, whole in zip(kept, _tables(found), strict=True))
    return Tables(steps, counts, drafts, calls, operations, graphs, found.damaged or dropped)


def _tables(of: Tables) -> tuple[Records, ...]:
    return of.steps, of.counts, of.draft_counts, of.calls, of.operations, of.graphs


def _is_among(times: Ints, ascending: Ints) -> Bools:
    found: Bools = np.append(ascending, UNKNOWN)[np.searchsorted(ascending, times)] == times
    return found


def _until(records: Records, sound: Bools) -> Records:
    return records if sound.all() else records[: sound.argmin()]


def _sound_span(records: Records) -> Bools:
    return (records["start"] > 0) & (records["start"] <= records["end"]) & (records["end"] < LATEST)


def _sound_steps(steps: Records) -> Bools:
    still_open = (steps["end"] == 0) & (steps["start"] > 0) & (steps["start"] < LATEST)
    return (
        (steps["number"] == np.arange(len(steps)))
        & (_sound_span(steps) | still_open)
        & (steps["start"] > previous(np.maximum(steps["start"], steps["end"]), 0))
        & (steps["kind"] <= max(StepKind))
        & (steps["declared_path"] <= StepPath.EAGER)
        & (steps["traced"] <= layout.TRACED_YES)
    )


def _sound_contents(contents: Records) -> Bools:
    return (contents["allreduce_bytes"] >= 0) & (contents["allreduce_bytes"] < LATEST)


def _sound_counts(counts: Records) -> Bools:
    return (
        (counts["start"] > previous(counts["start"], 0))
        & (counts["start"] < LATEST)
        & _sound_contents(counts["loose"])
        & _sound_contents(counts["replayed"])
    )
