"""Which rank a line is from, and what each rank has done."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..facts import EngineFacts
from .record import Record, Speaker

StartUpPhase = Literal["starting", "loading", "compiling", "capturing"]

_INDEX = re.compile(r"(?<![A-Z])(?<!MOE_)(DP|PP|TP|rank=)(\d{1,6})")
_MOST_WORKERS = 4096
_MOST_SPANS = 64


@dataclass
class Span:
    """Something that a rank did. Its times are on the log's clock."""

    name: str  # of a Phase
    start: float | None
    end: float | None = None
    is_open: bool = True
    # The rest is for captures.
    title: str | None = None
    is_trial: bool = False
    free_before: float | None = None
    free_after: float | None = None
    took: float | None = None
    bars: list["Bar"] = field(default_factory=list)


@dataclass
class Bar:
    title: str
    done: int
    total: int


@dataclass
class Worker:
    pid: int | None = None
    phase: StartUpPhase = "starting"
    spans: list[Span] = field(default_factory=list)
    planned: int | None = None  # graphs, where it said so beforehand

    def reach(self, phase: StartUpPhase) -> None:
        self.phase = max(self.phase, phase, key=get_args(StartUpPhase).index)

    def open_span(self, name: str) -> Span | None:
        return next((s for s in reversed(self.spans) if s.name == name and s.is_open), None)

    def begin(self, name: str, time: float | None) -> Span:
        self.spans = [*self.spans[-_MOST_SPANS:], Span(name, time)]
        return self.spans[-1]

    def reopen(self, name: str, time: float | None) -> None:
        """For a line that was interrupted, whose beginning may have ended the span already."""
        if self.spans and (self.spans[-1].name, self.spans[-1].end) == (name, time):
            self.spans[-1].is_open = True

    def end(self, name: str, time: float | None, seconds: float | None) -> Span:
        span = self.open_span(name) or self.begin(name, None)
        span.end, span.is_open = time, False
        if time is not None and seconds is not None:
            span.start = time - seconds
        return span

    @property
    def captures(self) -> list[Span]:
        return [span for span in self.spans if span.name == "capture"]


@dataclass
class Workers:
    # A process whose rank has not been named is kept under its pid.
    found: dict[int | Speaker, Worker] = field(default_factory=dict)
    ranks: dict[Speaker, int] = field(default_factory=dict)  # by speaker

    def __iter__(self) -> Iterator[Worker]:
        return iter(self.found.values())

    @property
    def are_capturing(self) -> bool:
        return any(worker.open_span("capture") for worker in self)

    def rank_of(self, record: Record, engine: EngineFacts) -> int | None:
        """Numbered as the hooks do: by replica, then stage, then TP rank."""
        name = record.process or ""
        index = {axis: int(number) for axis, number in _INDEX.findall(name)}
        tensor, stages = engine.tensor_parallel or 1, engine.pipeline_parallel or 1
        is_core = name.startswith("EngineCore")
        if is_core and (engine.tensor_parallel is None or tensor * stages > 1):
            return None
        if not (index or is_core):
            return self.ranks.get(record.speaker) if record.pid else None
        # SGLang's data-parallel attention divides a TP group, and adds no ranks.
        replica = 0 if (engine.attention_groups or 1) > 1 else index.get("DP", 0)
        within = index.get("PP", 0) * tensor + index.get("TP", index.get("rank=", 0))
        return replica * stages * tensor + within

    def name(self, record: Record, rank: int) -> None:
        if record.speaker not in self.ranks and len(self.ranks) < _MOST_WORKERS:
            self.ranks[record.speaker] = rank
            worker = self.found.setdefault(rank, self.found.pop(record.speaker, Worker()))
            worker.pid = None if record.host else record.pid

    def of(self, record: Record, engine: EngineFacts) -> Worker:
        """For a line that only a worker logs. With no prefix it is the first rank's."""
        rank = self.rank_of(record, engine) if record.process else 0
        key = record.speaker if rank is None else rank
        if key not in self.found and len(self.found) >= _MOST_WORKERS:
            return Worker()
        worker = self.found.setdefault(key, Worker())
        worker.pid = worker.pid or (None if record.host else record.pid)
        return worker
