"""`report --format perfetto`, read back with Perfetto's schema."""

from collections import Counter

import numpy as np
import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.api.frames import collectives_frame
from gpuprobe.model.engine import Phase
from gpuprobe.model.trace import CallKind, OperationKind, Trace
from gpuprobe.render.perfetto import render_perfetto
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util import columns
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import give_input, invoke
from tests.support.common import analysed, real_part, real_trace, run
from tests.support.perfetto_file import parse, query
from tests.support.served_steps import Served
from tests.support.timelines import ALLREDUCE, PREFILL, Timeline, analysis_of

OPERATIONS = ("kernel", "memory", "opaque_graph")
REAL = (
    "kineto/vllm-full-decode-rtx3090.json.gz",
    "kineto/vllm-eager-tp8-rank0-b200.json.gz",
    "kineto/torch-eager.json",
    "nsys/vllm-2gpu-nccl.sqlite",
    "nsys/mamba-graph-level.sqlite",
    "nsys/graph-node-level-pdl.sqlite",
    "nsys/vllm-launches-only.sqlite",
    "nsys/nccl-sendrecv-2gpu.sqlite",
)


def drawn(analysis):
    return parse(b"".join(render_perfetto(analysis)))


def known(row):
    return {name: value for name, value in row.items() if value is not None}


@pytest.mark.parametrize("name", REAL)
def test_a_real_trace_is_drawn_as_it_was_analysed(name):
    analysis = analysed(real_trace(name))
    file = drawn(analysis)
    for rank in analysis.ranks:
        rows, work = [known(row) for row in rank.rows()], rank.work
        assert [s.arguments for s in file.of("host_step", rank=rank.number)] == rows
        timed = [(s.end - s.start, s.arguments) for s in file.of("gpu_step", rank=rank.number)]
        assert timed == [(row["wall_ns"], row) for row in rows if "wall_ns" in row]
        for categories, table in ((OPERATIONS, work.operations), (["call"], work.calls)):
            spans = sorted(zip(table.start.tolist(), table.end.tolist(), strict=True))
            assert [s.span for s in file.of(*categories, rank=rank.number)] == spans
        in_collectives = (work.operations.end - work.operations.start)[work.collective > 0].sum()
        parts = file.of("collective", rank=rank.number)
        assert sum(s.end - s.start for s in parts) == in_collectives
    assert all(call.group == operation.group for call, operation in file.flows)
    assert "SYNTHETIC" not in file.slices[-1].group


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    path = tmp_path_factory.mktemp("synthetic") / "tp3.sqlite"
    write_nsys(build_schedule(Scenario(ranks=3, slow_rank=1, steps=4, layers=2)), path)
    return path


def test_collectives_show_their_waits_and_who_came_last(three_ranks):
    analysis = analysed(three_ranks)
    file, frame = drawn(analysis), collectives_frame(analysis)
    last = frame[frame.came_last].set_index(["index", "position"])["rank"].to_dict()
    assert Counter(last.values()).most_common()[0][0] == 1
    for rank, own in frame.groupby("rank"):
        expected = []
        for row in own.to_dict("records"):
            who, divide = (
                last.get((row["index"], row["position"])),
                row["start_ns"] + row["wait_ns"],
            )
            if row["wait_ns"]:
                expected.append(("allreduce waiting", row["start_ns"], divide, who))
            name = "allreduce transfer" + " (came last)" * row["came_last"]
            expected.append((name, divide, row["end_ns"], who))
        parts = file.of("collective", rank=rank)
        assert [(s.name, *s.span, s.arguments.get("last_rank")) for s in parts] == expected
    assert {s.group for s in file.of("kernel")} == {f"SYNTHETIC rank {i}" for i in range(3)}
    assert file.of("about")[0].name.startswith("SYNTHETIC DATA")


