"""Steps inferred from real traces: those with no markers, and the others with theirs removed."""

import statistics
from dataclasses import replace

import numpy as np
import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.trace import Calls, Operations, Ranges
from gpuprobe.readers import read_inputs
from gpuprobe.render.text.report import render_report
from tests.support.common import analysed, column, real_trace, rows_of, unwrapped


def marked_and_not(name):
    trace = read_inputs([real_trace(name)])
    bare = replace(trace, processes=[replace(p, ranges=Ranges.of()) for p in trace.processes])
    return analyse(trace), analyse(bare)


def launches(rows):
    return [(row["path"], row["graph_launches"], row["kernel_launches"]) for row in rows]


def median_wall(rows, path):
    return statistics.median(row["wall_ns"] for row in rows if row["path"] == path)


def test_the_rtx_3090_trace_without_its_markers():
    marked, inferred = map(rows_of, marked_and_not("kineto/vllm-full-decode-rtx3090.json.gz"))
    assert launches(inferred) == [("piecewise", 25, 78)] * 2 + [("full", 1, 30)] * 15
    assert median_wall(inferred, "full") == pytest.approx(median_wall(marked, "full"), rel=0.02)


@pytest.mark.parametrize(
    "name", ["torch-eager.json", "torch-graph.json", "torch-partial-nccl-v100.json.gz"]
)
def test_training_loops_without_their_markers(name):
    marked, inferred = map(rows_of, marked_and_not(f"kineto/{name}"))
    assert len(marked) - 1 <= len(inferred) <= len(marked)
    assert set(launches(inferred)) == set(launches(marked))
    path = marked[0]["path"]
    assert median_wall(inferred, path) == pytest.approx(median_wall(marked, path), rel=0.03)


@pytest.mark.parametrize(
    "name",
    [
        "kineto/vllm-eager-tp8-rank0-b200.json.gz",
        "kineto/vllm-piecewise-mixed-rocm.json.gz",
        "kineto/vllm-full-decode-rocm.json.gz",
        "kineto/sglang-decode-rocm.json.gz",
        "nsys/vllm-2gpu-nccl.sqlite",
    ],
)
def test_one_step_is_no_pattern(name):
    assert marked_and_not(name)[1].step_source is None


def test_mamba_has_a_replayed_step_for_each_graph_launch():
    analysis = analysed(real_trace("nsys/mamba-graph-level.sqlite"))
    rows = rows_of(analysis)
    assert column(rows, "graph_launches") == [1] * 396
    timed = [row for row in rows if row["wall_ns"] is not None]
    assert launches(timed) == [("full", 1, 12)] * 394
    assert min(column(timed, "graph_opaque_ns")) > 13_000_000
    assert all(row["graph_opaque_ns"] > 0.8 * row["wall_ns"] for row in timed)
    assert set(column(rows, "allreduces")) == {None}
    after_lost = [rows[row["index"] + 1] for row in rows if row["wall_ns"] is None]
    assert [row["graph_opaque_ns"] > 0.99 * row["wall_ns"] for row in after_lost] == [True] * 2

    text = unwrapped(render_report(build_report(analysis)))
    assert "PROVEN: 396 of 396 steps" in text
    assert "Steps were inferred" in text and "Steps are inferred" in text
    assert "--cuda-graph-trace=node" in text and "Allreduce: not known" in text


def test_mamba_with_less_to_go_by():
    trace = read_inputs([real_trace("nsys/mamba-graph-level.sqlite")])
    (process,) = trace.processes
    ran = process.operations

    def steps(**changes):
        return len(rows_of(analyse(replace(trace, processes=[replace(process, **changes)]))))

    assert steps(calls=Calls.of(), watched=False) == 394
    assert steps(operations=Operations.of()) == 396
    assert steps(operations=ran.take(ran.start < np.quantile(ran.start, 0.7))) == 396
    some_lost = ran.take(np.random.default_rng(0).random(len(ran)) > 0.02)
    assert steps(operations=some_lost) in (395, 396)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vllm-launches-only", [("graph", 1, 23)] * 166),
        ("graph-node-level-pdl", [("full", 1, 0)] * 25),
        ("graph-and-eager-node-level", [("full", 1, 0)] * 25),
        ("old-schema-nested-calls", [("eager", 0, 1)] * 5),
        ("nccl-sendrecv-2gpu", [("eager", 0, 119)] * 32),
        ("graph-only-no-kernel-table", []),
    ],
)
def test_traces_with_no_markers(name, expected):
    assert launches(rows_of(analysed(real_trace(f"nsys/{name}.sqlite")))) == expected
