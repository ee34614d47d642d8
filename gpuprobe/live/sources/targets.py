"""The four ways to name a server: its log, its run folder, its pid and its unit."""

import contextlib
import os
import platform
from datetime import datetime
from pathlib import Path

from gpuprobe.live.sources import locating
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.sources.followed_log import FollowedLog
from gpuprobe.live.sources.log_sources import LogFile, PipedLog, SavedOutput, source_of, unreadable
from gpuprobe.live.sources.log_writers import CLIENTS, last_line_moments
from gpuprobe.live.sources.pipes import Feeder
from gpuprobe.live.sources.processes import Proc, describe
from gpuprobe.live.sources.systemd import Journal, Unit
from gpuprobe.live.sources.target_base import Target
from gpuprobe.model.manifest import GPU_SAMPLES, MANIFEST, OUTPUT, Manifest, read_manifest
from gpuprobe.model.phases import ENDED_PHASES
from gpuprobe.record.running import started_for
from gpuprobe.util.errors import GpuprobeError

_LAUNCH_SECONDS = 5  # between the manifest and the command's first process
_OLD_SECONDS = 120


class LogTarget(Target):
    def __init__(self, path: Path, since: float) -> None:
        super().__init__()
        self._source = source_of(path)
        self.log = FollowedLog([self._source])
        self._since = since
        self._holders: list[Proc] = []
        self.is_other_file = False  # it is old, has no writer, and no line of it is a server's
        self._was_seen = False

    def search(self, seen: Evidence) -> list[int]:
        if not isinstance(self._source, LogFile):
            return []
        self._holders, self.writers = locating.writers_of(self._source.path)
        self.has_hidden_source = locating.has_hidden_source(self._holders, self.writers)
        return locating.server_behind(self.writers, seen.log.state.pids, seen.log.written or 0)

    def writer_started(self, seen: Evidence) -> float | None:
        return min((proc.started for proc in self._holders), default=None)

    def conclude(self, seen: Evidence) -> None:
        self._was_seen |= bool(seen.procs)
        is_fresh = (seen.log.changed or 0) >= self._since
        seen.shows_life |= is_fresh or bool(self._holders) or self._pipe_shows_life(seen)
        is_old = (seen.log.written or seen.now) < seen.now - _OLD_SECONDS
        is_unused = isinstance(self._source, LogFile) and not (self._holders or self._was_seen)
        has_text = bool(self.log and self.log.bytes_read)
        self.is_other_file = is_old and is_unused and has_text and not seen.log.state.is_server_log
        seen.shows_life &= not self._source.ended
        if self._was_seen:
            seen.alive = bool(seen.living)
        elif seen.log.state.phase not in ENDED_PHASES:
            seen.caveats.append(
                "This is only the last state in the log. The server's process was not found here, "
                "so it may have exited, or stalled without logging it: give --pid or --unit."
            )

    def _pipe_shows_life(self, seen: Evidence) -> bool:
        source, log = self._source, seen.log.state
        if not isinstance(source, PipedLog) or source.ended:
            return False
        if source.written or source.feeder in (Feeder.ENGINE, Feeder.PROGRAM, Feeder.CONTAINER_LOG):
            return True
        is_old = max(last_line_moments(log), default=seen.now) < self._since - _OLD_SECONDS
        may_be_dead = is_old or source.feeder is Feeder.TAIL
        if may_be_dead and log.was_ready:
            seen.caveats.append(
                "The pipe has delivered only old lines, and can stay open after the server dies: "
                "give --pid."
            )
        return not may_be_dead


