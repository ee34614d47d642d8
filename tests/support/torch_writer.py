"""Writes one rank of a Schedule as the torch profiler would, labelled as synthetic."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpuprobe.readers.nsys.export import SYNTHETIC_KEY
from gpuprobe.synthetic.schedule import ALLREDUCE, KERNEL_NAMES, Schedule

_FIRST_PID = 1000
_SINCE_BASE_NS = 6 * 10**15
_LAUNCH_SHAPE = (
    '"queued": 0, "context": 1, "stream": 7, "registers per thread": 168, "shared memory": 200000, '
    '"blocks per SM": 1.000000, "warps per SM": 12.000000, "grid": [132, 1, 1], '
    '"block": [384, 1, 1], "est. achieved occupancy %": 19'
)


def write_torch(
    schedule: Schedule, rank: int, path: Path, frames: int = 0, repeats: int = 1
) -> None:
    """`frames` is the number of Python frames around each launch, as `with_stack` records."""
    head = {
        "schemaVersion": 1,
        "deviceProperties": [],
        "distributedInfo": {"rank": rank, "world_size": schedule.scenario.ranks},
        SYNTHETIC_KEY: True,
    }
    with path.open("w") as file:
        file.write(json.dumps(head)[:-1] + ',\n  "traceEvents": [')
        # As in real traces, the host's events come before all CUDA activity.
        for events in (_host_events, _cuda_events):
            for repeat in range(repeats):
                file.writelines(events(_Writer(schedule, rank, repeat, frames)))
        file.write('\n  {"name": "Record Window End", "ph": "i", "pid": "", "ts": 0}\n  ]\n}')


class _Writer:
    def __init__(self, schedule: Schedule, rank: int, repeat: int, frames: int) -> None:
        self.schedule, self.rank, self.frames = schedule, rank, frames
        self.pid = _FIRST_PID + rank
        self._shift = _SINCE_BASE_NS + repeat * int(schedule.end.max())
        steps, first = schedule.scenario.steps, schedule.first_of_launch
        earlier_steps = repeat * steps + np.arange(steps)[:, None]
        self.correlation = earlier_steps * first.sum() + np.cumsum(first)

    def span(self, category: str, name: str, pid: int, start: int, end: int, arguments: str) -> str:
        return (
            f'\n  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, '
            f'"tid": {pid},\n    "ts": {self._time(start)}, "dur": {(end - start) / 1000:.3f},\n'
            f'    "args": {{\n      {arguments}\n    }}\n  }},'
        )

    def flow(self, phase: str, correlation: int, pid: int, time: int) -> str:
        return (
            f'\n  {{\n    "ph": "{phase}", "id": {correlation}, "pid": {pid}, "tid": {pid}, '
            f'"ts": {self._time(time)},\n    "cat": "ac2g", "name": "ac2g"\n  }},'
        )

    def _time(self, nanoseconds: int) -> str:
        return "{}.{:03}".format(*divmod(self._shift + nanoseconds, 1000))


def _host_events(writer: _Writer) -> Iterator[str]:
    schedule, rank, pid = writer.schedule, writer.rank, writer.pid
    for step in range(schedule.scenario.steps):
        label = schedule.marker_start[step, rank], schedule.marker_end[step, rank]
        yield writer.span("user_annotation", schedule.label, pid, *label, '"Ev Idx": 0')
        for index in np.flatnonzero(schedule.first_of_launch):
            call = schedule.call_start[step, rank, index], schedule.call_end[step, rank, index]
            ids = f'"External id": {writer.correlation[step, index]}, "Record function id": 0'
            yield writer.span("cpu_op", "synthetic::operator", pid, *call, ids)
            frame = '"Python parent id": 1000, "Python id": 1001, "Ev Idx": 1002'
            name = "synthetic/model_executor/layers/linear.py(100): forward"
            yield writer.span("python_function", name, pid, *call, frame) * writer.frames


def _cuda_events(writer: _Writer) -> Iterator[str]:
    schedule, rank, pid = writer.schedule, writer.rank, writer.pid
    message = f', "In msg nelems": {schedule.scenario.allreduce_bytes // 2}, "dtype": "BFloat16"'
    for (step, index), correlation in np.ndenumerate(writer.correlation):
        at, ids = (step, rank, index), f'"correlation": {correlation}'
        if schedule.first_of_launch[index]:
            name = "cudaGraphLaunch" if schedule.in_graph[index] else "cudaLaunchKernel"
            call = schedule.call_start[at], schedule.call_end[at]
            yield writer.span("cuda_runtime", name, pid, *call, f'"cbid": 211, {ids}')
            yield writer.flow("s", correlation, pid, call[0])
        kernel, ran = schedule.kernel[index], (schedule.start[at], schedule.end[at])
        is_sized = kernel == ALLREDUCE and not schedule.in_graph[index]
        arguments = f'"device": {rank}, {ids}, {_LAUNCH_SHAPE}{message if is_sized else ""}'
        yield writer.span("kernel", KERNEL_NAMES[kernel], rank, *ran, arguments)
        yield writer.flow("f", correlation, rank, ran[0])
