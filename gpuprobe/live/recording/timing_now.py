"""Has a live server time its next decode steps, and finds out which steps those were."""

import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuprobe.live.recording.timing_request import Listener, RefusedError, TimingRequest
from gpuprobe.model import recording_format as layout
from gpuprobe.model.manifest import PROCESSES, read_manifest
from gpuprobe.model.recording_format import Answer
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.readers.recording import run_folder
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from gpuprobe.record.claim import is_held_by_its_worker
from gpuprobe.util.errors import DamagedFileError, GpuprobeError, InputError

# Prefill and mixed steps between the decode steps are timed too, up to a point.
_MOST_STEPS_FOR_EACH, _SPARE_STEPS = 4, 20
_IDLE_REPLICA_SECONDS = 2


class NotTimedError(GpuprobeError):
    exit_code = 3


class Timed(NamedTuple):
    choice: Choice
    is_whole: bool  # or else time ran out


def living_workers(folder: Path) -> list[ProcessFile] | None:
    """None if no process at all is recording into the folder."""
    living = list(_living(folder))
    if any(file.facts.engine.name or file.facts.group is not None for file in living):
        return [file for file in living if file.facts.group is not None]
    return [f for f in living if _is_watched(f) or f.steps_begun] if living else None


def _living(folder: Path) -> Iterator[ProcessFile]:
    for path in sorted((folder / PROCESSES).glob(f"*{layout.SUFFIX}")):
        try:
            if _is_alive(path):
                yield ProcessFile(path)
        except (FileNotFoundError, DamagedFileError):
            continue  # Its process is about to write it anew.


def _is_alive(path: Path) -> bool:
    """Twice, since a process may have put a new file in the place of the one that was opened."""
    return is_held_by_its_worker(path) or is_held_by_its_worker(path)


def _is_watched(file: ProcessFile) -> bool:
    return bool(file.header["watch"] == layout.WATCH_ATTACHED and not file.header["watched_until"])


def listeners_of(workers: Sequence[ProcessFile]) -> list[Listener]:
    """Replicas that run dummy steps do so to keep pace with each other."""
    as_one = any(file.header["progress"]["dummy_steps"] for file in workers)

    def group(file: ProcessFile) -> object:
        is_alone = file.facts.group is None and file.facts.rank is None
        return file.path if is_alone else None if as_one else file.facts.group

    return [Listener(file.path, group(file)) for file in workers if _is_watched(file)]


def time_next_steps(folder: Path, decode_steps: int, seconds: float) -> Timed:
    deadline = time.monotonic() + seconds
    workers = _ready_workers(folder, deadline, seconds)
    request = TimingRequest(folder, listeners_of(workers), deadline)
    wait = _Wait(request)
    try:
        with request:
            request.ask(*_steps_to_ask_for(workers, decode_steps))
            request.wait_until(wait.is_over)
    except RefusedError as error:
        raise _cannot_time(folder, ProcessFile(error.path)) from None
    except TimeoutError:
        if not wait.steps():
            raise _why_nothing(folder, request, seconds) from None
        return Timed(_choice_of(workers, wait.steps()), is_whole=False)
    except OSError as error:
        raise InputError(
            folder, f"cannot write there ({error.strerror})", "run this as the folder's owner"
        ) from error
    return Timed(_choice_of(workers, wait.steps()), is_whole=True)


def _ready_workers(folder: Path, deadline: float, seconds: float) -> list[ProcessFile]:
    folder.stat()
    if not run_folder.recognises(folder):
        raise InputError(
            folder, "it is not a run folder", "give the one that a server is recorded into"
        )
    if (manifest := read_manifest(folder)) and manifest.timing == "off" and not manifest.ended:
        raise InputError(folder, *_TIMING_IS_OFF)
    while (workers := living_workers(folder)) is not None:
        for file in workers:
            has_started = file.steps_begun or any(p.name == "warm_up" for p in file.facts.phases)
            is_refused = file.header["watch"] == layout.WATCH_REFUSED
            if not _is_watched(file) and (has_started or is_refused):
                raise _cannot_time(folder, file)
        # Other nodes may record into folders of their own, and no step runs without them.
        is_complete = any(
            f.steps_begun or len(workers) >= (f.facts.world_size or 1) for f in workers
        )
        if is_complete and all(map(_is_watched, workers)):
            return workers
        if time.monotonic() > deadline:
            raise NotTimedError(
                f"no step was timed in {seconds:g} s: the server is still starting, or has run no "
                f"step; wait for it with `gpuprobe wait {shlex.quote(str(folder))}`"
            )
        time.sleep(0.2)
    raise _stopped(folder)


