"""A real Ray cluster whose nodes are recorded one by one. Only the CUDA driver is a stand-in."""

import os
import subprocess
import sys

import pytest

from tests.support.common import (
    ROOT,
    as_json,
    column,
    in_own_namespaces,
    pick,
    real_part,
    run,
    steps_of,
)
from tests.support.ray_cluster.nodes import ISOLATED
from tests.support.recordings import AWKWARD, BOOTSTRAP, assert_known_split


def run_cluster(program, *arguments, **variables):
    ray = real_part("ray")
    result = subprocess.run(
        [
            *in_own_namespaces(*ISOLATED),
            sys.executable,
            "-m",
            f"tests.support.ray_cluster.{program}",
            *arguments,
        ],
        env=os.environ | variables | {"OWN_NETWORK": "1", "PYTHONPATH": f"{ray}:{ROOT}"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


@pytest.fixture(scope="module")
def jobs(standin, tmp_path_factory):
    work = tmp_path_factory.mktemp("ray")
    runtime_env = run("env", "-o", work / AWKWARD, "--format", "ray").stdout
    run_cluster("actors", work, runtime_env, STANDIN=str(standin))
    return work


def test_actors_on_two_recorded_nodes_give_one_report_with_all_ranks(jobs):
    nodes = jobs / "node-a", jobs / "node-b"
    report = as_json("report", *nodes)
    assert column(report["ranks"], "rank") == [0, 1, 2, 3]
    assert column(report["ranks"], "host") == ["node-b", "node-b", "node-a", "node-a"]
    assert_known_split(steps_of(*nodes), 4)
    assert run("verify", *nodes).returncode == 0
    assert run("verify", nodes[0]).returncode == 3


def test_a_runtime_env_records_actors_on_a_node_that_is_not_recorded(jobs):
    assert column(as_json("report", jobs / AWKWARD)["ranks"], "host") == ["node-c", "node-c"]
    assert_known_split(steps_of(jobs / AWKWARD), 2)
    python_path = (jobs / "python-path").read_text().split(":")
    assert python_path[0] == BOOTSTRAP and str(real_part("ray")) in python_path


# 0.16's executor calls the model runner past the worker.
@pytest.mark.parametrize("version", ["0.35", "0.16"])
def test_vllms_ray_executor_shows_every_step_on_both_nodes(vllm, tmp_path, version):
    run_cluster("serve", tmp_path, vllm(version))
    folders = [tmp_path / name for name in ("node-b", "node-a", "server")]
    report = as_json("report", *folders)
    assert column(report["ranks"], "host") == ["node-a", "node-b"]
    facts = {"tensor_parallel": 2, "requested_mode": "FULL_AND_PIECEWISE", "effective_mode": "NONE"}
    assert pick(report["engine"], facts) == facts
    busy = [row for row in steps_of(*folders) if row["kind"] != "empty"]
    assert [(row["rank"], row["kind"], row["tokens"]) for row in busy] == [
        (rank, *step) for rank in (0, 1) for step in [("prefill", 3), *[("decode", 1)] * 4]
    ]
    alone = " ".join(as_json("report", tmp_path / "server")["caveats"])
    assert "lacks ranks 0-1 of 2" in alone and "`ray start` ran under `gpuprobe record`" in alone
