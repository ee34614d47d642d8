"""The series behind the HTML report."""

import numpy as np
import pytest

from gpuprobe.analysis.charts.buckets import Buckets, choose_edges
from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.model.engine import Phase
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.model.trace import Graph, Trace
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.common import analysed, real_trace
from tests.support.html_pages import charts_for
from tests.support.long_runs import LongRun, trace_of
from tests.support.served_steps import Served, vllm

SCHEDULE = build_schedule(Scenario(steps=6, layers=4))


def charts_of(*ranks, **trace):
    return charts_for(analyse(Trace([rank.build() for rank in ranks], **trace)))


def synthetic(folder, **options):
    write_nsys(SCHEDULE, folder / "trace.sqlite", **options)
    return charts_for(analysed(folder / "trace.sqlite"))


def test_buckets_agree_with_a_plain_loop():
    random = np.random.default_rng(1)
    positions = np.flatnonzero(random.random(1000) < 0.1)
    values = random.integers(0, 120, len(positions)).astype(np.int8)
    edges = choose_edges(0, 1000, 150, [np.array([333, 334])])
    buckets = Buckets(positions, edges)
    assert {0, 333, 334, 1000} <= set(edges.tolist()) and len(edges) <= 151
    assert 0 in buckets.count
    found = (buckets.least(values), buckets.most(values), buckets.mean(values))
    for number, row in enumerate(
        zip(*found, buckets.label_of_most(values, positions), strict=True)
    ):
        inside = (positions >= edges[number]) & (positions < edges[number + 1])
        own, expected = values[inside], (-1, -1, -1, -1)
        if len(own):
            expected = (own.min(), own.max(), np.ceil(own.mean()), positions[inside][own.argmax()])
        assert row == expected


def test_the_known_answers_of_a_synthetic_trace(tmp_path):
    charts, answers = synthetic(tmp_path), SCHEDULE.answers
    for stack, side, waits in zip(charts.stacks, charts.ranks, charts.waiting.ranks, strict=True):
        wait, compute = (answers[name][1:, stack.rank] for name in ("comm_wait_ns", "compute_ns"))
        assert stack.mean_ns["compute"][1:] == pytest.approx(compute, rel=1e-4)
        assert stack.mean_ns["waiting"][1:] == pytest.approx(wait, rel=1e-4)
        assert sum(stack.mean_ns.values()) == pytest.approx(stack.slowest_ns, rel=1e-4)
        assert side.parts["waiting"].ns == np.median(wait)
        assert waits.wait_ns_per_step == pytest.approx(wait.mean())
        assert waits.wait_ns_by_position.sum() == pytest.approx(wait.mean(), abs=9)
        assert waits.came_last == pytest.approx(
            answers["allreduces_last"][1:, stack.rank].mean() / 9
        )


def test_time_inside_hidden_graphs_is_not_zero(tmp_path):
    charts = synthetic(tmp_path, graph_level=True)
    parts = charts.ranks[0].parts
    assert parts["waiting"].ns is parts["transfer"].ns is None
    assert parts["compute"].lower_bound and not parts["host"].lower_bound
    assert charts.stacks[0].lower_bound["waiting"].all()
    assert charts.waiting is charts.allreduce_sizes is None


def test_waiting_is_not_known_with_one_rank_of_eight():
    charts = charts_for(analysed(real_trace("kineto/vllm-eager-tp8-rank0-b200.json.gz")))
    assert charts.waiting.ranks == [] and charts.ranks[0].parts["waiting"].ns is None


def test_allreduces_are_grouped_by_size():
    run = LongRun.steady(40, timed_share=1)
    run.tokens[:] = np.tile([1, 16], 20)
    processes = [run.process(rank) for rank in range(2)]
    sizes = charts_for(analyse(trace_of(processes))).allreduce_sizes.sizes
    assert [(size.most_bytes, size.count) for size in sizes] == [(8192, 20), (131072, 20)]
    large = np.array([(p.operations.end - p.operations.start)[3::4] for p in processes])
    assert sizes[1].median_ns == np.median(large, axis=1).mean()
    assert sizes[1].transfer_ns == np.median(large.min(axis=0))


def test_lanes_keep_kinds_and_the_draft_model_apart():
    rank = Served().steps(2, "eager", kind="prefill").steps(5, draft="eager")
    timeline = charts_of(rank.steps(1, "eager", reason="too large"), engine=vllm()).timeline
    assert [(x.kind, x.path, x.steps, x.first_index, x.reason) for x in timeline.lanes] == [
        ("decode", "full", 5, 2, None),
        ("decode", "eager", 1, 7, "too large"),
        ("draft", "eager", 5, 2, None),
        ("prefill", "eager", 2, 0, None),
    ]
    assert timeline.largest_captured == 32
    # The last step has no period, and no GPU records.
    assert timeline.lines[0].main.slowest_ns.tolist() == [-1] * 2 + [10**7] * 5 + [-1]


def test_only_what_was_chosen_is_drawn():
    run = LongRun.steady(300, timed_share=1)
    analysis = analyse(trace_of([run.process(rank) for rank in range(3)]))
    choice = Choice(ranks=(1,), kinds=("decode",), indexes=Indexes(100, 199))
    charts, decodes = charts_for(choose(analysis, choice)), int((~run.eager[100:200]).sum())
    assert [(lane.ranks, lane.steps) for lane in charts.timeline.lanes] == [([1], decodes)]
    assert charts.timeline.edges[[0, -1]].tolist() == [100, 200]
    assert [(stack.rank, stack.edges[-1]) for stack in charts.stacks] == [(1, decodes)]
    assert [rank.rank for rank in charts.waiting.ranks] == [1]
    assert sum(size.count for size in charts.allreduce_sizes.sizes) == decodes
    assert sum(size.steps for size in charts.graphs.sizes) == decodes


def test_padding_and_replays_by_captured_size():
    pieces = [Graph(i, 9, 9, 0, 0, 0, 1000, 5 * (i > 0), tokens=8) for i in range(3000)]
    rank = Served(graphs=[*pieces, Graph(3000, 7, 7, 0, 0, 0, None, 2)])
    rank.steps(3, requests=5, padded_tokens=8).steps(1, requests=8).steps(9, "eager", requests=40)
    graphs = charts_of(rank, engine=vllm(captured_sizes=[4, 8])).graphs
    assert [(s.tokens, s.steps, s.padding) for s in graphs.sizes] == [(4, 0, None), (8, 4, 9 / 32)]
    assert [(g.tokens, g.graphs, g.never_replayed, g.capture_ns) for g in graphs.groups] == [
        (8, 3000, 1, 3_000_000),
        (None, 1, 0, None),
    ]


def test_no_size_is_called_unused_while_a_replayed_step_has_none():
    rank = Served().steps(3, padded_tokens=-1).steps(1, requests=8)
    graphs = charts_of(rank, engine=vllm()).graphs
    assert [size.tokens for size in graphs.sizes] == [8] and graphs.steps_without_size == 3


def test_start_up_is_counted_from_each_host_s_own_clock():
    first = Served(0, host="a", phases=[Phase("load", 100, 10), Phase("capture", 120, 5)])
    second = Served(1, host="b", phases=[Phase("load", 9000, 30), Phase("capture", 9040)])
    load, capture = charts_of(first.steps(1), second.steps(1)).startup.phases
    assert (load.median_ns, load.longest_rank) == (20, 1)
    assert [(span.start_ns, span.duration_ns) for span in capture.spans] == [(20, 5), (40, None)]
    assert capture.unfinished_ranks == [1]
