"""All that one look has found, before it is judged. Times are seconds on the wall clock."""

from dataclasses import dataclass, field
from pathlib import Path

from gpuprobe.engines.known import ENGINES, traits_of
from gpuprobe.engines.traits import Traits
from gpuprobe.live.recording.snapshot import RunSnapshot
from gpuprobe.live.sources.activity import Activity, Move
from gpuprobe.live.sources.followed_log import LogView
from gpuprobe.live.sources.processes import Proc, with_descendants
from gpuprobe.live.status import GpuLoad
from gpuprobe.model.log_state import LogState


@dataclass
class Evidence:
    now: float
    pending: str | None = None  # why nothing can be said yet
    log: LogView = field(default_factory=lambda: LogView(LogState()))
    run: RunSnapshot | None = None
    rank_moves: dict[tuple[str | None, int], Move] = field(default_factory=dict)  # by host and pid
    procs: dict[int, Proc] = field(default_factory=dict)
    # By the pid that the log or the recording gives. None: it is gone. Absent: that is not known.
    named: dict[int, Proc | None] = field(default_factory=dict)
    activity: Activity = field(default_factory=Activity)
    gpus: list[GpuLoad] = field(default_factory=list)
    gpu_moves: dict[int, Move] = field(default_factory=dict)  # by pid
    alive: bool | None = None
    shows_life: bool = False  # its processes are out of sight, but its output goes on
    lost_front_end: bool = False  # one that we saw
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    supervisor_says: str | None = None  # how it failed; empty for an ordinary stop
    restart_expected: bool = False
    place: str | None = None  # where it should listen, as "port 8000"
    place_is_unknown: bool = False  # neither its command line nor its log gives it
    listening: bool | None = None
    connections: int = 0  # of clients, counted only while its log is still
    folder: Path | None = None
    sources: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    @property
    def living(self) -> list[Proc]:
        return [proc for proc in self.procs.values() if proc.state != "zombie"]

    @property
    def engine(self) -> str | None:
        names = [self.run.engine.name if self.run else None, self.log.state.engine.name]
        names += (proc.engine for proc in self.procs.values())
        return next((name for name in names if name in ENGINES), None)

    @property
    def traits(self) -> Traits:
        return traits_of(self.engine)

    @property
    def compilers(self) -> list[str]:
        return self.activity.usage.compilers if self.activity.usage else []

    @property
    def stopped(self) -> list[Proc]:
        """Of those that a request needs."""
        return [
            proc
            for proc in self.procs.values()
            if proc.state == "stopped"
            and (proc.engine or proc in self.named.values() or proc.parent not in self.procs)
        ]

    def family(self, proc: Proc) -> set[int]:
        return with_descendants([proc.pid], {p.pid: p.parent for p in self.procs.values()})
