"""`gpuprobe allreduce` on the real torch: with gloo, and with imitated GPUs on top of it."""

import json
import os
import shlex
import signal
import subprocess
import time

import msgspec
import psutil
import pytest

from gpuprobe.hardware.allreduce.floor_file import read_floor
from gpuprobe.model.manifest import create_run_folder, describe_run
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util.errors import InputError
from tests.support.collectives.sizes import write_sized_traces
from tests.support.commands import json_of
from tests.support.common import (
    GPUPROBE,
    ROOT,
    column,
    in_own_namespaces,
    real_part,
    run,
    unwrapped,
)

SMALL = ["--hidden", "6144", "--batch", "1", "--allreduces", "100", "--duration", "0.001"]
GLOO = ["--backend", "gloo"]
SWEEP = ["--sweep", "--rounds", "2", "--prefill", "256"]


@pytest.fixture
def torch_python():
    return real_part("vllm-0.35/bin/python")


@pytest.fixture
def changed_python(torch_python, tmp_path):
    """A wrapper that does not exec, so the launcher is not gpuprobe's own child."""
    program = tmp_path / "python"
    command = shlex.join([str(torch_python), str(ROOT / "tests/support/imitation/ranks.py")])
    program.write_text(f'#!/bin/sh\n{command} "$@"\nexit $?\n')
    program.chmod(0o755)
    return program


