"""One process's file from `gpuprobe record`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpuprobe.columns import UNKNOWN, Ints, find
from gpuprobe.readers.devices import add_process
from gpuprobe.readers.recording_calls import (
    calls_from_counts,
    calls_from_records,
    correlation_keys,
    known_contents,
)
from gpuprobe.readers.recording_file import RecordingFile, Records
from gpuprobe.record import format as layout
from gpuprobe.trace import (
    Calls,
    Engine,
    Graph,
    Markers,
    Operations,
    Phase,
    Process,
    Ranges,
    Recording,
    Trace,
)
from gpuprobe.vocabulary import StepKind, StepPath
from gpuprobe.words import counted

_LOSS_CAVEATS = {
    "file_full": "The file of process {pid} could not grow: the disk or a size limit was reached.",
    "dropped_by_cupti": "CUPTI dropped {records} of process {pid}.",
    "bad_timestamp": "Process {pid} discarded {records} with no valid time.",
    "internal_error": "The recorder failed to handle {records} in process {pid}.",
}


class _Facts(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None
    group: int | None = None
    cupti_version: int | None = None
    synthetic: bool = False
    engine: Engine = msgspec.field(default_factory=Engine)
    phases: list[Phase] = []


def recognises(head: bytes) -> bool:
    return head.startswith(layout.MAGIC)


def read(path: Path) -> Trace:
    file = RecordingFile(path)
    # In this order, so that in a live file all that a finished step refers to is read after it.
    steps, counts, calls, operations, graphs = map(
        file.records, (layout.STEP, layout.COUNTS, layout.CALL, layout.OPERATION, layout.GRAPH)
    )
    texts, header = file.texts(), file.header()
    try:
        facts = _merge_facts(texts[layout.TEXT_FACTS].values())
    except (msgspec.MsgspecError, TypeError) as error:
        raise file.damaged() from error
    name_ids = np.array(list(texts[layout.TEXT_NAME]), np.int64)
    if (steps["kind"] > max(StepKind)).any() or (steps["declared_path"] > StepPath.EAGER).any():
        raise file.damaged()
    watched = bool(header["watch"] == layout.WATCH_ATTACHED)
    captures = file.records(layout.CAPTURE)["succeeded"]
    discarded = dict(zip(layout.LOSSES, header["losses"].tolist(), strict=True))
    nccl_calls = int(counts["nccl_allreduce_calls"].sum())

    process = Process(
        pid=int(header["pid"]),
        host=header["host"].decode(errors="replace"),
        device=int(header["device"]) if header["device"] >= 0 else None,
        rank=facts.rank,
        group=facts.group,
        watched=watched,
        watched_until=int(header["watched_until"]) or None,
        ends_early=discarded["file_full"] > 0,
        names=list(texts[layout.TEXT_NAME].values()),
        calls=Calls.concatenate([calls_from_counts(counts), calls_from_records(calls, graphs)]),
        operations=_operations(operations, name_ids),
        ranges=_ranges(steps[steps["range_name"] != 0], name_ids),
        ranges_are_steps=True,
        hook_steps=_hook_steps(steps[steps["range_name"] == 0], name_ids),
        phases=facts.phases,
        recording=Recording(
            timing=layout.TIMING_MODES[header["timing"]],
            cupti_version=facts.cupti_version,
            captures=int((captures != 0).sum()) if watched else None,
            failed_captures=int((captures == 0).sum()) if watched else None,
            nccl_allreduce_calls=nccl_calls or None,
            nccl_allreduce_bytes=int(counts["nccl_allreduce_bytes"].sum()) if nccl_calls else None,
            discarded=discarded,
            graphs=_graphs(graphs),
        ),
    )
    trace = Trace(world_size=facts.world_size, engine=facts.engine, synthetic=facts.synthetic)
    trace.caveats += texts[layout.TEXT_PROBLEM].values()
    trace.caveats += (
        caveat.format(pid=process.pid, records=counted(discarded[loss], "record"))
        for loss, caveat in _LOSS_CAVEATS.items()
        if discarded[loss]
    )
    if header["watch"] == layout.WATCH_REFUSED:
        trace.silence += [text for text in trace.caveats if text.startswith("CUPTI refused")]
    elif watched:
        trace.silence.append("A process initialised CUDA and launched nothing.")
    add_process(trace, process, operations["device"].astype(np.int64))
    return trace


def _merge_facts(documents: Iterable[str]) -> _Facts:
    merged: dict[str, Any] = {}
    engine: dict[str, Any] = {}
    phases: dict[Any, Any] = {}
    for document in documents:
        facts = msgspec.json.decode(document, type=dict[str, Any])
        engine |= facts.pop("engine", {})
        # A phase is written when it begins and again when it ends.
        if phase := msgspec.convert(facts.pop("phase", None), Phase | None):
            phases[phase.name, phase.start_ns] = msgspec.to_builtins(phase)
        merged |= facts
    return msgspec.convert(merged | {"engine": engine, "phases": list(phases.values())}, _Facts)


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
    )


def _hook_steps(steps: Records, name_ids: Ints) -> Markers:
    plain = ("start", "end", "kind", "number", "declared_path", "request_waiting")
    counts = ("requests", "tokens", "padded_tokens")
    return Markers.of(
        len(steps),
        **{name: steps[name] for name in plain},
        **{name: steps[name].clip(min=UNKNOWN) for name in counts},
        closed=steps["end"] != 0,
        reason=_names(steps["reason"], name_ids),
    )


def _graphs(records: Records) -> list[Graph]:
    columns = known_contents(records["contents"], records["sized"] != 0) | {
        "id": records["id"],
        "nodes": np.where(records["nodes"] > 0, records["nodes"].astype(np.int64), UNKNOWN),
        "capture_ns": np.where(
            records["capture_start"] != 0,
            records["capture_end"] - records["capture_start"],
            UNKNOWN,
        ),
        "replays": records["replays"],
    }
    graphs = []
    for row in zip(*(column.tolist() for column in columns.values()), strict=True):
        values: list[Any] = [None if value == UNKNOWN else value for value in row]
        graphs.append(Graph(**dict(zip(columns, values, strict=True))))
    return graphs
