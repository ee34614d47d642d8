"""Why a server failed. A traceback gives the cause, and is no failure in itself."""

import re
from dataclasses import dataclass, field

from gpuprobe.engines.known import dialects
from gpuprobe.engines.logs.record import Record, Speaker
from gpuprobe.model.log_state import Failure
from gpuprobe.model.phases import ServerPhase
from gpuprobe.readers.logs.causes import CAUSES, KILLED, causes_in
from gpuprobe.readers.logs.client_text import without_client_text, without_quotations
from gpuprobe.readers.logs.excerpts import masked, said, shown
from gpuprobe.readers.logs.records import split
from gpuprobe.util.masking import secrets_in_text

_LINES_BEFORE = 4
TRACEBACK = "Traceback (most recent call last):"
_CLIENT_FRAME = re.compile("|".join(filter(None, (d.client_frame for d in dialects().values()))))
_IN_CAPTURE = re.compile("|".join(filter(None, (d.in_capture for d in dialects().values()))))
_LINES_AFTER = 3
_LONGEST_TRACEBACK = 2000
_MOST_SPEAKERS = 64
_LINES_AFTER_FATAL = 12  # within which its traceback begins
_CHAINED = ("During handling of the above", "The above exception was")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?:: |:$)|[\w.]*(?:Error|Exception|Interrupt|Exit)$")
_SECOND_HAND = re.compile(
    r"(?i)root cause|died|is dead|sigquit|crashed with|terminated with|exited unexpectedly|EOFError"
)


def engine_ended_in(frame: str, is_bare: bool = True) -> str | None:
    """The engine that a traceback ends, if it passes through this frame."""
    for name, dialect in dialects().items():
        is_fatal = dialect.fatal_frame and dialect.fatal_frame.match(frame)
        if is_fatal or (is_bare and dialect.entry_frame.match(frame)):
            return name
    return None


@dataclass
class Crash:
    """A traceback, with those chained to it."""

    is_bare: bool  # printed by the interpreter, and not through a logger
    process: str | None  # that its first line names
    is_open: bool = True
    is_chained: bool = False
    is_uncaught: bool = False
    is_clients: bool = False  # of a client that writes to the server's log
    in_capture: bool = False
    length: int = 0
    lines: list[str] = field(default_factory=list)  # its last frame, and what follows
    after: int = 0  # lines since its exception
    message: str | None = None
    last_file: str = ""
    causes: dict[str, str] = field(default_factory=dict)  # with the exception that shows each

    def read(self, record: Record) -> bool:
        """Whether this is the line that names the exception."""
        message, self.length = record.message, self.length + 1
        if not self.is_open:
            self._read_after_exception(record)
            return False
        self.lines = [*self.lines[-_LINES_BEFORE:], shown(record)]
        self.in_capture |= bool(_IN_CAPTURE.search(message))
        if message.lstrip().startswith('File "'):
            self.last_file = message.split('"')[1]
            self.is_uncaught |= bool(engine_ended_in(message, self.is_bare))
            self.is_clients |= bool(_CLIENT_FRAME.search(message))
        if not _EXCEPTION.match(message):
            return False
        self.is_open, self.after, self.message = False, 0, said(record)
        for cause in causes_in(message, self.last_file):
            self.causes.setdefault(cause, self.message)
        return True

    def _read_after_exception(self, record: Record) -> None:
        self.after += 1
        if record.message.startswith(_CHAINED):
            self.is_chained = True
        elif self.after <= _LINES_AFTER and record.message.strip():
            self.lines.append(shown(record))
            # Pydantic, which checks vLLM's settings, says what is wrong on a later line.
            if "validation error" in (self.message or "") and record.message.startswith("  "):
                both = f"{self.message}: {said(record).lstrip()}"
                self.message = both.replace("validation error", "error")

    @property
    def wants_more(self) -> bool:
        # CUDA's errors add several lines of advice before the next of a chain begins.
        return self.length < _LONGEST_TRACEBACK and (self.is_open or self.after < 12)


