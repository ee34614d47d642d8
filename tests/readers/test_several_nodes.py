"""Run folders of several hosts, and of several starts, through the stand-in."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from gpuprobe.model.manifest import create_run_folder, describe_run
from gpuprobe.readers.common.workers import creation_time
from gpuprobe.record.environment import Options, recording_environment
from gpuprobe.record.open_folder import create_or_join
from tests.support.common import ROOT, as_json, column, run, steps_of
from tests.support.programs.play_rank import HOUR, STEPS
from tests.support.recordings import assert_known_split, rewrite_header
from tests.support.torch_traces import torch_trace


def engine_facts(rank, ranks):
    engine = {"name": "vllm", "tensor_parallel": ranks}
    return {"rank": rank, "world_size": ranks, "group": 0, "engine": engine}


@pytest.fixture
def node(standin, tmp_path):
    """Adds ranks to a run folder, as if they ran on `host` when its clock showed `hour`."""

    def node(name, host, ranks, *, of=2, hour=1, by="record", numbers="engine", pid=None, **how):
        folder = tmp_path / name
        options = Options("sampled", "forward" if how.get("ranges") else None, 1 << 30)
        if by == "env":
            create_or_join(folder, options)
        elif not folder.exists():
            manifest = describe_run(["serve"], options.timing, options.step)
            manifest.started, manifest.ended = (f"2026-01-01T{hour:02}:{m}:00" for m in (10, 50))
            create_run_folder(folder, manifest)
        variables = recording_environment(os.environ, folder, options) | {"STANDIN": str(standin)}
        for rank in ranks:
            facts = {"engine": engine_facts(rank, of), "own": {"rank": rank, "world_size": of}}
            clock = int(hour * HOUR) + rank
            play = {"rank": rank, "ranks": of, "clock": clock, "facts": facts.get(numbers)} | how
            before = set(folder.glob("processes/*.gprec"))
            command = [sys.executable, "-m", "tests.support.programs.play_rank", json.dumps(play)]
            subprocess.run(command, env=variables, cwd=ROOT, check=True)
            (file,) = set(folder.glob("processes/*.gprec")) - before
            rewrite_header(file, host=host, **{"pid": pid} if pid else {})
        return folder

    return node


def assert_not_split(*folders):
    timed = [row for row in steps_of(*folders) if row["wall_ns"] is not None]
    assert timed and all(row["comm_unsplit_ns"] > 0 for row in timed)


def refusal(*folders):
    result = run("report", *folders)
    assert result.returncode == 2 and not result.stdout
    return result.stderr


def caveats(*folders):
    return " ".join(as_json("report", *folders)["caveats"])


@pytest.mark.parametrize(
    "how",
    [{}, {"numbers": "own"}, {"numbers": None}, {"ranges": True}],
    ids=["engine", "own numbers", "no numbers", "ranges"],
)
@pytest.mark.slow_after_first
def test_hosts_whose_clocks_differ_by_hours_give_the_known_answers(node, tmp_path, how):
    a = node("a", "alpha", [0, 1], of=4, hour=9, **how)
    b = node("b", "beta", [2, 3], of=4, hour=2, **how)
    assert_known_split(steps_of(b, a), 4)
    report = as_json("report", tmp_path)
    assert column(report["ranks"], "host") == ["alpha", "alpha", "beta", "beta"]
    assert report["verdict"]["verdict"] == "proven"
    assert "2 hosts (alpha, beta), whose clocks are not compared" in " ".join(report["caveats"])


def test_hosts_may_share_one_folder(node):
    node("run", "alpha", [0], hour=9, by="env")
    folder = node("run", "beta", [1], hour=2, by="env")
    assert_known_split(steps_of(folder), 2)
    assert "killed" not in caveats(folder)


def test_ranges_are_not_paired_when_one_host_marked_more(node):
    a = node("a", "alpha", [0], ranges=True)
    assert_not_split(a, node("b", "beta", [1], ranges=True, steps=STEPS + 1))


def test_a_missing_node_withholds_the_proof(node):
    folder = node("a", "alpha", [0, 1], of=4)
    result = run("verify", folder)
    assert result.returncode == 3 and "lacks ranks 2-3" in result.stdout
    assert_not_split(folder)


@pytest.mark.parametrize("numbers", ["engine", None])
@pytest.mark.parametrize("host", ["alpha", "beta"], ids=["container", "host"])
def test_one_pid_in_two_places_is_no_clash(node, host, numbers):
    a = node("a", "alpha", [0], pid=7, numbers=numbers)
    b = node("b", host, [1], pid=7, numbers=numbers)
    assert_known_split(steps_of(a, b), 2)


@pytest.mark.parametrize("numbers", ["engine", None])
def test_a_copy_is_not_another_node(node, tmp_path, numbers):
    folder = node("a", "alpha", [0], numbers=numbers, pid=7)
    message = refusal(folder, shutil.copytree(folder, tmp_path / "copy"))
    assert ("both have rank 0" if numbers else "both have process 7") in message


@pytest.mark.parametrize(
    ("host", "rank", "how", "words"),
    [
        ("beta", 0, {}, "both have rank 0"),
        ("beta", 1, {"requests": 2}, "ranks 0 and 1 ran different batches in step 0"),
        ("beta", 1, {"of": 4}, "tensor_parallel is 2 in one and 4 in the other"),
        ("beta", 1, {"of": 4, "numbers": "own"}, "world size is 2 in one and 4 in the other"),
        ("alpha", 0, {}, "both have rank 0"),
        ("alpha", 1, {"hour": 2}, "one ended before the other began"),
    ],
)
def test_two_runs_are_refused(node, host, rank, how, words):
    message = refusal(node("a", "alpha", [0]), node("b", host, [rank], **how))
    assert "a second run" in message and words in message


def test_two_runs_with_no_rank_numbers_are_refused(node):
    folders = [node(f"{hour}", "alpha", [0], hour=hour, numbers=None) for hour in (1, 2)]
    assert "a second run" in refusal(*folders)


def test_workers_of_nodes_recorded_at_once_may_take_turns(node):
    a = node("a", "alpha", [0], numbers=None)
    b = node("b", "alpha", [1], numbers=None, clock=HOUR + 10**10)
    assert "may be separate runs" in caveats(a, b)
    assert_not_split(a, b)


def test_profiler_traces_of_two_hosts_are_not_judged_by_their_times(tmp_path):
    for hour, host in enumerate(("alpha", "beta")):
        trace = json.loads(torch_trace()) | {"host_name": host}
        trace.pop("distributedInfo", None)
        for event in trace["traceEvents"]:
            event["ts"] = event.get("ts", 0) + hour * HOUR // 1000
        (tmp_path / host).write_text(json.dumps(trace))
    assert column(as_json("report", tmp_path)["ranks"], "host") == ["alpha", "beta"]


@pytest.mark.parametrize("by", ["env", "record"])
def test_only_the_latest_start_is_reported(node, by):
    folder = node("run", "alpha", [0, 1, 2, 3], of=4, by=by, steps=3)
    earlier = sorted(folder.glob("processes/*.gprec"))
    node("run", "alpha", [0, 1], hour=2, by=by)
    assert_known_split(steps_of(folder), 2)
    result = run("verify", folder, "--format", "json")
    assert result.returncode == 0
    (caveat,) = (text for text in json.loads(result.stdout)["caveats"] if "latest start" in text)
    assert all(file.name in caveat for file in earlier)
    assert len(steps_of(*earlier)) == 4 * 3


def test_an_earlier_start_does_not_make_up_for_a_missing_rank(node):
    node("run", "alpha", [0, 1], by="env")
    result = run("verify", node("run", "alpha", [0], hour=2, by="env"))
    assert result.returncode == 3 and "lacks rank 1" in result.stdout


@pytest.mark.parametrize("kept_bytes", [0, 50_000])
@pytest.mark.parametrize("options", [[], ["--rank", 0]])
def test_an_earlier_start_does_not_stand_in_for_one_that_was_lost(node, kept_bytes, options):
    (earlier,) = node("run", "alpha", [0], of=1, by="env").glob("processes/*.gprec")
    folder = node("run", "alpha", [0], of=1, by="env", hour=2)
    (lost,) = set(folder.glob("processes/*.gprec")) - {earlier}
    os.truncate(lost, kept_bytes)
    assert run("verify", folder, *options).returncode == 3
    assert "may be a later start" in caveats(folder)


def test_a_process_that_lost_all_its_steps_withholds_the_proof(node):
    folder = node("run", "alpha", [0, 1], numbers=None)
    os.truncate(min(folder.glob("processes/*.gprec"), key=creation_time), 50_000)
    assert run("verify", folder).returncode == 3


def test_the_requested_mode_is_that_of_the_latest_front_end(node):
    def asks(host, mode, **facts):
        facts |= {"engine": {"requested_mode": mode}}
        return node("run", host, [0], by="env", steps=0, facts=facts)

    # A worker on another host sees the overwritten mode, and its clock makes it seem the oldest.
    asks("beta", "NONE", rank=1, group=0)
    for hour, mode in ((1, "PIECEWISE"), (2, "FULL")):
        asks("alpha", mode)
        folder = node("run", "alpha", [0], by="env", hour=hour)
    assert as_json("report", folder)["engine"]["requested_mode"] == "FULL"


def test_a_rank_that_restarted_alone_is_not_paired_by_number(node):
    node("run", "alpha", [0], by="env")
    node("run", "alpha", [1], by="env", steps=2)
    folder = node("run", "alpha", [1], by="env", clock=HOUR + 55_000_000)
    assert len(steps_of(folder)) == 2 * STEPS
    assert "restarted while others went on" in caveats(folder)
    assert as_json("verify", folder)["message"].startswith("rank 1 was restarted")
    assert_not_split(folder)


@pytest.mark.parametrize("ranges", [False, True])
def test_a_restart_that_one_host_did_not_record_is_flagged(node, ranges):
    b = node("b", "beta", [1], by="env", ranges=ranges)
    for hour in (1, 2):
        a = node("a", "alpha", [0], by="env", hour=hour, ranges=ranges)
    told = refusal(a, b) if ranges else caveats(a, b)
    assert "different numbers of starts, 2 on alpha, 1 on beta" in told
    if not ranges:
        assert_not_split(a, b)


def test_starts_with_no_rank_numbers_are_refused_with_a_remedy_that_works(node):
    node("run", "alpha", [0], by="env", numbers=None, steps=3)
    folder = node("run", "alpha", [0, 1], by="env", numbers=None, hour=2)
    assert_known_split(steps_of(*map(ROOT.joinpath, refusal(folder).split()[-2:])), 2)


@pytest.mark.parametrize(
    ("host", "rank", "how", "words"),
    [
        ("alpha", 0, {}, "rank 0 is both"),
        ("beta", 0, {"hour": 2}, "rank 0 is both"),
        ("beta", 1, {"requests": 2}, "different batches"),
    ],
)
def test_two_jobs_in_one_folder_are_refused(node, host, rank, how, words):
    node("run", "alpha", [0], by="env")
    assert words in refusal(node("run", host, [rank], by="env", **how))
