"""When each worker was active. Such times are only ever compared within one host."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gpuprobe.model.trace import Process, Trace
from gpuprobe.util.columns import UNKNOWN, constant

# A recording dates its first counts at 1, to come before every step on any clock.
_BEFORE_ALL = 1


@dataclass(frozen=True, eq=False)
class Worker:
    source: Path
    process: Process

    @cached_property
    def _activity(self) -> tuple[int, int]:
        """It scans every column, and one input alone seldom needs it."""
        times = event_times(self.process)
        created = (creation_time(self.source) if self.process.recording else None) or 0
        last = max(times, default=created)
        return min([*times, created or last]), last

    @property
    def first(self) -> int:
        return self._activity[0]

    @property
    def last(self) -> int:
        return self._activity[1]

    def gap_to(self, other: "Worker") -> int:
        """From the end of the earlier to the start of the later; negative if they overlap."""
        return max(other.first - self.last, self.first - other.last)

    def is_apart_from(self, other: "Worker") -> bool:
        """Whether one is known to have gone quiet before the other began."""
        return self.process.host == other.process.host and self.gap_to(other) > 0


def creation_time(path: Path) -> int | None:
    """From a recording's name, PID-TIME."""
    pid, _, time = path.stem.partition("-")
    return int(time) if pid.isdecimal() and time.isdecimal() else None


def workers_of(traces: Iterable[tuple[Path, Trace]]) -> list[Worker]:
    found = [(source, process) for source, trace in traces for process in trace.processes]
    engine_knows = any(process.group is not None for _, process in found)
    return [
        Worker(source, process)
        for source, process in found
        if (process.group is not None if engine_knows else _did_work(process))
    ]


def _did_work(process: Process) -> bool:
    marked = len(process.hook_steps) or (process.ranges_are_steps and len(process.ranges))
    return process.used_gpu or bool(marked)


def event_times(process: Process) -> list[int]:
    """Enough of them to hold the first and the last."""
    times = [p.start_ns + gone for p in process.phases for gone in (0, p.duration_ns or 0)]
    for table in (process.calls, process.operations, process.hook_steps, process.ranges):
        for column in (table.start, table.end):
            all_dated = len(column) and column.min() > _BEFORE_ALL
            if len(dated := column if all_dated else column[column > _BEFORE_ALL]):
                times += int(dated.min()), int(dated.max())
    return times


def by_host(workers: Iterable[Worker]) -> dict[str | None, list[Worker]]:
    hosts = defaultdict(list)
    for worker in workers:
        hosts[worker.process.host].append(worker)
    return hosts


def spells(workers: Sequence[Worker]) -> list[list[Worker]]:
    """One host's workers, oldest first, split wherever all had gone quiet before the next began."""
    found: list[list[Worker]] = []
    quiet_from = 0
    for worker in sorted(workers, key=lambda worker: worker.first):
        if not found or worker.first > quiet_from:
            found.append([])
        found[-1].append(worker)
        quiet_from = max(quiet_from, worker.last)
    return found


def forget_step_numbers(workers: Iterable[Worker]) -> None:
    """Each start counts its steps from 0, so equal numbers would pair steps that never met."""
    for worker in workers:
        forget_numbers_of(worker.process)


def forget_numbers_of(process: Process) -> None:
    steps = process.hook_steps
    process.hook_steps = replace(steps, number=constant(UNKNOWN, len(steps)))
    process.steps_are_unnumbered = True
