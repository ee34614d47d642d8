"""Steps with no call of their own to be known by, and eager work that must not pass unseen."""

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.model.trace import CallKind, OperationKind
from tests.support.timelines import ALLREDUCE, Timeline, analysis_of

LAYER = ["norm", "gemm", "attention", ALLREDUCE, "gemm", ALLREDUCE]
GAP = 500_000


def eager(weight=1, layer=LAYER):
    return [([name], weight) for name in layer * 24]


def graph(layers=24):
    return [(LAYER * layers, 1)]


def loose(name):
    return [([name], 1)]


def pieces(count):
    return (graph(1) + loose("paged")) * (count - 1) + graph(1)


def report_of(steps, gap=GAP, opaque=False):
    """A step is a list of launches: their kernels' names, and how long each takes."""
    line, now = Timeline(), 0
    for launches in steps:
        now += gap
        for names, weight in launches:
            is_graph = len(names) > 1
            line.call(now, now + 900, CallKind.GRAPH if is_graph else CallKind.KERNEL)
            now, each = now + 1000, 1000 * weight
            if is_graph and opaque:
                line.ran(now, now := now + each * len(names), kind=OperationKind.OPAQUE_GRAPH)
                continue
            for name in names:
                line.ran(now, now := now + each, name)
    return build_report(analysis_of(line, world_size=1))


@pytest.mark.parametrize(
    ("steps", "gap", "paths", "verdict"),
    [
        ([eager()] * 12, GAP, {"eager": 1}, "failed"),
        ([pieces(25) + loose("sampler")] * 12, 0, {"piecewise": 1}, "proven"),
        ([pieces(5)] * 12, GAP, {"piecewise": 1}, "proven"),
        ([graph()] * 18 + [eager()] * 6, GAP, {"full": 0.75, "eager": 0.25}, "failed"),
        ([eager()] * 12 + [graph()] * 12, GAP, {"full": 0.5, "eager": 0.5}, "failed"),
    ],
    ids=["eager", "no gap", "few pieces", "falls off", "begins eager"],
)
def test_steps_that_are_only_layers(steps, gap, paths, verdict):
    report = report_of(steps, gap)
    assert (report.kinds["unknown"].steps, report.kinds["unknown"].paths) == (len(steps), paths)
    assert report.verdict.verdict == verdict


@pytest.mark.parametrize(
    "steps",
    [
        [graph()] * 100 + [eager()] * 4,
        [eager(3) + loose("sampler")] * 30 + [graph() + loose("sampler")] * 40,
        [eager(4) + loose("sampler") + (graph(2) + loose("draft")) * 8] * 20,
    ],
    ids=["four eager", "a large batch first", "an eager target with eight drafts"],
)
@pytest.mark.parametrize("opaque", [False, True])
def test_eager_decode_is_never_proven(steps, opaque):
    assert report_of(steps, opaque=opaque).verdict.verdict != "proven"


def test_a_few_eager_steps_say_nothing_of_hidden_allreduces():
    steps = [graph()] * 30 + [eager(layer=["norm", "gemm", "attention"])] * 6
    summary = report_of(steps, opaque=True).kinds["unknown"]
    assert summary.steps == 36
    assert summary.allreduce is None and summary.collectives is None
