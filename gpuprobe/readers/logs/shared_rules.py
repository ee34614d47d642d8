"""The messages of Python, torch and uvicorn, which any engine's log may hold."""

import re

from gpuprobe.engines.logs.record import Record
from gpuprobe.engines.logs.rules import Action, Rule, bar_in, fail, listens, read_address, stop
from gpuprobe.engines.logs.start import Stage
from gpuprobe.readers.logs.start import TrackedStart


def _loading_bar(start: TrackedStart, record: Record) -> None:
    if start.stage == Stage.START_UP and (bar := bar_in(record)):
        words = f"loaded {bar.done} of {bar.total} shards"
        if words != start.last_move:
            start.move(words, "loading")


def _dies(start: TrackedStart, record: Record) -> None:
    # Processes often abort as they are torn down.
    if start.phase != "stopped":
        start.fail(record)


def _front_end(start: TrackedStart, record: Record) -> None:
    if found := re.search(r"\[(\d{1,9})\]", record.message):
        start.pids[int(found[1])] = True


def _of_an_engine(action: Action) -> Action:
    def guarded(start: TrackedStart, record: Record) -> None:
        if start.is_an_engine(record):
            action(start, record)

    return guarded


RULES = (
    # The last words of a process that dies outside Python.
    Rule(
        r"Fatal Python error: |terminate called (?:after throwing|without an active)",
        _of_an_engine(_dies),
        None,
        Stage.ALIVE,
    ),
    Rule(
        r"Watchdog caught collective operation timeout|watchdog thread terminated with exception",
        _of_an_engine(_dies),
        None,
        Stage.ALIVE,
        lead=r"\[E[\d :.]*ProcessGroupNCCL\.cpp:\d+\] (?:\[[^\]]*\] )*(?:Process group |NCCL )?",
    ),
    Rule(r"(?:checkpoint|loading) shards[: ]", _loading_bar, None, lead=r"[\w -]*"),
    Rule(r"Started server process \[", _of_an_engine(_front_end), "uvicorn"),
    Rule(r"Application startup complete", listens, "uvicorn"),
    Rule(r"Uvicorn running on", _of_an_engine(read_address), "uvicorn"),
    Rule(
        r"Application startup failed|\[Errno \d+\] (?:error while attempting to bind|Address al)",
        _of_an_engine(fail),
        "uvicorn",
        Stage.ALIVE,
    ),
    Rule(
        r"Shutting down|Waiting for application shutdown|Finished server process",
        _of_an_engine(stop),
        "uvicorn",
        Stage.ALIVE,
    ),
)
