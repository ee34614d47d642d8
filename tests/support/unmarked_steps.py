"""A made-up server that marks no steps, with the start of each pass known by construction."""

import random

import numpy as np

from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.verify import verify
from gpuprobe.model.trace import CallKind, Calls, OperationKind, Operations, Process, Trace
from tests.support.common import rows_of
from tests.support.timelines import ALLREDUCE

US = 1000
SERVERS = {"nodes": {"sees": "nodes"}, "graphs-ahead": {"sees": "graphs", "ahead": True}}


class Server:
    """The host waits for each pass's tokens, or with `ahead` for those of the pass before.

    `sees` is "nodes", "graphs" (one row a replay), "calls" (no GPU rows) or "gpu" (no calls).
    """

    def __init__(self, layers=24, sees="nodes", ahead=False, seed=0, tensor_parallel=False):
        self.layers, self.sees, self.ahead = layers, sees, ahead
        self.tensor_parallel = tensor_parallel
        self.random = random.Random(seed)
        self.host = self.gpu = self.last_pass_ends = 0
        self.calls, self.operations, self.names, self.resumed_at = [], [], {}, []
        self.lost = range(0)  # correlation ids
        self.passes = []  # (path, the start of its first call)
        self.stall = lambda step, call: 0  # ns, before that call of that pass
        self._first = 0

    def _launch(self, kind, work):
        self.host += self.stall(len(self.passes), len(self.calls) - self._first)
        self.host += int(self.random.uniform(4, 30) * US)
        self.calls.append((self.host, self.host + 4 * US, kind))
        self.host += 4 * US
        if kind == CallKind.CAPTURED:
            return
        operation = OperationKind.MEMORY if kind == CallKind.MEMORY else OperationKind.KERNEL
        if kind == CallKind.GRAPH and self.sees == "graphs":
            operation, work = OperationKind.OPAQUE_GRAPH, [(None, sum(us for _, us in work))]
        for name, us in work:
            start = max(self.gpu, self.host)
            self.gpu = start + int(us * US)
            index = self.names.setdefault(name, len(self.names)) if name else -1
            self.operations.append((start, self.gpu, operation, len(self.calls), index))

    def kernels(self, work, kind=CallKind.KERNEL):
        for one in work:
            self._launch(kind, [one])
        return self

    def copies(self, count, name="Memcpy HtoD"):
        return self.kernels([(name, 1)] * count, CallKind.MEMORY)

    def _model(self, batch, load, attention="attention"):
        gemm = (f"gemm_{batch}", 60 * load)
        reduce = [(ALLREDUCE, 10)] if self.tensor_parallel else []
        layer = [("norm", 3), gemm, ("rope", 3), (attention, 40 * load), gemm, *reduce]
        layer += [("norm", 3), gemm, ("silu", 3), gemm, *reduce]
        return [("embedding", 3), *layer * self.layers, ("norm", 3)]

    def _run(self, path, model):
        if path == "eager":
            self.kernels(model)
        elif path == "full":
            self._launch(CallKind.GRAPH, model)
        else:
            piece = []
            for kernel in model:
                if kernel[0].startswith("attention"):
                    self._launch(CallKind.GRAPH, piece)
                    self.kernels([("cache", 2), kernel])
                    piece = []
                else:
                    piece.append(kernel)
            self._launch(CallKind.GRAPH, piece)

    def step(self, path, count=1, *, vary=False, drafts=0, extra=(), load=1, label=None):
        for _ in range(count):
            batch = self.random.randrange(3) if vary else 0
            self.host += 400 * US
            first = self._first = len(self.calls)
            self.copies(4 + (self.random.randrange(3) if vary else 0))
            self.kernels([("positions", 2), ("slots", 2)])
            self._run(path, self._model(batch, load, f"attention_{label}"))
            self.kernels([("gather", 2), (f"lm_head_{batch}", 200), ("cast", 2), *extra])
            if vary and self.random.random() < 0.4:
                self.kernels([("penalties", 5), ("cast", 2)])
            self.kernels([("softmax", 9), ("argmax", 9), ("cast", 2)])
            for _ in range(drafts):
                self.kernels([("draft_inputs", 2)])
                self._launch(CallKind.GRAPH, [("draft_gemm", 20)] * 12)
                self.kernels([("draft_head", 50), ("argmax", 9)])
            self.copies(1, "Memcpy DtoH")
            self.passes.append((label or path, self.calls[first][0]))
            self.host = max(self.host, self.last_pass_ends if self.ahead else self.gpu)
            self.last_pass_ends = self.gpu
        return self

    def prefill(self, path="eager", count=1, load=8):
        return self.step(path, count, load=load, label="prefill")

    def other_work(self, launches):
        """It shares no kernel with the steps."""
        return self.kernels([(f"other_{index % 7}", 200) for index in range(launches)])

    def pause(self, ms=2000):
        self.host = max(self.host, self.gpu) + ms * 1000 * US
        return self

    def start_up(self, captures=True):
        for _ in range(self.layers):
            self.copies(7).kernels([("repack", 30), ("cast", 2)])
        self.pause().prefill(load=20).pause()
        for batch in range(6 if captures else 0):
            self.kernels(self._model(batch, 1))
            self.kernels(self._model(batch, 1), CallKind.CAPTURED).pause(50)
        return self.pause()

    def stop_watching(self, calls_before, calls_after, then):
        """A gap between two captures, which swallows the end of one pass and the start of one."""
        kept = len(self.calls) - calls_before
        lost = range(kept + 1, len(self.calls) + calls_after + 1)
        then(self.pause())
        self.resumed_at.append(self.calls[lost[-1]][0] - 1)
        self.lost = lost
        return self

    def build(self, **process):
        start, end, kind = np.array(self.calls).T
        ids = np.arange(len(start)) + 1
        calls = Calls.of(len(ids), start=start, end=end, kind=kind, correlation=ids, count=1)
        start, end, kind, owner, name = np.array(self.operations).T
        operations = Operations.of(
            len(start), start=start, end=end, kind=kind, correlation=owner, name=name, stream=7
        )
        return Process(
            **{"pid": 1} | process,
            names=list(self.names),
            watched=self.sees != "gpu",
            resumed_at=self.resumed_at,
            calls=calls.take(~np.isin(ids, self.lost) & (self.sees != "gpu")),
            operations=operations.take(~np.isin(owner, self.lost) & (self.sees != "calls")),
        )

    def analysis(self):
        return analyse(Trace([self.build()]))

    def steps(self):
        return [(path, start) for path, start in self.passes if path != "prefill"]


def first_calls(rank):
    """When each inferred step's first call began."""
    work = rank.work
    _, first = np.unique(work.step_of_call, return_index=True)
    return work.calls.start[first][rank.finished].tolist()


def assert_finds_the_steps(server, verdict=None):
    analysis = server.analysis()
    assert analysis.step_source == "inferred"
    assert first_calls(analysis.ranks[0]) == [start for _, start in server.steps()]
    if verdict:
        assert verify(analysis).verdict == verdict
    return rows_of(analysis)
