"""The single steps that the page holds, and its time of day."""

import time
from collections import Counter

import numpy as np
import pytest

from gpuprobe.analysis.charts import close_ups
from gpuprobe.analysis.charts.clock import Clock
from gpuprobe.analysis.charts.close_ups.notable import first_step_of
from gpuprobe.analysis.charts.close_ups.work import PARTS
from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.loading import Input
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.model.trace import Pause, Trace
from gpuprobe.readers.recording.sealed import sampling
from tests.support.common import analysed, only_in_a_full_run, real_trace
from tests.support.html_pages import charts_for
from tests.support.served_steps import Served, findings_of, in_lockstep, windowed

US = 1000


def analysis_of(*ranks):
    return analyse(Trace([rank.build() for rank in ranks]))


def roles(found):
    return [(step.role, step.index) for step in found.notable if step.role != "linked"]


def step_of(found, index):
    return next(step for step in found.steps if step[0].row["index"] == index)


def drawn(own):
    times = Counter()
    for part, ns in zip(own.work.bars["part"], own.work.bars["ns"], strict=True):
        times[PARTS[part]] += ns
    return times


def test_it_keeps_the_median_the_slowest_and_the_first_of_each_change_of_path():
    run = Served().steps(20, period=9_000).steps(1, period=10_000).steps(10, "eager", period=11_000)
    run.steps(7, period=12_000).steps(1, "piecewise", period=50_000).steps(2, period=12_000)
    found = charts_for(analysis_of(run)).close_ups
    assert sorted(roles(found)) == [
        *(("change", index) for index in (21, 31, 38, 39)),
        ("median", 20),
        ("slowest", 38),
    ]
    assert step_of(found, 38)[0].row["path"] == "piecewise" and not step_of(found, 38)[0].work


def test_a_path_that_flaps_does_not_crowd_out_a_new_one():
    run = Served()
    for _ in range(200):
        run.steps(1).steps(1, "eager")
    found = charts_for(analysis_of(run.steps(1, "piecewise").steps(1))).close_ups
    assert ("change", 400) in roles(found) and len(found.steps) < 25


def test_a_step_is_found_on_a_rank_that_counts_from_another_step():
    early, late = in_lockstep({}, {"compute": [1000] * 5 + [3000] + [1000] * 4}, steps=10)
    late.ranges = late.ranges[2:]
    step = step_of(charts_for(analysis_of(early, late)).close_ups, 5)
    assert [(own.row["rank"], own.row["index"]) for own in step] == [(0, 5), (1, 3)]
    assert [own.parts["waiting"].ns for own in step] == pytest.approx([2000 * US, 0], abs=4)
    assert not any(own.has_own_clock for own in step)
    ends = [(np.cumsum(own.work.bars["start"]) + own.work.bars["ns"]).max() for own in step]
    assert ends[0] == ends[1] == step[0].row["wall_ns"], "a collective ends together"


def test_graphs_whose_size_is_seen_only_in_some_steps_are_no_change_of_path():
    found = charts_for(analysed(real_trace("nsys/mamba-graph-level.sqlite"))).close_ups
    assert [role for role, _ in roles(found)] == ["median", "slowest"]


def test_of_too_many_ranks_it_keeps_the_one_that_held_the_others_up(monkeypatch):
    monkeypatch.setattr(close_ups, "_MOST_RANKS", 2)
    ranks = in_lockstep({}, {}, {}, {"host": [10] * 5 + [3010, 10, 10]})
    found = charts_for(analysis_of(*ranks)).close_ups
    assert [own.row["rank"] for own in step_of(found, 5)] == [0, 3]
    assert len(found.steps) == 8, "the ranks that are left out make no steps of their own"


def test_each_replica_s_step_is_held_though_another_has_its_index():
    lines = [*in_lockstep({}), *in_lockstep({"compute": 3000})]
    for number, line in enumerate(lines):
        line.process |= {"pid": number, "rank": number, "group": number}
    found = charts_for(analysis_of(*lines)).close_ups
    held = {(own.row["rank"], own.row["index"]) for step in found.steps for own in step}
    assert held == {(rank, index) for rank in range(2) for index in range(8)}


def test_a_finding_s_step_is_on_the_rank_where_it_began():
    late = Served(0, group=0).steps(60).steps(20, "eager")
    early = Served(1, group=1).steps(30).steps(50, "eager")
    assert first_step_of(findings_of(late, early)["eager-decode"].evidence) == (1, 30)


