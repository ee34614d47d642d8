"""What a run folder's own log says of the server's work, to hold its recordings against."""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np

from gpuprobe.model.manifest import OUTPUT, Manifest
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import Process, Trace
from gpuprobe.model.wall_clock import unix_times
from gpuprobe.readers.logs.last_work import worked_after
from gpuprobe.readers.logs.resuming import read_latest_start
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from gpuprobe.readers.recording.sealed.slices import Slice
from gpuprobe.record.bookmark import read_bookmark

_NO_WORK = (StepKind.EMPTY, StepKind.DUMMY)


def note_work(folder: Path, manifest: Manifest | None, trace: Trace) -> None:
    if manifest is None or manifest.nsys:
        return
    path = folder / OUTPUT
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                log = read_latest_start(file.fileno(), manifest.start, read_bookmark(path)).log
                written = os.fstat(file.fileno()).st_mtime
            started = datetime.fromisoformat(manifest.started).timestamp()
            trace.worked_after = worked_after(log.state(), started, written, manifest.environment)
    trace.last_step_time = max(filter(None, map(_last_step, trace.processes)), default=None)


def _last_step(process: Process) -> float | None:
    """That had work, in Unix time. It errs to the late."""
    hooks, file = process.hook_steps, process.source
    times = [np.maximum(hooks.start, hooks.end * hooks.closed)[~np.isin(hooks.kind, _NO_WORK)]]
    times += [process.ranges.start] * process.ranges_are_steps
    if isinstance(file, ProcessFile):  # It has been read only in outline.
        steps = file.ring[(file.ring["is_step"] == 1) & ~np.isin(file.ring["kind"], _NO_WORK)]
        times.append(np.maximum(steps["start"], steps["end"]))
        for frame in () if len(steps) else reversed(file.slices):
            if not np.isin(Slice.stored_in(frame).cells["key"]["kind"], _NO_WORK).all():
                times.append(np.array([frame.end]))
                break
    ends = np.concatenate(times)
    return float(unix_times(process, ends).max()) / 1e9 if len(ends) else None
