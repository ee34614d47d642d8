"""The shipped library, fed by the stand-in with runs whose answers are known."""

import json
import sys

import pytest

from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.common import (
    as_json,
    assert_known_answers,
    column,
    pick,
    real_trace,
    run,
    steps_of,
    unwrapped,
)

IN_GRAPH = 2 + 78 * 12 + 1  # the embedding and its allreduce, the layers, and the last norm


def play(**scenario):
    return [sys.executable, "-m", "tests.support.programs.play_schedule", json.dumps(scenario)]


@pytest.mark.parametrize(
    ("marking", "version"), [("ranges", "130001"), ("hooks", "26"), ("hooks", "130501")]
)
def test_a_real_trace_gives_the_same_steps_through_the_recorder(record, marking, version):
    trace = real_trace("kineto/vllm-full-decode-rtx3090.json.gz")
    folder = record(
        [sys.executable, "-m", "tests.support.programs.play_torch_trace", trace, marking],
        *("--timing", "full", *(["--step", "execute_"] if marking == "ranges" else [])),
        env={"STANDIN_VERSION": version},
    )
    recorded, direct = steps_of(folder), steps_of(trace)
    assert len(direct) == 18
    assert column(direct, "path").count("full") == 15
    if marking == "hooks":  # Only they know when the last step, which launched nothing, ended.
        direct[-1]["duration_ns"] = 140_606
    # The stand-in has a wall clock of its own.
    assert recorded == [
        row | {"synthetic": True, "traced": True, "traced_for": "schedule", "time": own["time"]}
        for row, own in zip(direct, recorded, strict=True)
    ]


@pytest.mark.parametrize(("timing", "timed_steps"), [("sampled", 21), ("full", 30), ("off", 0)])
@pytest.mark.slow_after_first
@pytest.mark.slow
def test_eight_killed_ranks_give_the_known_answers(record, timing, timed_steps):
    folder = record(play(steps=30), "--timing", timing)
    assert "PROVEN: 30 of 30 decode steps" in record.result.stderr

    rows = steps_of(folder)
    assert [(r["rank"], r["index"]) for r in rows] == [(r, i) for r in range(8) for i in range(30)]
    counts = {
        "path": "full",
        "graph_launches": 1,
        "kernel_launches": 30,
        "captured_launches": 0,
        "collectives_in_graph": 157,
        "allreduces": 157,
        "allreduce_bytes": 157 * 12288,
    }
    for row in rows:
        assert pick(row, counts) == counts
        timed = row["index"] < timed_steps
        assert row["evidence"] == ("executed" if timed else "launched")
        assert (row["wall_ns"] is not None) == (row["allreduce_ns"] is not None) == timed
    if timed_steps:
        inner = [row for row in rows if 0 < row["index"] < timed_steps]
        assert_known_answers(inner, build_schedule(Scenario(steps=30)))

    report = as_json("report", folder)
    assert report["totals"]["captured_launches"] == 8 * IN_GRAPH
    assert report["totals"]["complete"] == (timing == "full")
    assert report["kinds"]["decode"]["allreduce"]["last_rank"] == (5 if timed_steps else None)
    # The case of docs/guides/slow-decode.md, from a recording.
    found = {finding["id"]: finding["advice"] for finding in report["findings"]}
    assert list(found)[:2] == (["straggler-rank", "comm-bound"] if timed_steps else [])
    assert not timed_steps or "allreduce --from INPUT --sweep" in found["comm-bound"]
    for rank in report["ranks"]:
        (graph,) = rank["recording"]["graphs"]
        assert pick(graph, ["kernels", "allreduces", "allreduce_bytes"]) == {
            "kernels": IN_GRAPH,
            "allreduces": 157,
            "allreduce_bytes": 157 * 12288,
        }
        assert graph["replays"] + rank["recording"]["unattributed_replays"] == 30
    assert "157 per decode step" in unwrapped(run("report", folder).stdout)


@pytest.mark.parametrize(("path", "exit_code"), [("piecewise", 0), ("eager", 1)])
@pytest.mark.slow_after_first
def test_other_paths_are_told_apart_in_and_out_of_windows(record, path, exit_code):
    scenario = {"path": path, "ranks": 2, "steps": 24, "layers": 4, "slow_rank": 1}
    folder = record(play(**scenario))
    rows = steps_of(folder)
    assert set(column(rows, "path")) == {path}
    assert set(column(rows, "allreduce_bytes")) == {9 * 12288}
    inner = [row for row in rows if 0 < row["index"] < 21]
    assert_known_answers(inner, build_schedule(Scenario(**scenario)))
    assert run("verify", folder).returncode == exit_code
