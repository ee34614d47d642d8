"""Joins the files that a profiler writes each time it is started and stopped on one process."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from gpuprobe.model.trace import Calls, Group, Markers, Operations, Process, Ranges, Trace
from gpuprobe.readers.common.workers import Worker, event_times
from gpuprobe.util.columns import UNKNOWN, Ints, at
from gpuprobe.util.errors import SecondRunError


def join_captures(sources: Mapping[Path, Trace]) -> Mapping[Path, Trace]:
    """Each joined process is left in the source of its first capture."""
    if len(sources) < 2:
        return sources
    groups = [group for group in _by_process(sources) if _follow_one_another(group)]
    joined = {id(group[0].process): _joined(group) for group in groups if len(group) > 1}
    absorbed = {id(capture.process) for group in groups for capture in group[1:]}
    if not joined:
        return sources
    caveats = list(_caveats(groups))
    return {
        path: replace(
            trace,
            processes=[joined.get(id(p), p) for p in trace.processes if id(p) not in absorbed],
            caveats=caveats + trace.caveats,
        )
        for path, trace in sources.items()
    }


def _by_process(sources: Mapping[Path, Trace]) -> Iterator[list[Worker]]:
    """The captures of each process on each GPU, oldest first."""
    alike: dict[tuple[object, ...], list[Worker]] = defaultdict(list)
    for path, trace in sources.items():
        # The recorder runs from a process's start to its end, so it has no second capture.
        if path.is_dir() or any(process.recording for process in trace.processes):
            continue
        for process in trace.processes:
            if process.pid is not None and event_times(process):
                alike[process.host, process.pid, process.rank].append(Worker(path, process))
    for captures in alike.values():
        # A capture with no GPU record does not say which GPU the process was on.
        devices = sorted({c.process.device for c in captures if c.process.device is not None})
        on_device: dict[int | None, list[Worker]] = defaultdict(list)
        for capture in sorted(captures, key=lambda capture: capture.first):
            device = capture.process.device
            on_device[devices[0] if devices and device is None else device].append(capture)
        yield from on_device.values()


def _follow_one_another(captures: Sequence[Worker]) -> bool:
    for earlier, later in pairwise(captures):
        if earlier.last >= later.first:
            # Containers may share a host name and pids. With hooks, merging tells them apart.
            if later.process.was_recorded:
                return False
            difference = f"both have process {later.process.pid} at the same time"
            raise SecondRunError(later.source, earlier.source, difference)
    numbers = np.concatenate([capture.process.hook_steps.number for capture in captures])
    numbers = numbers[numbers != UNKNOWN]
    return len(captures) == 1 or len(np.unique(numbers)) == len(numbers)


def _correlations(process: Process) -> Ints:
    ids = np.concatenate((process.calls.correlation, process.operations.correlation))
    return ids[ids != UNKNOWN]


def _joined(captures: Sequence[Worker]) -> Process:
    processes = [capture.process for capture in captures]
    names: dict[str, int] = {}
    groups: dict[Group, int] = {}
    calls, operations, ranges, steps = [], [], [], []
    offset = 0
    for process in processes:
        name_ids = np.array([names.setdefault(n, len(names)) for n in process.names], np.int64)
        ran, hooks = process.operations, process.hook_steps
        calls.append(replace(process.calls, correlation=_moved(process.calls.correlation, offset)))
        if group_ids := [groups.setdefault(group, len(groups)) for group in process.groups]:
            ran = replace(ran, group=at(np.array(group_ids, np.int32), ran.group))
        operations.append(
            replace(ran, correlation=_moved(ran.correlation, offset), name=at(name_ids, ran.name))
        )
        ranges.append(replace(process.ranges, name=at(name_ids, process.ranges.name)))
        steps.append(replace(hooks, reason=at(name_ids, hooks.reason)))
        offset += int(_correlations(process).max(initial=0)) + 1
    working = [process for process in processes if process.used_gpu] or processes
    return replace(
        working[0],
        device=next((p.device for p in processes if p.device is not None), None),
        wall_clock=working[0].wall_clock if all(p.wall_clock for p in processes) else None,
        watched=all(process.watched for process in working),
        watched_until=min(filter(None, (p.watched_until for p in processes)), default=None),
        ends_early=any(process.ends_early for process in processes),
        resumed_at=[capture.first for capture in captures[1:]],
        # Each capture repeats the facts so far.
        pauses=max((process.pauses for process in processes), key=len),
        pauses_left_out=any(process.pauses_left_out for process in processes),
        names=list(names),
        groups=list(groups),
        calls=Calls.concatenate(calls),
        operations=Operations.concatenate(operations),
        ranges=Ranges.concatenate(ranges),
        hook_steps=Markers.concatenate(steps),
    )


def _moved(correlation: Ints, offset: int) -> Ints:
    return np.where(correlation == UNKNOWN, UNKNOWN, correlation.astype(np.int64) + offset)


def _ids_begin_again(captures: Sequence[Worker]) -> bool:
    ids = [found for capture in captures if len(found := _correlations(capture.process))]
    return any(later.min() <= earlier.min() for earlier, later in pairwise(ids))


def _caveats(groups: Sequence[Sequence[Worker]]) -> Iterator[str]:
    most = max(map(len, groups))
    yield f"{most} captures of the same processes were joined. Nothing was seen between them."
    if any(len(group) < most and group[0].process.used_gpu for group in groups):
        yield f"Some ranks are in fewer than {most} captures, so files may be missing."
    again = any(map(_ids_begin_again, groups))
    if again or any(len(group) > 1 and group[0].process.host is None for group in groups):
        sign = "Correlation ids begin again in a later capture" if again else "They name no host"
        yield (
            f"{sign}. If the server was restarted and got the same pid, these are separate runs: "
            "give them one at a time."
        )
