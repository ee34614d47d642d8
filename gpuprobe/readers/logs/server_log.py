"""A server's log as an input. All that it gives is the engine's word."""

import re
from collections.abc import Mapping
from pathlib import Path

from gpuprobe.model.log_state import LogState
from gpuprobe.model.trace import LogInput, Process, Trace
from gpuprobe.readers.logs import ServerLog
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import BLOCK_BYTES, SEARCHED_BYTES, Content
from gpuprobe.util.words import some_of

_BLOCK_BYTES = 1 << 20  # The last starts in each block are parsed, so small ones are slow.
_JSON_ENTRY = re.compile(r'\W*\{[^\n]*"(?:log|MESSAGE|__CURSOR|levelname)" ?: ?(?:["\[]|null)')
_PAGE = re.compile(r"(?i)\s*<(?:!doctype|html)")
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a]")
_MOST_CONTROL_SHARE = 0.03


def may_be_json_lines(head: str) -> bool:
    """A torch profiler trace begins with a brace too."""
    return bool(_JSON_ENTRY.match(head)) and "traceEvents" not in head.partition("\n")[0]


def recognises(path: Path, head: str = "") -> bool:
    if len(_CONTROL.findall(head)) > _MOST_CONTROL_SHARE * len(head) or _PAGE.match(head):
        return False
    log, searched = ServerLog(), 0
    for block in Content(path).utf8("ignore", is_search=True):
        log.feed(block)
        searched += BLOCK_BYTES  # Bytes that are no text count too.
        if log.is_recognised or searched > SEARCHED_BYTES:
            break
    return log.state().is_server_log


def read(path: Path) -> LogState:
    log, content = ServerLog(), Content(path)
    for block in content.utf8("ignore", _BLOCK_BYTES):
        log.feed(block)
    state = log.state()
    state.caveats += filter(None, [cut_off_caveat(content)])
    return state


def cut_off_caveat(content: Content) -> str | None:
    caveat = f"The {content.compression} file is cut off, so the log's end is missing."
    return caveat if content.is_cut_off else None


def trace_of(logs: Mapping[Path, LogState]) -> Trace:
    """With no trace beside them. Its ranks are those that the log names, and none was watched."""
    chosen = most_telling(logs)
    path, *others = chosen
    if others:
        raise InputError(
            others[0],
            f"it is a second server log, beside {path}",
            "give one at a time, or join rotated files with `cat`, oldest first",
        )
    state = logs[path]
    processes = [
        Process(rank.pid, rank=rank.rank, group=0, watched=False, phases=rank.phases)
        for rank in state.ranks
    ]
    trace = Trace(processes, engine=state.engine)
    attach(trace, LogInput(path.name, state, is_alone=True))
    trace.caveats += state.caveats
    trace.caveats.append(
        "A log holds no launches, steps or GPU times, and a line that is missing from it does not "
        "show that anything ran eager."
    )
    for is_headless, why in (True, "are from headless nodes"), (False, "show no server"):
        unread = [p.name for p, log in logs.items() if p != path and log.headless == is_headless]
        if unread:
            trace.caveats.append(f"These logs were skipped because they {why}: {some_of(unread)}.")
    return trace


def attach(trace: Trace, log: LogInput) -> None:
    from gpuprobe.readers.logs.configuration import configuration_of  # Few traces have a log.

    trace.log = log
    trace.configurations.append(configuration_of(log.state))


def most_telling(logs: Mapping[Path, LogState]) -> list[Path]:
    """A client that imports vLLM logs in its format too, and never reaches a phase."""
    servers = [path for path, state in logs.items() if state.phase != "unknown"] or list(logs)
    return [path for path in servers if not logs[path].headless] or servers
