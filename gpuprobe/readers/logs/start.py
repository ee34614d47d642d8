"""What is known so far of one start of a server."""

from dataclasses import dataclass, field
from enum import Flag, auto

from gpuprobe.model.engine import Downgrade, Engine
from gpuprobe.model.log_state import Resources, Wait, WaitKind
from gpuprobe.model.phases import START_UP_PHASES, ServerPhase
from gpuprobe.readers.logs.access import passes_health_check
from gpuprobe.readers.logs.clock import seconds_of
from gpuprobe.readers.logs.failures import Fatal, Tracebacks
from gpuprobe.readers.logs.records import Record
from gpuprobe.readers.logs.statistics import Statistics
from gpuprobe.readers.logs.workers import Worker, Workers

_MOST_DOWNGRADES = 16
_MOST_PIDS = 4096
# Waiting that goes on beside progress is over once it has not been logged for this long.
_REPEAT_SECONDS = 90
_LATE_SECONDS = 5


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
class Start:
    engine: Engine = field(default_factory=Engine)
    resources: Resources = field(default_factory=Resources)
    workers: Workers = field(default_factory=Workers)
    statistics: Statistics = field(default_factory=Statistics)
    tracebacks: Tracebacks = field(default_factory=Tracebacks)
    looks_like: str | None = None  # the engine, by a header alone: SGLang may import vLLM
    has_opening: bool = False  # the line that every start prints once
    has_settings: bool = False
    arguments: str | None = None  # those given to vLLM
    settings: str | None = None  # the line that prints them all
    nccl_version: str | None = None
    mode: str | None = None  # in vLLM's settings, or as it has been changed since
    backends: dict[str, str] = field(default_factory=dict)  # SGLang's, for decode and prefill
    settled: set[str] = field(default_factory=set)  # those of them that are final
    sizes: list[int] | None = None  # that SGLang's decode is to capture, in requests
    is_initialised: bool = False  # the engine is past all that it captures
    headless: bool = False
    has_engine_core: bool = True
    api_servers: int = 1
    listening: dict[str, int] = field(default_factory=dict)  # how many have said so, in each way
    address: tuple[str, int] | None = None
    pids: dict[int, bool] = field(default_factory=dict)  # whether each is a front end
    # Times are None before the first line that has one.
    began: float | None = None
    now: float | None = None
    entered: dict[ServerPhase, float | None] = field(default_factory=dict)
    fatal: Fatal | None = None
    stop_is_certain: bool = False
    moves: int = 0
    last_move: str | None = None
    last_move_time: float | None = None
    waits: dict[WaitKind, Wait] = field(default_factory=dict)
    # What the last move began.
    joining: str | None = None
    building: str | None = None

    @property
    def name(self) -> str | None:
        return self.engine.name or self.looks_like

    @property
    def phase(self) -> ServerPhase:
        return next(reversed(self.entered), "unknown")

    @property
    def stage(self) -> Stage:
        phase = self.phase
        if phase == "failed" or self.stop_is_certain:
            return Stage.ENDED
        if "ready" in self.entered:
            return Stage.READY
        return Stage.UNKNOWN if phase == "unknown" else Stage.START_UP

    @property
    def has_clients(self) -> bool:
        return bool(self.listening) or self.stage != Stage.START_UP

    @property
    def has_got_going(self) -> bool:
        return self.has_settings or self.phase not in ("unknown", "starting")

    def time_of(self, record: Record) -> float | None:
        # Libraries inside vLLM have loggers of their own, which may use another zone.
        is_vllms = self.name == "vllm"
        if record.stamp is None or is_vllms != (record.header == "vllm"):
            return None
        return seconds_of(record.stamp, self.began)

    def hear(self, record: Record) -> None:
        if (time := self.time_of(record)) is not None:
            self.now = time
            self.began = self.began or time
        if record.pid and not record.host and len(self.pids) < _MOST_PIDS:
            is_front_end = (record.process or "").lower().startswith(("apiserver", "mainprocess"))
            self.pids.setdefault(record.pid, is_front_end)

    def worker(self, record: Record, phase: ServerPhase, span: str) -> Worker:
        """The one that logged this line about `span`, and has thereby reached `phase`."""
        worker = self.workers.of(record, self.engine)
        worker.reach(phase)
        if record.is_rejoined:
            worker.reopen(span, self.now)
        return worker

    def enter(self, phase: ServerPhase) -> None:
        """Start-up only goes forward: lines of slower ranks, or Ray's, come late."""
        order = ("unknown", *START_UP_PHASES, "ready", "stopped", "failed")
        if order.index(phase) > order.index(self.phase):
            times = [time for time in (self.now, *self.entered.values()) if time is not None]
            self.entered[phase] = max(times, default=None)

    def backdate(self, phase: ServerPhase, seconds: float) -> None:
        """vLLM logs much of its work only once that is over."""
        if self.now is not None and phase == self.phase and (began := self.entered[phase]):
            earlier = [time or 0 for other, time in self.entered.items() if other != phase]
            self.entered[phase] = min(began, max([self.now - seconds, *earlier]))

    def move(self, words: str, phase: ServerPhase = "starting") -> None:
        if self.stage in Stage.EARLY:
            self.waits = {}
            self.statistics.start_up_goes_on()
        self.enter(phase)
        self.moves += 1
        self.last_move, self.last_move_time = words, self.now
        self.joining = self.building = None

    def join(self, words: str, whom: str) -> None:
        """The lines of several ranks come in any order, and NCCL is the last to be set up."""
        whom = "nccl" if self.joining == "nccl" else whom
        self.move(words)
        self.joining = whom

    def build(self, what: str | None, words: str) -> None:
        self.move(words)
        self.building = what

    def wait(
        self, kind: WaitKind, lasted: float | None = None, repeats_every: float | None = None
    ) -> Wait:
        wait = self.waits.get(kind)
        within = repeats_every + _LATE_SECONDS if repeats_every else _REPEAT_SECONDS
        if wait is None or (self._has_gone_on(wait) and not self._is_recent(wait, within)):
            wait = self.waits[kind] = Wait(kind, self.now and self.now - (lasted or 0))
        else:
            wait.despite_progress |= self._has_gone_on(wait)
        wait.last, wait.count, wait.progress = self.now, wait.count + 1, self.statistics.moves
        return wait

    @property
    def open_waits(self) -> list[Wait]:
        # The scheduler may run a health check's request while the detokenizer hangs.
        has_requests = self.statistics.requests.unfinished or self.statistics.may_be_a_check
        return [
            wait
            for wait in self.waits.values()
            if not self._has_gone_on(wait)
            or (wait.despite_progress and has_requests and self._is_recent(wait))
        ]

    def _has_gone_on(self, wait: Wait) -> bool:
        """A hung server may still begin to answer a stream, so only tokens count."""
        return self.statistics.moves != wait.progress

    def _is_recent(self, wait: Wait, seconds: float = _REPEAT_SECONDS) -> bool:
        return (self.now or 0) - (wait.last or 0) <= seconds

    def read_statistics(self, lines: bytes, engine: str) -> None:
        statistics, moves = self.statistics, self.statistics.moves
        statistics.read(lines, engine, self.time_of)
        if statistics.moves > moves:
            self.joining = self.building = None
        if (check := self.waits.get("health")) and passes_health_check(lines, check.path):
            del self.waits["health"]
        # The line that announces readiness may be in an earlier file, or below the log level.
        has_served = engine == "vllm" and statistics.moves and self.stage == Stage.START_UP
        is_running = self.stage == Stage.UNKNOWN or (has_served and self.phase != "stopped")
        if statistics.first_time and is_running:
            self.entered["ready"] = statistics.first_time

    def add_downgrade(self, downgrade: Downgrade) -> None:
        known = self.engine.downgrades or []
        if downgrade not in known and len(known) < _MOST_DOWNGRADES:
            self.engine.downgrades = [*known, downgrade]

    def fail(self, record: Record) -> None:
        if self.fatal is None:
            rank = self.workers.rank_of(record, self.engine)
            phase: ServerPhase = "starting" if self.phase == "unknown" else self.phase
            if phase == "stopped":
                del self.entered["stopped"]
                phase = self.phase
            # Another replica may still be capturing.
            if self.is_initialised and phase in START_UP_PHASES and not self.workers.are_capturing:
                phase = "starting"
            if phase == "ready" and self.statistics.running:
                phase = "serving"
            self.fatal = self.tracebacks.fatal(record, phase, rank, self.workers.are_capturing)
            self.enter("failed")

    def stop(self, is_certain: bool = True) -> None:
        """An engine core is also told to stop by a front end that is failing."""
        self.enter("stopped")
        self.stop_is_certain |= is_certain
