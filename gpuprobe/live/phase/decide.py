"""From the evidence to a status."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuprobe.live.phase.causes import causes_of
from gpuprobe.live.phase.endings import Ending, ending_of
from gpuprobe.live.phase.ranks import Rank, earliest, is_comparable, ranks_of
from gpuprobe.live.phase.stalls import (
    LOG_INTERVAL_SECONDS,
    OpenWork,
    Patience,
    is_joining,
    log_move,
    quietest_work,
    rank_move,
)
from gpuprobe.live.phase.waiting import wait_text
from gpuprobe.live.recording.unseen_steps import log_stands_in, steps_are_unseen
from gpuprobe.live.sources.activity import Move, latest
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.status import UNSEEN_STEPS, Cause, RankStatus, Status
from gpuprobe.live.words import time_span
from gpuprobe.model.phases import START_UP_PHASES, UP_PHASES, ServerPhase
from gpuprobe.util.words import ranks_text

_LAG_SECONDS = 1  # Ranks are read one after another, so a moving server's always differ.
_MOVING_SECONDS = 3
_UNSEEN_STEPS = Cause(
    UNSEEN_STEPS,
    "The log shows answered requests, but the recordings have no steps for them. Step counts and "
    "metrics will not advance, and only the log can reveal a hang. Run `gpuprobe report` on the "
    "run folder for what to try.",
)


class _Stage(NamedTuple):
    phase: ServerPhase
    summary: str
    began: float | None = None


def judge(seen: Evidence, patience: Patience) -> Status:
    status = Status(1, bool(seen.run and seen.run.synthetic), "unknown", [], seen.pending or "")
    status.restart_expected = seen.restart_expected
    if seen.pending:
        return status
    ranks = ranks_of(seen)
    status.caveats = [
        *seen.caveats,
        *seen.log.state.caveats,
        *(seen.run.caveats if seen.run else ()),
    ]
    move = latest([*map(rank_move, ranks), log_move(seen)])
    if ending := ending_of(seen, ranks):
        stage = _end(status, seen, ranks, ending)
    else:
        stage, move = _go_on(status, seen, ranks, patience, move)

    def ago(moment: float | None) -> float | None:
        return None if moment is None else round(max(seen.now - moment, 0), 3)

    if not ending and seen.alive is None and not (seen.run and seen.run.ranks):
        stage = stage._replace(began=None)  # It may have left that phase, or died, long ago.
    status.phase, status.summary, status.phase_seconds = (
        stage.phase,
        stage.summary,
        ago(stage.began),
    )
    if move:
        status.last_move, status.last_move_seconds = move.what, ago(move.time)
    for rank in ranks:
        moved = (rank.move.what, ago(rank.move.time)) if rank.move else (None, None)
        status.ranks.append(
            RankStatus(
                rank.number, rank.phase, rank.snapshot, rank.pid, rank.process, *rank.graphs, *moved
            )
        )
        status.ranks[-1].comparable = not ending and is_comparable(rank, ranks, seen.engine)
    engine = seen.run.engine if seen.run and seen.run.engine.name else seen.log.state.engine
    status.engine, status.engine_version = engine.name or seen.engine, engine.version
    status.sources, status.alive, status.exit_code = seen.sources, seen.alive, seen.exit_code
    status.usage, status.gpus = seen.activity.usage, seen.gpus
    return status


def _end(status: Status, seen: Evidence, ranks: Sequence[Rank], ending: Ending) -> _Stage:
    status.takes_requests = False
    status.failure = seen.log.state.failure if ending.phase == "failed" else None
    for rank in ranks:
        if rank.number is not None and rank.number in ending.ranks:
            rank.phase = "failed"
        elif ending.phase == "stopped" or seen.alive is False:
            rank.phase = "stopped" if any(n is not None for n in ending.ranks) else ending.phase
    logged = seen.log.phase_began if seen.log.state.phase == ending.phase else None
    return _Stage(ending.phase, ending.summary, seen.ended or logged)


def _go_on(
    status: Status, seen: Evidence, ranks: Sequence[Rank], patience: Patience, move: Move | None
) -> tuple[_Stage, Move | None]:
    stage = _stage(seen, ranks)
    work = quietest_work(seen, ranks, stage.phase, _is_announced(seen), patience)
    stall = None
    if work:
        move = work.move
        if stage.phase == "ready" and not seen.stopped:
            stage = _Stage("serving", "It is processing requests.")
        if work.is_logged and stage.phase in UP_PHASES and not seen.log.state.building:
            stage = _Stage("unknown", f"{work.what}.")
        if work.quiet(seen.now) >= _LAG_SECONDS or stage.phase in START_UP_PHASES:
            status.lagging_ranks = [rank.number for rank in work.lagging if rank.number is not None]
        if work.quiet(seen.now) >= patience.stall_after:
            stage = _after_silence(status, seen, ranks, stage, work, patience)
            stall = work if stage.phase == "stalled" else None
    elif stage.phase in UP_PHASES:
        stage = _without_recordings(seen, ranks) or stage
    status.causes = causes_of(seen, ranks, work, is_stalled=stall is not None)
    status.causes += [_UNSEEN_STEPS] * steps_are_unseen(seen)
    if (building := seen.log.state.building) and stage.phase in UP_PHASES:
        stage = stage._replace(summary=f"{stage.summary} {_building_text(building)}")
    for rank in ranks:
        if stall and rank in stall.ranks:
            rank.phase = "stalled"
        elif stage.phase in UP_PHASES and not rank.hook and rank.phase != "unknown":
            is_own = rank.snapshot and rank.phase in UP_PHASES
            rank.phase = rank.phase if is_own and not (work and rank in work.ranks) else stage.phase
    status.takes_requests = _takes_requests(seen, stage.phase, work)
    warms_up_later = seen.engine and not seen.traits.listens_only_when_ready
    if stage.phase in UP_PHASES and warms_up_later and not _has_said_so(seen):
        status.caveats.append(
            f"{seen.traits.title} listens before it warms up, and whether it has done so is not "
            "known: give its log with --pid."
        )
    if stage.phase in UP_PHASES and seen.stopped:
        stage = stage._replace(summary="It had come up, but one of its processes is stopped.")
    return stage, move


def _takes_requests(seen: Evidence, phase: ServerPhase, work: OpenWork | None) -> bool | None:
    if phase not in UP_PHASES or seen.stopped:
        return None if phase == "unknown" else False
    if work and work.quiet(seen.now) >= work.usual_pause:
        return None  # It may be on its way to a stall.
    return True if seen.alive or seen.shows_life else None


def _without_recordings(seen: Evidence, ranks: Sequence[Rank]) -> _Stage | None:
    """Silence is no sign of rest in a recording that is full, or cannot be written."""
    blind = [rank for rank in ranks if rank.snapshot and rank.snapshot.ends_early]
    if not blind or seen.stopped or log_stands_in(seen):
        return None
    if any(rank.move and seen.now - rank.move.time < _MOVING_SECONDS for rank in blind):
        return _Stage("serving", "It is processing requests.")
    return _Stage("unknown", "Its recordings end early, so it may be idle or stalled.")


def _building_text(what: str) -> str:
    return f"A JIT build of {what} is under way, which may take minutes."


def _after_silence(
    status: Status,
    seen: Evidence,
    ranks: Sequence[Rank],
    stage: _Stage,
    work: OpenWork,
    patience: Patience,
) -> _Stage:
    verb = "this has lasted" if work.is_logged else "there has been no progress for"
    silence = f"{work.what}, and {verb} {time_span(work.quiet(seen.now))}."
    if not seen.alive:
        if work.logged_seconds >= patience.stall_after and not work.may_be_done:
            lasted = time_span(work.logged_seconds)
            return _Stage(
                "stalled", f"{work.what}, and its log shows that this has lasted {lasted}."
            )
        if stage.phase in START_UP_PHASES and not is_joining(seen, ranks):
            return stage
        if not work.is_logged and _is_cut_while_serving(seen):
            return stage
        return _Stage("unknown", f"{silence} It may have stalled or exited.")
    watched = seen.activity.watched_seconds
    if watched < work.watch_for:
        # One look cannot tell, and `wait` must not pass on it.
        return (
            _Stage("unknown", f"{work.what}, with no recent progress.")
            if stage.phase in UP_PHASES
            else stage
        )
    if work.may_be_done:
        return _Stage("unknown", f"{silence} It may be idle by now, or may have stalled.")
    if stage.phase in START_UP_PHASES and watched < work.quiet(seen.now) / 2:
        status.caveats.append(
            f"Its processes were watched for only {time_span(watched)} of that time. Before then, "
            "only its log and recordings are known to have been inactive."
        )
    if lagging := status.lagging_ranks:
        others = len(work.ranks) > len(lagging)
        silence += f" {'The others wait' if others else 'It waits'} for {ranks_text(lagging)}."
    if seen.run and (seen.run.world_size or 0) > len(seen.run.ranks) > 0:
        status.caveats.append(
            "Some ranks are not recorded here, and the recorded ones may be waiting for them."
        )
    return _Stage("stalled", silence, work.move and work.move.time)


def _is_cut_while_serving(seen: Evidence) -> bool:
    """On a timer, a hung engine logs a line with no tokens. A log without one has merely ended."""
    log, dialect = seen.log.state, seen.traits.dialect
    if (
        not dialect
        or dialect.logs_each_batch
        or seen.sources != ["log"]
        or seen.shows_life
        or log.phase != "serving"
    ):
        return False
    went_on = (log.last_line_time or 0) - (log.requests.tokens_time or 0)
    return not log.requests.is_still and went_on < LOG_INTERVAL_SECONDS


def _has_said_so(seen: Evidence) -> bool:
    is_recorded = seen.run and seen.run.engine.ready_ns and seen.run.ranks
    return seen.log.state.was_ready or bool(is_recorded)


def _is_announced(seen: Evidence) -> bool:
    log = seen.log.state
    if _has_said_so(seen):
        return True
    return bool(seen.listening) and (seen.traits.listens_only_when_ready or not log.is_server_log)


def _stage(seen: Evidence, ranks: Sequence[Rank]) -> _Stage:
    log, recorded = seen.log, [rank for rank in ranks if rank.snapshot and rank.phase != "unknown"]
    slowest = earliest(recorded)
    is_server = log.state.address or any(proc.front_end_of for proc in seen.living)
    has_stepped = any(rank.snapshot and rank.snapshot.steps_begun for rank in ranks)
    # A server that has no front end here, or a program that uses an engine as a library.
    is_up = _is_announced(seen) or (has_stepped and not is_server and not slowest)
    if is_up and not any(rank.hook for rank in recorded):
        if seen.listening is False:
            return _Stage("unknown", f"It said it was ready, but is not listening on {seen.place}.")
        return _up(seen, recorded)
    compilers = seen.compilers
    if building := log.state.building:
        return _Stage("compiling", _building_text(building), log.moved)
    if log.state.phase in START_UP_PHASES and is_joining(seen, ranks) == "nccl":
        return _Stage(log.state.phase, "It is setting up NCCL.", log.moved)
    if slowest and (seen.engine or slowest.hook):
        if compilers:
            began = slowest.began if slowest.phase == "compiling" else None
            return _Stage("compiling", "Compilers are running.", began)
        summary = f"The workers are in {slowest.hook}." if slowest.hook else "It is starting up."
        return _Stage(slowest.phase, summary, slowest.began)
    is_told = log.state.is_server_log or log.state.phase in START_UP_PHASES
    if seen.place_is_unknown and not (is_told or compilers):
        return _Stage(
            "unknown", "No log shows yet whether it is starting or ready, or on which port."
        )
    if recorded and seen.engine:
        began = max((rank.began or 0 for rank in recorded), default=0) or None
        return _Stage(
            "starting", "The workers are up, but the front end has not reported ready yet.", began
        )
    if compilers and log.state.phase != "compiling":
        return _Stage("compiling", "Compilers are running.")
    if log.state.phase in START_UP_PHASES:
        return _Stage(log.state.phase, "It is starting up.", log.phase_began)
    if seen.listening is False and seen.run is None and log.written is None:
        return _Stage("starting", f"It is not listening on {seen.place} yet.", seen.started)
    if log.state.waits and seen.run is None:  # The end of a log, which may be of any phase.
        return _Stage("unknown", f"{wait_text(log.state.waits[0])}.")
    if seen.run is not None or seen.engine:
        if any(rank.phase == "unknown" for rank in ranks):
            return _Stage("unknown", "Its recordings end early.")
        summary = "It is starting up." if seen.engine else "It has not run a step yet."
        return _Stage("starting", summary, seen.started)
    return _Stage("unknown", "No line of vLLM's or SGLang's has been seen.")


def _up(seen: Evidence, recorded: Sequence[Rank]) -> _Stage:
    log = seen.log
    if any(rank.phase == "serving" for rank in recorded):
        return _Stage("serving", "It is processing requests.")
    if recorded:
        moments = [rank.began or 0 for rank in recorded]
        moments += [log.phase_began or 0] if log.state.phase == "ready" else []
        return _Stage("ready", "It is up and idle.", max(moments) or None)
    is_recent = log.moved is None or seen.now - log.moved < LOG_INTERVAL_SECONDS
    if log.state.phase == "serving" and (is_recent or not seen.alive):
        return _Stage("serving", "It was processing requests when it last logged.", log.phase_began)
    if not log.state.was_ready:
        return _Stage(
            "ready",
            f"It is listening on {seen.place}. Whether it is processing requests is not known.",
        )
    began = log.phase_began if log.state.phase == "ready" else log.moved
    return _Stage("ready", "It has said that it is ready, and its log shows no work.", began)
