"""Steps with no markers, in made-up servers whose steps are known by construction."""

import random
from dataclasses import replace

import numpy as np
import pytest

from gpuprobe.analysis.caveats import list_caveats
from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.verify import verify
from gpuprobe.model.trace import CallKind, Calls, Trace
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.common import analysed, column, pick, rows_of
from tests.support.timelines import Timeline, analysis_of
from tests.support.unmarked_steps import SERVERS, US, Server, assert_finds_the_steps, first_calls

PATHS = ("full", "piecewise", "eager")
every_path = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(params=SERVERS)
def server(request):
    return Server(**SERVERS[request.param])


def healthy(path):
    return "failed" if path == "eager" else "proven"


@every_path
@pytest.mark.parametrize(("steps", "layers"), [(5, 78), (12, 12), (30, 1)])
def test_synthetic_tp8_gives_the_known_steps_and_split(tmp_path, path, steps, layers):
    schedule = build_schedule(Scenario(path=path, steps=steps, layers=layers))
    write_nsys(schedule, tmp_path / "trace", markers=False)
    rows = rows_of(analysed(tmp_path / "trace"))
    assert column(rows, "index") == [*range(steps)] * 8
    # Graphs of one layer hold less than half of a step's kernels.
    expected_path = "partial" if layers == 1 and path != "eager" else path
    graphs = {"full": 1, "piecewise": layers + 1, "eager": 0}[path]
    assert {(row["path"], row["graph_launches"]) for row in rows} == {(expected_path, graphs)}
    assert column(rows, "edge") == [True, *[False] * (steps - 1)] * 8
    for row in (row for row in rows if not row["edge"]):
        known = {name: at[row["index"], row["rank"]] for name, at in schedule.answers.items()}
        # A step is seen to begin only at its first call, about 9 µs after its marker.
        unseen = row["between_steps_ns"] - known["between_steps_ns"]
        assert 7 * US < unseen < 11 * US
        known["between_steps_ns"] += unseen
        known["dispatch_ns"] -= unseen
        assert pick(row, known) == known
        assert (row["kind"], row["comm_unsplit_ns"]) == ("unknown", 0)


@pytest.mark.parametrize("path", ["full", "piecewise"])
def test_synthetic_graph_level_trace(tmp_path, path):
    schedule = build_schedule(Scenario(path=path, steps=6, layers=64, ranks=2))
    write_nsys(schedule, tmp_path / "trace", graph_level=True, markers=False)
    rows = rows_of(analysed(tmp_path / "trace"))
    assert column(rows, "graph_launches") == [1 if path == "full" else 65] * 12
    assert set(column(rows, "allreduces")) == {None}


@every_path
def test_start_up_prefill_and_pauses_are_neither_steps_nor_charged_to_them(server, path):
    server.start_up(captures=path != "eager")
    for count in (20, 9, 14):
        server.pause().prefill().step(path, count, vary=True).prefill().step(path, 6, vary=True)
    rows = assert_finds_the_steps(server, healthy(path))
    assert set(column(rows, "path")) == {path}
    assert max(column(rows, "wall_ns")) < 1.5 * np.median(column(rows, "wall_ns"))


@every_path
@pytest.mark.parametrize("length", [4, 16])
def test_requests_of_one_length_are_not_the_steps(server, path, length):
    for _ in range(6):
        server.pause().prefill().step(path, length)
    assert_finds_the_steps(server, healthy(path))


@every_path
def test_work_of_another_sort_is_left_out(server, path):
    for count in (10, 11, 12):
        server.other_work(300).step(path, count)
    assert_finds_the_steps(server, healthy(path))


@every_path
def test_a_kernel_in_every_third_step_does_not_make_three_steps_one(server, path):
    for index in range(30):
        server.step(path, extra=[("logprobs", 2)] * (index % 3 == 0))
    assert_finds_the_steps(server)


@every_path
@pytest.mark.parametrize("drafts", [1, 4])
def test_drafts_are_part_of_the_step(server, path, drafts):
    assert_finds_the_steps(server.step(path, 12, drafts=drafts), healthy(path))


def test_steps_that_flip_between_full_and_piecewise(server):
    paths = random.Random(1).choices(["full", "piecewise"], k=50)
    for path in paths:
        server.step(path, vary=True)
    assert column(assert_finds_the_steps(server, "proven"), "path") == paths


@pytest.mark.parametrize("seed", range(24))
def test_mixtures(seed):
    choose = random.Random(seed)
    server = Server(
        layers=choose.choice([8, 12, 24, 64]),
        sees=choose.choice(["nodes", "graphs"]),
        ahead=choose.random() < 0.5,
        seed=seed,
    )
    paths, drafts = choose.sample(PATHS, choose.randint(1, 3)), choose.choice([0, 0, 3])
    if choose.random() < 0.4:
        server.start_up(captures=paths != ["eager"])
    for _ in range(choose.randint(1, 4)):
        choose.choice([server.pause, server.prefill, lambda: server.pause().prefill()])()
        server.step(choose.choice(paths), choose.randint(6, 15), vary=True, drafts=drafts)
    assert_finds_the_steps(server)


@every_path
def test_calls_with_no_gpu_rows(path):
    rows = assert_finds_the_steps(Server(sees="calls").step(path, 20, vary=True), healthy(path))
    assert set(column(rows, "evidence")) == {"launched"}


@every_path
def test_gpu_rows_with_no_calls_give_times_and_no_proof(path):
    analysis = Server(sees="gpu").step(path, 20, vary=True).analysis()
    rows = rows_of(analysis)
    assert len(rows) == 20
    assert all(row["compute_ns"] and row["path"] == "unknown" for row in rows)
    assert verify(analysis).verdict == "unknown"


