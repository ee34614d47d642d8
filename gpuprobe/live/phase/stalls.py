"""Work that is open while nothing moves, and who holds it up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuprobe.live.phase.ranks import Rank, behind, groups_of
from gpuprobe.live.phase.waiting import FOR_OTHERS, may_have_passed, open_waits, wait_text
from gpuprobe.live.recording.unseen_steps import steps_are_unseen
from gpuprobe.live.sources.activity import SHORTEST_STRETCH_SECONDS, Move, latest
from gpuprobe.live.sources.build_locks import BuildLock, abandoned_locks
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.sources.processes import Proc
from gpuprobe.live.sources.requests import Requests, requests_by_batches, requests_by_timer
from gpuprobe.model.phases import START_UP_PHASES, ServerPhase

LOG_INTERVAL_SECONDS = 15  # Both engines log more often than this while they serve.
_STEP_PAUSE_SECONDS = 5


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
    may_be_done: bool = False  # only the log says that it is open, and it may be out of date
    usual_pause: float = LOG_INTERVAL_SECONDS  # between two moves of a healthy server
    is_logged: bool = False  # the server itself says that it is waiting
    logged_seconds: float = 0  # for how long, by the log's own times

    def quiet(self, now: float) -> float:
        return now - self.move.time if self.move else self.logged_seconds

    @property
    def lagging(self) -> list[Rank]:
        """Ranks of no group need not keep pace with each other."""
        if all(rank.group is not None or not rank.snapshot for rank in self.ranks):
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
    found = list(_steps(seen, ranks, is_announced))
    if is_announced and seen.engine:
        found = [*_logged_waits(seen, ranks), *(found or _logged_requests(seen, ranks))]
    found = found or list(_stopped_while_idle(seen, ranks))

    def gravity(work: OpenWork) -> tuple[bool, bool, float]:
        quiet = work.quiet(seen.now)
        is_stall = quiet >= patience.stall_after and not work.may_be_done
        return is_stall, work.is_logged, quiet

    return max(found, key=gravity, default=None)


def log_move(seen: Evidence) -> Move | None:
    log = seen.log
    if log.state.is_server_log and log.moved:
        return Move(log.moved, f"{log.state.last_move or 'a line'} (from the log)")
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
    if work.quiet(seen.now) >= patience.stall_after and not seen.compilers:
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
    # A scheduler that hangs in its warm-up spins too.
    kinds = FOR_OTHERS if seen.log.state.building else (*FOR_OTHERS, "health")
    for_others = [wait for wait in open_waits(seen) if wait.kind in kinds]
    if for_others:
        work.what, last = wait_text(for_others[0]), for_others[0].last or 0
        work.logged_seconds = last - (seen.log.state.last_move_time or last)
    is_waiting = for_others or is_joining(seen, ranks) == "nccl"
    if not (seen.stopped or all_spin or is_waiting or (work.locks and one_is_idle)):
        work.move = latest([move, *map(seen.activity.cpu.get, pids)])
    return work


def is_joining(seen: Evidence, ranks: Sequence[Rank]) -> str | None:
    """`nccl` or `peers`, if setting that up is the last that the server has done."""
    if seen.log.state.is_server_log:
        has_gone_on = ranks and all(rank.snapshot and rank.phase != "starting" for rank in ranks)
        return None if has_gone_on else seen.log.state.joining
    has_peers = bool(seen.run and (seen.run.world_size or 0) > 1)
    return "peers" if has_peers and any(rank.hook == "init_device" for rank in ranks) else None


def _steps(seen: Evidence, ranks: Sequence[Rank], is_announced: bool) -> Iterator[OpenWork]:
    """CPU time is never progress here: a rank that waits for another spins."""
    awaits_an_empty_step = seen.traits.ends_requests_with_an_empty_step and is_announced
    for group in groups_of(ranks):
        snapshots = [rank.snapshot for rank in group if rank.snapshot]
        if not snapshots or any(snapshot.ends_early for snapshot in snapshots):
            continue
        if any(snapshot.step_open_since_ns is not None for snapshot in snapshots):
            what = "A step is unfinished"
        elif (
            group[0].group is not None and len({snapshot.steps_begun for snapshot in snapshots}) > 1
        ):
            what = "A step has not reached every rank"
        elif awaits_an_empty_step and any(snapshot.last_step_requests for snapshot in snapshots):
            what = "A request is between two steps"
        else:
            continue
        pids = {pid for rank in group if rank.proc for pid in seen.family(rank.proc)}
        move = latest([*map(rank_move, group), *_work_of(seen, pids)])
        yield OpenWork(what, move, group, usual_pause=_STEP_PAUSE_SECONDS)


def _logged_requests(seen: Evidence, ranks: Sequence[Rank]) -> Iterator[OpenWork]:
    snapshots = [rank.snapshot for rank in ranks if rank.snapshot]
    workers = [proc for proc in seen.living if not proc.front_end_of]
    moves = [log_move(seen), *_work_of(seen, {proc.pid for proc in workers})]
    dialect = seen.traits.dialect
    if dialect and dialect.logs_each_batch:
        requests = requests_by_batches(seen, ranks, dialect)
        moves += map(rank_move, ranks)
    elif (
        snapshots
        and not any(snapshot.ends_early for snapshot in snapshots)
        and not steps_are_unseen(seen)
    ):
        # Its scheduler goes on with empty steps while it holds requests that it cannot run.
        is_stepping = any(r.move and seen.now - r.move.time < _STEP_PAUSE_SECONDS for r in ranks)
        is_stuck = is_stepping and seen.log.state.requests.queued
        requests = Requests.OPEN if is_stuck else Requests.DONE
        moves += (Move((p.last_step_ns or 0) / 1e9, "a step that had work") for p in snapshots)
    else:
        requests = requests_by_timer(seen, workers or seen.living)
        moves += map(rank_move, ranks)
    if requests != Requests.DONE:
        may_be_done = requests == Requests.MAY_BE_DONE
        yield OpenWork("Requests are unfinished", latest(moves), ranks, may_be_done=may_be_done)


def _logged_waits(seen: Evidence, ranks: Sequence[Rank]) -> Iterator[OpenWork]:
    log, workers = seen.log, {proc.pid for proc in seen.living if not proc.front_end_of}
    for wait in open_waits(seen):
        began = log.moment_of(wait.since)
        moves = [Move(began, "the wait reported in its log began") if began else None]
        # One part of a server may hang while another goes on, and even works for the checks.
        moves += [log_move(seen)] if log.state.moves and not wait.despite_progress else []
        moves += _work_of(seen, workers) if wait.kind == "broadcast" or seen.compilers else []
        work = OpenWork(wait_text(wait), latest(moves), ranks, usual_pause=0, is_logged=True)
        work.may_be_done = may_have_passed(seen, wait)
        stamps = wait.since, None if wait.despite_progress else log.state.last_move_time
        if wait.last and not log.state.building:
            work.logged_seconds = wait.last - max(filter(None, stamps), default=wait.last)
        yield work


def _stopped_while_idle(seen: Evidence, ranks: Sequence[Rank]) -> Iterator[OpenWork]:
    """A request that waits for a stopped process leaves no trace, and none can be answered."""
    for proc in seen.stopped:
        own = [rank for rank in ranks if rank.proc == proc]
        ran = Move(seen.activity.seen_running.get(proc.pid) or proc.started, f"{proc} ran")
        move = latest([*map(rank_move, own or ranks), log_move(seen), ran])
        yield OpenWork("It cannot answer a request", move, ranks)
