"""The folder that `gpuprobe record` leaves: a manifest, and a file for each process."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from gpuprobe.model import recording_format as layout
from gpuprobe.model.command_digest import Command
from gpuprobe.model.manifest import (
    GPU_SAMPLES,
    MANIFEST,
    NSYS_EXPORT,
    NSYS_LOG,
    NSYS_REPORT,
    OUTPUT,
    PROCESSES,
    RESULT,
    Manifest,
    read_manifest,
)
from gpuprobe.model.trace import PastStart, Trace
from gpuprobe.readers.common.merging import FolderTrace
from gpuprobe.readers.common.workers import creation_time
from gpuprobe.readers.recording import gpu_samples
from gpuprobe.readers.recording import process as recording
from gpuprobe.readers.recording.facts import LAUNCHED_NOTHING
from gpuprobe.readers.recording.logged_work import note_work
from gpuprobe.readers.recording.nsys_run import adopt_nsys_capture
from gpuprobe.readers.recording.peaks import add_peaks
from gpuprobe.readers.recording.restarts import latest_start
from gpuprobe.readers.recording.start_up import start_up_of
from gpuprobe.util.errors import DamagedFileError

_PAGE_BYTES = 4096
_NOT_ATTACHED = (
    "No process attached: none initialised CUDA with the recorder in its environment. There may "
    "be no GPU or driver here, or the workers were started by something that does not pass the "
    "environment on (Docker, sudo, systemd, Ray)."
)
_NOT_ATTACHED_YET = (
    "Launches are watched once a process initialises CUDA. If the server is up already, there is "
    "no GPU here, or its workers were started by something that does not pass the environment on "
    "(Docker, sudo, systemd, Ray)."
)


def recognises(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / PROCESSES).is_dir()


def owns(file: Path) -> bool:
    is_of_nsys = f"{file.parent.name}/{file.name}" in (NSYS_REPORT, NSYS_EXPORT, NSYS_LOG)
    if is_of_nsys or file.parent.name == PROCESSES:
        return recognises(file.parent.parent)
    return file.name in (MANIFEST, OUTPUT, GPU_SAMPLES, RESULT) and recognises(file.parent)


def _is_begun(path: Path) -> bool:
    """A process killed while it made its file leaves one with no header, and no data either."""
    with path.open("rb") as file:
        return any(file.read(len(layout.MAGIC))) or path.stat().st_size > _PAGE_BYTES


def _missing(cause: str) -> Trace:
    note = f"{cause}, so a process is missing."
    return Trace(lacks_processes=True, caveats=[note], silence=[note])


def _manifest_and_step(folder: Path) -> tuple[Manifest | None, re.Pattern[str] | None]:
    manifest = read_manifest(folder)
    try:
        return manifest, re.compile(manifest.step) if manifest and manifest.step else None
    except re.error:
        return None, None


def _environment(manifest: Manifest | None) -> dict[str, str]:
    """Nothing, if the command is seen to choose its own GPUs."""
    if manifest is None or any("CUDA_VISIBLE_DEVICES" in word for word in manifest.command):
        return {}
    return manifest.environment


def _note_dropped_processes(folder: Path, manifest: Manifest | None, trace: Trace) -> None:
    try:
        newest = (folder / PROCESSES / layout.DROPPED_MARKER).read_bytes()
    except FileNotFoundError:
        return
    trace.caveats.append(
        "The recordings of some processes that had ended were removed, to stay within --max-size."
    )
    is_earlier = manifest and newest.isdigit() and manifest.is_of_an_earlier_start(int(newest))
    # Where ranks are numbered, a missing one shows by itself.
    trace.lacks_processes |= not (is_earlier or trace.world_size)


def _read_start(folder: Path, paths: Sequence[Path], is_open: bool, has_ended: bool) -> FolderTrace:
    files: dict[Path, Trace] = {}
    unreadable = None
    for path in paths:
        try:
            if _is_begun(path):
                files[path] = recording.read(path)
            else:
                files[path] = _missing(
                    f"The recording {path.name} is empty, as its process could not write it"
                )
        except FileNotFoundError:
            continue  # An earlier start has just made room for this one.
        except DamagedFileError as error:
            unreadable = error
            files[path] = _missing(f"The recording {path.name} is damaged beyond reading")
    for file in files.values():
        for process in file.processes:
            process.run_has_ended = has_ended
    trace = latest_start(folder, files, is_open)
    if unreadable and not trace.processes:
        raise unreadable
    return trace


def _past_starts(folder: Path, manifest: Manifest, paths: Sequence[Path]) -> Iterator[PastStart]:
    """The manifest may have forgotten some, whose recordings are then told apart by their ranks."""
    for start, found in groupby(paths, lambda path: manifest.start_of(creation_time(path) or 0)):
        own = list(found)
        yield PastStart(
            number=start.start if start else None,
            began_ns=creation_time(own[0]) or 0,
            read=partial(_read_start, folder, own, False, True),
            command=Command(start.command, start.command_digest) if start else None,
            reported_command=Command(manifest.command, manifest.command_digest),
        )


def read(folder: Path) -> Trace:
    manifest, step = _manifest_and_step(folder)
    earlier: list[Path] = []
    latest: list[Path] = []
    # Oldest first: the front end knows the requested mode before the engine overwrites it.
    for path in sorted((folder / PROCESSES).iterdir(), key=lambda path: creation_time(path) or 0):
        if path.suffix == layout.SUFFIX and not path.name.startswith("."):
            is_earlier = manifest and manifest.is_of_an_earlier_start(creation_time(path))
            (earlier if is_earlier else latest).append(path)
    made_by_env = manifest is not None and not manifest.command
    trace = _read_start(folder, latest, made_by_env, bool(manifest and manifest.ended))
    _note_dropped_processes(folder, manifest, trace)
    note_work(folder, manifest, trace)
    trace.start_up = start_up_of(folder, manifest, trace) if trace.worked_after is None else None
    if not trace.silence:
        trace.silence.append(_NOT_ATTACHED_YET if trace.start_up else _NOT_ATTACHED)
    if trace.start_up and LAUNCHED_NOTHING in trace.silence:
        trace.silence.remove(LAUNCHED_NOTHING)
    if manifest.nsys if manifest else (folder / NSYS_LOG).exists():
        adopt_nsys_capture(folder, trace, step)
    start = manifest.start if manifest else 1
    trace.gpus += gpu_samples.read(folder / GPU_SAMPLES, _environment(manifest), start)
    if start > 1:
        trace.caveats.append(
            f"`record` was started {start:,} times in this folder. The figures are those of the "
            f"latest start. For an earlier one, give --until, or its files from {PROCESSES}/."
        )
    if manifest is None:
        trace.caveats.append(f"The run's {MANIFEST} is damaged; the recordings were read anyway.")
        return trace
    if manifest.topology:
        add_peaks(trace.processes, manifest.topology)
    trace.past_starts += _past_starts(folder, manifest, earlier)
    trace.manifests.append(manifest.without_digests())
    trace.period = None if made_by_env else (manifest.started, manifest.ended)
    if manifest.step and not any(len(process.ranges) for process in trace.processes):
        trace.caveats.append(f"No NVTX range matched `record --step {manifest.step}`.")
    if made_by_env:
        trace.caveats.append("With `gpuprobe env`, nothing records whether the service has ended.")
    elif manifest.ended is None:
        trace.caveats.append("The run is still being recorded, or `record` was killed.")
    return trace
