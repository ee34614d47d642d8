"""One start of a server, as a rule sees it. readers/logs/start.py has the bookkeeping."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Literal

from ..facts import EngineFacts
from .record import Record
from .workers import StartUpPhase, Worker, Workers

WaitKind = Literal["broadcast", "health", "watchdog", "engines", "placement", "lock", "peers"]


class Stage(Flag):
    """Each has its own few messages that can change anything."""

    UNKNOWN = auto()
    START_UP = auto()
    READY = auto()
    ENDED = auto()
    EARLY = UNKNOWN | START_UP
    ALIVE = EARLY | READY
    ANY = ALIVE | ENDED


@dataclass
class Resources:
    max_model_length: int | None = None
    max_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    # On the rank that has least, and on the one that has most.
    kv_cache_gib: float | None = None
    weights_gib: float | None = None


@dataclass
class Start(ABC):
    engine: EngineFacts
    resources: Resources = field(default_factory=Resources)
    workers: Workers = field(default_factory=Workers)
    now: float | None = None  # None before the first line that has a time
    has_opening: bool = False  # the line that every start prints once
    has_settings: bool = False
    arguments: str | None = None  # the line that prints those that were given
    settings: str | None = None  # the line that prints them all
    nccl_version: str | None = None
    # For the engine's own rules, until they know the effective mode.
    mode: str | None = None
    backends: dict[str, str] = field(default_factory=dict)  # for decode and prefill
    settled: set[str] = field(default_factory=set)  # what can no longer change
    sizes: list[int] | None = None  # that decode is to capture, in requests
    is_initialised: bool = False  # the engine is past all that it captures
    headless: bool = False
    has_engine_core: bool = True
    api_servers: int = 1
    address: tuple[str, int] | None = None

    @property
    @abstractmethod
    def stage(self) -> Stage: ...

    @property
    @abstractmethod
    def is_idle(self) -> bool:
        """It is ready, and its statistics show no open request."""

    def worker(self, record: Record, phase: StartUpPhase, span: str) -> Worker:
        """The one that logged this line about `span`, and has thereby reached `phase`."""
        worker = self.workers.of(record, self.engine)
        worker.reach(phase)
        if record.is_rejoined:
            worker.reopen(span, self.now)
        return worker

    @abstractmethod
    def move(self, words: str, phase: StartUpPhase | Literal["ready"] = "starting") -> None:
        """It has made progress, which `words` describe."""

    @abstractmethod
    def backdate(self, phase: StartUpPhase, seconds: float) -> None:
        """For work that is logged only once it is over."""

    @abstractmethod
    def join(self, words: str, whom: str) -> None:
        """A move that now waits for its `peers`, or for `nccl`."""

    @abstractmethod
    def listen(self, record: Record) -> None:
        """One of its HTTP servers has started."""

    @abstractmethod
    def wait(
        self, kind: WaitKind, lasted: float | None = None, repeats_every: float | None = None
    ) -> object:
        """It says that it waits, which is no progress."""

    @abstractmethod
    def fail_health_check(self, lasted: float | None) -> None: ...

    @abstractmethod
    def add_downgrade(self, downgrade: Mapping[str, str | None]) -> None:
        """As `read_downgrade` gives it."""

    @abstractmethod
    def fail(self, record: Record) -> None: ...

    @abstractmethod
    def stop(self, is_certain: bool = True) -> None:
        """It is not certain where a front end that is failing may have asked for it."""

    @abstractmethod
    def terminate(self) -> None:
        """Its front end has had SIGTERM."""
