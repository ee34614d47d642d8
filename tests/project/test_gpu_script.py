"""scripts/gpu-checks, on an imitation of a GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.common import ROOT

SCRIPT = ROOT / "scripts/gpu-checks"
INSTALLED = str(Path(sys.executable).with_name("gpuprobe"))


def gpu_checks(*arguments, script=SCRIPT, cwd=None, **variables):
    # With no nsys on it: the real one would see nothing of the imitation.
    folders = [f for f in os.get_exec_path() if not Path(f, "nsys").exists()]
    environment = os.environ | {"PATH": os.pathsep.join(folders)} | variables
    return subprocess.run(
        [script, *arguments], env=environment, cwd=cwd, capture_output=True, text=True, timeout=120
    )


@pytest.mark.slow
def test_it_runs_the_checks_and_keeps_the_recordings(
    standin, imitation, tmp_path, tmp_path_factory
):
    unbuilt_checkout = tmp_path_factory.mktemp("checkout")
    (unbuilt_checkout / "gpuprobe.py").write_text("raise SystemExit('not the installed gpuprobe')")
    python = str(imitation)
    # The imitation has no interconnect for `doctor` to read.
    program = unbuilt_checkout / "all-but-doctor"
    program.write_text(f'#!/bin/sh\n[ "$1" = doctor ] && exit 3\nexec "{INSTALLED}" "$@"\n')
    program.chmod(0o755)
    result = gpu_checks(
        tmp_path,
        "--rounds",
        "0",
        cwd=unbuilt_checkout,
        GPUPROBE=str(program),
        PYTHON=python,
        IMITATION_HAS="cupy",
    )
    assert result.returncode == 0, result.stdout
    assert sorted(os.listdir(tmp_path)) == [
        "allreduce.json",
        "log.txt",
        "recordings.tar.gz",
        "result.json",
    ]
    assert json.loads((tmp_path / "allreduce.json").read_text())["findings"][0]["id"] == "no-torch"
    assert (tmp_path / "log.txt").read_text() == result.stdout
    _, graph, eager = re.split(r"=== .* ===\n", result.stdout)
    assert "PROVEN: 200 of 200" in graph and "FAILED: 0 of 200" in eager
    assert "median of 20 timed steps" in graph and "Allreduce: none" in graph
    checks = json.loads((tmp_path / "result.json").read_text())["checks"]
    assert [c["id"] for c in checks if c["framework"] == "cupy" and c["status"] != "passed"] == [
        "nsys"
    ]
    with tarfile.open(tmp_path / "recordings.tar.gz") as archive:
        kept = {name.split("/recording/")[0] for name in archive.getnames() if ".gprec" in name}
    assert kept == {
        *(f"recordings/selftest/cupy/{mode}" for mode in ("off", "full", "sampled")),
        *(f"recordings/demo/gpu/{name}" for name in ("graph", "eager")),
    }


@pytest.mark.parametrize(
    ("selftest", "verify", "expected"), [(0, 0, 0), (1, 0, 1), (0, 2, 1), (3, 2, 3), (124, 0, 1)]
)
def test_its_exit_code(tmp_path, selftest, verify, expected):
    program = tmp_path / "gpuprobe"
    program.write_text(
        f"#!/bin/sh\ncase $1 in selftest) exit {selftest};; verify) exit {verify};; esac"
    )
    program.chmod(0o755)
    assert gpu_checks(tmp_path / "out", GPUPROBE=str(program)).returncode == expected


@pytest.mark.parametrize(
    ("doctor", "allreduce", "found", "expected"),
    [
        (1, 0, "", 0),
        (3, 3, "no-torch", 0),
        (0, 3, "probe", 3),
        (0, 3, "one-gpu", 0),
        (2, 0, "", 1),
        (0, 1, "deadlock", 1),
        (0, 124, "", 1),
    ],
)
def test_the_host_and_its_interconnect_in_its_exit_code(
    tmp_path, doctor, allreduce, found, expected
):
    program = tmp_path / "gpuprobe"
    saves = f"""echo '"id": "{found}"' >{tmp_path}/out/allreduce.json"""
    program.write_text(
        f'#!/bin/sh\ncase "$*" in doctor*) exit {doctor};; allreduce*"--ranks 1") exit 0;; '
        f"allreduce*) {saves}; exit {allreduce};; esac"
    )
    program.chmod(0o755)
    assert gpu_checks(tmp_path / "out", GPUPROBE=str(program)).returncode == expected


def test_it_never_overwrites(tmp_path):
    (tmp_path / "log.txt").write_text("earlier")
    assert gpu_checks(tmp_path, GPUPROBE=INSTALLED).returncode == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_with_no_wheels_it_says_how_to_get_them(tmp_path):
    (tmp_path / "scripts").mkdir()
    result = gpu_checks(tmp_path / "out", script=shutil.copy(SCRIPT, tmp_path / "scripts"))
    assert result.returncode == 2 and "--prepare" in result.stderr
