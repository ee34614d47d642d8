"""A message that means something, and what the engines' messages have in common."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..own_allreduce import why_it_is_off
from .record import Record
from .start import Stage, Start
from .workers import Bar, Span, StartUpPhase

Action = Callable[
    [Any, Record], None
]  # It is given the Start, which the reader's rules know more of.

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
    is_error: bool = False  # Other errors may quote a client, each line with a header
    is_access: bool = False  # an access line, whose path is a client's text
    opens: bool = False  # each start prints it once
    comes_early: bool = False  # after a server's end, it is another's
    precedes_opening: bool = False  # the front end may log it before the opening

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        # Some messages are tagged, as in "[shutdown] ".
        return re.compile(rf"(?:\[\w+\] )?{self.lead}(?:{self.sign})")

    @property
    def engine_name(self) -> str | None:
        return self.engine or (None if self.header == "uvicorn" else self.header)


def fail(start: Start, record: Record) -> None:
    start.fail(record)


def stop(start: Start, record: Record) -> None:
    start.stop()


def listens(start: Start, record: Record) -> None:
    start.listen(record)


def read_nccl_version(start: Start, record: Record) -> None:
    if found := re.search(r"nccl==(\d+\.\d+\.\d+)", record.message):
        start.nccl_version = found[1]
    start.join("began to set up NCCL", "nccl")


def read_custom_allreduce_off(start: Start, record: Record) -> None:
    start.engine.custom_allreduce = False
    start.engine.custom_allreduce_off_because = why_it_is_off(record.message)


def read_custom_allreduce_flag(start: Start, arguments: str) -> None:
    if switch(arguments, "disable_custom_all_reduce"):
        start.engine.custom_allreduce = False
        start.engine.custom_allreduce_off_because = "flag"


def moves(words: str, phase: StartUpPhase = "starting") -> Action:
    return lambda start, record: start.move(words, phase)


def loads(words: str) -> Action:
    def action(start: Start, record: Record) -> None:
        worker = start.worker(record, "loading", "load_model")
        if not worker.open_span("load_model"):
            worker.begin("load_model", start.now)
        start.move(words, "loading")

    return action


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


def read_address(start: Start, record: Record) -> None:
    found = re.search(r"https?://\[?([\w.:-]*?)\]?:(\d{1,5})(?: |$)", record.message)
    if found and not (start.address and start.address[0] == found[1]):
        start.address = found[1] or "0.0.0.0", int(found[2])