_TIMING_IS_OFF = (
    "it is recorded with --timing off, so no kernel can be timed",
    "start the server again without that option",
)


def _stopped(folder: Path) -> InputError:
    name = shlex.quote(str(folder))
    return InputError(
        folder,
        "no server is recording into it: it has stopped, or has not yet begun",
        f"start it with `gpuprobe record -o {name}`, or see what was recorded with "
        f"`gpuprobe report {name}`",
    )


def _cannot_time(folder: Path, file: ProcessFile) -> InputError:
    if layout.TIMING_MODES[file.header["timing"]] == "off":
        return InputError(folder, *_TIMING_IS_OFF)
    said = [text for text in file.problems if "still counted" in text or "not watched" in text]
    why = said[-1].rstrip(".") if said else "It has not initialised CUDA with the recorder loaded"
    return InputError(
        folder,
        f"process {file.header['pid']} cannot time kernels. {why}",
        "check the host with `gpuprobe doctor`, and start the server again",
    )


def _steps_to_ask_for(workers: Sequence[ProcessFile], decode_steps: int) -> tuple[int, int]:
    """One more comes first, since it may queue behind work that is not traced."""
    done = [file.header["progress"] for file in workers]
    has_replicas = any((file.facts.engine.data_parallel or 1) > 1 for file in workers)
    if not (has_replicas or any(own["dummy_steps"] for own in done)):
        return _MOST_STEPS_FOR_EACH * decode_steps + _SPARE_STEPS, decode_steps
    # Replicas differ in which steps decode, so only a fixed number ends on all at once.
    like_decode = sum(int(own["decode_steps"] + own["dummy_steps"]) for own in done)
    each = sum(int(own["working_steps"]) for own in done) / max(like_decode, 1)
    return 1 + round(decode_steps * min(max(each, 1), _MOST_STEPS_FOR_EACH)), 0


class _Wait:
    def __init__(self, request: TimingRequest) -> None:
        self._request = request
        self._answers: dict[Path, np.void] = {}
        self._waiting: list[int] = []
        self._moved = time.monotonic()

    def is_over(self) -> bool:
        """A replica that has no requests is not waited for."""
        self._answers |= self._request.answers()
        waiting = {p: own for p, own in self._answers.items() if own["answer"] != Answer.DONE}
        if not all(map(_is_alive, waiting)):
            raise _stopped(self._request.folder)
        if (counts := [int(own["working_steps"]) for own in waiting.values()]) != self._waiting:
            self._waiting, self._moved = counts, time.monotonic()
        groups = {group for path, group in self._request.listeners if path in waiting}
        finished = {group for path, group in self._request.listeners} - groups
        is_idle = time.monotonic() > self._moved + _IDLE_REPLICA_SECONDS
        return not waiting or bool(finished and is_idle)

    def steps(self) -> dict[Path, Indexes]:
        return {
            path: Indexes(int(own["first_asked_step"]) + 1, int(own["last_asked_step"]))
            for path, own in self._answers.items()
            if own["last_asked_step"] > own["first_asked_step"]
        }


def _why_nothing(folder: Path, request: TimingRequest, seconds: float) -> GpuprobeError:
    if not all(_is_alive(path) for path, _ in request.listeners):
        return _stopped(folder)
    why = "the server is idle; send it requests meanwhile, or give a longer --timeout"
    if not request.has_turn:
        why = "another `gpuprobe time` or `accept` is timing it; try again when that has ended"
    elif request.is_unanswered:
        why = f"not every rank answered; ask `gpuprobe status {shlex.quote(str(folder))}` why"
    return NotTimedError(f"no step was timed in {seconds:g} s: {why}")


def _choice_of(workers: Sequence[ProcessFile], steps: dict[Path, Indexes]) -> Choice:
    timed = [file for file in workers if file.path in steps]
    ranks = tuple(file.facts.rank for file in timed if file.facts.rank is not None)
    distinct = set(steps.values())
    return Choice(
        ranks=ranks if len(ranks) == len(timed) < len(workers) else (),
        indexes=distinct.pop() if len(distinct) == 1 else None,
        by_process=tuple(
            (
                file.header["host"].decode(errors="replace"),
                int(file.header["pid"]),
                steps[file.path],
            )
            for file in timed
        ),
    )
