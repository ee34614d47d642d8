"""What is known so far of one start of a server."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from gpuprobe.engines.known import traits_of
from gpuprobe.engines.logs.dialect import Dialect
from gpuprobe.engines.logs.record import Record
from gpuprobe.engines.logs.start import Stage, Start
from gpuprobe.model.engine import Downgrade, Engine
from gpuprobe.model.log_state import Wait, WaitKind
from gpuprobe.model.phases import START_UP_PHASES, ServerPhase
from gpuprobe.readers.logs.access import passes_health_check
from gpuprobe.readers.logs.clock import seconds_of
from gpuprobe.readers.logs.failures import Fatal, Tracebacks
from gpuprobe.readers.logs.statistics import Statistics

_MOST_DOWNGRADES = 16
_MOST_PIDS = 4096
# Waiting that goes on beside progress is over once it has not been logged for this long.
_REPEAT_SECONDS = 90
_LATE_SECONDS = 5
# SIGTERM to a whole process group may reach a child first.
_SAME_SIGNAL_SECONDS = 2


@dataclass
class TrackedStart(Start):
    engine: Engine = field(default_factory=Engine)
    statistics: Statistics = field(default_factory=Statistics)
    tracebacks: Tracebacks = field(default_factory=Tracebacks)
    looks_like: str | None = None  # the engine, by a header alone: one engine may import another
    listening: dict[str, int] = field(default_factory=dict)  # how many have said so, in each way
    pids: dict[int, bool] = field(default_factory=dict)  # whether each is a front end
    began: float | None = None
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
    def is_idle(self) -> bool:
        return self.stage == Stage.READY and not self.statistics.requests.unfinished

    @property
    def has_clients(self) -> bool:
        return bool(self.listening) or self.stage != Stage.START_UP

    @property
    def has_got_going(self) -> bool:
        return self.has_settings or self.phase not in ("unknown", "starting")

    def time_of(self, record: Record) -> float | None:
        # Libraries inside an engine have loggers of their own, which may use another zone.
        if record.stamp is None or self.name not in (None, record.stamped_by):
            return None
        return seconds_of(record.stamp, self.began)

    def hear(self, record: Record) -> None:
        if (time := self.time_of(record)) is not None:
            self.now = time
            self.began = self.began or time
        if record.pid and not record.host and len(self.pids) < _MOST_PIDS:
            is_front_end = (record.process or "").lower().startswith(("apiserver", "mainprocess"))
            self.pids.setdefault(record.pid, is_front_end)

    def enter(self, phase: ServerPhase) -> None:
        """Start-up only goes forward: lines of slower ranks, or Ray's, come late."""
        order = ("unknown", *START_UP_PHASES, "ready", "stopped", "failed")
        if order.index(phase) > order.index(self.phase):
            times = [time for time in (self.now, *self.entered.values()) if time is not None]
            self.entered[phase] = max(times, default=None)

    def backdate(self, phase: ServerPhase, seconds: float) -> None:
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

    def is_an_engine(self, record: Record) -> bool:
        """Any program may run uvicorn, and log in an engine's format too."""
        return bool(self.engine.name or (record.process or "").lower().startswith("apiserver"))

    def listen(self, record: Record) -> None:
        """Several API servers share a port, so all must be up."""
        if record.is_rejoined or not self.is_an_engine(record):
            return
        way = record.header or ""
        self.listening[way] = self.listening.get(way, 0) + 1
        are_up = self.listening[way] >= self.api_servers
        is_ready = are_up and traits_of(self.name).listens_only_when_ready
        self.move("the HTTP server started", "ready" if is_ready else "starting")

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

    def fail_health_check(self, lasted: float | None) -> None:
        if self.stage == Stage.UNKNOWN:  # The end of a log: a server that starts runs no check.
            self.enter("ready")
        self.wait("health", lasted).path = None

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

    def read_statistics(self, lines: bytes, dialect: Dialect) -> None:
        statistics, moves = self.statistics, self.statistics.moves
        statistics.read(lines, dialect, self.time_of)
        if statistics.moves > moves:
            self.joining = self.building = None
        if (check := self.waits.get("health")) and passes_health_check(lines, check.path):
            del self.waits["health"]
        # The line that announces readiness may be in an earlier file, or below the log level.
        has_no_warm_up = traits_of(self.name).listens_only_when_ready
        has_served = has_no_warm_up and statistics.moves and self.stage == Stage.START_UP
        is_running = self.stage == Stage.UNKNOWN or (has_served and self.phase != "stopped")
        if statistics.first_time and is_running:
            self.entered["ready"] = statistics.first_time

    def add_downgrade(self, downgrade: Mapping[str, str | None]) -> None:
        known, new = self.engine.downgrades or [], msgspec.convert(downgrade, Downgrade)
        if new not in known and len(known) < _MOST_DOWNGRADES:
            self.engine.downgrades = [*known, new]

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
            # A program that holds the engine itself has prompts, and never listens.
            self.fatal.had_clients = self.has_clients or self.is_initialised
            self.enter("failed")

    def stop(self, is_certain: bool = True) -> None:
        self.enter("stopped")
        self.stop_is_certain |= is_certain

    def terminate(self) -> None:
        failed = self.entered.get("failed")
        is_at_once = self.now and failed and self.now - failed <= _SAME_SIGNAL_SECONDS
        if self.fatal and "exit code -15" in self.fatal.message and is_at_once:
            self.fatal = None
            del self.entered["failed"]
        if not self.fatal:
            self.stop()
