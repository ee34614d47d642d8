"""Which operations are communication, and what is said where that is in doubt."""

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.summary.headlines import headlines_of_row
from gpuprobe.model.engine import Engine
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import CallKind, OperationKind
from tests.support.collectives.names import MEGA_MOE, NORMALISE, PUBLISH, RING, TWO_SHOT
from tests.support.commands import give_input, json_of, text_of
from tests.support.common import pick, rows_of, steps_of, unwrapped
from tests.support.timelines import ALLREDUCE, Timeline, analysis_of, steps
from tests.support.torch_traces import event, torch_trace

MS = 10**6


def running(*names, pid=1):
    """Five replayed steps, in which each kernel takes 1 ms."""
    line, now = Timeline(pid=pid), 0
    for _ in range(5):
        line.label(now).call(now, kind=CallKind.GRAPH)
        for name in names:
            line.ran(now, now := now + MS, name)
    return line


def communication(*timelines, **trace):
    report = build_report(analysis_of(*timelines, **trace))
    return report.kinds["decode"].headlines["communication"], " ".join(report.caveats)


def test_a_helpers_time_is_its_collectives():
    row = steps(running("gemm", *TWO_SHOT))[1]
    assert pick(row, ["collectives", "allreduce_ns", "compute_ns"]) == {
        "collectives": 1,
        "allreduce_ns": 2 * MS,
        "compute_ns": MS,
    }


def test_another_streams_kernels_do_not_divide_a_collective():
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH)
    order = [(PUBLISH, 7), ("gemm", 9), (NORMALISE, 7), ("gemm", 7)]
    order += [(RING[0], 8), (RING[1], 7), ("gemm", 9), (RING[0], 8), (RING[1], 7)]
    for place, (name, stream) in enumerate(order, 1):
        line.ran(10 * place, 10 * place + 10, name, stream)
    assert steps(line)[0]["allreduces"] == 2


def test_a_kernel_may_be_communication_in_one_place_and_compute_in_another():
    line = running("kernel_7f3a", "kernel_7f3a", "at::native::CatArrayBatchedCopy")
    for row in (*line.operations[1::3], *line.operations[2::3]):
        row |= {"collective": Collective.ALL_TO_ALL, "collective_call": 0}
    analysis = analysis_of(line)
    kind = build_report(analysis).kinds["decode"]
    assert [row["collectives"] for row in rows_of(analysis)] == [1] * 5
    assert kind.compute.kernel_ns_per_step == kind.budget["compute_ns"].median == 2 * MS
    assert [(row.kind, row.ns_per_step) for row in kind.communication] == [("all_to_all", MS)]


def test_a_copy_to_another_stage_is_communication():
    line = Timeline().label(0).call(1).ran(10, 20)
    line.call(2, kind=CallKind.MEMORY).ran(20, 50, "copy", kind=OperationKind.MEMORY)
    line.operations[-1]["collective"] = Collective.SENDRECV
    row = steps(line, engine=Engine(pipeline_parallel=2))[0]
    assert (row["collectives"], row["comm_unsplit_ns"], row["memory_ns"]) == (1, 30, 0)


@pytest.mark.parametrize(
    ("stated", "allreduces"),
    [("_allgather_base", 1), ("allreduce", 2), ("wait", None), (7, None), (None, None)],
)
def test_torchs_argument_settles_a_generic_kernel(tmp_path, stated, allreduces):
    arguments = {"correlation": 1, "device": 0, "Collective name": stated}
    generic = event("kernel", "ncclDevKernel_Generic_2(Args)", 110, 5, 0, **arguments)
    (path := tmp_path / "trace.json").write_bytes(torch_trace(extra=[generic]))
    (row,) = steps_of(path)
    assert (row["collectives"], row["allreduces"]) == (2, allreduces)


@pytest.mark.parametrize(
    ("ranks", "trace", "is_known"),
    [
        (1, {}, True),
        (2, {}, False),
        (1, {"world_size": 8}, False),
        (1, {"engine": Engine(tensor_parallel=2)}, False),
        (2, {"engine": Engine(name="sglang", tensor_parallel=1, data_parallel=2)}, True),
        (2, {"engine": Engine(name="vllm", tensor_parallel=1, data_parallel=1)}, True),
        (2, {"engine": Engine(name="vllm", tensor_parallel=1, data_parallel=2)}, False),
    ],
)
def test_several_ranks_with_no_collective_are_not_without_communication(ranks, trace, is_known):
    lines = [running("fused_moe_kernel", "kernel_7f3a", pid=pid) for pid in range(ranks)]
    headline, caveats = communication(*lines, **trace)
    assert (headline.ns is not None) == is_known == ("no collective was recognised" not in caveats)
    assert headlines_of_row(steps(*lines, **trace)[1])["communication"] == (0 if is_known else None)


def test_no_output_rests_on_communication_that_was_not_found(monkeypatch, tmp_path):
    give_input(monkeypatch, running("gemm", "kernel_7f3a"), world_size=2)
    report = json_of("report", "x", "--target", 800)
    assert report["target"]["verdict"] == "unknown"
    assert "no collective was recognised" in report["target"]["message"]
    assert report["ceilings"]["without"]["communication"]["tokens_per_second"] is None
    assert report["kinds"]["decode"]["communication"] is None
    (line,) = (one for one in text_of("report", "x").splitlines() if "  Communication" in one)
    assert "no collective was recognised" in line and "0.00" not in line
    text_of("report", "x", "-o", page := tmp_path / "page.html")
    assert ">no collective was recognised<" in page.read_text()
    assert "runs no collective" not in page.read_text()
    assert "Allreduce: none recognised" in text_of("report", "x")
    assert "Collectives: none recognised." in text_of("steps", "x", "--index", 2)


@pytest.mark.parametrize(
    ("name", "said", "why"),
    [
        ("ringAllGatherV9", "look like communication", "a kernel was not recognised"),
        ("moe_dispatch_v9", "look like communication", "a kernel was not recognised"),
        (MEGA_MOE, "fuse compute with communication", "fused with compute"),
    ],
)
def test_a_kernel_that_may_communicate_has_a_caveat_with_its_time(name, said, why):
    headline, caveats = communication(running("gemm", name, name))
    assert (headline.ns, headline.why_unknown) == (None, why)
    assert (
        said in caveats and f"{name.removeprefix('void ').partition('<')[0]} (2.0 ms a" in caveats
    )
    headline, _ = communication(running(name, ALLREDUCE))
    assert headline.lower_bound and headline.ns.median == MS


def test_a_fused_kernel_is_marked_and_the_target_allows_for_it(monkeypatch):
    give_input(monkeypatch, running("gemm", MEGA_MOE, ALLREDUCE))
    assert "MoE+comm deep_gemm::" in unwrapped(text_of("report", "x", "--all"))
    verdicts = [
        json_of("report", "x", "--target", n)["target"]["verdict"] for n in (450, 800, 1100)
    ]
    assert verdicts == ["within_reach", "unknown", "out_of_reach"]
