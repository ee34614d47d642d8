"""Work that is open while nothing moves, who holds it up, and the evidence of why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuprobe.live.activity import SHORTEST_STRETCH_SECONDS, Move, latest
from gpuprobe.live.build_locks import BuildLock, abandoned_locks
from gpuprobe.live.evidence import Evidence
from gpuprobe.live.processes import Proc
from gpuprobe.live.ranks import Rank, behind, groups_of
from gpuprobe.live.status import Cause
from gpuprobe.live.words import time_span
from gpuprobe.phases import START_UP_PHASES, ServerPhase
from gpuprobe.words import percent, some_of

_AT_REST_SECONDS = 3


class Patience(NamedTuple):
    stall_after: float
    # A start-up's CPU time and bytes leave no record, so they must have been watched this long.
    watch_for: float = SHORTEST_STRETCH_SECONDS


@dataclass
class OpenWork:
    what: str
    move: Move | None  # the last that counts for it
    ranks: Sequence[Rank]
    watch_for: float = SHORTEST_STRETCH_SECONDS
    locks: list[BuildLock] = field(default_factory=list)
    may_be_done: bool = False  # only the log says that it is open, and the workers are at rest

    def quiet(self, now: float) -> float:
        return now - self.move.time if self.move else 0

    @property
    def lagging(self) -> list[Rank]:
        """Ranks of no group need not keep pace with each other."""
        if all(rank.group is not None or not rank.pulse for rank in self.ranks):
            return behind(self.ranks)
        return [rank for rank in self.ranks if rank.process == "stopped"]


def quietest_work(
    seen: Evidence,
    ranks: Sequence[Rank],
    phase: ServerPhase,
    is_announced: bool,
    patience: Patience,
) -> OpenWork | None:
    if phase in START_UP_PHASES and (seen.engine or any(rank.hook for rank in ranks)):
        return _start_up(seen, ranks, phase, patience)
    found = list(_steps(seen, ranks, is_announced)) or list(_stopped_while_idle(seen, ranks))
    return max(found, key=lambda work: work.quiet(seen.now), default=None)


def log_move(seen: Evidence) -> Move | None:
    log = seen.log
    if log.state.is_server_log and log.moved:
        return Move(log.moved, f"the log: {log.state.last_move or 'a line'}")
    return Move(log.written, "the log grew") if log.written else None


def rank_move(rank: Rank) -> Move | None:
    return rank.move and Move(rank.move.time, f"{rank}: {rank.move.what}")


def _work_of(seen: Evidence, pids: set[int]) -> Iterator[Move | None]:
    for pid in pids:
        yield from (seen.activity.work.get(pid), seen.gpu_moves.get(pid))


def _start_up(
    seen: Evidence, ranks: Sequence[Rank], phase: ServerPhase, patience: Patience
) -> OpenWork:
    began = Move(seen.started, "it was started") if seen.started else None
    move = latest([*map(rank_move, ranks), log_move(seen), *_work_of(seen, set(seen.procs)), began])
    work = OpenWork(f"It is {phase}", move, ranks, min(patience.watch_for, patience.stall_after))
    if work.quiet(seen.now) >= patience.stall_after and not _compilers(seen):
        work.locks = abandoned_locks(seen.living)

    # CPU time is progress here, unless something shows that it is spent on waiting.
    unfinished = [rank.proc for rank in ranks if rank.proc and rank.phase in START_UP_PHASES]
    in_a_phase = [rank.proc for rank in ranks if rank.proc and rank.hook]
    pids = {pid for proc in in_a_phase for pid in seen.family(proc)} or set(seen.procs)
    idle_since = seen.now - patience.stall_after

    def is_idle(proc: Proc) -> bool:
        return seen.activity.cpu.get(proc.pid, Move(0, "")).time < idle_since

    one_is_idle = any(map(is_idle, unfinished))
    if not (one_is_idle or (not unfinished and any(map(is_idle, seen.living)))):
        work.locks = []  # One that waits for a lock sleeps.
    all_spin = bool(seen.gpus) and all(gpu.spinning for gpu in seen.gpus)
    if not (seen.stopped or all_spin or (work.locks and one_is_idle)):
        work.move = latest([move, *map(seen.activity.cpu.get, pids)])
    return work


def _compilers(seen: Evidence) -> list[str]:
    return seen.activity.usage.compilers if seen.activity.usage else []


def _steps(seen: Evidence, ranks: Sequence[Rank], is_announced: bool) -> Iterator[OpenWork]:
    """CPU time is never progress here: a rank that waits for another spins."""
    is_vllm_server = seen.engine == "vllm" and is_announced
    if not any(rank.pulse and not rank.pulse.ends_early for rank in ranks):
        # SGLang logs nothing when its last request ends, and a recorded log may be cut off.
        if is_vllm_server and seen.log.state.running_requests and not any(r.pulse for r in ranks):
            workers = {p.pid for p in seen.living if not p.front_end_of}
            move = latest([log_move(seen), *_work_of(seen, workers)])
            at_rest = _are_at_rest(seen, workers or set(seen.procs))
            what = "Its log says that requests are running"
            yield OpenWork(what, move, ranks, may_be_done=at_rest)
        return
    for group in groups_of(ranks):
        pulses = [rank.pulse for rank in group if rank.pulse]
        if any(pulse.ends_early for pulse in pulses):
            continue
        if any(pulse.step_open_since_ns is not None for pulse in pulses):
            what = "A step is open"
        elif group[0].group is not None and len({pulse.steps_begun for pulse in pulses}) > 1:
            what = "A step has not reached every rank"
        # vLLM follows a request's last step with an empty one, so the scheduler is still waiting.
        elif is_vllm_server and any(pulse.last_step_requests for pulse in pulses):
            what = "A request is between two steps"
        else:
            continue
        pids = {pid for rank in group if rank.proc for pid in seen.family(rank.proc)}
        yield OpenWork(what, latest([*map(rank_move, group), *_work_of(seen, pids)]), group)


def _are_at_rest(seen: Evidence, pids: set[int]) -> bool:
    if any(proc.state == "stopped" for proc in seen.living):
        return False
    used = latest(map(seen.activity.cpu.get, pids))
    uses_cpu = used and used.time > seen.now - _AT_REST_SECONDS
    return not (uses_cpu or any(gpu.utilisation_percent for gpu in seen.gpus))


def _stopped_while_idle(seen: Evidence, ranks: Sequence[Rank]) -> Iterator[OpenWork]:
    """A request that waits for a stopped process leaves no trace, and none can be answered."""
    for proc in seen.stopped:
        own = [rank for rank in ranks if rank.proc == proc]
        ran = Move(seen.activity.seen_running.get(proc.pid) or proc.started, f"{proc} ran")
        move = latest([*map(rank_move, own or ranks), log_move(seen), ran])
        yield OpenWork("It cannot answer a request", move, ranks)


def causes_of(seen: Evidence, ranks: Sequence[Rank], stall: OpenWork | None) -> list[Cause]:
    """A stopped process is told at once, and the rest only of a stall."""
    causes = []
    for proc in [p for p in seen.living if p.state == "stopped"] if stall else seen.stopped:
        whose = "".join(f" of {r}" for r in ranks if r.proc == proc and r.number is not None)
        message = (
            f"The {proc}{whose} is stopped, by a signal or a debugger. "
            f"`kill -CONT {proc.pid}` undoes a signal."
        )
        causes.append(Cause("stopped-process", message))
    if stall is None:
        return causes
    locks = [] if causes else stall.locks
    if spinning := [gpu for gpu in seen.gpus if gpu.spinning]:
        names = some_of([str(gpu.gpu) for gpu in spinning], 8)
        power = percent(max(gpu.power_share or 0 for gpu in spinning))
        message = (
            f"GPU {names}: busy at no more than {power} of the power limit, as when a collective "
            "waits for a peer."
        )
        if len(spinning) == len(seen.gpus) > 1 and not stall.lagging:
            message += " If every start ends so, try one with `NCCL_P2P_DISABLE=1`."
        causes.append(Cause("gpus-spinning", message))
    for lock in locks:
        message = (
            f"The build lock {lock.path} is {time_span(seen.now - lock.made)} old, and no compiler "
            "is alive. If no other host builds there, remove it and start again."
        )
        causes.append(Cause("build-lock", message))
    return causes
