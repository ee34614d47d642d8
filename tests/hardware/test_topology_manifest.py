"""The topology in a run's manifest."""

import json
import os
import time

import psutil
import pytest

from gpuprobe.hardware.topology import survey
from gpuprobe.model.manifest import describe_run, read_manifest, write_manifest
from gpuprobe.model.topology import InstalledGpu, Topology
from tests.support.commands import invoke
from tests.support.common import as_json, python, run
from tests.support.doctor_output import Seen
from tests.support.hosts import (
    switches,
    two_sockets,
    with_card,
)


@pytest.mark.slow
def test_a_running_servers_manifest_has_the_topology(enter, tmp_path):
    enter(with_card(two_sockets(), 5, width=8, name="Synthetic <b>"))
    server = python("""
        import os, time
        while "synthetic" not in open(os.environ["GPUPROBE_RUN"] + "/manifest.json").read():
            time.sleep(0.02)
        assert "nvidia-ml" not in open(f"/proc/{os.getppid()}/maps").read()
        assert len(os.listdir(f"/proc/{os.getppid()}/task")) == 1
        print("h:1:1 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct")
        """)
    folder = tmp_path / "run"
    result = run("record", "-o", folder, "--nvml-interval", 0, *server)
    assert result.returncode == 0, result.stderr
    manifest = read_manifest(folder)
    assert (manifest.exit_code, len(manifest.topology.pairs)) == (0, 28)
    assert sorted(os.listdir(folder)) == ["manifest.json", "output.log", "processes"]
    page = invoke("report", folder, "--format", "html").stdout.partition('id="manifest"')[2]
    assert "Gen5 x8" in page and "Synthetic &lt;b&gt;" in page and ">NODE<" in page
    seen = Seen(as_json("doctor", folder))
    assert (seen.ids("warning"), seen["recorder"]) == (["narrow-link"], None)
    assert "1 of 1 connection" in seen.finding("through-host-memory")["message"]

    older = json.loads((folder / "manifest.json").read_text())
    del older["topology"]["pairs"][3]
    (folder / "manifest.json").write_text(json.dumps(older))
    assert read_manifest(folder) is None
    del older["topology"]
    (folder / "manifest.json").write_text(json.dumps(older))
    assert (read_manifest(folder).exit_code, read_manifest(folder).topology) == (0, None)
    assert "The GPUs of" not in invoke("report", folder, "--format", "html").stdout


def test_the_ended_survey_is_no_zombie_beside_a_running_server(enter, tmp_path):
    enter(two_sockets())
    server = python("""
        import contextlib, os, time, psutil
        def is_gone():
            with contextlib.suppress(psutil.NoSuchProcess):  # raised for a zombie too
                commands = [p.cmdline() for p in psutil.Process().parent().children()]
                return all(c and "gpuprobe.hardware.topology.survey" not in c for c in commands)
        deadline = time.monotonic() + 30
        while not is_gone():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        """)
    result = run("record", "-o", tmp_path / "run", *server)
    assert result.returncode == 0, result.stderr
    assert len(read_manifest(tmp_path / "run").topology.pairs) == 28


def test_a_later_survey_that_is_cut_short_loses_nothing(tmp_path):
    write_manifest(tmp_path, manifest := describe_run([], "off", None))
    for driver, kept in ((None, None), ("1", "1"), (None, "1"), ("2", "2")):
        error = None if driver else survey.NO_ANSWER
        topology = Topology("synthetic", driver=driver, nvml_error=error, gpus=[InstalledGpu(0)])
        survey._save(tmp_path, topology, manifest.started)
        assert read_manifest(tmp_path).topology.driver == kept


def surveys_of(folder):
    ending = ["gpuprobe.hardware.topology.survey", "120", str(folder / "run")]
    return [
        p.pid for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[2:] == ending
    ]


@pytest.mark.slow
def test_a_hung_nvml_holds_up_no_server_and_leaves_no_process(enter, tmp_path):
    enter(switches(answers={"Init": "hang"}))
    server = 'until grep -q PIX "$GPUPROBE_RUN/manifest.json"; do sleep 0.05; done; exit 5'
    result = run("record", "-o", tmp_path / "run", "--nvml-interval", 0, "sh", "-c", server)
    topology = read_manifest(tmp_path / "run").topology
    assert (result.returncode, topology.nvml_error, len(topology.gpus)) == (5, "no answer", 8)
    assert not surveys_of(tmp_path)


@pytest.mark.parametrize("hangs", [False, True])
def test_env_adds_the_topology_and_does_not_wait_for_it(enter, tmp_path, hangs):
    enter(switches(answers={"Init": "hang"} if hangs else {}))
    assert run("env", "-o", tmp_path / "run", timeout=60).returncode == 0
    for _ in range(1200):
        topology = read_manifest(tmp_path / "run").topology
        if topology and (hangs or topology.driver):
            break
        time.sleep(0.05)
    assert (len(topology.gpus), topology.driver is None) == (8, hangs)
    if hangs:
        (pid,) = surveys_of(tmp_path)
        os.kill(pid, 9)
