"""Markers, paths and ranks."""

import re

import pytest

from gpuprobe.analysis.caveats import list_caveats
from gpuprobe.model.trace import CallKind, OperationKind
from tests.support.common import column
from tests.support.served_steps import Served
from tests.support.timelines import DECODE, Timeline, analysis_of, steps


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("execute_context_2(40)_generation_0(0)", ("prefill", 2, 40)),
        ("execute_context_1(888_788544)_generation_3(3)", ("mixed", 4, 891)),
        ("execute_32_context_0(sq0sk0)_generation_8(sq32sk99)", ("decode", 8, 32)),
        # Requests that arrive from a prefill instance, and prompts that only look like them.
        ("execute_context_2(2)_generation_3(3)", ("decode", 5, 5)),
        ("execute_context_1(1)_generation_3(12)", ("decode", 4, 13)),
        ("execute_context_2(8)_generation_3(12)", ("decode", 5, 20)),
        ("execute_4_context_1(sq1sk90sqsq1)_generation_3(sq3sk99)", ("decode", 4, 4)),
        ("execute_4_context_1(sq1sk1sqsq1)_generation_3(sq3sk99)", ("mixed", 4, 4)),
        ("execute_4_context_1(sq1sk2sqsq1)_generation_3(sq3sk99)", ("decode", 4, 4)),
        ("execute_context_2(3)_generation_3(3)", ("mixed", 5, 6)),
        ("execute_context_1(1)_generation_0(0)", ("prefill", 1, 1)),
        ("execute_new_0_cached_0", ("empty", 0, None)),
        ("step[DECODE bs=5]", ("decode", 5, None)),
        ("step[EXTEND bs=2 toks=70]", ("prefill", 2, 70)),
        ("step[MIXED bs=3]", ("mixed", 3, None)),
        ("step[TARGET_VERIFY bs=4]", ("decode", 4, None)),
        ("step[VERIFY bs=4 g_sq=16 g_sqsq=64 forward_id=7]", ("decode", 4, None)),
        ("step[SPLIT_PREFILL bs=2]", ("prefill", 2, None)),
        ("step[DLLM_EXTEND bs=2]", ("unknown", 2, None)),
        ("step[IDLE bs=0]", ("dummy", 0, None)),
        ("ProfilerStep#12", ("unknown", None, None)),
    ],
)
def test_labels(name, expected):
    (row,) = steps(Timeline().label(0, 9, name).call(1))
    assert (row["kind"], row["requests"], row["tokens"]) == expected


@pytest.mark.parametrize(("name", "launches"), [(DECODE, [3, 0]), ("ProfilerStep#1", [1, 0])])
def test_only_an_engines_label_owns_the_calls_after_it_closes(name, launches):
    timeline = Timeline().call(0).label(10, 20, name).call(15).call(20).call(25).label(30, 40, name)
    assert column(steps(timeline), "kernel_launches") == launches


def test_sources_are_preferred_in_order():
    timeline = Timeline().label(0, 99, "ProfilerStep#1").label(2, 9, "mine").call(3)
    assert analysis_of(timeline).step_source == "profiler_step"
    assert analysis_of(timeline.label(1, 9, "step[DECODE bs=1]")).step_source == "sglang"
    assert analysis_of(timeline.label(1, 9, DECODE)).step_source == "vllm"
    assert analysis_of(timeline, pattern=re.compile("mi")).step_source == "step_option"


def test_the_hooks_come_before_labels_and_after_the_step_option():
    run = Served().steps(1, kind="mixed")
    run.label(run.now - 9, name=DECODE)
    assert column(steps(run), "kind") == ["mixed"]
    assert column(steps(run, pattern=re.compile("execute")), "kind") == ["decode"]


def test_a_range_inside_a_step_is_part_of_it():
    timeline = Timeline().label(0, 50, "work").label(10, 20, "work part").call(5).call(15).call(30)
    assert column(steps(timeline, pattern=re.compile("work")), "kernel_launches") == [3]


def test_a_step_that_the_input_ends_in_is_left_out_with_its_launches():
    timeline = Timeline().label(0).graph(1, 5).label(50, closed=False).kernels(51, 3)
    assert [(row["path"], row["kernel_launches"]) for row in steps(timeline)] == [("full", 0)]
    assert "still running" in " ".join(list_caveats(analysis_of(timeline)))


