"""What the reader of logs must know of an engine. Each engine's logs/dialect.py fills it in."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ..facts import EngineFacts
from .rules import Rule
from .start import Start
from .workers import Bar

CLOCK = r"\d\d:\d\d:\d\d"
FRACTION = r"(?:[.,]\d+)?"


class Batches(NamedTuple):
    """What a stretch of lines says of single batches."""

    prefills: int
    replayed_decodes: int
    eager_decodes: Counter[int]  # by their requests
    ends_eager: bool | None  # None with no line of a decode batch


class Habits(NamedTuple):
    """The settings that decide what an idle server looks like."""

    logs_answers: bool = True
    hides_some_paths: bool = False
    sleeps_when_idle: bool | None = None


class Dialect(ABC):
    name: str
    rules: Sequence[Rule]

    # What comes before a message: the groups `stamp`, and any of `level`, `source` and `label`.
    header: str
    header_sign: bytes  # that each header holds
    # If its header or its processes' names alone give it away: those names, and a sign of either.
    own_process: re.Pattern[str] | None = None
    own_line: str | None = None
    interleaved: str  # a sign that one process has written into another's line

    # Only an exception that nothing caught passes through the program's first frame.
    entry_frame: re.Pattern[str]
    # The functions that catch an exception only to log it and end the server, and their frames.
    fatal_functions: str | None = None
    fatal_frame: re.Pattern[str] | None = None
    # Signs that a traceback is of one of its clients, or of a failed capture.
    client_frame: str | None = None
    in_capture: str | None = None

    # A line of statistics: the group `engine`, and then the number of running requests.
    statistics: re.Pattern[str]
    running_sign: bytes  # what stands before that number
    # Given if it logs them on a timer, and so goes on in a hang. Otherwise it logs each batch.
    no_tokens_sign: bytes | None = None
    tokens_sign: bytes = b""  # a pattern of a line that counts some
    quiet_seconds: float | None = None  # after which its last count of requests means nothing

    captures_once: bool = False  # or it makes several captures, and does not say which is the last
    setting_names: ClassVar[Mapping[str, str]]  # ours, and the engine's

    @property
    def logs_each_batch(self) -> bool:
        return self.no_tokens_sign is None

    def count_batches(self, lines: bytes) -> Batches | None:
        return None

    def statistics_interval(self, variables: Mapping[str, str]) -> float:
        """It logs tokens up to this long after it made them."""
        return 0

    def may_count_aborted_requests(self, version: str | None) -> bool:
        return False

    def habits(self, settings: str, commands: Sequence[Sequence[str]]) -> Habits:
        """From the lines that print its settings, and its processes' command lines."""
        return Habits()

    @abstractmethod
    def describe_graphs(self, start: Start, bars: list[Bar]) -> str | None:
        """Completes `start.engine` once the lines have been read, and gives any caveat."""

    def settings(self, arguments: Mapping[str, Any], engine: EngineFacts) -> dict[str, Any]:
        """Under our names. A default that the engine has yet to resolve is not known."""
        given = {ours: arguments.get(theirs) for ours, theirs in self.setting_names.items()}
        if given.get("kv_cache_dtype") == "auto":
            given["kv_cache_dtype"] = given.get("dtype")
        return {name: value for name, value in given.items() if value not in (None, "auto")}