@every_path
def test_no_step_spans_a_gap_between_captures(path):
    server = Server().step(path, 10).stop_watching(3, 5, lambda same: same.step(path, 10))
    analysis = server.analysis()
    starts = [start for _, start in server.steps()]
    assert first_calls(analysis.ranks[0]) == starts[:9] + starts[11:]
    assert column(rows_of(analysis), "edge")[9] is True


@every_path
def test_ranks_agree_though_their_loose_kernels_and_names_differ(path):
    one, other = (Server(tensor_parallel=True) for _ in range(2))
    other.names = {"unused": 0}
    one.step(path, 12, extra=[("logprobs", 2)])
    other.step(path, 12)
    analysis = analyse(Trace([one.build(pid=1), other.build(pid=2)]))
    rows = rows_of(analysis)
    assert column(rows, "allreduces") == [48] * 24
    assert set(column(rows, "comm_unsplit_ns")) == {0}


def test_a_rank_is_cut_where_the_first_is_though_its_longest_gap_lies_elsewhere():
    def rank(pid, stall):
        timeline = Timeline(pid=pid)
        for step in range(10):
            names = ["prepare", "a", "ncclDevKernel_AllReduce", "b", "ncclDevKernel_AllGather", "c"]
            for index, name in enumerate(names):
                at = 1000 * step + 10 * index + stall * (index > 2)
                timeline.call(at).ran(at + 1, at + 5, name)
        return timeline

    analysis = analysis_of(rank(1, 0), rank(2, 800))
    assert [first_calls(rank) for rank in analysis.ranks] == [[*range(0, 10_000, 1000)]] * 2


@pytest.mark.parametrize(("graphs", "kernels"), [(25, 1), (25, 0), (0, 40), (1, 3)])
def test_steps_that_only_a_gap_sets_apart(graphs, kernels):
    timeline = Timeline()
    for step in range(8):
        for piece in range(max(graphs, 1)):
            at = 10_000 * step + 10 * piece
            (timeline.graph(at, 5) if graphs else timeline).kernels(at + 7, kernels)
    assert column(rows_of(analysis_of(timeline)), "graph_launches") == [graphs] * 8


def test_evenly_spaced_calls_are_told_apart_by_their_names_alone():
    timeline = Timeline()
    prefill = ["prepare", *["norm", "gemm", "attention", "gemm"] * 12, "head", "sample"]
    for index, name in enumerate((prefill + ["prepare", None, "head", "sample"] * 20) * 4):
        at = 100 * index
        timeline.call(at).ran(at + 1, at + 9, name) if name else timeline.graph(at, 48)
    launches = column(rows_of(analysis_of(timeline)), "graph_launches")
    assert launches in ([1] * 79, [1] * 80)


@pytest.mark.parametrize("names", [1, 2, 3, 10, 200])
@pytest.mark.parametrize("length", [100, 1000])
@pytest.mark.parametrize("graph_share", [0, 0.05])
def test_random_launches_have_no_steps(names, length, graph_share):
    for seed in range(2):
        choose, timeline, at = random.Random(seed), Timeline().label(0, 9, "my_range"), 0
        for _ in range(length):
            at += 10 + int(choose.expovariate(1 / 50))
            if choose.random() < graph_share:
                timeline.graph(at, 3)
            else:
                timeline.call(at).ran(at + 1, at + 5, f"k{choose.randrange(names)}")
        analysis = analysis_of(timeline)
        assert analysis.step_source is None
        assert '--step, such as "my_range"' in " ".join(list_caveats(analysis))
        assert "The totals are" in verify(analysis).message


@pytest.mark.parametrize("path", ["piecewise", "eager"])
@pytest.mark.parametrize("count", [1, 2])
def test_the_layers_of_a_step_or_two_are_not_steps(server, path, count):
    assert server.step(path, count).analysis().step_source is None


def test_start_up_alone_has_no_steps(server):
    assert server.start_up().analysis().step_source is None


def test_counters_give_no_steps():
    start, kind = np.arange(60) // 2 * 1000, np.tile([CallKind.KERNEL, CallKind.GRAPH], 30)
    for count in (1, 40):
        calls = Calls.of(60, start=start, end=start, kind=kind, count=count)
        assert analyse(Trace([replace(Timeline().build(), calls=calls)])).step_source is None


def test_rows_in_any_order_and_narrow_read_only_columns():
    server = Server().prefill().step("piecewise", 8, vary=True)
    process = server.build()

    def repacked(table):
        table = table.take(np.random.default_rng(0).permutation(len(table)))
        narrow = {"kind": np.int8, "count": np.int8, "name": np.int16, "correlation": np.int32}
        columns = {name: at.astype(narrow.get(name, np.int64)) for name, at in vars(table).items()}
        for values in columns.values():
            values.flags.writeable = False
        return type(table)(**columns)

    mixed = replace(process, calls=repacked(process.calls), operations=repacked(process.operations))
    assert rows_of(analyse(Trace([mixed]))) == rows_of(server.analysis())


@pytest.mark.parametrize(("timing", "steps"), [("full", 30), ("sampled", 0)])
def test_a_recording_of_a_program_that_marks_no_steps(record, timing, steps):
    program = """
        graph = gpu.graph_of(50)
        for _ in range(30):
            gpu.advance(500_000)
            gpu.kernel("prepare")
            gpu.replay(graph)
            gpu.kernel("sample")
        gpu.driver.standin_wait_for_gpu()
        """
    rows = rows_of(analysed(record(program, "--timing", timing)))
    assert [(row["path"], row["kernel_launches"]) for row in rows] == [("full", 2)] * steps
