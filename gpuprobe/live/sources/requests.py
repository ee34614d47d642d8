"""Whether requests are open, where no recording shows it: by the log, the sockets and the CPU."""

from collections.abc import Sequence
from enum import Enum, auto

from gpuprobe.engines.logs.dialect import Dialect
from gpuprobe.live.phase.ranks import Rank
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.sources.processes import Proc

_AT_REST_SECONDS = 3
# Both engines close a connection 5 s after its last answer, and log each answer.
_KEPT_ALIVE_SECONDS = 10
_POLLERS = 2  # such as a health checker and a scraper


class Requests(Enum):
    DONE = auto()
    MAY_BE_DONE = auto()
    OPEN = auto()


def requests_by_timer(seen: Evidence, workers: Sequence[Proc]) -> Requests:
    """For an engine that logs its count on a timer, so that the count may be out of date."""
    said, version = seen.log.state.requests, seen.log.state.engine.version
    if not said.unfinished:
        return Requests.DONE
    dialect = seen.traits.dialect
    is_busy = any(_uses_cpu(seen, proc) for proc in workers) or _uses_gpu(seen)
    is_current = said.is_still and not (dialect and dialect.may_count_aborted_requests(version))
    is_sure = is_busy or is_current or _is_held_up(seen, said.unfinished)
    return Requests.OPEN if is_sure else Requests.MAY_BE_DONE


def requests_by_batches(seen: Evidence, ranks: Sequence[Rank], dialect: Dialect) -> Requests:
    """For an engine that logs each batch. When its last request ends, it looks frozen."""
    said, settings = seen.log.state.requests, " ".join(seen.log.state.setting_lines)
    batch = max(
        (rank.snapshot.last_step_requests or 0 for rank in ranks if rank.snapshot), default=0
    )
    has_counted = said.tokens_time is not None
    unfinished = said.unfinished if has_counted else max(batch - said.answers, 0)
    if not unfinished:
        return Requests.DONE
    habits = dialect.habits(settings, [proc.command for proc in seen.living])
    logs_answers = seen.log.state.was_ready and habits.logs_answers
    hides_polls = not logs_answers or habits.hides_some_paths
    if _is_held_up(seen, unfinished, hides_polls) or any(gpu.spinning for gpu in seen.gpus):
        return Requests.OPEN
    # Its own request, before it is ready, is in a recording and not among the answers.
    is_owed = logs_answers and (has_counted or batch > 1)
    is_unanswered = bool(said.queued or (is_owed and not said.answers))
    may_sleep, polls = habits.sleeps_when_idle, _polling(seen, ranks)
    if not seen.alive or may_sleep or all(polls):
        return Requests.MAY_BE_DONE if is_unanswered else Requests.DONE
    if may_sleep is False and not any(polls):
        return Requests.OPEN
    # A stream's access line comes before its steps, so all of them are counted.
    is_short = is_owed and said.answers < (said.prefills or unfinished)
    return Requests.OPEN if is_unanswered or is_short else Requests.DONE


def _polling(seen: Evidence, ranks: Sequence[Rank]) -> list[bool]:
    """For each scheduler. An idle one asks for requests without a pause."""
    title = seen.traits.scheduler_title
    named = [proc for proc in seen.living if title and proc.name.startswith(title)]
    if schedulers := [rank.proc for rank in ranks if rank.proc] or named:
        return [_uses_cpu(seen, proc) for proc in schedulers]
    return [any(_uses_cpu(seen, proc) for proc in seen.living)]


def _is_held_up(seen: Evidence, unfinished: int, hides_polls: bool = False) -> bool:
    """A process is stopped, or clients are still connected."""
    is_polled = hides_polls or seen.now - (seen.log.written or seen.now) < _KEPT_ALIVE_SECONDS
    clients = seen.connections - _POLLERS * is_polled
    has_clients = clients >= min(unfinished, 1 + 2 * _POLLERS)
    return has_clients or any(proc.state == "stopped" for proc in seen.living)


def _uses_cpu(seen: Evidence, proc: Proc) -> bool:
    used = seen.activity.cpu.get(proc.pid)
    return bool(used and used.time > seen.now - _AT_REST_SECONDS)


def _uses_gpu(seen: Evidence) -> bool:
    return any(gpu.utilisation_percent for gpu in seen.gpus)
