"""Lines that say what a server is waiting for. None of them is progress."""

import re
from collections.abc import Iterator
from typing import Any

from gpuprobe.model.log_state import WaitKind
from gpuprobe.readers.logs.access import HEALTH_PATH
from gpuprobe.readers.logs.records import Record
from gpuprobe.readers.logs.rules import Action, Rule, number_in
from gpuprobe.readers.logs.start import Stage, Start


def _waits(kind: WaitKind) -> Action:
    def action(start: Start, record: Record) -> None:
        start.wait(kind)

    return action


def _broadcast(start: Start, record: Record) -> None:
    # Before 0.11, workers that were merely idle said so too.
    is_old = re.match(r"0\.(?:[2-9]|10)\.\d+(?:\.post\d)?$", start.engine.version or "")
    is_idle = start.stage == Stage.READY and not start.statistics.requests.unfinished
    if record.level != "DEBUG" and not (is_old and is_idle and record.pid):
        seconds = number_in("found in N second", record.message)
        start.wait("broadcast", seconds, repeats_every=seconds)


def _watchdog(start: Start, record: Record) -> None:
    start.wait("watchdog", number_in("watchdog_timeout=N", record.message))


def _check_failed(start: Start, record: Record) -> None:
    if start.stage == Stage.UNKNOWN:  # The end of a log: a server that starts runs no check.
        start.enter("ready")
    start.wait("health", number_in("for last N seconds", record.message)).path = None


def _check_refused(start: Start, record: Record) -> None:
    # Until it is ready, a server refuses its health checks as a matter of course.
    if start.stage != Stage.READY or (record.stamp and start.now == start.entered["ready"]):
        return
    known = start.waits.get("health")
    # SGLang has just said so itself, without the path.
    wait = known if known and known.path is None else start.wait("health")
    wait.path = "".join(re.findall(HEALTH_PATH, record.message)[:1])
    start.statistics.failed_path = wait.path


def _of_any_logger(sign: str, kind: WaitKind) -> Iterator[Rule]:
    """A library's line, which the engine's logger may or may not pass on."""
    more: dict[str, Any] = {"lead": ".*?", "is_error": True}
    for header in None, "vllm", "sglang":
        yield Rule(sign, _waits(kind), header, Stage.START_UP, **more)


RULES = (
    Rule(r"No available shared memory broadcast block", _broadcast, "vllm", Stage.ALIVE),
    Rule(
        r"atchdog timeout \(self\.watchdog_timeout=[\d.]+, self\.soft=True",
        _watchdog,
        "sglang",
        Stage.ALIVE,
        lead=r"(?:W|\w+ w)",
    ),
    Rule(r"Health check failed\. Server", _check_failed, "sglang", Stage.ALIVE),
    Rule(
        rf'{HEALTH_PATH}\S* HTTP/[\d.]+\S*" (?:\S*m)?5\d\d',
        _check_refused,
        "uvicorn",
        Stage.READY | Stage.UNKNOWN,  # Statistics before it may yet show that the server is up.
        lead=r'\S* - "[A-Z]+ ',
        is_access=True,
    ),
    Rule(
        r"Waiting for (?:\d+ local, \d+ remote core engine proc\(s\) to connect"
        r"|READY message from DP|init message from front)",
        _waits("engines"),
        "vllm",
    ),
    *_of_any_logger(
        r"Waiting for creating a placement group|No available node types can fulfill", "placement"
    ),
    *_of_any_logger(r"Waited on lock file|aiting to acquire lock|waiting for baton", "lock"),
    *_of_any_logger(
        r"Waiting in store based barrier|(?:client socket|server socket on \S+) has timed out"
        r"|connect (?:to \S+ )?returned [\w ]+, retrying|Gated launch (?:still )?waiting",
        "peers",
    ),
)
