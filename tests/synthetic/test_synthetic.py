"""Generated TP=8 traces, whose answers are known by construction."""

import json
import re
import shlex
import sqlite3

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.render.text.report import SCREEN_LINES, render_report
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.common import (
    analysed,
    assert_known_answers,
    column,
    rows_of,
    run,
    steps_of,
    unwrapped,
)
from tests.support.models.plans import analysis_of


@pytest.mark.parametrize("path", ["full", "piecewise", "eager"])
def test_known_answers(tmp_path, path):
    schedule = build_schedule(Scenario(path=path, steps=5, seed=3))
    write_nsys(schedule, tmp_path / "trace")
    analysis = analysed(tmp_path / "trace")
    rows = rows_of(analysis)
    assert column(rows, "edge") == [True, False, False, False, False] * 8
    assert_known_answers([row for row in rows if not row["edge"]], schedule)

    report = build_report(analysis)
    assert report.verdict.verdict == ("failed" if path == "eager" else "proven")
    decode = report.kinds["decode"]
    assert (decode.steps, decode.timed_steps, decode.edge_steps_left_out) == (5, 4, 1)
    assert decode.wall_ns.p99 is None
    assert decode.allreduce.per_step.median == 157
    assert decode.allreduce.transfer_ns_each.median == pytest.approx(48_000, rel=0.01)
    assert decode.allreduce.last_rank == 5
    assert sum(part.share for part in decode.headlines.values()) == pytest.approx(1)


@pytest.mark.parametrize("path", ["full", "piecewise", "eager"])
@pytest.mark.parametrize(("ranks", "bits"), [(1, 16), (4, 8), (16, 4)])
def test_known_answers_by_operator(tmp_path, path, ranks, bits):
    scenario = Scenario(path=path, ranks=ranks, steps=4, layers=8, weight_bits=bits)
    schedule = build_schedule(scenario)
    decode = build_report(analysis_of(tmp_path, scenario)).kinds["decode"]
    assert (decode.model.layers, decode.model.peak_bytes_per_s) == (8, scenario.peak_bytes_per_s)
    found = {cost.name: cost for cost in decode.model.operators}
    times = {name: ns[1:, decode.compute.rank].mean() for name, ns in schedule.operator_ns.items()}
    assert {name: cost.ns_per_step for name, cost in found.items()} == pytest.approx(times)
    for name in scenario.shares_of_peak.keys() - {"attention"}:  # No label gives the context.
        assert found[name].bytes_per_step == pytest.approx(schedule.operator_bytes[name], rel=0.01)
        assert found[name].share_of_peak == pytest.approx(scenario.shares_of_peak[name], rel=0.05)


def test_p99_needs_a_hundred_steps(tmp_path):
    write_nsys(build_schedule(Scenario(steps=101, layers=3, ranks=2)), tmp_path / "trace")
    wall = build_report(analysed(tmp_path / "trace")).kinds["decode"].wall_ns
    assert wall.p10 < wall.median < wall.p90 < wall.p99


@pytest.mark.parametrize("path", ["full", "piecewise"])
def test_a_graph_level_trace_proves_replay_and_shows_no_zero_for_what_it_hides(tmp_path, path):
    write_nsys(build_schedule(Scenario(path=path, steps=3)), tmp_path / "trace", graph_level=True)
    analysis = analysed(tmp_path / "trace")
    for row in rows_of(analysis):
        assert (row["path"], row["evidence"]) == (path, "executed")
        assert row["collectives"] is row["allreduces"] is row["allreduce_ns"] is None
        assert row["graph_opaque_ns"] > 0.5 * row["wall_ns"]
    report = build_report(analysis)
    assert report.totals.collectives is None
    text = render_report(report)
    assert re.search(r"Communication +\? +hidden inside graphs", text)
    assert "Allreduce: not known" in text
    assert "--cuda-graph-trace=node" in text


def test_rows_in_another_order_and_failed_launches_change_nothing(tmp_path):
    path = tmp_path / "trace"
    write_nsys(build_schedule(Scenario(steps=3, layers=3)), path)
    before = steps_of(path)
    with sqlite3.connect(path) as db:
        db.execute(
            "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME SELECT start, end, eventClass, globalTid, "
            "correlationId + 100000, nameId, 1 FROM CUPTI_ACTIVITY_KIND_RUNTIME"
        )
        for table in ("CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_KERNEL", "NVTX_EVENTS"):
            db.execute(f"CREATE TABLE mixed AS SELECT * FROM {table} ORDER BY start * 7919 % 1009")
            db.execute(f"DROP TABLE {table}")
            db.execute(f"ALTER TABLE mixed RENAME TO {table}")
    assert steps_of(path) == before


def test_demo_says_that_its_data_is_synthetic_wherever_it_shows(tmp_path):
    result = run("demo", "--synthetic", "-o", tmp_path)
    assert result.returncode == 0
    _, graph, eager = re.split(r"\n?=== .* ===\n", result.stdout.partition("\nNext:")[0])
    assert "PROVEN" in graph and "FAILED" in eager
    for text in (graph, eager):
        assert text.startswith("SYNTHETIC DATA")
        assert "157 per decode step" in unwrapped(text)
        # The operators and a plan are shown even on a full screen.
        rest = re.sub(r"(?ms)^(Kernel time, |100 tokens/s |Plan: ).*?\n\n", "", text)
        assert len(rest.splitlines()) <= SCREEN_LINES
        assert re.search(r"78 layers .* of peak", text)
        assert "The floor, at peak bandwidth, is 2.76 ms" in unwrapped(text)
        order = ("Evidence:", "Findings", "Kind ", "Decode step of", "Allreduce:", "What could not")
        assert sorted(order, key=text.index) == list(order)
    assert "Plan: By estimate, 6 changes would take a request from 43 to" in graph
    command = shlex.split(re.search("The first report: gpuprobe (.*)", result.stdout)[1])
    assert run(*command).stdout == graph

    trace = tmp_path / "synthetic-tp8-graph.sqlite"
    for command in ("verify", "steps"):
        assert run(command, trace).stdout.startswith("SYNTHETIC DATA")
        assert json.loads(run(command, trace, "--format", "json").stdout)["synthetic"] is True
    header, first = run("steps", trace, "--format", "csv").stdout.splitlines()[:2]
    assert dict(zip(header.split(","), first.split(","), strict=True))["synthetic"] == "true"
    assert run("demo", "--synthetic", "-o", tmp_path).returncode == 2
