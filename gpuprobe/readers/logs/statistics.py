"""The statistics lines of a running server, which may be nearly all of a log.

Only the last few matter, so a stretch of lines is searched from its end, and the rest are counted.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from gpuprobe.model.log_state import Requests
from gpuprobe.readers.logs.access import GENERATING_PATH, count_answers, passes_health_check
from gpuprobe.readers.logs.records import Record, clean, split

TimeOf = Callable[[Record], float | None]

# Of lines that hold a sign and are something else, such as prompts, this many are looked at.
_MOST_TRIES = 200
_MOST_ENGINES = 256
# SGLang logs every 40 decode steps, and nothing when idle.
_SGLANG_QUIET_SECONDS = 60
_STILL = b"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 "
_LAST_MOVE = rb"(?s).*Avg (?:prompt|generation) throughput: (?!0\.0 )"
_QUEUED = re.compile(r"(?:Waiting|#queue-req): (\d{1,9})")
_ADMITTED = re.compile(r"#new-seq: (\d{1,9})")
_HEALTH_CHECKS_PREFILL = b"#new-seq: 1, #new-token: 1, #cached-token: 0,"
_REPLAYED, _EAGER = b"cuda graph: True, gen", b"cuda graph: False, gen"
_EAGER_DECODE = re.compile(rb"#running-req: (\d{1,6}),[^\n]*" + _EAGER)
_LOGGED_REQUEST = re.compile(rb"(?:Receive(?: OpenAI)?|Finish): [^\n]*")
_MOST_BATCH_SIZES = 8192


@dataclass(frozen=True)
class _Dialect:
    line: re.Pattern[str]
    count: bytes  # what stands before the number of running requests


_DIALECTS = {
    "vllm": _Dialect(
        re.compile(r"(?P<engine>[\w ]*(?:: )?)Avg prompt throughput: .*?, Running: (\d{1,9}) "),
        b", Running: ",
    ),
    "sglang": _Dialect(
        re.compile(r"(?P<engine>)(?:Decode|Prefill) batch\b.*?#running-req: (\d{1,9}),"),
        b"#running-req: ",
    ),
}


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
    _engines: dict[str, int] = field(default_factory=dict)  # vLLM logs all of them at once
    requests: Requests = field(default_factory=Requests)
    _queues: dict[str, int] = field(default_factory=dict)
    may_be_a_check: bool = False  # the last line is the prefill of one request, on an idle server
    failed_path: str | None = None  # a health check that has failed, so it asks the scheduler

    def start_up_goes_on(self) -> None:
        """SGLang sends itself a request before it is ready."""
        requests = self.requests
        requests.answers = requests.prefills = requests.unfinished = requests.queued = 0

    def read(self, lines: bytes, engine: str, time_of: TimeOf) -> None:
        dialect = _DIALECTS[engine]
        if engine == "sglang":
            self.requests.answers += count_answers(lines)
        elif not self.requests.answers:
            self.requests.answers = min(count_answers(lines), 1)
        found = _parsed(records_from_end(lines, dialect.count), engine, _MOST_ENGINES + _MOST_TRIES)
        if (last := next(found, None)) is None:
            self._take_answers(lines, 0, engine)
            return
        at, record, name, running = last
        if self.first_time is None:
            first = next(_parsed(_records_from(lines, 0, dialect.count), engine, _MOST_TRIES), last)
            self.first_time = time_of(first[1])
        time, engines = time_of(record), {name: running}
        queues = {name: _number(_QUEUED, record)}
        for _, other, name, count in found if engine == "vllm" else ():
            if other.stamp != record.stamp or name in engines:
                break
            engines[name], queues[name] = count, _number(_QUEUED, other)
        self._queues = (self._queues if time == self.time else {}) | queues
        self._engines = (self._engines if time == self.time else {}) | engines
        self._find_change(lines, engine, running > 0, time_of)
        self.running, self.time = sum(self._engines.values()), time
        requests, admitted = self.requests, _number(_ADMITTED, record)
        requests.queued = sum(self._queues.values())
        requests.unfinished = self.running + admitted + requests.queued
        self.may_be_a_check = admitted == requests.unfinished == 1
        if engine == "sglang":
            self._count_batches(lines)
        self._count_moves(lines, engine, time_of)
        self._take_answers(lines, at, engine)

    def _find_change(self, lines: bytes, engine: str, is_busy: bool, time_of: TimeOf) -> None:
        sign = _DIALECTS[engine].count
        if is_busy:
            opposite = lines.rfind(sign + b"0")
        else:
            found = re.compile(rb"(?s).*" + sign + rb"[1-9]").match(lines)
            opposite = found.end() if found else -1
        if opposite >= 0 or is_busy != self.is_busy:
            after = line_at(lines, opposite)[1] if opposite >= 0 else 0
            first = next(_parsed(_records_from(lines, after, sign), engine, _MOST_TRIES), None)
            self.since = time_of(first[1]) if first else self.since
        self.is_busy = is_busy

    def _count_moves(self, lines: bytes, engine: str, time_of: TimeOf) -> None:
        """vLLM goes on logging in a hang, with no tokens. SGLang logs only what it has done."""
        sign = _DIALECTS[engine].count
        moves = lines.count(sign) - (lines.count(_STILL) if engine == "vllm" else 0)
        if moves <= 0:
            return
        self.moves += moves
        self.move_time = self.time
        if engine == "vllm" and (found := re.match(_LAST_MOVE, lines)):
            start, end = line_at(lines, found.end())
            self.move_time = time_of(split(clean(lines[start : end - 1]), has_clients=True)[-1])

    def _take_answers(self, lines: bytes, at: int, engine: str) -> None:
        """SGLang's last line of a request still counts it as running."""
        requests = self.requests
        if engine != "sglang" or not requests.unfinished:
            return
        rest = lines[at:]
        answers = count_answers(rest) + (self.may_be_a_check and passes_health_check(rest))
        # The scheduler has answered, and would have logged any request that it still ran.
        if b"/health" in rest and passes_health_check(rest, self.failed_path or GENERATING_PATH):
            answers = requests.unfinished
        self.running = max((self.running or 0) - answers, 0)
        requests.unfinished = max(requests.unfinished - answers, 0)
        requests.queued = min(requests.queued, requests.unfinished)

    def _count_batches(self, lines: bytes) -> None:
        requests = self.requests
        if b"=" in lines:  # A logged request has one, and statistics have none.
            lines = _LOGGED_REQUEST.sub(b"", lines)
        if prefills := lines.count(b"#new-seq"):
            requests.prefills += prefills - lines.count(_HEALTH_CHECKS_PREFILL)
        requests.replayed_decodes += lines.count(_REPLAYED)
        last_eager, last_replayed = lines.rfind(_EAGER), lines.rfind(_REPLAYED)
        if last_eager != last_replayed:
            requests.is_still_eager = last_eager > last_replayed
        eager = requests.eager_decodes
        for size, count in Counter(_EAGER_DECODE.findall(lines) if last_eager >= 0 else ()).items():
            batch = min(int(size), _MOST_BATCH_SIZES)
            eager[batch] = eager.get(batch, 0) + count

    def running_at(self, now: float | None, engine: str | None) -> int | None:
        is_old = now and self.time and now - self.time > _SGLANG_QUIET_SECONDS
        return None if engine == "sglang" and self.running and is_old else self.running


def _number(pattern: re.Pattern[str], record: Record) -> int:
    found = pattern.search(record.message)
    return int(found[1]) if found else 0


def _records_from(lines: bytes, start: int, sign: bytes) -> Iterator[tuple[int, Record]]:
    while (at := lines.find(sign, start)) >= 0:
        at, start = line_at(lines, at)
        for record in split(clean(lines[at : start - 1]), has_clients=True):
            yield at, record


def _parsed(
    records: Iterator[tuple[int, Record]], engine: str, most: int
) -> Iterator[tuple[int, Record, str, int]]:
    for at, record in islice(records, most):
        is_own = engine in record.headers and not record.is_echo
        if is_own and (found := _DIALECTS[engine].line.match(record.message)):
            yield at, record, found["engine"], int(found[2])
