"""What a user may ask for, checked before any input is read. It imports nothing heavy."""

import math
import re
from datetime import datetime, timedelta
from typing import NamedTuple

from gpuprobe.model.step_fields import StepKind
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.time_of_day import parse_span, parse_time, span_text, time_text
from gpuprobe.util.words import ranks_text

_BEYOND_ALL = 1 << 62
KINDS = tuple(kind.label for kind in (*list(StepKind)[1:], StepKind.UNKNOWN))


class Indexes(NamedTuple):
    first: int
    last: int | None  # included; None for the end of the input

    @classmethod
    def parse(cls, text: str) -> "Indexes":
        match = re.fullmatch(r"([0-9]{1,18})(-([0-9]{1,18})?)?", text)
        if not match:
            raise GpuprobeError(
                f"--index {text}: give one step, such as 100, or an inclusive range, such as "
                "100-199 or 100-"
            )
        first = int(match[1])
        last = int(match[3]) if match[3] else None if match[2] else first
        if last is not None and last < first:
            raise GpuprobeError(f"--index {text}: it ends before it begins; write {last}-{first}")
        return cls(first, last)

    def __str__(self) -> str:
        if self.last is None:
            return f"{self.first} onwards"
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


class TimeWindow(NamedTuple):
    """It holds the steps that began from `since` until before `until`. None is no limit."""

    since: int | None
    until: int | None


class Choice(NamedTuple):
    """A part of the input. What is left empty chooses all."""

    ranks: tuple[int, ...] = ()
    kinds: tuple[str, ...] = ()
    indexes: Indexes | None = None
    last: int | None = None  # nanoseconds before the input's end
    since: int | None = None  # Unix nanoseconds
    until: int | None = None
    slowest: int | None = None  # so many steps, of those that the rest chooses
    # The steps that each process was asked to time, by its host and pid.
    by_process: tuple[tuple[str, int, Indexes], ...] = ()

    def indexes_on(self, host: str | None, pid: int | None) -> range:
        own = [indexes for *process, indexes in self.by_process if process == [host, pid]]
        if self.by_process and not own:
            return range(0)
        first, last = own[0] if own else self.indexes or Indexes(0, None)
        return range(first, _BEYOND_ALL if last is None else last + 1)

    @property
    def step_kinds(self) -> list[StepKind]:
        """All of them, if none was chosen."""
        return [StepKind[kind.upper()] for kind in self.kinds] or list(StepKind)

    @property
    def narrows_time(self) -> bool:
        return (self.last, self.since, self.until) != (None, None, None)

    @property
    def narrows_steps(self) -> bool:
        return bool(
            self.kinds or self.indexes or self.narrows_time or self.slowest or self.by_process
        )

    def window(self, end: int | None) -> TimeWindow:
        """`end` is the input's, as wall_clock.trace_end gives it."""
        recent = None if self.last is None or end is None else end - self.last
        limits = [limit for limit in (self.since, recent) if limit is not None]
        return TimeWindow(max(limits, default=None), self.until)

    def in_time(
        self,
        last: str | timedelta | None = None,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        prefix: str = "--",
    ) -> "Choice":
        """Narrowed further, by the values of the options whose names begin with `prefix`."""
        if last is not None and since is not None:
            raise GpuprobeError(f"{prefix}last and {prefix}since both say where to begin; give one")
        span = self.last if last is None else parse_span(f"{prefix}last", last)
        begin, end = self.since, self.until
        if since is not None:
            begin = max(parse_time(f"{prefix}since", since), begin or 0)
        if until is not None:
            end = min(given := parse_time(f"{prefix}until", until), end or given)
        if begin is not None and end is not None and end <= begin:
            raise GpuprobeError(
                f"the range from {time_text(begin)} until {time_text(end)} is empty; make "
                f"{prefix}since earlier, or {prefix}until later"
            )
        return self._replace(last=span, since=begin, until=end)

    @property
    def times_text(self) -> str:
        words = [f"in the last {span_text(self.last)}"] if self.last else []
        words += [f"since {time_text(self.since)}"] if self.since else []
        words += [f"until {time_text(self.until)}"] if self.until else []
        return " ".join(words)

    def __str__(self) -> str:
        """For example "decode steps with index 100-199 on rank 0"."""
        words = [f"the {self.slowest:,} slowest of the"] if self.slowest else []
        words += [" and ".join(self.kinds), "steps"]
        words += [f"with index {self.indexes}"] if self.indexes else []
        words += ["that were timed just now"] if self.by_process and not self.indexes else []
        words += [self.times_text] if self.narrows_time else []
        words += [f"on {ranks_text(self.ranks)}"] if self.ranks else []
        return " ".join(filter(None, words))


def checked_kinds(kinds: list[str]) -> tuple[str, ...]:
    for kind in kinds:
        if str(kind).lower() not in KINDS:
            raise GpuprobeError(
                f"--kind {kind}: not a kind of step; choose from {', '.join(KINDS)}"
            )
    return tuple(dict.fromkeys(kind.lower() for kind in kinds))


def checked_slowest(count: int | None) -> int | None:
    if count is not None and count < 1:
        raise GpuprobeError(f"--slowest {count}: give how many steps to list, such as 5")
    return count


def checked_target(target: float | None) -> float | None:
    if target is not None and not 0 < target < math.inf:
        raise GpuprobeError(f"--target {target:g}: give tokens/s for one request, such as 100")
    return target


def compile_step(step: str | None) -> re.Pattern[str] | None:
    if step == "":
        raise GpuprobeError("--step is empty; give the start of a range's name")
    try:
        return None if step is None else re.compile(step)
    except re.error as error:
        raise GpuprobeError(
            f"--step {step}: not a regular expression ({error}); put \\ before [, ( and the like"
        ) from error
