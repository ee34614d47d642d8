"""What the server's processes did between two looks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuprobe.live.sources.processes import COMPILERS, Proc
from gpuprobe.live.status import Usage

# CPU time comes in ticks, so a shorter stretch shows only noise.
SHORTEST_STRETCH_SECONDS = 1.0
# Above what timers, heartbeats and health checks use.
_BUSY_CORES = 0.05
_BUSY_BYTES_PER_SECOND = 100e3
_GROWTH_BYTES = 2e6


class Move(NamedTuple):
    time: float  # on the wall clock
    what: str

    def later_by(self, seconds: float) -> "Move":
        return Move(self.time + seconds, self.what)


def latest(moves: Iterable[Move | None]) -> Move | None:
    """The first of those that are equally late."""
    return max(filter(None, moves), key=lambda move: move.time, default=None)


@dataclass
class Activity:
    """By pid. CPU time is kept apart, since a process that waits may spin."""

    work: dict[int, Move] = field(default_factory=dict)
    cpu: dict[int, Move] = field(default_factory=dict)
    seen_running: dict[int, float] = field(default_factory=dict)  # when last
    usage: Usage | None = None
    watched_seconds: float = 0
    _before: tuple[float, Mapping[int, Proc]] | None = None
    _most_memory: dict[int, int] = field(default_factory=dict)

    def follow_clock(self, step: float) -> None:
        for moves in self.work, self.cpu:
            moves.update({pid: move.later_by(step) for pid, move in moves.items()})
        self.seen_running = {pid: time and time + step for pid, time in self.seen_running.items()}
        self._before = self._before and (self._before[0] + step, self._before[1])

    def update(self, procs: Mapping[int, Proc], now: float) -> None:
        self.seen_running = {
            pid: now if proc.state == "running" else self.seen_running.get(pid, 0)
            for pid, proc in procs.items()
        }
        alive = {pid: proc for pid, proc in procs.items() if proc.state != "zombie"}
        if not alive:
            self.usage, self._before, self.watched_seconds = None, None, 0
            return
        memory = sum(proc.memory_bytes for proc in alive.values())
        if self._before is None or now < self._before[0]:
            self.usage = Usage(len(alive), memory, self._compilers(alive.values(), now))
            self._before = now, alive
        elif (seconds := now - self._before[0]) >= SHORTEST_STRETCH_SECONDS:
            self.usage = self._compare(self._before[1], alive, seconds, now)
            self.watched_seconds += seconds
            self._before = now, alive

    def _compare(
        self, before: Mapping[int, Proc], procs: Mapping[int, Proc], seconds: float, now: float
    ) -> Usage:
        cores = read = written = growth = 0.0
        for pid, proc in procs.items():
            old = before.get(pid)
            if old is None:
                if proc.name in COMPILERS:
                    self.work[pid] = Move(now, f"{proc.name} started")
                continue
            used = max(proc.cpu_seconds - old.cpu_seconds, 0) / seconds
            reading = max((proc.read_bytes or 0) - (old.read_bytes or 0), 0) / seconds
            writing = max((proc.written_bytes or 0) - (old.written_bytes or 0), 0) / seconds
            cores, read, written = cores + used, read + reading, written + writing
            growth += (proc.memory_bytes - old.memory_bytes) / seconds
            if used >= _BUSY_CORES:
                self.cpu[pid] = Move(now, f"{proc} used CPU time")
            most = self._most_memory.setdefault(pid, old.memory_bytes)
            if proc.memory_bytes > most + _GROWTH_BYTES:
                self._most_memory[pid] = proc.memory_bytes
                self.work[pid] = Move(now, f"{proc} grew in memory")
            if max(reading, writing) >= _BUSY_BYTES_PER_SECOND:
                verb = "read" if reading >= writing else "wrote"
                self.work[pid] = Move(now, f"{proc} {verb} {max(reading, writing) / 1e6:,.1f} MB/s")
            if used >= _BUSY_CORES and _compiles(proc):
                self.work[pid] = Move(now, f"{proc} compiled")
        self._forget(before, procs)
        memory = sum(proc.memory_bytes for proc in procs.values())
        usage = Usage(len(procs), memory, self._compilers(procs.values(), now), cores)
        usage.memory_growth_bytes_per_second = growth
        if all(proc.read_bytes is not None for proc in procs.values()):
            usage.read_bytes_per_second, usage.written_bytes_per_second = read, written
        return usage

    def _forget(self, before: Mapping[int, Proc], procs: Mapping[int, Proc]) -> None:
        """What a process did before it ended goes to its parent."""
        for pid in before.keys() - procs.keys():
            self._most_memory.pop(pid, None)
            heir = before[pid].parent if before[pid].parent in procs else min(procs)
            for moves in self.work, self.cpu:
                if move := latest([moves.get(heir), moves.pop(pid, None)]):
                    moves[heir] = move

    def _compilers(self, procs: Iterable[Proc], now: float) -> list[str]:
        """Inductor's pool stays for good, so its workers count only while they use CPU time."""
        return sorted(
            proc.name if proc.name in COMPILERS else "inductor"
            for proc in procs
            if proc.name in COMPILERS
            or (_compiles(proc) and proc.pid in self.cpu and self.cpu[proc.pid].time == now)
        )


def _compiles(proc: Proc) -> bool:
    return proc.name in COMPILERS or any("_inductor/compile_worker" in a for a in proc.command[:3])
