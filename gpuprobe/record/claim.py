"""Takes a run folder for one start: a new folder, or that of a run that has ended."""

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuprobe.model.command_digest import command_digest
from gpuprobe.model.manifest import (
    GPU_SAMPLES,
    MANIFEST,
    NSYS_REPORT,
    OUTPUT,
    PROCESSES,
    RESULT,
    SCHEMA,
    EarlierStart,
    Manifest,
    create_run_folder,
    read_manifest,
    write_manifest,
)
from gpuprobe.record.bookmark import path_of_bookmark
from gpuprobe.record.side_file import has_room, is_being_written
from gpuprobe.util.errors import GpuprobeError, InputError, UnwritableFolderError

_LOCK = ".lock"
_NSYS, _NSYS_REPORT_NAME = Path(NSYS_REPORT).parts
_RECORDINGS = "*-*.gprec"
_NEW_NAME = "choose a new name with -o"
_MOST_HISTORY_BYTES = 256 << 10
_EARLIER_CAPTURES_KEPT = 2
# The workers of a server that was killed take a moment to follow it.
_DYING_SECONDS = 3


class DiskFullError(GpuprobeError):
    pass


class Claim:
    """Writes the manifest of `run`, to which it adds the earlier starts.

    Those take up to `history_bytes` of `share`, counting the manifest's draft.
    `command` is unmasked.
    """

    def __init__(
        self, folder: Path, run: Manifest, share: int, command: Sequence[str] = ()
    ) -> None:
        self._folder = folder
        self._lock: int | None = None
        self._previous: Manifest | None = None
        self._moved_capture: Path | None = None
        self.history_bytes = 2 * min(share // 8, _MOST_HISTORY_BYTES)
        try:
            self._take(run, command)
        except FileExistsError:
            raise _foreign(folder) from None
        except OSError as error:
            self._give_back()
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFullError(f"cannot write in {folder} ({error.strerror})") from error
            raise UnwritableFolderError(folder, error) from error
        except InputError:
            self.release()
            raise

    @property
    def is_short_of_room(self) -> bool:
        return self._lock is not None and not has_room(self._lock, 1)

    def _take(self, run: Manifest, command: Sequence[str]) -> None:
        folder = self._folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _previous_start(folder)  # Not even a lock is put into a folder that is not ours.
        has_locks = self._take_lock()
        if previous := _previous_start(folder):
            if not (has_locks or previous.ended):
                cause = (
                    "its file system does not support locks, so gpuprobe cannot tell whether its "
                    "run has ended"
                )
                raise InputError(folder, cause, _NEW_NAME)
            _wait_for_its_end(folder, previous)
            self._previous = previous
            run.start = previous.start + 1
            newest = run.earlier_recordings_until_ns = _newest_recording(folder)
            run.earlier_starts = _history(previous, newest, self.history_bytes // 2)
            self._move_capture_aside(previous.start)
        run.command_digest = command_digest(command, run.nsys, folder)
        create_run_folder(folder, run)

    def _take_lock(self) -> bool:
        """False if the file system has none. The kernel releases it if we are killed."""
        path = self._folder / _LOCK
        while self._lock is None:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                raise _live(self._folder, "another `record` is using it") from None
            except OSError:
                self._lock = descriptor
                return False
            if os.fstat(descriptor).st_nlink:
                self._lock = descriptor
            else:
                os.close(descriptor)  # Its holder has just released it.
        return True

    def _move_capture_aside(self, start: int) -> None:
        """nsys overwrites nothing, and an old capture must not pass for this start's."""
        if not (self._folder / _NSYS).exists():
            return
        earlier = sorted(self._folder.glob(f"{_NSYS}-start-*"), key=lambda p: p.stat().st_mtime)
        kept = [path for path in earlier if (path / _NSYS_REPORT_NAME).exists()]
        for path in set(earlier) - set(kept[-_EARLIER_CAPTURES_KEPT:]):
            shutil.rmtree(path, ignore_errors=True)
        self._moved_capture = (self._folder / _NSYS).rename(self._folder / f"{_NSYS}-start-{start}")

    def undo(self) -> None:
        """After a command that never started: the folder is as it was."""
        with contextlib.suppress(OSError):
            if self._previous:
                write_manifest(self._folder, self._previous)
            else:
                for path in (self._folder / name for name in (OUTPUT, GPU_SAMPLES, MANIFEST)):
                    path.unlink(missing_ok=True)
                    path_of_bookmark(path).unlink(missing_ok=True)
        self._give_back()

    def _give_back(self) -> None:
        with contextlib.suppress(OSError):
            if self._moved_capture:
                shutil.rmtree(self._folder / _NSYS, ignore_errors=True)
                self._moved_capture.rename(self._folder / _NSYS)
            if self._lock is not None and not (self._folder / MANIFEST).exists():
                (self._folder / PROCESSES).rmdir()
        self.release()

    def release(self) -> None:
        if self._lock is not None:
            path = self._folder / _LOCK
            with contextlib.suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(self._lock)):
                    path.unlink()
            os.close(self._lock)
            self._lock = None


def _foreign(
    folder: Path, what: str = "it exists and was not made by `gpuprobe record`"
) -> InputError:
    return InputError(folder, f"{what}, so it is never overwritten", _NEW_NAME)


def _live(folder: Path, sign: str) -> InputError:
    return InputError(folder, f"its run has not ended: {sign}", f"stop it, or {_NEW_NAME}")


def _previous_start(folder: Path) -> Manifest | None:
    """None if it is empty, but for what a `record` leaves that gets no further than this."""
    names = {name for name in os.listdir(folder) if not name.startswith(f".{MANIFEST}-")} - {_LOCK}
    if not names or (names == {PROCESSES} and not os.listdir(folder / PROCESSES)):
        return None
    if RESULT in names:
        raise _foreign(folder, "it holds a result of `gpuprobe accept`")
    found = read_manifest(folder) if (folder / MANIFEST).is_file() else None
    if found is None or found.schema > SCHEMA:
        raise _foreign(folder)
    if not found.command:
        raise _foreign(folder, "`gpuprobe env` made it")
    return found


def _wait_for_its_end(folder: Path, previous: Manifest) -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    while sign := _sign_of_life(folder, previous):
        if time.monotonic() > deadline:
            raise _live(folder, sign)
        time.sleep(0.1)


def _sign_of_life(folder: Path, previous: Manifest) -> str | None:
    """Host names and pids say nothing, since each container has its own."""
    from gpuprobe.record.running import started_for

    for path in (folder / PROCESSES).glob(_RECORDINGS):
        if is_held_by_its_worker(path):
            return f"a process still records into {PROCESSES}/{path.name}"
    if previous.ended:
        return None  # A stray child of the command is no server.
    if living := started_for(folder):
        return f"process {living[0].pid} ({living[0].name}) is still running"
    return "its server's output is still open" if is_being_written(folder / OUTPUT) else None


def is_held_by_its_worker(recording: Path) -> bool:
    try:
        descriptor = os.open(recording, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
    except OSError as error:
        return error.errno in (errno.EAGAIN, errno.EACCES)
    finally:
        os.close(descriptor)
    return False


def _newest_recording(folder: Path) -> int | None:
    """None if the clock has been set back, since new recordings would then pass for old ones."""
    times = (path.stem.partition("-")[2] for path in (folder / PROCESSES).glob(_RECORDINGS))
    newest = max((int(text) for text in times if text.isdecimal()), default=None)
    return newest if newest and newest < time.time_ns() else None


def _history(
    previous: Manifest, newest_recording: int | None, most_bytes: int
) -> list[EarlierStart]:
    """The oldest go first, but for the very first. The last always stays."""
    last = msgspec.convert(previous, EarlierStart, from_attributes=True)
    last.recordings_until_ns = newest_recording
    starts = [*previous.earlier_starts, last]
    # As they stand in the manifest, two levels in.
    sizes = [len(msgspec.json.format(msgspec.json.encode([[start]]))) for start in starts]
    while len(starts) > 1 and sum(sizes) > most_bytes:
        doomed = 1 if len(starts) > 2 else 0
        del starts[doomed], sizes[doomed]
    return starts