def test_only_what_was_chosen_is_drawn(three_ranks):
    options = ("--format", "perfetto", "--rank", 2, "--index", "1-2")
    file = parse(invoke("report", three_ranks, *options).stdout_bytes)
    shown = [s for s in file.slices if s.category != "about" and not s.holder]
    assert {s.group for s in shown} == {"SYNTHETIC rank 2"}
    assert {s.arguments.get("step", s.arguments.get("index")) for s in shown} == {1, 2}
    assert 1 in {s.arguments.get("last_rank") for s in file.of("collective")}


def test_a_kind_is_chosen_and_start_up_is_then_left_out(monkeypatch):
    line = Timeline(phases=[Phase("load_model", -90, 50), Phase("capture", -20)])
    give_input(monkeypatch, line.label(0, name=PREFILL).kernels(1, 3).label(20).graph(21, 2))
    file = parse(invoke("report", "x", "--format", "perfetto").stdout_bytes)
    phases = [("load_model", -90, -40), ("capture (no end recorded)", -20, -20)]
    assert [(s.name, *s.span) for s in file.of("phase")] == phases
    steps = [("prefill (eager)", 0, 20), ("decode (full)", 20, 22)]
    assert [(s.name, *s.span) for s in file.of("host_step")] == steps
    assert file.counters["Rank 0", "Batch: tokens"] == [9, 1]
    file = parse(invoke("report", "x", "--format", "perfetto", "--kind", "decode").stdout_bytes)
    counts = {"about": 1, "host_step": 1, "gpu_step": 1, "call": 1, "kernel": 2}
    assert Counter(s.category for s in file.slices) == counts


def test_an_arrow_leads_from_a_call_to_its_first_operation():
    line = Timeline().call(0, kind=CallKind.GRAPH).ran(9, 12, "later").ran(5, 7, "first", stream=8)
    line.call(20).call(30).ran(29, 35, "before its call").call(40).ran(40, 41, "at once")
    arrows = {(call.start, ran.name) for call, ran in drawn(analysis_of(line)).flows}
    assert arrows == {(0, "first"), (40, "at once")}


def overlapping_calls():
    line, random = Timeline(), np.random.default_rng(0)
    for start, length in zip(random.integers(0, 900, 300), random.integers(0, 9, 300), strict=True):
        line.call(start, start + length).ran(start + 5, start + 5 + 2 * length, stream=start % 2)
    return line.call(100, 400)


@pytest.mark.parametrize("block_rows", [1, 7, 1000])
def test_overlapping_slices_keep_their_own_ends(monkeypatch, block_rows):
    monkeypatch.setattr(columns, "_BLOCK_ROWS", block_rows)
    line = overlapping_calls()
    file = drawn(analysis_of(line))
    spans = {call["correlation"]: (call["start"], call["end"]) for call in line.calls}
    assert {s.arguments["correlation"]: s.span for s in file.of("call")} == spans
    assert len(file.flows) == len(file.of("kernel")) == 300


def test_counted_launches_do_not_pass_for_calls(record):
    program = """
        gpu.kernel()
        for _ in range(2):
            with step("decode", requests=3):
                gpu.kernel(), gpu.kernel()
        """
    file = drawn(analysed(record(program, "--timing", "off")))
    assert not file.of("call", "gpu_step", *OPERATIONS)
    counts = {(s.name, s.arguments["count"], s.arguments.get("step")) for s in file.of("count")}
    assert counts == {
        ("kernel launch count before this", 1, None),
        *(("kernel launch count", 2, index) for index in (0, 1)),
    }
    assert all(s.is_instant and s.start >= 1_000_000 for s in file.of("count"))
    assert not any("wall_ns" in s.arguments for s in file.of("host_step"))
    assert dict(file.counters) == {("SYNTHETIC rank 0", "Batch: requests"): [3, 3]}


def test_calls_implied_by_gpu_records_are_not_drawn():
    analysis = analysed(real_trace("nsys/vllm-2gpu-nccl_cuda_gpu_trace.csv"))
    assert all(rank.work.calls_are_implied for rank in analysis.ranks)
    file = drawn(analysis)
    assert file.of("kernel") and not (file.of("call", "count", "host_step") or file.flows)
    assert not any("in_graph" in s.arguments for s in file.of("kernel"))


