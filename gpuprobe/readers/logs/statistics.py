"""The statistics lines of a running server, which may be nearly all of a log.

Only the last few matter, so a stretch of lines is searched from its end, and the rest are counted.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from gpuprobe.engines.logs.dialect import Batches, Dialect
from gpuprobe.engines.logs.record import Record
from gpuprobe.model.log_state import Requests
from gpuprobe.readers.logs.access import GENERATING_PATH, count_answers, passes_health_check
from gpuprobe.readers.logs.records import clean, split

TimeOf = Callable[[Record], float | None]

# Of lines that hold a sign and are something else, such as prompts, this many are looked at.
_MOST_TRIES = 200
_MOST_ENGINES = 256
_QUEUED = re.compile(r"(?:Waiting|#queue-req): (\d{1,9})")
_ADMITTED = re.compile(r"#new-seq: (\d{1,9})")
_MOST_BATCH_SIZES = 8192


def line_at(lines: bytes, at: int) -> tuple[int, int]:
    """From its first byte to the one after its newline."""
    return lines.rfind(b"\n", 0, at) + 1, lines.find(b"\n", at) + 1 or len(lines)


def records_from_end(lines: bytes, sign: bytes) -> Iterator[tuple[int, Record]]:
    """Of the lines that hold `sign`, each with its line's position."""
    end = len(lines)
    while (at := lines.rfind(sign, 0, end)) >= 0:
        end, line_end = line_at(lines, at)
        for record in reversed(split(clean(lines[end : line_end - 1]), has_clients=True)):
            yield end, record


@dataclass
class Statistics:
    running: int | None = None
    first_time: float | None = None
    time: float | None = None  # of the last line
    is_busy: bool | None = None  # by that line
    since: float | None = None  # when it began to be so
    moves: int = 0
    move_time: float | None = None
    _engines: dict[str, int] = field(
        default_factory=dict
    )  # of data-parallel replicas, which are logged together
    requests: Requests = field(default_factory=Requests)
    _queues: dict[str, int] = field(default_factory=dict)
    may_be_a_check: bool = False  # the last line is the prefill of one request, on an idle server
    failed_path: str | None = None  # a health check that has failed, so it asks the scheduler

    def start_up_goes_on(self) -> None:
        """An engine may send itself a request before it is ready."""
        requests = self.requests
        requests.answers = requests.prefills = requests.unfinished = requests.queued = 0

    def read(self, lines: bytes, dialect: Dialect, time_of: TimeOf) -> None:
        if dialect.logs_each_batch:
            self.requests.answers += count_answers(lines)
        elif not self.requests.answers:
            self.requests.answers = min(count_answers(lines), 1)
        found = _parsed(
            records_from_end(lines, dialect.running_sign), dialect, _MOST_ENGINES + _MOST_TRIES
        )
        if (last := next(found, None)) is None:
            self._take_answers(lines, 0, dialect)
            return
        at, record, name, running = last
        if self.first_time is None:
            first = next(
                _parsed(_records_from(lines, 0, dialect.running_sign), dialect, _MOST_TRIES), last
            )
            self.first_time = time_of(first[1])
        time, engines = time_of(record), {name: running}
        queues = {name: _number(_QUEUED, record)}
        for _, other, name, count in () if dialect.logs_each_batch else found:
            if other.stamp != record.stamp or name in engines:
                break
            engines[name], queues[name] = count, _number(_QUEUED, other)
        self._queues = (self._queues if time == self.time else {}) | queues
        self._engines = (self._engines if time == self.time else {}) | engines
        self._find_change(lines, dialect, running > 0, time_of)
        self.running, self.time = sum(self._engines.values()), time
        requests, admitted = self.requests, _number(_ADMITTED, record)
        requests.queued = sum(self._queues.values())
        requests.unfinished = self.running + admitted + requests.queued
        self.may_be_a_check = admitted == requests.unfinished == 1
        if batches := dialect.count_batches(lines):
            self._add(batches)
        self._count_moves(lines, dialect, time_of)
        self._take_answers(lines, at, dialect)

    def _find_change(self, lines: bytes, dialect: Dialect, is_busy: bool, time_of: TimeOf) -> None:
        sign = dialect.running_sign
        if is_busy:
            opposite = lines.rfind(sign + b"0")
        else:
            found = re.compile(rb"(?s).*" + sign + rb"[1-9]").match(lines)
            opposite = found.end() if found else -1
        if opposite >= 0 or is_busy != self.is_busy:
            after = line_at(lines, opposite)[1] if opposite >= 0 else 0
            first = next(_parsed(_records_from(lines, after, sign), dialect, _MOST_TRIES), None)
            self.since = time_of(first[1]) if first else self.since
        self.is_busy = is_busy

    def _count_moves(self, lines: bytes, dialect: Dialect, time_of: TimeOf) -> None:
        """An engine that logs on a timer goes on in a hang, with no tokens."""
        still = dialect.no_tokens_sign
        moves = lines.count(dialect.running_sign) - (lines.count(still) if still else 0)
        if moves <= 0:
            return
        self.moves += moves
        self.move_time = self.time
        if still and (found := re.match(b"(?s).*" + dialect.tokens_sign, lines)):
            start, end = line_at(lines, found.end())
            self.move_time = time_of(split(clean(lines[start : end - 1]), has_clients=True)[-1])

    def _take_answers(self, lines: bytes, at: int, dialect: Dialect) -> None:
        """The line of a request's last batch still counts it as running."""
        requests = self.requests
        if not (dialect.logs_each_batch and requests.unfinished):
            return
        rest = lines[at:]
        answers = count_answers(rest) + (self.may_be_a_check and passes_health_check(rest))
        # The scheduler has answered, and would have logged any request that it still ran.
        if b"/health" in rest and passes_health_check(rest, self.failed_path or GENERATING_PATH):
            answers = requests.unfinished
        self.running = max((self.running or 0) - answers, 0)
        requests.unfinished = max(requests.unfinished - answers, 0)
        requests.queued = min(requests.queued, requests.unfinished)

    def _add(self, batches: Batches) -> None:
        requests = self.requests
        requests.prefills += batches.prefills
        requests.replayed_decodes += batches.replayed_decodes
        if batches.ends_eager is not None:
            requests.is_still_eager = batches.ends_eager
        for size, count in batches.eager_decodes.items():
            batch = min(size, _MOST_BATCH_SIZES)
            requests.eager_decodes[batch] = requests.eager_decodes.get(batch, 0) + count

    def running_at(self, now: float | None, dialect: Dialect) -> int | None:
        quiet = dialect.quiet_seconds
        is_old = quiet and now and self.time and now - self.time > quiet
        return None if self.running and is_old else self.running


def _number(pattern: re.Pattern[str], record: Record) -> int:
    found = pattern.search(record.message)
    return int(found[1]) if found else 0


def _records_from(lines: bytes, start: int, sign: bytes) -> Iterator[tuple[int, Record]]:
    while (at := lines.find(sign, start)) >= 0:
        at, start = line_at(lines, at)
        for record in split(clean(lines[at : start - 1]), has_clients=True):
            yield at, record


def _parsed(
    records: Iterator[tuple[int, Record]], dialect: Dialect, most: int
) -> Iterator[tuple[int, Record, str, int]]:
    for at, record in islice(records, most):
        is_own = dialect.name in record.headers and not record.is_echo
        if is_own and (found := dialect.statistics.match(record.message)):
            yield at, record, found["engine"], int(found[2])
