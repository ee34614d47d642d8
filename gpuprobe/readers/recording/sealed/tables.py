"""Spans and timing windows, as the tables of a Process."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from gpuprobe.model import recording_format as layout
from gpuprobe.model.recording_format import FrameType, Records
from gpuprobe.model.trace import CallKind, Calls, Markers, Operations, Process, Ranges
from gpuprobe.readers.common.facts import known_context
from gpuprobe.readers.recording.calls import (
    calls_from_counts,
    correlation_keys,
    known_contents,
    operations_of,
)
from gpuprobe.readers.recording.sealed import records
from gpuprobe.readers.recording.sealed.kept_steps import KeptSteps
from gpuprobe.readers.recording.sealed.side_files import WindowFile
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at, find, sum_by

# Kernels have name ids of their own, which are put beyond those of reasons and ranges.
_KERNEL_IDS = 1 << 32


@dataclass(frozen=True)
class Timed:
    spans: Records  # in and around the windows
    calls: Records
    operations: Records
    names: dict[int, str]
    messages: Records  # of some of the operations

    @classmethod
    def read(cls, kept: KeptSteps, windows: Iterable[WindowFile]) -> "Timed":
        spans, calls, operations, messages, rows = [], [], [], [], 0
        names: dict[int, str] = {}
        for frame in (frame for file in windows for frame in kept.side.frames_in(file.name)):
            content = frame.unpacked()
            if frame.type == FrameType.SPANS:
                spans.append(kept.spans_of(content))
            else:
                calls.append(content.table("calls"))
                operations.append(content.table("operations"))
                messages.append(content.table("messages"))
                messages[-1]["row"] += rows
                rows += len(operations[-1])
                names |= content.texts("names")
        return cls(
            records.join(spans),
            records.join(calls, layout.CALL),
            records.join(operations, layout.OPERATION),
            names,
            records.join(messages, layout.MESSAGE),
        )


UNTIMED = Timed(
    np.zeros(0, layout.SPAN),
    np.zeros(0, layout.CALL),
    np.zeros(0, layout.OPERATION),
    {},
    np.zeros(0, layout.MESSAGE),
)


def with_tables(
    process: Process, spans: Records, names: dict[int, str], timed: Timed
) -> tuple[Process, Ints, Ints]:
    """Also the device of each operation, and the id of each name. `spans` are in order."""
    names = names | {number + _KERNEL_IDS: name for number, name in timed.names.items()}
    name_ids = np.array(list(names), np.int64)
    calls, has_place, counted = _calls_of_whole_spans(spans, timed)
    operations = records.take(timed.operations, has_place)
    steps = records.take(spans, spans["is_step"] == 1)
    is_range = steps["range_name"] != 0
    ranges, hooked = (records.take(steps, rows) for rows in (is_range, ~is_range))
    filled = replace(
        process,
        names=list(names.values()),
        resumed_at=steps["start"][1:][np.diff(steps["number"]) > 1].tolist(),
        calls=Calls.concatenate(
            [
                calls_from_counts(counted["target"], counted["start"], draft=False),
                calls_from_counts(counted["draft"], counted["start"], draft=True),
                _calls(calls),
            ]
        ),
        operations=replace(
            _operations(operations, name_ids),
            **_message_columns(timed, has_place, len(process.groups)),
        ),
        ranges=Ranges.of(
            len(ranges),
            **_shared_columns(ranges),
            name=find(name_ids, ranges["range_name"].astype(np.int64)),
        ),
        ranges_are_steps=True,
        hook_steps=_markers(hooked, name_ids),
    )
    return filled, operations["device"].astype(np.int64), name_ids


def _calls_of_whole_spans(spans: Records, timed: Timed) -> tuple[Records, Bools, Records]:
    """Calls, which operations are kept, and the spans whose counts stand in for calls.

    A span counts all its launches. Calls take their place only where every one has been stored.
    """
    calls, operations = timed.calls, timed.operations
    if not len(calls):
        return calls, np.zeros(len(operations), bool), spans
    row = find(spans["serial"], calls["span"])
    stored = sum_by(row, len(spans), calls["kind"] != CallKind.MEMORY)
    launched = sum(
        counts["loose"]["kernels"] + counts["graph_launches"] + counts["captured_launches"]
        for counts in (spans["target"], spans["draft"])
    )
    # The counts of an open span may be older than its calls.
    is_whole = (stored == launched) | ((spans["end"] == 0) & (stored > launched))
    is_kept = at(is_whole, row, False)
    # An operation with no call is worth a remark only if nothing else of its window is missing.
    call = find(correlation_keys(calls), correlation_keys(operations))
    has_place = at(is_kept, call, bool(is_kept.all() and is_whole[spans["window"] != 0].all()))
    return records.take(calls, is_kept), has_place, records.take(spans, ~is_whole)


def _message_columns(timed: Timed, is_kept: Bools, groups: int) -> dict[str, Ints]:
    """For the operations that are kept."""
    messages = records.take(timed.messages, is_kept[timed.messages["row"]])
    if not len(messages):
        return {}
    # Each replay of a captured call is a call of its own.
    replay = timed.operations["correlation"][messages["row"]] * messages["replayed"]
    call = np.unique(replay.astype(np.int64) << 32 | messages["call"], return_inverse=True)[1]
    group = messages["group"].astype(np.int32) - 1
    known: dict[str, Ints] = {
        "collective": messages["collective"].astype(np.int8),
        "collective_call": call.astype(np.int32),
        "group": np.where(group < groups, group, np.int32(UNKNOWN)),
        "message_bytes": messages["bytes"],
    }
    rows, length = (np.cumsum(is_kept) - 1)[messages["row"]], int(is_kept.sum())
    columns = {name: np.full(length, UNKNOWN, values.dtype) for name, values in known.items()}
    for name, values in known.items():
        columns[name][rows] = values
    return columns


def _operations(ran: Records, name_ids: Ints) -> Operations:
    operations = operations_of(ran, find(name_ids, ran["name"].astype(np.int64) + _KERNEL_IDS))
    layer, operator = ran["layer"].astype(np.int16), ran["operator"].astype(np.int16)
    if not (layer.any() or operator.any()):
        return operations
    return replace(operations, layer=layer - 1, operator=np.where(operator, operator, UNKNOWN))


def _calls(calls: Records) -> Calls:
    contents = known_contents(calls["contents"], calls["sized"] == 1)
    communicator = calls["communicator"].astype(np.int64)
    return Calls.of(
        len(calls),
        **{name: calls[name].copy() for name in ("start", "end")},
        **{name: calls[name].astype(np.int8) for name in ("kind", "draft")},
        correlation=correlation_keys(calls),
        count=1,
        communicator=np.where(communicator, communicator, UNKNOWN),
        largest_launch=contents["kernels"],
        **contents,
    )


def _shared_columns(steps: Records) -> dict[str, Ints]:
    return {
        **{name: steps[name].copy() for name in ("start", "end", "period")},
        "index": steps["number"].copy(),
        "closed": (steps["end"] != 0).astype(np.int8),
        **{name: steps[name].astype(np.int8) for name in ("follows_on", "drafted")},
        "traced": (steps["traced"] != 0).astype(np.int8),
        "traced_for": steps["traced"].astype(np.int8),
    }


def _markers(steps: Records, name_ids: Ints) -> Markers:
    small = ("kind", "declared_path", "request_waiting")
    return Markers.of(
        len(steps),
        **_shared_columns(steps),
        **{name: steps[name].astype(np.int8) for name in small},
        **{n: steps[n].clip(min=UNKNOWN) for n in ("requests", "tokens", "padded_tokens")},
        context_tokens=known_context(steps["context_tokens"], steps["tokens"]),
        number=steps["number"].copy(),
        reason=find(name_ids, steps["reason"].astype(np.int64)),
    )
