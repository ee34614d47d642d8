"""A process with only its first and latest steps: enough to tell runs, starts and ranks apart."""

from dataclasses import replace

import numpy as np

from gpuprobe.model.recording_format import GRAPH
from gpuprobe.model.trace import CallKind, Calls, Counts, Trace
from gpuprobe.readers.recording.facts import outline_of
from gpuprobe.readers.recording.sealed import records
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from gpuprobe.readers.recording.sealed.slices import LAUNCH_TOTALS, Slice
from gpuprobe.readers.recording.sealed.tables import UNTIMED, with_tables

_LATEST_SPANS = 256


def outline(file: ProcessFile, with_graphs: bool = True) -> Trace:
    header, latest = file.header, file.ring[-_LATEST_SPANS:]
    first = [frame.content for frame in file.excerpts[:1]]
    spans = records.join([latest, file.ring[:1], *(content.table("spans") for content in first)])
    names = {n: text for content in first for n, text in content.texts("names").items()}
    last_start = int(latest["start"].max(initial=0, where=latest["is_step"] == 1))
    graphs = file.graphs if with_graphs else records.join([], GRAPH)
    trace = outline_of(header, file.facts, file.problems, graphs, file.captures, last_start)
    (process,) = trace.processes
    assert process.recording
    if process.watched:
        process.recording.captures = int(header["captures"])
        process.recording.failed_captures = int(header["failed_captures"])
    if header["nccl_allreduce_calls"]:
        process.recording.nccl_allreduce_calls = int(header["nccl_allreduce_calls"])
        process.recording.nccl_allreduce_bytes = int(header["nccl_allreduce_bytes"])
    process.recording.steps = file.steps
    if (
        with_graphs
        and process.watched
        and (replays := all_launches(file).graph_launches) is not None
    ):
        process.recording.unattributed_replays = max(replays - int(graphs["replays"].sum()), 0)
    process = replace(
        with_tables(process, records.first_of_each(spans, "serial"), names | file.names, UNTIMED)[
            0
        ],
        source=file,
        wall_clock=file.wall_clock,
        ends_early=file.ends_early,
        alive_at=None if file.life is None else int(file.life["alive_at"]),
        exited=file.life is not None and bool(file.life["exited"]),
        end_ns=int(np.maximum(latest["start"], latest["end"]).max(initial=1))
        if len(latest)
        else None,
    )
    if not len(process.calls) and any(
        frame.content.table("head")[0][name] for frame in file.slices for name in LAUNCH_TOTALS
    ):
        # Its latest steps launched nothing, and it has used a GPU all the same.
        process.calls = Calls.of(1, start=1, end=1, kind=CallKind.MEMORY, count=1)
    trace.processes = [process]
    if file.is_damaged:
        trace.caveats.insert(
            0, f"The recording {file.path.name} is damaged or truncated. Its intact part was read."
        )
    if header["forgotten_graphs"]:
        trace.caveats.append(
            f"Process {process.pid} made so many graphs that {header['forgotten_graphs']:,} of "
            "those it destroyed are not listed."
        )
    return trace


def all_launches(file: ProcessFile) -> Counts:
    heads = [frame.content.table("head")[0] for frame in file.slices]
    heads += [Slice.of(file.unsealed).head] if len(file.unsealed) else []
    if sum(int(head["end_serial"] - head["first_serial"]) for head in heads) < file.spans:
        return Counts()
    return Counts(*(sum(int(head[name]) for head in heads) for name in LAUNCH_TOTALS))