class FolderTarget(Target):
    def __init__(self, folder: Path, since: float) -> None:
        super().__init__()
        self._path, self._since = folder, since
        self._noted = 0.0  # the manifest that we hold is no older than this
        self._manifest = self._read_manifest()
        self._is_open = self._manifest is not None and not self._manifest.command
        self._was_seen = False
        self._logging: int | None = None
        self.folder = folder
        if not self._is_open:
            self.log = FollowedLog([SavedOutput(folder)])
            self.gpu_samples = folder / GPU_SAMPLES

    def _read_manifest(self) -> Manifest | None:
        self._noted = _last_noted(self._path)
        try:
            return read_manifest(self._path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unreadable(self._path, error) from error

    def gather(self, now: float) -> Evidence:
        old, self._manifest = self._manifest, self._read_manifest()
        new = self._manifest
        if old and (not new or (new.start, new.started) != (old.start, old.started)):
            self.replaced = True
            return Evidence(now, "The run was restarted, or its folder was replaced.")
        seen = super().gather(now)
        if seen.alive or self._is_open:
            return seen
        # What has been seen is the last start's, if the next has yet to note itself.
        self.replaced = bool(locating.unrecorded_server(self._path, self._noted))
        is_restarting = self.replaced or locating.is_about_to_record(self._path, self._noted)
        if is_restarting or self._has_a_new_start():
            return Evidence(now, "It is being restarted.")
        return seen

    def _has_a_new_start(self) -> bool:
        with contextlib.suppress(OSError):
            found = read_manifest(self._path)
            return bool(found and self._manifest and found.start != self._manifest.start)
        return False

    def search(self, seen: Evidence) -> list[int]:
        if self._manifest and self._manifest.ended:
            return []
        # A shell that has taken `env`'s variables hands them to all that it runs.
        return [one.pid for one in started_for(self._path) if one.engine or not self._is_open]

    def conclude(self, seen: Evidence) -> None:
        manifest, ranks = self._manifest, seen.run.ranks if seen.run else []
        self._was_seen |= bool(seen.procs)
        seen.shows_life |= (seen.log.changed or 0) >= self._since
        if manifest is None:
            seen.caveats.append("The manifest is damaged, so the exit code is not known.")
        elif not self._is_open:
            seen.started = _moment(manifest.started)
        if manifest and manifest.ended:
            seen.alive, seen.exit_code, seen.ended = (
                False,
                manifest.exit_code,
                _moment(manifest.ended),
            )
        elif seen.living:
            seen.alive = True
            self._follow_front_end(seen)
        elif self._is_open and not (seen.run and seen.run.pids) and not self._was_seen:
            seen.pending = "No process has recorded into this folder yet."
        elif self._is_out_of_sight(seen):
            seen.caveats.append(
                "The run's processes are not visible from here: they are on another host, in "
                "another pid namespace or owned by another user. Whether they are alive is not "
                "known."
            )
        elif ranks or self._is_open or seen.now > (seen.started or 0) + _LAUNCH_SECONDS:
            seen.alive = False
            seen.caveats.append(
                "No process of the run is left on this host, and "
                + (
                    "`gpuprobe env` does not record an exit code."
                    if self._is_open
                    else "`gpuprobe record` saved no exit code."
                )
            )

    def _is_out_of_sight(self, seen: Evidence) -> bool:
        if seen.run and seen.run.ranks:
            return any(snapshot.pid not in seen.named for snapshot in seen.run.ranks)
        if self._manifest is None or self._manifest.host != platform.node():
            return not self._was_seen
        is_anothers = os.geteuid() not in (0, self._path.stat().st_uid)
        return is_anothers or bool(locating.writers_of(self._path / OUTPUT)[0])

    def _follow_front_end(self, seen: Evidence) -> None:
        """A folder of `env` has no log of its own."""
        front = next((proc for proc in seen.living if proc.front_end_of), None)
        if self._is_open and front and front.pid != self._logging:
            self._logging = front.pid
            if self.log:
                self.log.close()
            self.log = _log_of_files(locating.output_files(front.pid))


class PidTarget(Target):
    def __init__(self, pid: int, log: Path | None) -> None:
        super().__init__()
        self._pid, self._given_log = pid, log
        self._root = describe(pid)
        self._exit_code: int | None = None
        if self._root is None and not (log and log.is_file()):
            raise self._not_there()
        top = self._root
        while top and top.engine and (parent := describe(top.parent)) and parent.engine:
            top = parent
        self.tree.adopt([top.pid] if top else [])

    def _not_there(self) -> GpuprobeError:
        return GpuprobeError(
            f"--pid {self._pid}: there is no such process; if it has exited, give its log, and if "
            "it is in a container, give its pid on this host"
        )

    def gather(self, now: float) -> Evidence:
        self.log = self.log or self._find_log()
        return super().gather(now)

    def _find_log(self) -> FollowedLog | None:
        if self._given_log is None:
            return _log_of_files(locating.output_files(self._pid))
        is_there = str(self._given_log) == "-" or os.path.exists(self._given_log)
        return FollowedLog([source_of(self._given_log)]) if is_there else None

    def writer_started(self, seen: Evidence) -> float | None:
        return seen.started if self._given_log is None else None

    def conclude(self, seen: Evidence) -> None:
        if self._root is None and seen.log.state.phase not in ENDED_PHASES:
            raise self._not_there()
        root = seen.procs.get(self._pid)
        self._exit_code = seen.exit_code = root.exit_code if root else self._exit_code
        # A launcher may leave its server behind and exit.
        seen.alive = any(p.pid == self._pid or p.front_end_of for p in seen.living)
        if not seen.alive and seen.exit_code is None and self.folder:
            with contextlib.suppress(OSError):
                manifest = read_manifest(self.folder)
                seen.exit_code = manifest.exit_code if manifest else None
        if self.log is None and self.folder and (self.folder / OUTPUT).is_file():
            self.log = FollowedLog([SavedOutput(self.folder)])
        elif self.log is None:
            seen.caveats.append(
                f"{self._given_log} is not there yet."
                if self._given_log
                else (
                    "Its output does not go to a file that gpuprobe can read: give its log with "
                    "--pid."
                )
            )
        _allow_for_clients(seen)


class UnrecordedTarget(PidTarget):
    """A server that `record` started while the folder's disk was full."""

    def __init__(self, pid: int, folder: Path) -> None:
        super().__init__(pid, None)
        self._path, self._noted = folder, _last_noted(folder)

    def gather(self, now: float) -> Evidence:
        self.replaced = _last_noted(self._path) != self._noted
        return Evidence(now, "It has been restarted.") if self.replaced else super().gather(now)

    def conclude(self, seen: Evidence) -> None:
        super().conclude(seen)
        seen.caveats.append("It is not being recorded, because the disk was full when it started.")


class UnitTarget(Target):
    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self._unit = unit
        self._first = self._state = unit.state()
        pid = self._state.pid
        self.tree.adopt([pid] if pid else [])
        files = _log_of_files(locating.output_files(pid) if pid else [])
        self.log = files or FollowedLog([Journal(unit, self._state.invocation)])

    def gather(self, now: float) -> Evidence:
        state = self._state = self._unit.state()
        has_new_pid = state.pid is not None and state.pid != self._first.pid
        if has_new_pid or state.invocation not in ("", self._first.invocation):
            self.replaced = True
            return Evidence(now, "The unit has been restarted.")
        return super().gather(now)

    def conclude(self, seen: Evidence) -> None:
        state = self._state
        seen.sources.append("systemd")
        seen.restart_expected = state.start_is_due or state.restarts_on_failure
        if state.has_ended or state.active == "deactivating":
            seen.alive, seen.exit_code = False, state.exit_code
            seen.supervisor_says = "" if state.result in ("", "success") else state.result
            seen.restart_expected = state.start_is_due or (
                state.restarts_on_failure and bool(seen.supervisor_says)
            )
        elif state.pid is None:
            seen.pending = "systemd is preparing to start it."
        elif seen.living:
            seen.alive = True
            _allow_for_clients(seen)
        else:
            seen.caveats.append(f"Its main process, {state.pid}, is not visible from here.")
            seen.shows_life = not seen.procs and state.active == "active"


def of_path(path: Path, since: float) -> Target | None:
    """None while nothing is there, or only the beginnings of a run folder."""
    try:
        is_folder = str(path) != "-" and path.is_dir()
        may_have_had_no_room = is_folder or (str(path) != "-" and not path.exists())
        if may_have_had_no_room and (pid := locating.unrecorded_server(path, _last_noted(path))):
            with contextlib.suppress(GpuprobeError):  # It has just ended.
                return UnrecordedTarget(pid, path)
        if is_folder:
            return FolderTarget(path, since) if (path / MANIFEST).exists() else None
        return LogTarget(path, since) if str(path) == "-" or path.exists() else None
    except OSError as error:
        raise unreadable(path, error) from error


def _last_noted(folder: Path) -> float:
    """When `record` last wrote the manifest."""
    try:
        return (folder / MANIFEST).stat().st_mtime
    except OSError:
        return 0


def _allow_for_clients(seen: Evidence) -> None:
    clients = [proc.name for proc in seen.living if proc.name in CLIENTS]
    if seen.alive and clients and not any(proc.engine for proc in seen.living):
        seen.alive, seen.shows_life = None, True
        seen.caveats.append(
            f"The server runs behind {clients[0]}, so a stall cannot be seen: give its own pid."
        )


def _log_of_files(paths: list[Path]) -> FollowedLog | None:
    return FollowedLog([LogFile(path) for path in paths]) if paths else None


def _moment(text: str) -> float | None:
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return None
