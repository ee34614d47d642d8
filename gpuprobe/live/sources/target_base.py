"""Gathers the evidence on one start of a server. Subclasses know where to find it."""

import platform
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuprobe.live.recording.run import RecordedRun
from gpuprobe.live.recording.snapshot import RankSnapshot
from gpuprobe.live.sources.activity import Activity, Move
from gpuprobe.live.sources.clocks import Stamps
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.sources.followed_log import FollowedLog, LogView
from gpuprobe.live.sources.gpus import GpuWatch
from gpuprobe.live.sources.listening import connections, find_listener, listens
from gpuprobe.live.sources.locating import recording_processes
from gpuprobe.live.sources.log_sources import LogFile
from gpuprobe.live.sources.log_writers import CLIENTS, may_be_a_new_start, may_have_announced
from gpuprobe.live.sources.processes import Proc, ProcessTree
from gpuprobe.model.log_state import LogState
from gpuprobe.model.phases import ENDED_PHASES
from gpuprobe.readers.logs.clock import least_age
from gpuprobe.record.running import run_folder_of

_CLOCK_GRAIN_SECONDS = 0.05
_SEARCH_SHARE = 0.1  # of the time, at most, on a host with very many processes


class Target:
    replaced = False  # another start has taken its place
    gpu_samples: Path | None = None

    def __init__(self) -> None:
        self.log: FollowedLog | None = None
        self.folder: Path | None = None
        self.tree = ProcessTree()
        self.writers: list[Proc] = []  # whose output may reach the log, in the tree or not
        self.has_hidden_source = False  # one of them passes on a pipe whose writer we cannot see
        self._first_progress: tuple[int, int] | None = None  # of the log, at the first look
        self._orphaned: tuple[int, int] | None = None  # likewise, when only wrappers were left
        self._run: RecordedRun | None = None
        self._recorders: dict[int, int | None] = {}  # as from recording_processes
        self._sought: set[int] = set()
        self._seen: set[int] = set()
        self._moves: dict[tuple[str | None, int], tuple[int, Move]] = {}
        self._front_end: int | None = None
        self._last_look: float | None = None
        self._next_search = 0.0
        self._activity = Activity()
        self._gpus = GpuWatch()
        self._stamps = Stamps()
        self._since = 0.0  # when we began

    def search(self, seen: Evidence) -> list[int]:
        """Pids to add to the tree. It is not asked while a front end is there."""
        return []

    def conclude(self, seen: Evidence) -> None:
        """Says whether it is alive and how it ended. It may find a log only now."""
        raise NotImplementedError

    def writer_started(self, seen: Evidence) -> float | None:
        """When the process that writes the log began, if it is no engine that we know."""
        return None

    def gather(self, now: float) -> Evidence:
        if step := self._stamps.begin_look(now):
            self._follow_clock(step)
        # Processes first, so that the last words of one that is gone have been read.
        seen = Evidence(now, procs=self.tree.snapshot(), activity=self._activity)
        if self.log:
            seen.log = self.log.read()
            seen.caveats += [source.problem for source in self.log.sources if source.problem]
            if self.log.behind:
                seen.pending = f"Still reading the log: {self.log.bytes_read / 1e6:,.0f} MB so far."
                return seen
        if time.monotonic() >= self._next_search and not any(p.front_end_of for p in seen.living):
            began = time.monotonic()
            self._adopt(self.search(seen), seen)
            self._next_search = began + (time.monotonic() - began) / _SEARCH_SHARE
        self._read_recordings(seen)
        self._place_log(seen)
        self._drop_earlier_starts(seen)
        self._name_processes(seen)
        self._activity.update(seen.procs, now)
        self._miss_front_end(seen)
        log, started = self.log, seen.started
        self.conclude(seen)
        if seen.started != started:
            seen.started = self._placed(seen.started)
        seen.ended = self._placed(seen.ended)
        if self.log and self.log is not log:
            return self.gather(now)
        self._allow_for_unstamped_lines(seen)
        self._find_listener(seen)
        seen.connections = connections(seen)
        seen.folder = self.folder
        living = {proc.pid for proc in seen.living}
        self._look_at_gpus(seen, living)
        found = {
            "log": seen.log.state.is_server_log,
            "recording": seen.run and seen.run.pids,
            "processes": seen.procs,
            "gpus": seen.gpus,
        }
        seen.sources += [name for name, there in found.items() if there]
        self._last_look = now
        return seen

    def _follow_clock(self, step: float) -> None:
        """What we remember stays as old as it was."""
        self._activity.follow_clock(step)
        self._moves = {key: (n, move.later_by(step)) for key, (n, move) in self._moves.items()}
        self._last_look = self._last_look and self._last_look + step
        self._since += step

    def _placed(self, stamp: float | None) -> float | None:
        return stamp and self._stamps.place(stamp)

    def _place_log(self, seen: Evidence) -> None:
        log = seen.log
        names = "written", "changed", "moved", "phase_began"
        placed: dict[str, Any] = {name: self._placed(getattr(log, name)) for name in names}
        seen.log = replace(log, **placed)

    def _allow_for_unstamped_lines(self, seen: Evidence) -> None:
        """vLLM's access lines have no time, so health checks make a hung server's log look new."""
        log, state = seen.log, seen.log.state
        if not (state.ends_unstamped and state.was_ready and state.last_line_time and log.written):
            return
        age = least_age(state.last_line_time, log.written, state.first_line_time, seen.started)
        log = replace(log, unstamped_seconds=age)
        if log.moved_before_us and log.moved:
            log = replace(
                log, moved=min(log.moved, log.moment_of(state.last_move_time) or log.moved)
            )
        seen.log = log

    def _look_at_gpus(self, seen: Evidence, pids: set[int]) -> None:
        seen.gpus = self._gpus.look(self.gpu_samples, pids, seen.now)
        for pid, move in list(self._gpus.moves.items()):
            seen.gpu_moves[pid] = Move(self._stamps.place(move.time), move.what)
            if move.time > seen.now + 1:  # It would hide all later ones.
                del self._gpus.moves[pid]

    def _adopt(self, pids: list[int], seen: Evidence) -> None:
        if set(pids) - seen.procs.keys():
            self.tree.adopt(pids)
            seen.procs = self.tree.snapshot()

    def _read_recordings(self, seen: Evidence) -> None:
        if self.folder is None:
            self.folder = next(filter(None, (run_folder_of(p.pid) for p in seen.living)), None)
        if self.folder is None:
            return
        self._run = self._run or RecordedRun(self.folder)
        seen.run = self._run.poll()
        self._stamps.learn(seen.run.clock_settings)
        if new := {*seen.run.pids, *(snapshot.pid for snapshot in seen.run.ranks)} - self._sought:
            self._sought |= new
            self._recorders |= recording_processes(self.folder, new)
            self._adopt([pid for own in new if (pid := self._recorders.get(own))], seen)
        for snapshot in seen.run.ranks:
            seen.rank_moves[snapshot.host, snapshot.pid] = self._move_of(snapshot, seen)

    def _move_of(self, snapshot: RankSnapshot, seen: Evidence) -> Move:
        """Another host's clock may differ from ours, so what we saw ourselves bounds its time."""
        count, move = self._moves.get((snapshot.host, snapshot.pid), (None, None))
        if move is None or count != snapshot.moves:
            moment = min((snapshot.last_move_ns or snapshot.created_ns) / 1e9, seen.now)
            if move and self._last_look:
                moment = max(moment, self._last_look)
                seen.shows_life = True
            move = Move(moment, snapshot.last_move or "started")
            self._moves[snapshot.host, snapshot.pid] = snapshot.moves, move
        return move

    def _drop_earlier_starts(self, seen: Evidence) -> None:
        """A new start may not have written to the log or the folder yet."""
        fronts = [proc.started for proc in seen.living if proc.front_end_of]
        seen.started = min(fronts or [proc.started for proc in seen.living], default=None)
        log, writer = seen.log, min(fronts) if fronts else self.writer_started(seen)
        is_older = writer and log.changed and log.changed < writer - _CLOCK_GRAIN_SECONDS
        own_pids = {proc.own_pid for proc in seen.procs.values()}
        names_others = fronts and log.state.pids and not own_pids.intersection(log.state.pids)
        if (log.state.is_server_log and (is_older or names_others)) or self._is_old_ending(seen):
            seen.log = LogView(LogState(phase="starting"), log.written, phase_began=writer)
            seen.caveats.append(
                "The last start in the log belongs to an earlier process, and is ignored."
            )
        if seen.run and fronts:
            seen.run.ranks = [
                snapshot
                for snapshot in seen.run.ranks
                if snapshot.host != platform.node()
                or self._recorders.get(snapshot.pid) in seen.procs
                or snapshot.created_ns / 1e9 > min(fronts)
            ]

    def _is_old_ending(self, seen: Evidence) -> bool:
        """The file's time cannot tell, since any line of a new start renews it."""
        if self.log is None:
            return False
        log, procs = seen.log.state, [*seen.living, *self.writers]
        self._first_progress = self._first_progress or _progress(log)
        if log.phase not in ENDED_PHASES or _progress(log) != self._first_progress:
            return False
        if self._front_end and all(proc.pid != self._front_end for proc in seen.living):
            return False
        files = [source.path for source in self.log.sources if isinstance(source, LogFile)]
        return may_be_a_new_start(procs, log, files, self.log.bytes_read)

    def _name_processes(self, seen: Evidence) -> None:
        by_own_pid: dict[int, Proc] = {proc.own_pid: proc for proc in seen.procs.values()}
        for pid in [*seen.log.state.pids, *(rank.pid for rank in seen.log.state.ranks if rank.pid)]:
            if pid in by_own_pid or pid in self._seen:
                seen.named[pid] = by_own_pid.get(pid)
                self._seen.add(pid)
        for snapshot in seen.run.ranks if seen.run else ():
            if found := self._recorders.get(snapshot.pid):
                seen.named[snapshot.pid] = seen.procs.get(found)
            elif snapshot.pid in by_own_pid or self._surely_gone(snapshot):
                seen.named[snapshot.pid] = by_own_pid.get(snapshot.pid)

    def _surely_gone(self, snapshot: RankSnapshot) -> bool:
        if snapshot.pid not in self._recorders and snapshot.host == platform.node():
            moved = self._moves[snapshot.host, snapshot.pid][1].time
            if self._last_look is None or moved < self._last_look:
                return True
            self._recorders[snapshot.pid] = None  # It moves, so it is in a namespace that we lack.
        return False

    def _miss_front_end(self, seen: Evidence) -> None:
        fronts = (proc for proc in seen.living if proc.front_end_of)
        if oldest := min(fronts, key=lambda proc: proc.started, default=None):
            self._front_end = oldest.pid
        if self._front_end and all(proc.pid != self._front_end for proc in seen.living):
            seen.lost_front_end = True
            zombie = seen.procs.get(self._front_end)
            seen.exit_code = zombie.exit_code if zombie else None

    def _find_listener(self, seen: Evidence) -> None:
        log = seen.log.state
        if fronts := [proc for proc in seen.living if proc.front_end_of]:
            self._orphaned = None
            find_listener(seen, fronts)
        elif log.was_ready and self._has_lost_its_announcer(seen):
            port = log.address[1] if log.address else None
            seen.place = f"port {port}" if port else "any known port"
            seen.listening = bool(port and listens([*seen.living, *self.writers], port))

    def _has_lost_its_announcer(self, seen: Evidence) -> bool:
        """A restart loop or a launch script may live on, and hold a dead server's log open."""
        log, procs = seen.log, [*seen.living, *self.writers]
        if not procs:
            return self._orphaned == _progress(log.state)
        log_bytes = self.log.bytes_read if self.log else 0
        is_there = self.has_hidden_source or any(
            proc.engine
            or proc.name in CLIENTS
            or proc in seen.named.values()
            or may_have_announced(proc, log.state, log.changed, log_bytes)
            for proc in procs
        )
        self._orphaned = None if is_there else _progress(log.state)
        return not is_there

    def close(self) -> None:
        self._gpus.close()
        if self.log:
            self.log.close()


def _progress(log: LogState) -> tuple[int, int]:
    return log.starts, log.moves
