"""Lines that say what a server is waiting for. None of them is progress."""

import re
from collections.abc import Iterator
from typing import Any

from gpuprobe.engines.known import ENGINES
from gpuprobe.engines.logs.record import Record
from gpuprobe.engines.logs.rules import Action, Rule
from gpuprobe.engines.logs.start import Stage
from gpuprobe.model.log_state import WaitKind
from gpuprobe.readers.logs.access import HEALTH_PATH
from gpuprobe.readers.logs.start import TrackedStart


def _waits(kind: WaitKind) -> Action:
    def action(start: TrackedStart, record: Record) -> None:
        start.wait(kind)

    return action


def _check_refused(start: TrackedStart, record: Record) -> None:
    # Until it is ready, a server refuses its health checks as a matter of course.
    if start.stage != Stage.READY or (record.stamp and start.now == start.entered["ready"]):
        return
    known = start.waits.get("health")
    # The engine may just have said so itself, without the path.
    wait = known if known and known.path is None else start.wait("health")
    wait.path = "".join(re.findall(HEALTH_PATH, record.message)[:1])
    start.statistics.failed_path = wait.path


def _of_any_logger(sign: str, kind: WaitKind) -> Iterator[Rule]:
    """A library's line, which the engine's logger may or may not pass on."""
    more: dict[str, Any] = {"lead": ".*?", "is_error": True}
    for header in None, *ENGINES:
        yield Rule(sign, _waits(kind), header, Stage.START_UP, **more)


RULES = (
    Rule(
        rf'{HEALTH_PATH}\S* HTTP/[\d.]+\S*" (?:\S*m)?5\d\d',
        _check_refused,
        "uvicorn",
        Stage.READY | Stage.UNKNOWN,  # Statistics before it may yet show that the server is up.
        lead=r'\S* - "[A-Z]+ ',
        is_access=True,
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
