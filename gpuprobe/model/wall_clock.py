"""From a process's own time line to the time of day."""

import numpy as np

from gpuprobe.model.selection import Choice
from gpuprobe.model.trace import Process, Trace
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Bools, Ints, constant

# Outside 2015 to 2060, a profiler counted from boot, or its base time was added twice.
_PLAUSIBLE_NS = range(1_420_070_400 * 10**9, 2_840_140_800 * 10**9)


def unix_times(process: Process, times: Ints) -> Ints:
    """UNKNOWN where the process has no wall clock."""
    if process.wall_clock is None:
        return constant(UNKNOWN, len(times))
    starts, offsets = np.array(process.wall_clock, np.int64).T
    if not offsets.any():
        return times
    return times + offsets[(np.searchsorted(starts, times, side="right") - 1).clip(min=0)]


def adopt_wall_clock(process: Process) -> None:
    """For a reader whose times are Unix time, unless the file lacks what makes them so."""
    if (end := process_end(process)) is not None and end in _PLAUSIBLE_NS:
        process.wall_clock = [(0, 0)]


def process_end(process: Process) -> int | None:
    """The latest time of its steps and launches, on its own time line."""
    if process.end_ns is not None:
        return process.end_ns
    hooks = process.hook_steps
    launches = process.calls.end if len(process.calls) else process.operations.start
    ends = hooks.end[(hooks.closed == 1) & (hooks.end < LATEST)]
    columns = (launches, hooks.start, ends, process.ranges.start)
    return max((int(column.max()) for column in columns if len(column)), default=None)


def trace_end(trace: Trace) -> int | None:
    """The latest time of its steps and launches, or None if it has neither.

    It is Unix time. If no process has a wall clock, it is on their own time line.
    """
    # A front end marks ranges while the workers are idle.
    working = [p for p in trace.processes if p.used_gpu or len(p.hook_steps)] or trace.processes
    dated = [process for process in working if process.wall_clock]
    ends = [(p, end) for p in dated or working if (end := process_end(p)) is not None]
    return max(
        (int(unix_times(p, np.array([end]))[0]) if dated else end for p, end in ends), default=None
    )


def recent_from(process: Process, last: int, end: int) -> int:
    """`last` before the trace's `end`, on the process's time line, which no clock step bends."""
    own_end = process_end(process) or 0
    offset = int(unix_times(process, np.array([own_end]))[0]) - own_end if process.wall_clock else 0
    return end - offset - last


def began_in_time(process: Process, starts: Ints, choice: Choice, end: int | None) -> Bools:
    """`end` is the trace's."""
    times = unix_times(process, starts)
    rows = (times >= (choice.since or EARLIEST)) & (times < (choice.until or LATEST))
    if choice.last and end is not None:
        rows &= starts >= recent_from(process, choice.last, end)
    return rows
