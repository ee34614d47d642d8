"""Small traces written out by hand. Times are in whatever unit a test likes."""

from dataclasses import fields

import numpy as np

from gpuprobe.analysis.steps import analyse
from gpuprobe.model.trace import (
    CallKind,
    Calls,
    Group,
    OperationKind,
    Operations,
    Process,
    Ranges,
    Trace,
)
from tests.support.common import pick, rows_of

DECODE = "execute_context_0(0)_generation_1(1)"
PREFILL = "execute_context_1(9)_generation_0(0)"
EMPTY = "execute_context_0(0)_generation_0(0)"
ALLREDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"
ALLGATHER = "ncclDevKernel_AllGather_RING_LL"


def table(cls, rows):
    names = [field.name for field in fields(cls)]
    return cls(**{name: np.array([row.get(name, -1) for row in rows], np.int64) for name in names})


class Timeline:
    def __init__(self, **process):
        self.process = {"pid": 1} | process
        self.names, self.calls, self.operations, self.ranges = [], [], [], []

    def _name(self, name):
        self.names.append(name)
        return len(self.names) - 1

    def label(self, start, end=None, name=DECODE, closed=True):
        end = start + 1 if end is None else end
        self.ranges.append({"start": start, "end": end, "closed": closed, "name": self._name(name)})
        return self

    def call(self, start, end=None, kind=CallKind.KERNEL):
        end = start + 1 if end is None else end
        row = {"start": start, "end": end, "kind": kind, "count": 1}
        self.calls.append(row | {"correlation": len(self.calls) + 1})
        return self

    def ran(
        self, start, end, name="gemm", stream=7, kind=OperationKind.KERNEL, orphan=False, **told
    ):
        """An operation of the last call. `told` are further columns."""
        row = {"start": start, "end": end, "kind": kind, "stream": stream, "name": self._name(name)}
        self.operations.append(row | told | {"correlation": 10**6 if orphan else len(self.calls)})
        return self

    def graph(self, at, kernels):
        self.call(at, kind=CallKind.GRAPH)
        for index in range(kernels):
            self.ran(at + 1 + index, at + 2 + index)
        return self

    def kernels(self, at, count, recorded=True):
        for index in range(count):
            self.call(at + index)
            if recorded:
                self.ran(at + index + 1, at + index + 2)
        return self

    def build(self):
        return Process(
            names=self.names,
            calls=table(Calls, self.calls),
            operations=table(Operations, self.operations),
            ranges=table(Ranges, self.ranges),
            **self.process,
        )


def exchanging(steps, requests=None, group_name=None, gap=1000, **process):
    """Replayed decode steps. Each lists its collectives' name, bytes and time, one to a `gap`."""
    line, now = Timeline(groups=[Group(group_name, (0,))] if group_name else [], **process), 0
    for step, batch in zip(steps, requests or [1] * len(steps), strict=True):
        line.label(now, name=f"execute_context_0(0)_generation_{batch}({batch})")
        line.call(now + 1, kind=CallKind.GRAPH)
        for name, size, ns in step:
            ends = now + max(gap, ns) + 10
            line.ran(now + 2, ends - ns).ran(ends - ns, now := ends, name)
            line.operations[-1] |= {"message_bytes": size, "group": 0 if group_name else -1}
    return line


def analysis_of(*timelines, pattern=None, **trace):
    return analyse(Trace([timeline.build() for timeline in timelines], **trace), pattern)


def steps(*timelines, **options):
    return rows_of(analysis_of(*timelines, **options))


COUNTS = ["kind", "target_kernel_launches", "draft_kernel_launches"]


def timeline_of(ranges, **process):
    """Each pass takes 100, all of it on the GPU."""
    timeline, now = Timeline(**process), 0

    def add(one):
        nonlocal now
        start = now
        if isinstance(one, str):
            timeline.label(start, start + 9, one).call(start + 1).ran(start + 2, start + 102)
            now += 100
        else:
            for inner in one[1:]:
                add(inner)
            timeline.label(start, now - 1, one[0])

    for one in ranges:
        add(one)
    return timeline


def counts(rows):
    return [tuple(pick(row, COUNTS).values()) for row in rows]
