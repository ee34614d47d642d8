"""Finds the few lines that matter in a block, and has those read."""

import re
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import Any

import re2  # type: ignore[import-untyped]

from gpuprobe.engines.known import dialects
from gpuprobe.engines.logs.record import Record
from gpuprobe.engines.logs.rules import bar_in
from gpuprobe.engines.logs.start import Stage
from gpuprobe.model.log_state import LogState
from gpuprobe.model.phases import UP_PHASES
from gpuprobe.readers.logs.access import count_answers
from gpuprobe.readers.logs.decoding import LONGEST_LINE
from gpuprobe.readers.logs.failures import TRACEBACK
from gpuprobe.readers.logs.reading import RULES, Reader, rule_for
from gpuprobe.readers.logs.records import begins_a_record, clean, split
from gpuprobe.readers.logs.statistics import Statistics, line_at, records_from_end
from gpuprobe.readers.logs.summary import describe

_MOST_TRIES = 200
_LINES_KEPT = 8  # The program's first frame is this close to the head of a traceback.


def _finder(signs: list[str]) -> Any:
    """RE2 goes through bytes at a steady speed, however many alternatives a pattern has."""
    options = re2.Options()
    options.encoding, options.never_capture = re2.Options.Encoding.LATIN1, True
    options.max_mem = 32 << 20
    return re2.compile("|".join(signs).encode(), options)


@cache
def _finder_of(stage: Stage, is_recognised: bool) -> Any:
    known = dialects().values()
    signs = list(dict.fromkeys(rule.sign for rule in RULES if stage in rule.stages))
    if stage != Stage.ENDED:
        functions = ("<module>", *filter(None, (one.fatal_functions for one in known)))
        signs.append(f", in (?:{'|'.join(functions)})")
    if stage == Stage.START_UP:
        signs += re.escape(TRACEBACK), *(one.interleaved for one in known)
    if not is_recognised:
        signs += filter(None, (one.own_line for one in known))
    return _finder(signs)


@cache
def _finder_of_openings() -> Any:
    return _finder([rule.sign for rule in RULES if rule.opens])


def _last_lines(lines: bytes, end: int) -> list[bytes]:
    """Those before `end` that are not empty."""
    found: list[bytes] = []
    for _ in range(_MOST_TRIES):
        if end == 0 or len(found) == _LINES_KEPT:
            break
        begin = lines.rfind(b"\n", 0, end - 1) + 1
        if end - begin > 1:
            found.append(lines[begin : min(end - 1, begin + LONGEST_LINE)])
        end = begin
    return found[::-1]


@dataclass
class Scanner:
    _reader: Reader = field(default_factory=Reader)
    _earlier: list[bytes] = field(default_factory=list)  # the last lines of the blocks before
    _interrupted: Record | None = None
    _skimmed: int = 0  # how much of the block being scanned

    @property
    def is_recognised(self) -> bool:
        return self._reader.start.name is not None

    def state(self) -> LogState:
        """Nothing more may be scanned afterwards."""
        state = describe(self._reader.start, self._reader.earlier_starts + 1)
        last = next(filter(None, map(clean, reversed(self._earlier))), "")
        if last and state.phase in UP_PHASES:
            state.ends_unstamped = not any(record.stamp for record in split(last, has_clients=True))
            state.ends_in_answer = count_answers(last.encode()) > 0
        return state

    def forget_statistics(self) -> None:
        self._reader.start.statistics, self._reader.start.waits = Statistics(), {}

    def relink(self) -> None:
        """After decoding, which makes copies of what was shared."""
        self._reader.start.fatal = self._reader.start.tracebacks.relink()

    def scan(self, lines: bytes) -> None:
        at = self._skimmed = 0
        reader, may_skip = self._reader, True
        while at < len(lines) and (found := self._next_line(lines, at)):
            begin, at = found
            starts = reader.earlier_starts
            if text := clean(lines[begin : at - 1]):
                self._read_line(text, lines, begin)
            if may_skip and reader.earlier_starts > starts and reader.start.has_opening:
                may_skip, at = False, self._skip_starts(lines, at)
        self._skim(lines, len(lines))
        self._earlier = (self._earlier + _last_lines(lines, len(lines)))[-_LINES_KEPT:]

    def _next_line(self, lines: bytes, at: int) -> tuple[int, int] | None:
        start = self._reader.start
        if self._interrupted or start.tracebacks.want_every_line:
            return line_at(lines, at)
        found = _finder_of(start.stage, self.is_recognised).search(lines, at)
        return line_at(lines, found.start()) if found else None

    def _read_line(self, text: str, lines: bytes, begin: int) -> None:
        start, cut = self._reader.start, self._interrupted
        records = split(text, start.has_clients)
        first = records[0] if len(records) > 1 else None
        is_cut = first and (first.pid or first.header) and not bar_in(first)
        self._interrupted = first if is_cut else None
        if cut and not begins_a_record(text, cut):
            joined = split(cut.text + text, start.has_clients)[0]
            joined.is_rejoined = bool(cut.message)
            # With a message of its own, the line may just as well be another's.
            records = [joined, *records[0 if joined.is_rejoined else 1 :]]
        for record in records:
            start = self._reader.start
            # Prompts that hold a sign may be most of a running server's log.
            is_idle = start.stage not in Stage.EARLY and (record.is_echo or record.header)
            if not is_idle or rule_for(record, start.stage):
                self._skim(lines, begin)
            self._reader.read(record, partial(self._before, lines, begin))

    def _before(self, lines: bytes, begin: int) -> list[str]:
        return list(map(clean, (self._earlier + _last_lines(lines, begin))[-_LINES_KEPT:]))

    def _skim(self, lines: bytes, end: int) -> None:
        """Takes the time and the statistics from the lines up to `end`."""
        start, stretch, self._skimmed = self._reader.start, lines[self._skimmed : end], end
        if not stretch or not (name := start.name):
            return
        dialect = dialects()[name]
        for _, record in islice(records_from_end(stretch, dialect.header_sign), _MOST_TRIES):
            if (time := start.time_of(record)) is not None:
                start.now = time
                break
        if start.stage != Stage.ENDED:
            start.read_statistics(stretch, dialect)

    def _skip_starts(self, lines: bytes, at: int) -> int:
        """A server that keeps crashing fills a block with starts, which need only be counted."""
        openings, position, engine = [], at, self._reader.start.name
        while found := _finder_of_openings().search(lines, position):
            begin, position = line_at(lines, found.start())
            for record in split(clean(lines[begin : position - 1]), has_clients=True):
                if (rule := rule_for(record, Stage.ENDED)) and rule.opens:
                    # The other engine's refusal of its arguments may be a client's.
                    if rule.engine not in (None, engine):
                        return at
                    engine = rule.engine_name
                    openings.append(begin)
        if len(openings) < 3:
            return at
        # The last but one is read too: some lines before an opening are part of its start.
        self._reader.skip_starts(len(openings) - 2)
        self._interrupted, self._skimmed = None, openings[-2]
        return openings[-2]
