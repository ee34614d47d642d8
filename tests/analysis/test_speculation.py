"""A step's target and draft each have a path and counts of their own."""

import pytest

from tests.support.common import as_json, column, pick, run, steps_of, unwrapped

PARTS = [f"{part}_{kind}_launches" for part in ("target", "draft") for kind in ("graph", "kernel")]


def serve(target, draft):
    """The draft is the larger, so that it would decide the path of an undivided step."""
    return f"""
        from gpuprobe import draft
        small, large = gpu.graph_of(6), gpu.graph_of(40)
        def run(path, graph):
            gpu.replay(graph) if path == "full" else [gpu.kernel() for _ in range(graph[1])]
        for _ in range(25):
            with step("decode", requests=2, tokens=8):
                recorder().decide_step({target!r}, 8, None)
                with draft():
                    run({draft!r}, large)
                run({target!r}, small)
                with draft(), draft():
                    gpu.kernel()
                gpu.kernel()
        """


def test_a_replayed_target_with_an_eager_draft_shows_both(record):
    folder = record(serve("full", "eager"))
    rows = steps_of(folder)
    assert {row["traced"] for row in rows} == {True, False}
    names = ["path", "draft_path", "graph_launches", "kernel_launches", *PARTS]
    assert {tuple(pick(row, names).values()) for row in rows} == {
        ("full", "eager", 1, 42, 1, 1, 0, 41)
    }
    verdict = run("verify", folder)
    assert verdict.returncode == 0
    assert "against 1 kernel launch per step" in unwrapped(verdict.stdout)
    assert "the draft's path is eager" in unwrapped(verdict.stdout)
    assert run("verify", folder, "--require", "draft=graph").returncode == 1
    assert run("verify", folder, "--require", "draft=eager").returncode == 0
    assert "target full 1 1 draft eager 0 41" in unwrapped(run("report", folder).stdout)
    assert "full+eager" in run("steps", folder).stdout


def test_an_eager_target_with_a_replayed_draft_fails(record):
    folder = record(serve("eager", "full"))
    assert {(row["path"], row["draft_path"]) for row in steps_of(folder)} == {("eager", "full")}
    assert run("verify", folder).returncode == 1
    assert run("verify", folder, "--require", "draft=full").returncode == 0
    assert column(as_json("verify", folder)["findings"], "id") == ["eager-decode"]


@pytest.mark.parametrize("timing", ["off", "full"])
def test_a_draft_ends_with_its_step_and_means_nothing_outside_one(record, timing):
    folder = record(
        """
        from gpuprobe import draft
        with draft(), step("decode"):
            gpu.kernel()
        with step("decode"):
            gpu.kernel(), recorder().begin_draft()
        with step("decode"):
            recorder().end_draft(), gpu.kernel()
        """,
        *("--timing", timing),
    )
    rows = [(row["path"], row["draft_path"], row[PARTS[3]]) for row in steps_of(folder)]
    assert rows == [("eager", None, None), ("eager", "empty", 0), ("eager", None, None)]


def test_requiring_a_draft_where_there_is_none_cannot_tell(record):
    result = run("verify", record("with step('decode'): gpu.kernel()"), "--require", "draft=graph")
    assert result.returncode == 3
    assert "no decode step has a draft model's launches marked" in unwrapped(result.stdout)
