"""How far each rank has come, from its recording or else from the log."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuprobe.engines.known import traits_of
from gpuprobe.live.recording.snapshot import RankSnapshot
from gpuprobe.live.sources.activity import Move
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.sources.processes import Proc
from gpuprobe.model.engine import Engine, Phase
from gpuprobe.model.log_state import RankLog
from gpuprobe.model.phases import PHASES, START_UP_PHASES, UP_PHASES, ServerPhase

_BETWEEN_STEPS_SECONDS = 1
_PHASE_OF_HOOK: dict[str, ServerPhase] = {
    "init_device": "starting",
    "load_model": "loading",
    "profile_and_compile": "compiling",
    "warm_up": "compiling",
    "capture": "capturing",
}


@dataclass
class Rank:
    number: int | None
    pid: int | None
    phase: ServerPhase
    progress: tuple[int, ...]  # less for a rank that is behind
    graphs: tuple[int | None, int | None]  # captured and planned
    snapshot: RankSnapshot | None = None
    move: Move | None = None
    began: float | None = None  # its phase
    hook: str | None = None  # the start-up phase that is open, as the recording names it
    proc: Proc | None = None
    process: str | None = None

    @property
    def group(self) -> int | None:
        return self.snapshot.group if self.snapshot else None

    def __str__(self) -> str:
        return f"process {self.pid}" if self.number is None else f"rank {self.number}"


def ranks_of(seen: Evidence) -> list[Rank]:
    if seen.run and seen.run.ranks:
        ranks = [_recorded(snapshot, seen.run.engine, seen) for snapshot in seen.run.ranks]
    else:
        ranks = [_logged(rank, seen.engine) for rank in seen.log.state.ranks]
    for rank in ranks:
        if rank.pid is not None and rank.pid in seen.named:
            rank.proc = seen.named[rank.pid]
            rank.process = rank.proc.state if rank.proc else "gone"
    return ranks


def _logged(rank: RankLog, engine: str | None) -> Rank:
    is_comparable = traits_of(engine).every_rank_logs and rank.phase in START_UP_PHASES
    progress = (PHASES.index(rank.phase if is_comparable else "ready"),)
    graphs = rank.graphs_captured, rank.graphs_planned
    return Rank(rank.rank, rank.pid, rank.phase, progress, graphs)


def _recorded(snapshot: RankSnapshot, engine: Engine, seen: Evidence) -> Rank:
    graphs = snapshot.graphs_captured, snapshot.graphs_planned
    move = seen.rank_moves[snapshot.host, snapshot.pid]
    rank = Rank(
        snapshot.rank,
        snapshot.pid,
        "starting",
        (),
        graphs,
        snapshot,
        move,
        snapshot.created_ns / 1e9,
    )
    phases = sorted(snapshot.phases, key=lambda phase: phase.start_ns)
    opened = [phase for phase in phases if phase.duration_ns is None]
    finished = len(phases) - len(opened)
    is_between_steps = snapshot.step_open_since_ns is None
    rank.progress = snapshot.steps_begun, is_between_steps, len(phases), finished, graphs[0] or 0
    if snapshot.ends_early:
        rank.phase = "unknown"
    elif snapshot.steps_begun or (not opened and any(phase.name == "warm_up" for phase in phases)):
        last_step = (snapshot.last_step_ns or 0) / 1e9
        is_busy = not is_between_steps or seen.now - last_step < _BETWEEN_STEPS_SECONDS
        rank.phase = "serving" if is_busy else "ready"
        rank.began = None if is_busy else last_step or move.time
    else:
        _follow_start_up(rank, phases, engine)
        rank.hook = opened[-1].name if opened else None
    return rank


def _follow_start_up(rank: Rank, phases: Sequence[Phase], engine: Engine) -> None:
    for phase in phases:
        has_captured = phase.name == "capture" and phase.duration_ns is not None
        may_be_a_trial = has_captured and engine.traits.captures_before_compiling_ends
        name = None if may_be_a_trial else _phase_of(phase, engine)
        if name and name != rank.phase:
            rank.phase, rank.began = name, phase.start_ns / 1e9


def _phase_of(phase: Phase, engine: Engine) -> ServerPhase | None:
    name = _PHASE_OF_HOOK.get(phase.name)
    return None if engine.enforce_eager and name in ("compiling", "capturing") else name


def earliest(ranks: Sequence[Rank]) -> Rank | None:
    """Of those still starting up."""
    starting = [rank for rank in ranks if rank.phase in START_UP_PHASES]
    return min(starting, key=lambda rank: PHASES.index(rank.phase), default=None)


def behind(ranks: Sequence[Rank]) -> list[Rank]:
    """Those that the others of their group wait for: stopped, or least far on."""
    if stopped := [rank for rank in ranks if rank.process == "stopped"]:
        return stopped
    known = [rank for rank in ranks if rank.phase in (*START_UP_PHASES, *UP_PHASES)]
    least = min((rank.progress for rank in known), default=())
    last = [rank for rank in known if rank.progress == least]
    return last if len(last) < len(known) else []


def is_comparable(rank: Rank, ranks: Sequence[Rank], engine: str | None) -> bool:
    """We would know if the others waited for it."""
    if rank.snapshot is None:
        return traits_of(engine).every_rank_logs and all(
            other.phase in START_UP_PHASES for other in ranks
        )
    mates = [other.snapshot for other in ranks if other.snapshot and other.group == rank.group]
    keeps_pace = rank.group is not None or len(ranks) == 1
    return keeps_pace and not any(snapshot.ends_early for snapshot in mates)


def groups_of(ranks: Sequence[Rank]) -> list[list[Rank]]:
    groups = dict.fromkeys(rank.group for rank in ranks)
    return [[rank for rank in ranks if rank.group == group] for group in groups]
