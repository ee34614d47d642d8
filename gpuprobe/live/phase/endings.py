"""Whether a server has stopped or failed, from its processes and its fatal messages."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from gpuprobe.live.phase.ranks import Rank
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.model.phases import UP_PHASES, ServerPhase

_ASKED_TO_STOP = {0, *(128 + n for n in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM))}
_KILLED = 128 + signal.SIGKILL


class Ending(NamedTuple):
    phase: ServerPhase
    summary: str
    ranks: Sequence[int | None] = ()  # that are to blame


def ending_of(seen: Evidence, ranks: Sequence[Rank]) -> Ending | None:
    log = seen.log.state
    if log.phase == "failed":
        cause = log.failure.message if log.failure else "The log has a fatal message."
        dead = [rank.number for rank in _dead(ranks)] if seen.alive else []
        return Ending("failed", cause, [log.failure.rank if log.failure else None, *dead])
    if seen.alive is False or seen.lost_front_end:
        return _after_its_end(seen)
    if log.phase == "stopped":
        return Ending("stopped", "The log says that it shut down.")
    return _dead_part(seen, ranks) if seen.alive else None


def _after_its_end(seen: Evidence) -> Ending:
    log, code = seen.log.state, seen.exit_code
    how = "It has ended" if code is None else _exit_text(code)
    if seen.supervisor_says:
        return Ending("failed", f"{how}; systemd reports the result {seen.supervisor_says}.")
    # SGLang ends an ordinary stop by killing itself.
    is_orderly = log.phase == "stopped" and code in (None, _KILLED)
    if is_orderly or code in _ASKED_TO_STOP or seen.supervisor_says is not None:
        return Ending("stopped", f"{how}.")
    if code is not None:
        return Ending("failed", f"{how}.")
    if log.is_server_log:
        when = "no shutdown message in its log" if log.was_ready else "its start-up unfinished"
        return Ending("failed", f"{how}, with {when}.")
    return Ending("stopped", "It has ended. Whether it failed is not known.")


def _exit_text(code: int) -> str:
    names = {128 + number: number.name for number in signal.Signals}
    return f"It exited with code {code}" + (f" ({names[code]})" if code in names else "")


def _dead(ranks: Sequence[Rank]) -> list[Rank]:
    return [rank for rank in ranks if rank.process in ("gone", "zombie")]


def _dead_part(seen: Evidence, ranks: Sequence[Rank]) -> Ending | None:
    dead = _dead(ranks)
    # The workers of other programs may end one by one when their work is done.
    if dead and (seen.engine or any(_waits_for(rank, dead) for rank in ranks)):
        proc = dead[0].proc
        code = proc.exit_code if proc else None
        how = f" {_exit_text(code)}." if code else ""
        summary = f"The process of {dead[0]} has died, but the server is still running.{how}"
        return Ending("failed", summary, [rank.number for rank in dead])
    log = seen.log.state
    if log.phase in UP_PHASES and log.pids and _is_gone(log.pids[0], seen):
        return Ending("failed", "The front end has died, but its workers are still running.")
    return None


def _waits_for(rank: Rank, dead: Sequence[Rank]) -> bool:
    is_in_step = rank.phase == "serving" and rank.process == "running" and rank.group is not None
    return is_in_step and any(
        mate.group == rank.group and mate.progress[:1] < rank.progress[:1] for mate in dead
    )


def _is_gone(pid: int, seen: Evidence) -> bool:
    if pid in seen.named:
        return seen.named[pid] not in seen.living
    is_of_our_namespace = any(proc and proc.pid == proc.own_pid for proc in seen.named.values())
    return is_of_our_namespace and not psutil.pid_exists(pid)
