"""Recorded runs written out step by step, for the findings. Times are in microseconds."""

import numpy as np

from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.engine import Engine
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import CallKind, Markers, Recording, Trace
from tests.support.timelines import ALLREDUCE, DECODE, Timeline, table

US = 1000
# Graph launches, the kernels in each, and kernel launches.
_LAUNCHES = {"full": (1, 300, 10), "piecewise": (30, 9, 40), "partial": (1, 20, 290)}
_LAUNCHES |= {"eager": (0, 0, 310), "empty": (0, 0, 0)}
_DECLARED = {"partial": "eager", "empty": "unknown"}


def vllm(**facts):
    healthy = {
        "name": "vllm",
        "version": "0.35.0",
        "enforce_eager": False,
        "requested_mode": "FULL_AND_PIECEWISE",
        "effective_mode": "FULL_AND_PIECEWISE",
        "captured_sizes": [1, 2, 4, 8, 16, 32],
        "capture_finished": True,
        "max_requests": 32,
        "tokens_per_request": 1,
    }
    return Engine(**healthy | facts)


class Served(Timeline):
    """One rank, as the recorder sees it outside timing windows: counts, and no GPU records."""

    def __init__(self, rank=0, graphs=(), discarded=None, **process):
        recording = Recording("sampled", None, len(graphs), 0, None, None, discarded or {}, graphs)
        super().__init__(**{"pid": rank + 1, "rank": rank, "recording": recording} | process)
        self.markers, self.now = [], 1_000_000 * US

    def steps(self, count, path="full", requests=1, period=10_000, draft=None, **fields):
        """`fields` are those of Markers, with words for `kind`, `declared_path` and `reason`."""
        fields = {"kind": "decode", "declared_path": _DECLARED.get(path, path)} | fields
        marker = {"tokens": requests, "request_waiting": 1, "traced": 0} | fields
        marker |= {
            "kind": StepKind[fields["kind"].upper()],
            "declared_path": StepPath[fields["declared_path"].upper()],
            "reason": self._name(fields["reason"]) if "reason" in fields else -1,
            "padded_tokens": fields.get("padded_tokens", marker["tokens"]),
        }
        for _ in range(count):
            place = {"start": self.now, "end": self.now + period * US, "number": len(self.markers)}
            self.markers.append(
                marker | place | {"closed": 1, "requests": requests, "drafted": bool(draft)}
            )
            self._count(path, draft=0)
            if draft:
                self._count(draft, draft=1)
            self.now += period * US
        return self

    def _count(self, path, draft):
        graphs, size, loose = _LAUNCHES[path]
        row = {"start": self.now, "end": self.now, "draft": draft}
        row |= {"collectives": 0, "allreduces": 0}
        if graphs:
            sizes = {"kernels": graphs * size, "largest_launch": size}
            self.calls.append(row | sizes | {"kind": CallKind.GRAPH, "count": graphs})
        if loose:
            self.calls.append(row | {"kind": CallKind.KERNEL, "count": loose, "kernels": loose})

    def build(self):
        process = super().build()
        process.hook_steps = table(Markers, self.markers)
        return process


def report_of(*ranks, target=None, **trace):
    return build_report(analyse(Trace([rank.build() for rank in ranks], **trace)), target)


def findings_of(*ranks, **trace):
    """By id."""
    return {finding.id: finding for finding in report_of(*ranks, **trace).findings}


def in_lockstep(*ranks, transfer=10, allreduces=4, steps=8, name=ALLREDUCE, label=DECODE):
    """Timed, replayed steps. A rank is its `compute`, `launch` and `host`, or lists to cycle."""
    lines = [Timeline(pid=100 + number, rank=number) for number in range(len(ranks))]
    given = [{"compute": 1000, "launch": 10, "host": 10} | rank for rank in ranks]
    now = 0
    for step in range(steps):
        ranks = [{k: int(np.take(v, step, mode="wrap")) for k, v in r.items()} for r in given]
        free = []
        for line, rank in zip(lines, ranks, strict=True):
            begins = now + rank["host"] * US
            line.label(begins, name=label).call(begins + 1, kind=CallKind.GRAPH)
            free.append(begins + rank["launch"] * US)
        for turn in range(allreduces):
            # Equal ranks take turns at coming last.
            arrivals = [
                start + rank["compute"] * US // allreduces + ((step + turn) % len(ranks) == number)
                for number, (start, rank) in enumerate(zip(free, ranks, strict=True))
            ]
            now = max(arrivals) + transfer * US
            for line, start, arrival in zip(lines, free, arrivals, strict=True):
                line.ran(start, arrival).ran(arrival, now, name)
            free = [now] * len(ranks)
    return lines


def windowed(inside):
    """A recording whose timed steps wait for launches for all that they take beyond 8.5 ms."""
    run = Served()
    for _ in range(2):
        run.steps(30)
        for _ in range(10):
            start = run.now
            run.steps(1, "empty", declared_path="full", period=inside, traced=1)
            run.call(start + 1, kind=CallKind.GRAPH).ran(start + (inside - 8500) * US, run.now)
            run.calls[-1]["kernels"] = 1
    return run.steps(30)
