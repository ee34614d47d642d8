"""Synthetic recorded runs of any length, built in numpy. Times are in nanoseconds."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import (
    CallKind,
    Calls,
    Graph,
    Markers,
    OperationKind,
    Operations,
    Process,
    Recording,
    Trace,
)
from tests.support.served_steps import vllm
from tests.support.timelines import ALLREDUCE

MS = 10**6


@dataclass
class LongRun:
    """The arrays have an entry for each step, and may be changed before `process` is called."""

    kind: np.ndarray
    eager: np.ndarray
    tokens: np.ndarray
    period: np.ndarray
    timed: np.ndarray
    contexts: np.ndarray | int = -1

    @classmethod
    def steady(cls, steps, timed_share=0.004):
        """Replayed decode under a load that drifts, with an eager prefill now and then."""
        random, index = np.random.default_rng(0), np.arange(steps)
        prefill = random.random(steps) < 0.02
        batch = (15 + 11 * np.sin(index * 9 / steps) + random.integers(-3, 4, steps)).astype(int)
        return cls(
            kind=np.where(prefill, StepKind.PREFILL, StepKind.DECODE),
            eager=prefill,
            tokens=np.where(prefill, random.integers(200, 2000, steps), batch),
            period=np.where(prefill, 90 * MS, 9 * MS + batch * MS // 8) + index * 7919 % MS,
            timed=index % round(20 / timed_share) < 20 if timed_share else index < 0,
        )

    @classmethod
    def erratic(cls, steps, seed=0, timed_share=1):
        """Nothing repeats, so nothing compresses."""
        random = np.random.default_rng(seed)
        return cls(
            kind=random.choice([StepKind.DECODE, StepKind.MIXED, StepKind.PREFILL], steps),
            eager=np.arange(steps) % 2 == 1,
            tokens=random.integers(1, 20_000, steps),
            period=(MS * 10 ** random.uniform(0, 3, steps)).astype(int),
            timed=np.arange(steps) < steps * timed_share,
        )

    def process(self, rank=0, names=1):
        """A step has one launch, and if it is timed, a kernel and an allreduce."""
        steps, timed = len(self.kind), np.flatnonzero(self.timed)
        start, index = np.cumsum(self.period) - self.period + MS, np.arange(steps)
        padded = np.where(self.eager, self.tokens, -(-self.tokens // 4) * 4)
        markers = {"kind": self.kind, "tokens": self.tokens, "padded_tokens": padded}
        markers |= {"requests": self.tokens, "number": index, "traced": self.timed.astype(np.int8)}
        markers |= {"declared_path": np.where(self.eager, StepPath.EAGER, StepPath.FULL)}
        markers |= {"context_tokens": self.contexts}
        calls = {"kind": np.where(self.eager, CallKind.KERNEL, CallKind.GRAPH), "count": 1}
        calls |= {"kernels": 2, "largest_launch": 2, "collectives": 1, "allreduces": 1}
        begins, period = start[timed], self.period[timed]
        computed = begins + period * (55 + (timed * 31 + rank * 7) % 20) // 100
        graphs = [Graph(i, 2, 2, 1, 1, None, MS, i % 3, tokens=4 * i + 4) for i in range(names)]
        return Process(
            pid=rank + 1,
            rank=rank,
            group=0,
            names=["gemm", *(f"{ALLREDUCE}_{number}" for number in range(names))],
            hook_steps=Markers.of(
                steps, start=start, end=start + self.period, closed=1, request_waiting=1, **markers
            ),
            calls=Calls.of(steps, start=start + 1, end=start + 2, correlation=index, **calls),
            operations=Operations.of(
                2 * len(timed),
                start=_interleaved(begins + period // 20, computed),
                end=_interleaved(computed, begins + period),
                kind=OperationKind.KERNEL,
                stream=7,
                correlation=np.repeat(timed, 2),
                name=_interleaved(0 * timed, 1 + timed % names),
                message_bytes=_interleaved(0 * timed - 1, self.tokens[timed] * 8192),
            ),
            recording=Recording("sampled", None, names, 0, None, None, {}, graphs),
        )


def _interleaved(first, second):
    return np.stack((first, second), axis=1).ravel()


def trace_of(processes):
    return Trace(processes, engine=vllm(captured_sizes=list(range(4, 33, 4))), synthetic=True)


def with_needles(steps, ranks, eager_at, slow_at, timed_share=0.004):
    """The last rank has one eager decode step, and one that is slow but faster than a prefill."""
    run = LongRun.steady(steps, timed_share)
    for index in (eager_at, slow_at):
        run.kind[index], run.eager[index], run.tokens[index] = StepKind.DECODE, False, 8
        run.period[index] = 10 * MS
    processes = [run.process(rank) for rank in range(ranks - 1)]
    run.eager[eager_at], run.period[slow_at] = True, 45 * MS
    return trace_of([*processes, run.process(ranks - 1)])
