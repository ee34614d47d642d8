"""Follows a run folder's recordings."""

import os
import platform
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from gpuprobe.analysis.steps import rank_numbers
from gpuprobe.live.recording.process import RecordedProcess
from gpuprobe.live.recording.snapshot import RankSnapshot, RunSnapshot
from gpuprobe.model import recording_format as layout
from gpuprobe.model.manifest import PROCESSES, Manifest, read_manifest
from gpuprobe.model.trace import Process, Trace
from gpuprobe.readers.common.merging import absorb_all
from gpuprobe.readers.common.workers import Worker, creation_time, spells, workers_of
from gpuprobe.readers.recording.restarts import latest_start
from gpuprobe.readers.recording.sealed.side_files import side_files_in
from gpuprobe.util.errors import InputError


class RecordedRun:
    """A poll costs the same however long the run is."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._started: str | None = None
        self._processes: dict[Path, RecordedProcess] = {}
        self._of_earlier_starts: set[Path] = set()

    def poll(self) -> RunSnapshot:
        try:
            return self._poll(self._manifest())
        except PermissionError as error:
            raise InputError(
                self.folder,
                "you have no permission to read its recordings",
                "run this as the folder's owner",
            ) from error

    def _poll(self, manifest: Manifest | None) -> RunSnapshot:
        files = self._outlines(manifest)
        trace = self._latest_start(files, made_by_env=bool(manifest and not manifest.command))
        kept = {id(process) for process in trace.processes}
        self._of_earlier_starts = {
            path
            for path, file in files.items()
            if file.processes and id(file.processes[0]) not in kept
        }
        latest = {path: file for path, file in files.items() if path not in self._of_earlier_starts}
        for path in self._of_earlier_starts:
            self._processes[path].let_go()
        workers = self._workers(latest, trace.engine.name is not None)
        ranks = self._snapshots(workers, trace.engine.name is not None)
        followed = [self._processes[path] for path in workers]
        return RunSnapshot(
            engine=trace.engine,
            world_size=trace.world_size,
            synthetic=trace.synthetic,
            pids=[process.pid for process in trace.processes if process.pid is not None],
            ranks=ranks,
            caveats=[*trace.caveats, *(text for one in followed for text in one.caveats())],
            clock_settings=list({setting for one in followed for setting in one.clock_settings()}),
        )

    def _manifest(self) -> Manifest | None:
        try:
            manifest = read_manifest(self.folder)
        except OSError:
            return None
        if manifest and manifest.started != self._started:  # Another run has taken the name.
            self._started = manifest.started
            self._processes = {
                path: process
                for path, process in self._processes.items()
                if path.exists() and not manifest.is_of_an_earlier_start(creation_time(path))
            }
        return manifest

    def _paths(self) -> list[Path]:
        """Oldest first: the front end knows the requested mode before the engine overwrites it."""
        folder = self.folder / PROCESSES
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            names = []
        found = {folder / n for n in names if n.endswith(layout.SUFFIX) and not n.startswith(".")}
        return sorted(found | set(self._processes), key=lambda p: (creation_time(p) or 0, p))

    def _outlines(self, manifest: Manifest | None) -> dict[Path, Trace]:
        paths = self._paths()
        if manifest:
            paths = [p for p in paths if not manifest.is_of_an_earlier_start(creation_time(p))]
        found = {path: self._outline(path) for path in paths}
        return {path: outline for path, outline in found.items() if outline}

    def _outline(self, path: Path) -> Trace | None:
        process = self._processes.get(path) or RecordedProcess(path)
        if path not in self._of_earlier_starts:
            process.read()
        if outline := process.outline():
            self._processes[path] = process
            return outline
        if not path.exists():
            return None
        note = f"The recording {path.name} {process.lost}, so a process is missing."
        return Trace(lacks_processes=True, caveats=[note])

    def _latest_start(self, files: Mapping[Path, Trace], made_by_env: bool) -> Trace:
        workers = workers_of(files.items())
        if restarted_at := _restart_under_way(files, workers):
            files = _made_since(restarted_at, files)
        try:
            return latest_start(self.folder, files, made_by_env)
        except InputError as error:
            # A report refuses to guess. Here the latest processes are those of interest.
            *earlier, _ = spells(workers)
            quiet_from = max((worker.last for spell in earlier for worker in spell), default=0)
            trace = Trace(caveats=[f"Only the latest processes are shown: {error.cause}."])
            old = {worker.source for spell in earlier for worker in spell}
            new = {worker.source for worker in workers} - old | set(_made_since(quiet_from, files))
            absorb_all(trace, [file for path, file in files.items() if path in new])
            return trace

    def _workers(self, files: Mapping[Path, Trace], is_engine: bool) -> dict[Path, Process]:
        workers = {worker.source for worker in workers_of(files.items())}
        processes = {path: file.processes[0] for path, file in files.items() if file.processes}
        if is_engine and all(process.group is None for process in processes.values()):
            # The engine has yet to name its workers, and its front end may have used a GPU.
            workers = {
                path
                for path, p in processes.items()
                if p.phases or len(p.hook_steps) or len(p.ranges)
            }
        # All are read before any is added up, or the first would seem to lag behind the others.
        return {
            path: process
            for path, process in processes.items()
            if path in workers and self._processes[path].follow()
        }

    def _snapshots(self, workers: Mapping[Path, Process], is_engine: bool) -> list[RankSnapshot]:
        now, sides = time.time_ns(), side_files_in(self.folder / PROCESSES)
        numbers, renumbered = rank_numbers(list(workers.values()))
        snapshots = []
        for number, (path, process) in zip(numbers, workers.items(), strict=True):
            snapshot = self._processes[path].snapshot(process, sides[path.stem], now)
            snapshot.rank_is_given = process.rank is not None and not renumbered
            if process.rank is not None or snapshot.steps_begun or not is_engine:
                snapshot.rank = number
            snapshots.append(snapshot)
        return sorted(
            snapshots, key=lambda snapshot: (snapshot.rank is None, snapshot.rank, snapshot.pid)
        )


def _made_since(time_ns: int, files: Mapping[Path, Trace]) -> dict[Path, Trace]:
    return {path: file for path, file in files.items() if (creation_time(path) or 0) > time_ns}


def _restart_under_way(files: Mapping[Path, Trace], workers: list[Worker]) -> int | None:
    """When the workers went quiet, if they are gone and a front end has begun since."""
    here = platform.node()
    if not workers or any(worker.process.host != here for worker in workers):
        return None
    quiet_from = max(worker.last for worker in workers)
    if not any(file.engine.name for file in _made_since(quiet_from, files).values()):
        return None
    latest = spells(workers)[-1]
    return None if any(psutil.pid_exists(w.process.pid or 0) for w in latest) else quiet_from