@pytest.fixture(autouse=True)
def own_processes(tmp_path, monkeypatch):
    """Lists those that this test started. None may be left at its end."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("NCCL_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)

    def listed():
        every = psutil.process_iter(["environ"])
        return [p for p in every if (p.info["environ"] or {}).get("TMPDIR") == str(tmp_path)]

    yield listed
    assert listed() == []


@pytest.fixture
def allreduce(changed_python, tmp_path):
    def allreduce(*options, python=changed_python, faults=None, gpus=None, **variables):
        variables |= {"RANKS_FAULTS": json.dumps(faults or {}), "RANKS_GPUS": json.dumps(gpus)}
        saved = tmp_path / "floor.json"
        done = run("allreduce", "--python", python, "-o", saved, *options, env=variables)
        assert done.returncode != 2, done.stderr
        assert all(len(line) <= 100 for line in done.stdout.splitlines() if line[:5] != "Logs:")
        return done.returncode, unwrapped(done.stdout), json.loads(saved.read_text())

    return allreduce


def test_gloo_is_measured_labelled_and_no_floor(allreduce, torch_python, tmp_path):
    options = ["--hidden", "6144", "--batch", "1,8", "--allreduces", "100", "--duration", "0.2"]
    code, text, result = allreduce(*GLOO, *options, python=torch_python)
    assert (code, result["device"], result["ranks"]) == (0, "cpu", 2)
    assert text.startswith("CPU FIGURES") and "CPU µs" in text
    assert [(t["bytes"], t["mode"]) for t in result["timings"]] == [
        (12288, "eager"),
        (98304, "eager"),
    ]
    for timing in result["timings"]:
        assert timing["bus_gb_per_s"] == pytest.approx(timing["bytes"] / timing["median_ns"])
        assert timing["ns_per_step"] == pytest.approx(100 * timing["median_ns"])
        assert (timing["p99_ns"] is None) == (timing["samples"] < 100)
    assert not list(tmp_path.glob("gpuprobe-*"))
    with pytest.raises(InputError, match="CPU figures"):
        read_floor(tmp_path / "floor.json")


def test_a_gloo_sweep_goes_on_past_a_deadlock_wrong_sums_and_a_crash(allreduce):
    faults = {
        "NCCL_P2P_DISABLE=1": "hang",
        "NCCL_PROTO=Simple": "wrong",
        "NCCL_MIN_NCHANNELS=8": "wrong-late",
        "NCCL_MAX_NCHANNELS=2": "die",
    }
    options = [*GLOO, *SMALL, "--sweep", "--rounds", "2", "--prefill", "4", "--timeout", "8"]
    code, text, result = allreduce(*options, faults=faults)
    assert (code, result["verdict"], result["sweep"]["best"]) == (1, "failed", None)
    assert "NCCL variables have no effect" in text and "export" not in text
    found = {finding["setting"]: finding for finding in result["findings"]}
    assert [found[name]["id"] for name in faults] == [
        "deadlock",
        "wrong-sums",
        "wrong-sums",
        "crash",
    ]
    assert "ranks 0-1 in the first allreduce" in found["NCCL_P2P_DISABLE=1"]["message"]
    assert "1 of 6,144 values" in found["NCCL_PROTO=Simple"]["message"]
    assert "Rank 1" in found["NCCL_MAX_NCHANNELS=2"]["message"]
    for setting in result["sweep"]["settings"]:
        rounds = [len(timing["round_medians_ns"]) for timing in setting["timings"]]
        assert rounds == ([] if setting["name"] in faults else [2, 2])
    assert os.path.isdir(result["logs"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_gpuprobe(changed_python, tmp_path, own_processes, number):
    with subprocess.Popen(
        [*GPUPROBE, "allreduce", *GLOO, "--python", changed_python],
        env=os.environ | {"RANKS_FAULTS": '{"always": "hang"}'},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "hanging").exists():
            assert process.poll() is None
            time.sleep(0.05)
        started = own_processes()
        assert len(started) == 5  # with the wrapper and the launcher
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    psutil.wait_procs(started, timeout=5)


def test_two_nodes_under_torchrun_stay_in_step_past_a_crash(torch_python, changed_python, tmp_path):
    ours = [*GPUPROBE, "allreduce", *GLOO, *SMALL, "--python", changed_python, "--format", "json"]
    ours += ["--sweep", "--rounds", "2", "--prefill", "4"]
    node = [torch_python, "-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
    node += ["--master-addr", "127.0.0.1", "--no-python", "--node-rank"]
    first, second = (shlex.join(map(str, [*node, rank, *ours])) for rank in (0, 1))
    # torchrun's store listens on every interface, so it gets a network of loopback alone.
    script = f"ip link set lo up; {second} >other & {first}; code=$?; wait; exit $code"
    faults = json.dumps({"NCCL_PROTO=Simple": "die"})
    done = subprocess.run(
        [*in_own_namespaces("--net"), "sh", "-c", script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "RANKS_FAULTS": faults},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 1 and done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert result["ranks"] == 2 and (tmp_path / "other").read_text() == ""
    assert [(f["id"], f["setting"]) for f in result["findings"]] == [("crash", "NCCL_PROTO=Simple")]
    assert sum(bool(setting["timings"]) for setting in result["sweep"]["settings"]) == 7


def test_from_a_run_through_a_sweep_on_imitated_gpus_to_the_report(allreduce, tmp_path):
    trace = tmp_path / "run.sqlite"
    write_nsys(build_schedule(Scenario(ranks=2, steps=4, layers=25)), trace)
    code, text, result = allreduce(
        *("--from", trace, "--hidden", "6144", "--duration", "0.001", *SWEEP),
        gpus=[23, 0.1, 23, 23],
        CUDA_VISIBLE_DEVICES="GPU-synthetic-3,GPU-synthetic-0,GPU-synthetic-2",
    )
    assert code == 0 and text.startswith("SYNTHETIC DATA")
    assert [gpu["uuid"] for gpu in result["gpus"]] == ["GPU-synthetic-3", "GPU-synthetic-0"]
    eager, graph, *_ = result["timings"]
    assert (graph["mode"], graph["calls_per_sample"]) == ("graph", 20)
    assert graph["median_ns"] == pytest.approx(48_000 + 12288 / 20)
    assert eager["median_ns"] == pytest.approx(graph["median_ns"] + 5000)
    assert graph["ns_per_step"] == pytest.approx(51 * graph["median_ns"])
    assert result["sweep"]["commands"] == ["export NCCL_P2P_LEVEL=SYS"]
    assert "trade-off (NCCL_PROTO=LL): It helps decode and hurts prefill" in text

    floor = json_of("report", trace, "--floor", tmp_path / "floor.json")["floor"]
    assert (floor["size_match"], floor["setting"]) == ("tokens", "NCCL_P2P_LEVEL=SYS")
    assert floor["gain_ns_per_step"] == pytest.approx(51 * (48_000 - 26_614), rel=0.03)
    assert floor["message"].startswith("Synthetic floor: 51 allreduces at")


def test_the_ranks_get_the_runs_settings_and_sizes(allreduce, tmp_path):
    trace = tmp_path / "run"
    write_sized_traces(trace, [8192, 8192, 65536])
    recorded = {"NCCL_NVLS_ENABLE": "0", "NCCL_P2P_LEVEL": "SYS", "NCCL_NET_PLUGIN": "/tmp/own.so"}
    manifest = msgspec.structs.replace(describe_run([], "off", None), environment=recorded)
    create_run_folder(tmp_path / "folder", manifest)
    options = ["--from", trace, "--from", tmp_path / "folder", "--duration", "0.001"]
    shell = {"NCCL_NVLS_ENABLE": "1", "NCCL_PROTO": "LL", "NCCL_DEBUG": "INFO"}
    faults = {"NCCL_NET_PLUGIN=/tmp/own.so": "die"}
    code, text, result = allreduce(*options, gpus=[23, 23], faults=faults, **shell)
    assert code == 0 and "Dropped from this shell: NCCL_PROTO=LL." in text
    assert [(c["algorithm"], c["protocol"]) for c in result["choices"]] == [("Ring", "Simple")]
    assert "What NCCL chose - Simple, Ring: AllReduce of" in text
    small, large = (timing for timing in result["timings"] if timing["mode"] == "graph")
    assert (small["bytes"], large["bytes"]) == (8192, 65536)
    assert small["median_ns"] == pytest.approx(26_000 + 8192 / 20)
    assert (small["calls_per_step"], large["calls_per_step"]) == (6, 3)
    assert "9 allreduces of a decode step take 0.25 ms at their 2 sizes" in text
    floor = json_of("report", trace, tmp_path / "folder", "--floor", tmp_path / "floor.json")[
        "floor"
    ]
    assert floor["size_match"] == "exact"
    assert column(floor["different_settings"], "name") == ["NCCL_NET_PLUGIN"]

    _, _, own = allreduce(*options, "--own-settings", gpus=[23, 23], **shell)
    assert (own["run_settings"], own["environment"]) == (None, shell)
    assert [(c["algorithm"], c["protocol"]) for c in own["choices"]] == [("NVLS", "LL")]


def test_a_wrong_sum_inside_a_graph_leaves_no_timing(allreduce):
    faults = {"always": "wrong-in-graph"}
    code, text, result = allreduce(*SMALL, "--share", gpus=[23, 3], faults=faults)
    assert (code, result["timings"], result["nccl"]) == (1, [], "2.30.7")
    assert [gpu["free_bytes"] >> 30 for gpu in result["gpus"]] == [23, 3]
    assert "wrong sums at 12,288 bytes, in a graph: 20 of 122,880" in text
    assert "NCCL_P2P_DISABLE=1" in text and "weakens isolation" in text


def test_a_torch_with_no_gpu(allreduce, torch_python):
    code, text, result = allreduce(python=torch_python, CUDA_VISIBLE_DEVICES="")
    assert (code, result["findings"][0]["id"], result["timings"]) == (3, "no-gpu", [])
    assert text.startswith("CANNOT TELL") and result["torch"]


@pytest.mark.parametrize(
    ("script", "found"), [('exec python3 -S "$@"', "no-torch"), ("", "launcher")]
)
def test_an_interpreter_that_cannot_serve_keeps_an_earlier_result(tmp_path, script, found):
    (program := tmp_path / "bare").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    (earlier := tmp_path / "floor.json").write_text("earlier")
    done = run("allreduce", "--python", program, "-o", earlier, "--format", "json")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["id"]) == (3, found)
    assert earlier.read_text() == "earlier"