@dataclass
class Fatal:
    logger: tuple[Speaker, str | None]  # the process, and the source file in the header
    message: str
    phase: ServerPhase
    rank: int | None
    in_capture: bool
    lines: list[str]
    crash: Crash | None  # its own
    earlier: Crash | None  # another process's
    after: int = 0
    had_clients: bool = True
    head_before: str = ""  # of the line before its first

    def put_after(self, lines: list[str]) -> None:
        filled = [line for line in lines if line.strip()]
        last = [split(line, has_clients=True) for line in filled[-_LINES_BEFORE - 1 :]]
        if len(last) > _LINES_BEFORE:
            self.head_before = last.pop(0)[-1].head
        self.lines[:0] = ["".join(map(shown, records)) for records in last]

    def failure(self, compiler_error: str | None, settings: str) -> Failure:
        """`settings` are the lines in which the log may have named a key."""
        failure = self._unmasked()
        is_build = failure.cause == "build"
        if is_build and KILLED.search(f"{failure.message} {compiler_error}"):
            failure.cause = "build_killed"
        if self.had_clients:
            causes = self.message, failure.message
            failure.lines = list(without_client_text(failure.lines, self.head_before, causes))
            failure.message, _ = without_quotations(failure.message)
        if is_build and compiler_error:
            failure.message = compiler_error
            if not any(compiler_error in line for line in failure.lines):
                failure.lines = [*failure.lines, compiler_error]
        secrets = secrets_in_text(settings)
        failure.message = masked(failure.message, secrets)
        failure.lines = [masked(line, secrets) for line in failure.lines]
        return failure

    def _unmasked(self) -> Failure:
        crash = self.crash if self.crash and self.crash.message else None
        if self.earlier and _SECOND_HAND.search((crash and crash.message) or self.message):
            crash = self.earlier
        if crash is None:
            phase: ServerPhase = "capturing" if self.in_capture else self.phase
            return Failure(self.message, phase, None, self.rank, self.lines)
        message, cause = crash.message or self.message, None
        in_capture = self.phase not in ("ready", "serving") and (
            self.in_capture or crash.in_capture
        )
        possible = CAUSES if in_capture else ["build"]
        if cause := next((c for c in possible if c in crash.causes), None):
            message = crash.causes[cause]
        lines = list(dict.fromkeys([*self.lines, *crash.lines]))
        return Failure(message, "capturing" if in_capture else self.phase, cause, self.rank, lines)


@dataclass
class Tracebacks:
    _reading: dict[Speaker, Crash] = field(default_factory=dict)  # by speaker
    _latest: Crash | None = None
    _fatal: Fatal | None = None
    compiler_error: str | None = None
    compiler_error_time: float = 0

    @property
    def want_every_line(self) -> bool:
        return bool(self._reading or (self._fatal and self._fatal.after < _LINES_AFTER_FATAL))

    def relink(self) -> Fatal | None:
        """Makes equal copies of a traceback one again, so that its further lines reach them all."""

        def original(crash: Crash | None) -> Crash | None:
            return next((one for one in self._reading.values() if one == crash), crash)

        self._latest = original(self._latest)
        if fatal := self._fatal:
            fatal.crash, fatal.earlier = original(fatal.crash), original(fatal.earlier)
        return fatal

    def is_reading(self, record: Record) -> bool:
        return record.speaker in self._reading and self._reading[record.speaker].is_open

    def begin(self, record: Record) -> None:
        if record.level in ("DEBUG", "INFO", "WARNING") or len(self._reading) >= _MOST_SPEAKERS:
            return
        crash = self._reading.get(record.speaker)
        if crash and crash.is_chained:
            crash.is_open, crash.is_chained = True, False
            return
        crash = self._reading[record.speaker] = Crash(record.header is None, record.process)
        fatal = self._fatal
        if fatal and not fatal.crash and fatal.logger == (record.speaker, record.source or ""):
            fatal.crash = crash if fatal.after <= _LINES_AFTER_FATAL else None

    def read(self, record: Record) -> Crash | None:
        """The traceback that this line ends, if it does."""
        if fatal := self._fatal:
            fatal.after += 1
            if fatal.after <= _LINES_AFTER:
                fatal.lines.append(shown(record))
        if TRACEBACK in record.message[:80]:
            self.begin(record)
            return None
        crash, ended = self._reading.get(record.speaker), None
        is_its_own = crash and (record.header is None or not crash.is_bare) and not record.is_echo
        if crash and is_its_own and crash.read(record):
            ended = crash
            # A bare one is often a warning's, from before vLLM has set its logger up.
            if not (crash.is_bare or _SECOND_HAND.search(crash.message or "")) or crash.in_capture:
                self._latest = crash
        for speaker, other in list(self._reading.items()):
            if not (is_its_own and other is crash):
                other.length += 1 if other.is_open else _LONGEST_TRACEBACK // 40
            if not other.wants_more:
                del self._reading[speaker]
        return ended

    def fatal(
        self, record: Record, phase: ServerPhase, rank: int | None, in_capture: bool
    ) -> Fatal:
        crash = self._reading.get(record.speaker)
        # Its own has begun in this line, or has just ended in it.
        is_own = crash and (crash.length == 0 or (not crash.is_open and crash.after == 0))
        self._fatal = Fatal(
            logger=(record.speaker, record.source),
            message=said(record),
            phase=phase,
            rank=rank,
            in_capture=in_capture and phase == "capturing",
            lines=[shown(record)],
            crash=crash if is_own else None,
            earlier=None if phase in ("ready", "serving") else self._latest,
        )
        return self._fatal
