"""What a server's log says that it is waiting for, in words."""

from gpuprobe.engines.advice import WaitWords
from gpuprobe.engines.known import ENGINES
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.status import Cause
from gpuprobe.model.log_state import Wait, WaitKind
from gpuprobe.util.words import counted

# The broadcast message is repeated every minute, and nothing says when the wait is over.
_REPEAT_SECONDS = 150
# These are for something outside the server, so its own CPU time is no progress.
FOR_OTHERS: tuple[WaitKind, ...] = ("engines", "placement", "peers")
_WORDS: dict[str, WaitWords] = {
    **{kind: words for one in ENGINES.values() for kind, words in one.advice.waits.items()},
    "health": WaitWords(
        "Its health checks are failing",
        "health-checks-failing",
        "Its health check has failed {}, and has not passed since.",
        "A very long prefill can do that. Otherwise `py-spy dump --pid N` on the scheduler and "
        "the detokenizer, or on vLLM's engine core, shows what it is doing.",
    ),
    "lock": WaitWords(
        "It is waiting for a lock",
        "waiting-for-lock",
        "The log says {} that it is waiting for a lock on a download or a build.",
        "If no other process holds the lock that the line names, remove it and start again.",
    ),
    "peers": WaitWords(
        "It is waiting for its other ranks",
        "waiting-for-ranks",
        "The log says {} that it is waiting for another rank, or cannot reach it.",
        "Check that every node was started, and the first node's address, port and firewall.",
    ),
}


def open_waits(seen: Evidence) -> list[Wait]:
    return [wait for wait in seen.log.state.waits if not _is_over(seen, wait)]


def may_have_passed(seen: Evidence, wait: Wait) -> bool:
    """Without access lines, a health check that passes leaves no trace."""
    is_unlogged = wait.path is None and _is_old(seen, wait)
    return wait.kind == "health" and (wait.count == 1 or is_unlogged)


def _is_old(seen: Evidence, wait: Wait) -> bool:
    log, last = seen.log, seen.log.moment_of(wait.last)
    now = seen.now if seen.alive else log.written or seen.now
    return last is not None and now - last > _REPEAT_SECONDS


def _is_over(seen: Evidence, wait: Wait) -> bool:
    log, last = seen.log, seen.log.moment_of(wait.last)
    if last is None or wait.last is None:
        return False
    is_old = _is_old(seen, wait)
    if wait.despite_progress:
        return is_old and (log.state.requests.tokens_time or 0) >= wait.last
    has_stepped = any(move.time > last + 2 for move in seen.rank_moves.values())
    if wait.kind == "health":
        return has_stepped and is_old and wait.path is None
    return has_stepped or (
        wait.kind == "broadcast" and is_old and not log.state.requests.unfinished
    )


def wait_text(wait: Wait) -> str:
    return _WORDS[wait.kind].summary


def wait_cause(wait: Wait) -> Cause:
    _, name, evidence, advice = _WORDS[wait.kind]
    times = "once" if wait.count == 1 else counted(wait.count, "time")
    return Cause(name, f"{evidence.format(times)} {advice}")
