"""A message that means something, and what the engines' messages have in common."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gpuprobe.engines.downgrades import read_downgrade
from gpuprobe.model.engine import Downgrade
from gpuprobe.model.phases import ServerPhase
from gpuprobe.readers.logs.records import Record
from gpuprobe.readers.logs.start import Stage, Start
from gpuprobe.readers.logs.workers import Bar, Span

Action = Callable[[Start, Record], None]

NUMBER = r"(-?\d{1,12}(?:\.\d+)?)"
_BAR = re.compile(r"(?P<title>.*?):? *\d+%(?:\|[^|]*| Completed )\| *(\d{1,9})/(\d{1,9}) ")
_MOST_BARS = 64


@dataclass(frozen=True)
class Rule:
    # A pattern that whole blocks are searched for, before any colours or prefixes are removed.
    sign: str
    action: Action
    header: str | None  # of the logger that writes it
    stages: Stage = Stage.EARLY
    lead: str = ""  # a pattern of what the message has before the sign
    engine: str | None = None  # that writes it, where the header does not tell
    is_error: bool = False  # vLLM's other errors may quote a client, each line with a header
    is_access: bool = False  # an access line, whose path is a client's text
    opens: bool = False  # each start prints it once
    comes_early: bool = False  # after a server's end, it is another's

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        # vLLM tags some messages, as in "[shutdown] ".
        return re.compile(rf"(?:\[\w+\] )?{self.lead}(?:{self.sign})")

    @property
    def engine_name(self) -> str | None:
        return self.engine or (None if self.header == "uvicorn" else self.header)


def fail(start: Start, record: Record) -> None:
    start.fail(record)


def stop(start: Start, record: Record) -> None:
    start.stop()


def read_nccl_version(start: Start, record: Record) -> None:
    if found := re.search(r"nccl==(\d+\.\d+\.\d+)", record.message):
        start.nccl_version = found[1]
    start.join("began to set up NCCL", "nccl")


def moves(words: str, phase: ServerPhase = "starting") -> Action:
    return lambda start, record: start.move(words, phase)


def setting(text: str, name: str, value: str = r"[\w.:-]+") -> str | None:
    """From `name=value` or `'name': value`. Without what ends it, it may have been cut short."""
    found = re.search(rf"""{name}(?<!\w{name})(?:=|['"]: ?)['"]?({value})['"]?[,)}}]""", text)
    return found[1] if found and found[1] != "None" else None


def whole_number(text: str, name: str) -> int | None:
    found = setting(text, name, r"\d{1,12}")
    return int(found) if found else None


def switch(text: str, name: str) -> bool | None:
    found = setting(text, name, "True|False")
    return found == "True" if found else None


def sizes(text: str, name: str) -> list[int] | None:
    found = re.search(rf"""\b{name}(?:=|['"]: ?| )\[((?:\d{{1,9}}(?:, ?\d{{1,9}})*)?)\]""", text)
    return sorted(map(int, re.findall(r"\d+", found[1]))) if found else None


def number_in(pattern: str, text: str) -> float | None:
    found = re.search(pattern.replace("N", NUMBER), text)
    return float(found[1]) if found else None


def downgrade_in(record: Record) -> Downgrade | None:
    found = read_downgrade(record.message.rstrip())
    if found is None:
        return None
    return Downgrade(
        found["cause"] or "other", found.get("subject"), found["mode"], found["message"]
    )


def bar_in(record: Record) -> Bar | None:
    found = _BAR.match(record.message[:1000])
    return Bar(found["title"], int(found[2]), int(found[3])) if found else None


def show_bar(start: Start, capture: Span, bar: Bar) -> None:
    last = capture.bars[-1] if capture.bars else None
    if last == bar:
        return
    goes_on = last and (last.title, last.total) == (bar.title, bar.total) and last.done < bar.done
    capture.bars = [*capture.bars[-_MOST_BARS : -1 if goes_on else None], bar]
    start.move(f"captured {bar.done} of {bar.total} graphs", "capturing")


def _loading_bar(start: Start, record: Record) -> None:
    if start.stage == Stage.START_UP and (bar := bar_in(record)):
        words = f"loaded {bar.done} of {bar.total} shards"
        if words != start.last_move:
            start.move(words, "loading")


def _is_an_engine(start: Start, record: Record) -> bool:
    """Any program may run uvicorn, and log in vLLM's format too."""
    return bool(start.engine.name or (record.process or "").lower().startswith("apiserver"))


def _dies(start: Start, record: Record) -> None:
    # Processes often abort as they are torn down.
    if start.phase != "stopped":
        start.fail(record)


def listens(start: Start, record: Record) -> None:
    """SGLang warms itself up after this. vLLM's API servers share a port, so all must be up."""
    if record.is_rejoined or not _is_an_engine(start, record):
        return
    way = record.header or ""
    start.listening[way] = start.listening.get(way, 0) + 1
    is_ready = start.name == "vllm" and start.listening[way] >= start.api_servers
    start.move("the HTTP server started", "ready" if is_ready else "starting")


def read_address(start: Start, record: Record) -> None:
    found = re.search(r"https?://\[?([\w.:-]*?)\]?:(\d{1,5})(?: |$)", record.message)
    if found and not (start.address and start.address[0] == found[1]):
        start.address = found[1] or "0.0.0.0", int(found[2])


def _front_end(start: Start, record: Record) -> None:
    if found := re.search(r"\[(\d{1,9})\]", record.message):
        start.pids[int(found[1])] = True


def _of_an_engine(action: Action) -> Action:
    def guarded(start: Start, record: Record) -> None:
        if _is_an_engine(start, record):
            action(start, record)

    return guarded


SHARED_RULES = (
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
