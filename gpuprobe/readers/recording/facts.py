"""What a recording of any format says of its process, apart from its steps and launches."""

import numpy as np

from gpuprobe.model import recording_format as layout
from gpuprobe.model.recording_format import Records
from gpuprobe.model.trace import Process, Recording, Trace
from gpuprobe.readers.common.facts import Facts
from gpuprobe.readers.recording.graphs import capture_pauses, read_graphs
from gpuprobe.util.words import counted

LAUNCHED_NOTHING = "A process initialised CUDA and launched nothing."
_STOPS = {
    layout.STOP_DISK_FULL: "the disk was nearly full",
    layout.STOP_SIZE_CAP: "the run reached --max-size",
    layout.STOP_FILE_LIMIT: "it reached the largest size for one file",
}
_CANNOT_GROW = "The file of process {pid} could not grow, so its recording ends early: {stop}."
_CANNOT_BE_WRITTEN = (
    "Process {pid} cannot write its file, since {stop}. It keeps its counts until it can."
)
_LOSS_CAVEATS = {
    "dropped_by_cupti": "CUPTI dropped {records} of process {pid}.",
    "bad_timestamp": "Process {pid} discarded {records} with no valid time.",
    "internal_error": "The recorder failed to handle {records} in process {pid}.",
    "timing_not_stored": "Process {pid} had no room for {records} of its timing windows.",
}


def outline_of(
    header: np.void,
    facts: Facts,
    problems: list[str],
    graphs: Records,
    captures: Records,
    last_step_ns: int,
) -> Trace:
    watched = bool(header["watch"] == layout.WATCH_ATTACHED)
    discarded = dict(zip(layout.LOSSES, header["losses"].tolist(), strict=False))
    process = Process(
        pid=int(header["pid"]),
        host=header["host"].decode(errors="replace"),
        device=int(header["device"]) if header["device"] >= 0 else None,
        gpu_name=facts.gpu_name,
        gpu_uuid=facts.gpu_uuid,
        weights=facts.weights,
        rank=facts.rank,
        group=facts.group,
        groups=facts.groups,
        wall_clock=[(0, 0)],
        watched=watched,
        watched_until=int(header["watched_until"]) or None,
        phases=facts.phases,
        pauses=facts.pauses + capture_pauses(captures),
        pauses_left_out=facts.pauses_left_out,
        recording=Recording(
            timing=layout.TIMING_MODES[header["timing"]],
            cupti_version=facts.cupti_version,
            captures=int((captures["succeeded"] != 0).sum()) if watched else None,
            failed_captures=int((captures["succeeded"] == 0).sum()) if watched else None,
            nccl_allreduce_calls=None,
            nccl_allreduce_bytes=None,
            discarded=discarded,
            graphs=read_graphs(graphs, facts.captures, last_step_ns),
        ),
    )
    trace = Trace([process], facts.world_size, facts.engine, facts.synthetic)
    trace.configurations.append(facts.configuration)
    stop = _STOPS.get(int(header["stop"]), "a write failed")
    trace.caveats += problems
    if header["version"] < 3 and discarded["file_full"]:
        trace.caveats.append(_CANNOT_GROW.format(pid=process.pid, stop=stop))
    elif header["stop"]:
        trace.caveats.append(_CANNOT_BE_WRITTEN.format(pid=process.pid, stop=stop))
    trace.caveats += (
        caveat.format(pid=process.pid, records=counted(discarded[loss], "record"))
        for loss, caveat in _LOSS_CAVEATS.items()
        if discarded.get(loss)
    )
    if header["watch"] == layout.WATCH_REFUSED:
        trace.silence += [text for text in trace.caveats if "launches were not watched" in text]
    elif watched:
        trace.silence.append(LAUNCHED_NOTHING)
    return trace