def test_what_is_hidden_or_unsplit_says_so():
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH)
    line.ran(2, 9, "", kind=OperationKind.OPAQUE_GRAPH).call(3).ran(9, 12, ALLREDUCE)
    file = drawn(analysis_of(line.call(4).ran(12, 13, "", stream=-1)))
    assert [(s.track, s.name) for s in file.of("opaque_graph", "collective")] == [
        ("Stream 7", "graph replay (kernels hidden)"),
        ("Collectives", "allreduce (not split)"),
    ]
    assert not {"wait_ns", "transfer_ns", "bytes"} & set(file.of("collective")[0].arguments)
    assert "kernels" not in file.of("call")[0].arguments
    last = file.of("kernel")[-1]
    assert (last.track, last.name) == ("Stream not known", "kernel (name not known)")
    assert any("hides the kernels" in text for text in file.of("about")[0].arguments.values())


@pytest.mark.parametrize("first", [-(2**60), -5, 2**61])
def test_times_of_any_size_stay_exact(first):
    line = Timeline(phases=[Phase("damaged", 10**30, 1)]).call(first).ran(first + 3, first + 4)
    file = drawn(analysis_of(line.call(7, 8)))
    assert {s.span for s in file.of("call")} == {(first, first + 1), (7, 8)}
    assert file.of("kernel")[0].span == (first + 3, first + 4)


def test_any_name_is_text():
    hostile, long = "</script><img src=x onerror=alert(1)>", "é" * 20_000
    line = Timeline(host="\udcff\n")
    for start, name in enumerate((hostile, "a\x00\x1b[2J\udcfe", long)):
        line.call(start).ran(start + 1, start + 2, name)
    names = [s.arguments.get("full_name", s.name) for s in drawn(analysis_of(line)).of("kernel")]
    assert names == [hostile, r"a\x00\x1b[2J\udcfe", long]


def test_ranks_on_several_hosts_say_whose_clock_they_have():
    def groups(*hosts):
        ranks = [Served(rank, host=host).steps(2).build() for rank, host in enumerate(hosts)]
        return {s.group for s in drawn(analyse(Trace(ranks))).of("host_step")}

    assert groups("a", "a") == {"Rank 0", "Rank 1"}
    assert groups("a", "b") == {
        "Rank 0 (own clock of a: not aligned)",
        "Rank 1 (own clock of b: not aligned)",
    }


@pytest.mark.parametrize(
    ("name", "cause"),
    [("nsys/mamba_cuda_api_sum.csv", "totals and no times"), ("nsys/no-cuda.sqlite", "no step")],
)
def test_nothing_to_draw_is_an_error_that_spares_the_output_file(tmp_path, name, cause):
    (output := tmp_path / "earlier.pftrace").write_text("kept")
    result = run("report", real_trace(name), "-o", output)
    assert (result.returncode, output.read_text()) == (2, "kept")
    assert cause in result.stderr


def test_times_too_far_apart_for_the_format_are_an_error():
    with pytest.raises(GpuprobeError, match="centuries apart"):
        render_perfetto(analysis_of(Timeline().call(-(2**62) - 9).call(2**62)))


@pytest.mark.parametrize("name", [None, *REAL])
def test_the_trace_processor_reads_the_same(name):
    real_part("perfetto")
    analysis = analysed(real_trace(name)) if name else analysis_of(overlapping_calls())
    trace = b"".join(render_perfetto(analysis))
    rows = query(
        trace,
        """
        SELECT category AS what, count(*) AS count, sum(dur) AS ns, max(dur) AS most
            FROM slice GROUP BY category
        UNION ALL SELECT 'flows', count(*), 0, 0 FROM flow
        UNION ALL SELECT name, value, 0, 0 FROM stats WHERE value > 0 AND severity != 'info'""",
    )
    file = parse(trace)
    expected = {"flows": [len(file.flows), 0, 0]}
    for category in {s.category for s in file.slices}:
        times = [s.end - s.start for s in file.of(category)]
        expected[category] = [len(times), sum(times), max(times)]
    assert {row.what: [row.count, row.ns, row.most] for row in rows} == expected
