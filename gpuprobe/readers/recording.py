"""One process's file from `gpuprobe record`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuprobe.columns import UNKNOWN, Ints, find
from gpuprobe.readers.devices import add_process
from gpuprobe.readers.facts import merge_facts
from gpuprobe.readers.recording_calls import (
    calls_from_counts,
    calls_from_records,
    correlation_keys,
)
from gpuprobe.readers.recording_damage import Tables, read_intact
from gpuprobe.readers.recording_file import RecordingFile, Records
from gpuprobe.readers.recording_graphs import capture_pauses, read_graphs
from gpuprobe.record import format as layout
from gpuprobe.trace import (
    Calls,
    Markers,
    Operations,
    Process,
    Ranges,
    Recording,
    Trace,
)
from gpuprobe.words import counted

_STOPS = {
    layout.STOP_DISK_FULL: "the disk was nearly full",
    layout.STOP_SIZE_CAP: "the run reached --max-size",
    layout.STOP_FILE_LIMIT: "it reached the largest size for one file",
}
_LOSS_CAVEATS = {
    "file_full": "The file of process {pid} could not grow, so its recording ends early: {stop}.",
    "dropped_by_cupti": "CUPTI dropped {records} of process {pid}.",
    "bad_timestamp": "Process {pid} discarded {records} with no valid time.",
    "internal_error": "The recorder failed to handle {records} in process {pid}.",
}


def recognises(head: bytes) -> bool:
    return head.startswith(layout.MAGIC)


def read(path: Path) -> Trace:
    file = RecordingFile(path)
    tables = read_intact(file)
    steps, operations = tables.steps, tables.operations
    counts = np.concatenate((tables.counts, tables.draft_counts))
    texts, header = file.texts(), file.header()
    facts, facts_are_whole = merge_facts(texts[layout.TEXT_FACTS].values())
    watched = bool(header["watch"] == layout.WATCH_ATTACHED)
    captures = file.records("capture")
    damaged = tables.damaged or file.damaged or not facts_are_whole
    watched_until = int(header["watched_until"]) or None
    if damaged and not watched_until:
        watched_until = int(steps["end"].max(initial=1))
    discarded = dict(zip(layout.LOSSES, header["losses"].tolist(), strict=True))
    nccl_calls = int(counts["nccl_allreduce_calls"].sum())

    process = replace(
        process_of(tables, header, texts[layout.TEXT_NAME]),
        rank=facts.rank,
        group=facts.group,
        gpu_name=facts.gpu_name,
        watched_until=watched_until,
        ends_early=damaged or discarded["file_full"] > 0,
        phases=facts.phases,
        pauses=facts.pauses + capture_pauses(captures),
        pauses_left_out=facts.pauses_left_out,
        recording=Recording(
            timing=layout.TIMING_MODES[header["timing"]],
            cupti_version=facts.cupti_version,
            captures=int((captures["succeeded"] != 0).sum()) if watched else None,
            failed_captures=int((captures["succeeded"] == 0).sum()) if watched else None,
            nccl_allreduce_calls=nccl_calls or None,
            nccl_allreduce_bytes=int(counts["nccl_allreduce_bytes"].sum()) if nccl_calls else None,
            discarded=discarded,
            graphs=read_graphs(tables.graphs, facts.captures, int(steps["start"].max(initial=0))),
        ),
    )
    trace = Trace(world_size=facts.world_size, engine=facts.engine, synthetic=facts.synthetic)
    trace.configurations.append(facts.configuration)
    if damaged:
        trace.caveats.append(
            f"The recording {path.name} is damaged or truncated. Its intact part was read: "
            f"{counted(int((steps['end'] != 0).sum()), 'step')}."
        )
    trace.caveats += [*texts[layout.TEXT_PROBLEM].values(), *loss_caveats(header)]
    if header["watch"] == layout.WATCH_REFUSED:
        trace.silence += [text for text in trace.caveats if "launches were not watched" in text]
    elif watched:
        trace.silence.append("A process initialised CUDA and launched nothing.")
    add_process(trace, process, operations["device"].astype(np.int64))
    return trace


def process_of(tables: Tables, header: np.void, names: dict[int, str]) -> Process:
    """With what the records say, and none of the hooks' facts."""
    steps, name_ids = tables.steps, np.array(list(names), np.int64)
    is_range = steps["range_name"] != 0
    return Process(
        pid=int(header["pid"]),
        host=header["host"].decode(errors="replace"),
        device=int(header["device"]) if header["device"] >= 0 else None,
        wall_clock=[(0, 0)],
        watched=bool(header["watch"] == layout.WATCH_ATTACHED),
        watched_until=int(header["watched_until"]) or None,
        names=list(names.values()),
        calls=Calls.concatenate(
            [
                calls_from_counts(tables.counts, draft=False),
                calls_from_counts(tables.draft_counts, draft=True),
                calls_from_records(tables.calls, tables.graphs),
            ]
        ),
        operations=_operations(tables.operations, name_ids),
        ranges=_ranges(steps[is_range], name_ids),
        ranges_are_steps=True,
        hook_steps=_hook_steps(steps[~is_range] if is_range.any() else steps, name_ids),
    )


def loss_caveats(header: np.void) -> list[str]:
    discarded = dict(zip(layout.LOSSES, header["losses"].tolist(), strict=True))
    stop = _STOPS.get(int(header["stop"]), "a write failed")
    return [
        caveat.format(pid=header["pid"], records=counted(discarded[loss], "record"), stop=stop)
        for loss, caveat in _LOSS_CAVEATS.items()
        if discarded[loss]
    ]


def _names(ids: Any, name_ids: Ints) -> Ints:
    return find(name_ids, ids.astype(np.int64))


def _operations(records: Records, name_ids: Ints) -> Operations:
    return Operations.of(
        len(records),
        **{name: records[name] for name in ("start", "end", "kind", "stream")},
        correlation=correlation_keys(records),
        name=_names(records["name"], name_ids),
    )


def _ranges(steps: Records, name_ids: Ints) -> Ranges:
    return Ranges.of(
        len(steps),
        start=steps["start"],
        end=steps["end"],
        closed=steps["end"] != 0,
        name=_names(steps["range_name"], name_ids),
        traced=steps["traced"].astype(np.int64) - layout.TRACED_NO,
    )


def _hook_steps(steps: Records, name_ids: Ints) -> Markers:
    plain = ("start", "end", "kind", "number", "declared_path", "request_waiting", "drafted")
    counts = ("requests", "tokens", "padded_tokens")
    return Markers.of(
        len(steps),
        **{name: steps[name] for name in plain},
        **{name: steps[name].clip(min=UNKNOWN) for name in counts},
        closed=steps["end"] != 0,
        traced=steps["traced"].astype(np.int64) - layout.TRACED_NO,
        reason=_names(steps["reason"], name_ids),
    )