def test_a_pause_between_steps_shows_in_the_step_that_its_finding_names():
    process = windowed(9000).build()
    ends = process.hook_steps.end
    ends -= 1000 * US
    process.pauses = [Pause("garbage-collection", int(ends[n]) + 5, 900 * US) for n in (34, 39)]
    found = charts_for(analyse(Trace([process]))).close_ups
    shown = {own.row["index"]: p.when for (own,) in found.steps for p in own.pauses}
    assert shown == {34: "after", 35: "before", 39: "after"}


def test_a_sum_of_dropped_steps_has_no_slowest_step(request):
    only_in_a_full_run("a long recording")
    choice = Choice(indexes=Indexes(12_345, 12_345))
    analysis = Input([request.getfixturevalue("capped")], None, choice).summary
    measures = charts_for(analysis).timeline.lines[0].main
    assert measures.mean_ns.max() > 0
    assert set(measures.slowest_index) == set(measures.slowest_ns) == {-1}


def test_a_chosen_step_is_held_whole():
    analysis = choose(analysis_of(*in_lockstep({}, {})), Choice(indexes=Indexes(3, 3)))
    found = charts_for(analysis).close_ups
    assert roles(found) == [("only", 3)], "it is no median"
    (step,) = found.steps
    assert [(own.row["index"], own.work.collectives[0].count) for own in step] == [(3, 4)] * 2


@pytest.mark.parametrize("most", [10**6, 400])
def test_beyond_its_room_short_kernels_are_joined_and_no_time_is_lost(monkeypatch, most):
    monkeypatch.setattr(close_ups, "_MOST_BARS", most)
    ranks = in_lockstep({}, {"compute": 5000}, {"host": [10, 10, 9000]}, allreduces=300, steps=4)
    found = charts_for(analysis_of(*ranks)).close_ups
    bars = [own.work.bars for step in found.steps for own in step]
    assert sum(len(own["ns"]) for own in bars) <= most + 60 * len(bars)
    assert any((own["count"] > 1).any() for own in bars) == (most == 400)
    for own in step_of(found, 2):
        for part in "compute", "transfer", "waiting":
            assert drawn(own)[part] == own.parts[part].ns
        assert own.work.collectives[0].count == own.work.compute[0].count == 300
    waits = step_of(found, 2)[0].work.bars
    assert waits["count"][waits["ns"].argmax()] == 1, "the long wait keeps its own bar"


def test_hidden_kernels_are_neither_compute_nor_the_absence_of_collectives():
    found = charts_for(analysed(real_trace("nsys/mamba-graph-level.sqlite"))).close_ups
    (own,) = found.steps[0]
    assert own.work.collectives is None and own.parts["waiting"].ns is None
    assert drawn(own)["not_visible"] > 0.9 * own.row["wall_ns"]
    assert found.names[own.work.compute[0].name] == "graph with hidden kernels"


@pytest.mark.slow
def test_a_long_recording_s_slowest_step_is_read_though_its_window_is_not_sampled(
    record, monkeypatch
):
    program = """
        graph = gpu.graph_of(5)
        for index in range(3000):
            with step("decode"):
                gpu.advance(10**7 * (index == 1234))
                gpu.replay(graph)
        gpu.driver.standin_wait_for_gpu()
        """
    folder = record(program, "--timing", "full")
    monkeypatch.setattr(sampling, "MOST_SINGLE_STEPS", 100)
    monkeypatch.setattr(sampling, "sample_windows", lambda _: [])
    analysis = Input([folder], None, Choice()).summary
    assert (analysis.ranks[0].steps["wall_ns"] < 0).all()
    found = charts_for(analysis).close_ups
    assert ("slowest", 1234) in roles(found)
    (own,) = step_of(found, 1234)
    assert own.parts["launches"].ns > 10**7 and own.work.compute[0].count == 5


def test_the_time_of_day_is_local_and_follows_a_change_of_the_clocks(monkeypatch):
    process = Served().steps(3, period=3_600 * 10**6).build()
    assert Clock.of(analyse(Trace([process])).ranks) is None, "it has no wall clock"
    # 2026-10-25 00:30 UTC, half an hour before Central Europe sets its clocks back.
    process.wall_clock = [(0, 1_792_888_200 * 10**9 - int(process.hook_steps.start[0]))]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        charts = charts_for(analyse(Trace([process])))
    time.tzset()
    seconds = charts.timeline.lines[0].time + charts.clock.origin_s
    assert [time.strftime("%H:%M", time.gmtime(s)) for s in seconds] == ["02:30", "02:30", "03:30"]
    assert charts.clock.zone == "UTC+02:00, then +01:00"
