"""One process's file, whole."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.recording_format import CONTENTS, Records
from gpuprobe.model.trace import CallKind, Calls, Markers, Ranges, Trace
from gpuprobe.readers.common.devices import add_process
from gpuprobe.readers.common.facts import merge_facts
from gpuprobe.readers.recording.blocks import layout
from gpuprobe.readers.recording.blocks.damage import read_intact
from gpuprobe.readers.recording.blocks.file import RecordingFile
from gpuprobe.readers.recording.calls import (
    calls_from_counts,
    correlation_keys,
    known_contents,
    operations_of,
)
from gpuprobe.readers.recording.facts import outline_of
from gpuprobe.util.columns import UNKNOWN, Ints, at, find
from gpuprobe.util.words import counted


def read(path: Path) -> Trace:
    file = RecordingFile(path)
    tables = read_intact(file)
    steps, operations = tables.steps, tables.operations
    texts, header = file.texts(), file.header()
    facts, facts_are_whole = merge_facts(texts[layout.TEXT_FACTS].values())
    problems, names = list(texts[layout.TEXT_PROBLEM].values()), texts[layout.TEXT_NAME]
    last_start = int(steps["start"].max(initial=0))
    trace = outline_of(header, facts, problems, tables.graphs, file.records("capture"), last_start)
    process = trace.processes.pop()
    assert process.recording
    counts = np.concatenate((tables.counts, tables.draft_counts))
    if nccl_calls := int(counts["nccl_allreduce_calls"].sum()):
        process.recording.nccl_allreduce_calls = nccl_calls
        process.recording.nccl_allreduce_bytes = int(counts["nccl_allreduce_bytes"].sum())
    process.recording.steps = int((steps["end"] != 0).sum())
    damaged = tables.damaged or file.damaged or not facts_are_whole
    if damaged:
        process.watched_until = process.watched_until or int(steps["end"].max(initial=1))
        trace.caveats.insert(
            0,
            f"The recording {path.name} is damaged or truncated. Its intact part was read: "
            f"{counted(process.recording.steps, 'step')}.",
        )
    name_ids, is_range = np.array(list(names), np.int64), steps["range_name"] != 0
    process = replace(
        process,
        ends_early=damaged or process.recording.discarded["file_full"] > 0,
        names=list(names.values()),
        calls=Calls.concatenate(
            [
                calls_from_counts(tables.counts, tables.counts["start"], draft=False),
                calls_from_counts(tables.draft_counts, tables.draft_counts["start"], draft=True),
                _calls(tables.calls, tables.graphs),
            ]
        ),
        operations=operations_of(operations, _names(operations["name"], name_ids)),
        ranges=_ranges(steps[is_range], name_ids),
        ranges_are_steps=True,
        hook_steps=_hook_steps(steps[~is_range] if is_range.any() else steps, name_ids),
    )
    add_process(trace, process, operations["device"].astype(np.int64))
    return trace


def _names(ids: Ints, name_ids: Ints) -> Ints:
    return find(name_ids, ids.astype(np.int64))


def _calls(records: Records, graphs: Records) -> Calls:
    is_kernel = records["kind"] == CallKind.KERNEL
    collective = records["collective"]
    communicator = records["communicator"].astype(np.int64)
    named = collective != layout.UNNAMED_KERNEL
    is_allreduce = collective == Collective.ALLREDUCE
    own = np.zeros(len(records), CONTENTS)
    own["kernels"] = 1
    own["named_kernels"] = named
    own["collectives"] = named & (collective != Collective.NONE)
    own["ambiguous_collectives"] = collective == Collective.AMBIGUOUS
    own["allreduces"] = is_allreduce
    own["sized_allreduces"] = is_allreduce & (records["allreduce_bytes"] >= 0)
    own["allreduce_bytes"] = np.where(own["sized_allreduces"], records["allreduce_bytes"], 0)

    of_kernel = known_contents(own, is_kernel)
    of_graph = known_contents(graphs["contents"], graphs["sized"] != 0)
    graph_row = find(graphs["id"].astype(np.int64), records["graph"].astype(np.int64))
    contents = {
        name: np.where(is_kernel, values, at(of_graph[name], graph_row))
        for name, values in of_kernel.items()
    }
    return Calls.of(
        len(records),
        start=records["start"],
        end=records["end"],
        kind=records["kind"],
        correlation=correlation_keys(records),
        count=1,
        draft=records["draft"],
        communicator=np.where(communicator, communicator, UNKNOWN),
        largest_launch=contents["kernels"],
        **contents,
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
