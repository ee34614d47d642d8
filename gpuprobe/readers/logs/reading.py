"""Applies the rules to each record, and tells one start of a server from the next."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

from gpuprobe.engines.known import dialects
from gpuprobe.engines.logs.record import Record
from gpuprobe.engines.logs.rules import Rule
from gpuprobe.engines.logs.start import Stage
from gpuprobe.readers.logs import builds, shared_rules, waits
from gpuprobe.readers.logs.failures import TRACEBACK, Crash, engine_ended_in
from gpuprobe.readers.logs.start import TrackedStart

RULES = (
    *builds.PROGRESS_RULES,
    *(rule for dialect in dialects().values() for rule in dialect.rules),
    *shared_rules.RULES,
    *waits.RULES,
    *builds.ERROR_RULES,
)

LinesBefore = Callable[[], list[str]]


@cache
def _rules_of(stage: Stage, headers: tuple[str | None, ...], is_echo: bool) -> list[Rule]:
    rules = (rule for rule in RULES if stage in rule.stages and rule.header in headers)
    return [rule for rule in rules if rule.is_access == is_echo]


def rule_for(record: Record, stage: Stage) -> Rule | None:
    rules = _rules_of(stage, record.headers, record.is_echo)
    rule = next((rule for rule in rules if rule.pattern.match(record.message)), None)
    is_error = record.header != "uvicorn" and record.level == "ERROR"
    return None if rule and is_error and not rule.is_error else rule


def _looks_like(record: Record) -> str | None:
    for name, dialect in dialects().items():
        own = dialect.own_process
        if own and (record.header == name or (record.pid and own.match(record.process or ""))):
            return name
    return None


@dataclass
class Reader:
    start: TrackedStart = field(default_factory=TrackedStart)
    earlier_starts: int = 0
    _has_seen_opening: bool = False

    def read(self, record: Record, before: LinesBefore) -> None:
        self.start.looks_like = _looks_like(record) or self.start.looks_like
        rule = self._rule_for(record)
        start, had_failed = self.start, self.start.fatal
        if rule:
            start.engine.name = start.engine.name or rule.engine_name
            start.hear(record)
        if not record.is_rejoined and (crash := self._deadly_crash(record, rule, before)):
            if record.message.startswith("KeyboardInterrupt"):
                start.stop()
            else:
                # Only the first line of a traceback may have its label.
                start.fail(replace(record, process=record.process or crash.process))
        elif rule:
            rule.action(start, record)
        if start.fatal and not had_failed:
            start.fatal.put_after(before())

    def skip_starts(self, count: int) -> None:
        """The next line to be read is an opening."""
        self.earlier_starts += count
        self.start = TrackedStart(has_opening=True)

    def _rule_for(self, record: Record) -> Rule | None:
        if (rule := rule_for(record, self.start.stage)) is None:
            return None
        if self._is_another_programs(rule):
            return None
        if not record.is_rejoined and self._begins_a_start(rule, record):
            # Once starts have openings, only those count, as they do where lines are skipped.
            self.earlier_starts += self.start.has_opening or not self._has_seen_opening
            self.start = TrackedStart(looks_like=_looks_like(record) if record.header else None)
        start = self.start
        if rule.opens and not record.is_rejoined:
            start.has_opening = self._has_seen_opening = True
        is_late = rule.comes_early and start.stage not in Stage.EARLY
        is_foreign = rule.engine_name and start.engine.name not in (None, rule.engine_name)
        return None if is_late or is_foreign else rule

    def _is_another_programs(self, rule: Rule) -> bool:
        """One engine's command may be a client of the other's server, and refuse its arguments."""
        start = self.start
        is_running = start.stage in Stage.START_UP | Stage.READY and start.phase != "stopped"
        return bool(rule.engine and is_running and start.engine.name not in (None, rule.engine))

    def _begins_a_start(self, rule: Rule, record: Record) -> bool:
        start = self.start
        if rule.opens:
            is_another_engine = start.engine.name not in (None, rule.engine_name)
            return start.has_opening or start.has_got_going or is_another_engine
        if not rule.comes_early or start.stage in Stage.EARLY:
            return False
        if rule.precedes_opening:
            return record.process is None
        # Further engines and nodes of a server that has an opening say the same things.
        return not start.has_opening

    def _deadly_crash(self, record: Record, rule: Rule | None, before: LinesBefore) -> Crash | None:
        """Follows tracebacks, and gives one that ends the server when its last line is read."""
        start, tracebacks = self.start, self.start.tracebacks
        is_alive = start.stage != Stage.ENDED
        # Outside start-up, a traceback is looked at only from the program's first frame on.
        entry = engine_ended_in(record.message) if is_alive and not record.header else None
        if entry and not tracebacks.is_reading(record):
            heads = [text.rstrip() for text in before() if "(most recent call" in text]
            if heads and heads[-1].endswith(TRACEBACK):
                tracebacks.begin(record)
        if entry and tracebacks.is_reading(record):
            start.engine.name = start.engine.name or entry
        may_begin = start.stage == Stage.START_UP or (rule is not None and is_alive)
        if not (tracebacks.want_every_line or (may_begin and TRACEBACK in record.message)):
            return None
        crash = tracebacks.read(record)
        return crash if is_alive and crash and crash.is_uncaught and not crash.is_clients else None