@pytest.mark.parametrize(
    ("graphs", "kernels", "path"),
    [
        ([5], 5, "full"),
        ([5], 6, "partial"),
        ([10, 2], 8, "full"),
        ([3, 3], 6, "piecewise"),
        ([3, 3], 7, "partial"),
        ([9, 0], 1, "graph"),
        ([], 1, "eager"),
        ([], 0, "empty"),
    ],
)
def test_path_by_kernel_count(graphs, kernels, path):
    timeline = Timeline().label(0).call(1, kind=CallKind.MEMORY).kernels(100, kernels)
    for index, size in enumerate(graphs):
        timeline.graph(10 + 20 * index, size)
    assert column(steps(timeline), "path") == [path]


@pytest.mark.parametrize(("graph_time", "path"), [(20, "full"), (19, "partial")])
def test_path_by_time_where_kernels_are_hidden(graph_time, path):
    timeline = Timeline().label(0).kernels(100, 20).call(1, kind=CallKind.GRAPH)
    timeline.ran(10, 10 + graph_time, kind=OperationKind.OPAQUE_GRAPH)
    assert column(steps(timeline), "path") == [path]


def test_copies_are_not_launches_and_do_not_weigh_in_the_path():
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH)
    line.ran(10, 20, kind=OperationKind.OPAQUE_GRAPH)
    line.call(2, kind=CallKind.MEMORY).ran(20, 90, kind=OperationKind.MEMORY)
    (row,) = steps(line.call(3, kind=CallKind.MEMORY))
    assert (row["path"], row["evidence"]) == ("full", "executed")
    assert (row["graph_launches"], row["kernel_launches"]) == (1, 0)


def test_what_only_the_engine_says_is_declared():
    (row,) = steps(Served(watched=False).steps(1, "empty", declared_path="full"))
    assert (row["path"], row["declared_path"], row["evidence"]) == ("unknown", "full", "declared")


def test_a_replay_in_which_the_gpu_records_stop_has_no_known_size():
    timeline = Timeline().label(0).kernels(1, 8).graph(20, 2).kernels(40, 8, recorded=False)
    assert column(steps(timeline), "path") == ["graph"]


def test_kernels_with_no_calls_mean_that_launches_were_not_watched():
    (row,) = steps(Timeline(watched=False).label(0).ran(1, 5))
    assert (row["path"], row["evidence"], row["kernel_launches"]) == ("unknown", None, None)


def test_ranks_are_numbered_by_host_and_pid_around_those_that_are_given():
    places = [{"host": "b", "pid": 1}, {"host": "a", "pid": 9}, {"host": "c", "rank": 1}]
    ranks = analysis_of(*(Timeline(**place).call(0) for place in places), Timeline(pid=5)).ranks
    assert [(rank.number, rank.process.host) for rank in ranks] == [(0, "a"), (1, "c"), (2, "b")]


def test_within_a_host_ranks_are_numbered_by_pid_and_then_device():
    lines = (Timeline(pid=pid, device=device).call(0) for pid, device in [(2, 0), (1, 2), (1, 1)])
    ranks = analysis_of(*lines).ranks
    assert [(rank.process.pid, rank.process.device) for rank in ranks] == [(1, 1), (1, 2), (2, 0)]


def test_a_worker_whose_cuda_tracing_failed_is_still_a_rank():
    rows = steps(Timeline(pid=1).label(0).graph(1, 5), Timeline(pid=2, watched=False).label(0))
    assert column(rows, "path") == ["full", "unknown"]


def test_a_front_end_that_uses_a_gpu_is_not_a_rank():
    analysis = analysis_of(Timeline(pid=4).call(0), Timeline(pid=5, rank=0, group=0).call(0))
    assert [rank.process.pid for rank in analysis.ranks] == [5]
    assert "not the engine's workers are left out: 4" in " ".join(list_caveats(analysis))


def test_each_capture_may_stop_in_the_middle_of_a_replay():
    line = Timeline(resumed_at=[1000])
    line.label(0).graph(1, 20).kernels(30, 5)
    line.label(100).graph(101, 2).kernels(130, 5, recorded=False)
    line.label(1000).graph(1001, 20).kernels(1030, 5)
    assert column(steps(line), "path") == ["full", "graph", "full"]
