"""What goes wrong around the real Nsight Systems, and run folders that it leaves."""

import os
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.common import (
    GPUPROBE,
    as_json,
    children_of,
    in_own_namespaces,
    python,
    run,
    steps_of,
)
from tests.support.recordings import RANKS, caveats

pytestmark = pytest.mark.usefixtures("with_nsys")


@pytest.fixture(scope="module")
def with_nsys(nsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUPROBE_NSYS", nsys["GPUPROBE_NSYS"])
        yield


@pytest.fixture(scope="module")
def captured(with_nsys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    run("record", "-o", folder, "--nsys", *RANKS, 30)
    return folder


@pytest.fixture
def folder(captured, tmp_path):
    return shutil.copytree(captured, tmp_path / "run")


def replay_in(folder, condition):
    """nsys saw no GPU, so a made-up graph launch is added to the chosen steps."""
    with closing(sqlite3.connect(folder / "nsys/capture.sqlite")) as export, export:
        export.executescript(f"""
            INSERT INTO StringIds VALUES (900001, 'cuGraphLaunch');
            DROP TABLE IF EXISTS CUPTI_ACTIVITY_KIND_RUNTIME;
            DELETE FROM NVTX_EVENTS WHERE text LIKE 'gpuprobe.decision%';
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME AS
                SELECT start + 1 AS start, start + 1 AS end, globalTid, rowid AS correlationId,
                    900001 AS nameId
                FROM NVTX_EVENTS WHERE text LIKE 'gpuprobe.step decode%' AND {condition};
            """)


@pytest.mark.parametrize(("condition", "code"), [("true", 0), ("text LIKE '%requests=2_ %'", 3)])
def test_captured_steps_with_no_launch_withhold_the_proof(folder, condition, code):
    replay_in(folder, condition)
    assert run("verify", folder).returncode == code


def test_a_worker_that_nsys_missed_withholds_the_proof(folder):
    pid = as_json("report", folder)["ranks"][1]["pid"]
    with closing(sqlite3.connect(folder / "nsys/capture.sqlite")) as export, export:
        export.execute("DELETE FROM NVTX_EVENTS WHERE globalTid >> 24 & 0xFFFFFF = ?", [pid])
    replay_in(folder, "true")
    assert run("verify", folder).returncode == 3
    assert "no step of 1 process that ran steps" in caveats(folder)


def test_a_report_that_was_not_exported_says_how_to(folder):
    (folder / "nsys/capture.sqlite").unlink()
    assert "nsys export -t sqlite" in caveats(folder)


@pytest.mark.parametrize("change", [('"step": null', '"step": "("'), ("{", "")])
def test_the_capture_is_read_though_the_manifest_is_damaged(folder, change):
    replay_in(folder, "true")
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(*change))
    assert run("verify", folder).returncode == 0


def test_a_report_does_not_overwrite_the_capture(folder):
    assert run("report", folder, "-o", folder / "nsys/capture.nsys-rep").returncode == 2


def one_rank(rank, engine):
    return python(f"""
        import gpuprobe.engines.native
        facts = {{"rank": {rank}, "world_size": 2, "group": 0, "engine": {{"name": {engine!r}}}}}
        gpuprobe.engines.native.recorder().facts(**facts)
        with gpuprobe.step("decode"):
            pass
        """)


def test_captures_of_two_runs_are_refused(tmp_path):
    for rank, engine in enumerate(("vllm", "sglang")):
        run("record", "-o", tmp_path / engine, "--nsys", "--", *one_rank(rank, engine))
    result = run("report", tmp_path)
    assert result.returncode == 2 and "a second run" in result.stderr


def test_only_the_latest_start_in_a_capture_is_reported(tmp_path):
    twice = ["sh", "-c", '"$@"; "$@"', "sh", *one_rank(0, "vllm")]
    run("record", "-o", tmp_path, "--nsys", "--nsys-steps", 0, "--", *twice)
    assert len(steps_of(tmp_path)) == 1


def with_temporary_folder(size, tmp_path, program):
    (tmp_path / "tmp").mkdir()
    script = f'mount -t tmpfs -o size={size} none "$TMPDIR" && exec "$@"'
    record = [*GPUPROBE, "record", "-o", tmp_path / "run", "--nsys", "--nsys-steps", "0", "--"]
    return subprocess.run(
        [*in_own_namespaces("--mount"), "sh", "-c", script, "sh", *record, *python(program)],
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_a_small_temporary_folder_is_refused(tmp_path):
    result = with_temporary_folder("16m", tmp_path, "print('started')")
    assert (result.returncode, result.stdout, "set TMPDIR" in result.stderr) == (2, "", True)


def test_the_capture_ends_before_its_temporary_folder_fills(tmp_path):
    program = """
        import gpuprobe, os, time
        with gpuprobe.step("decode"):
            filler = os.open(os.environ["TMPDIR"] + "/filler", os.O_CREAT | os.O_WRONLY)
        os.posix_fallocate(filler, 0, 600 << 20)
        while not os.path.exists(os.environ["GPUPROBE_RUN"] + "/nsys/capture.sqlite"):
            time.sleep(0.05)
        print("served on")
        """
    result = with_temporary_folder("1100m", tmp_path, program)
    assert (result.returncode, result.stdout) == (0, "served on\n")
    assert "ended early" in result.stderr and len(steps_of(tmp_path / "run")) == 1


def test_the_server_can_still_be_stopped_after_nsys_has_died(tmp_path):
    command = [*GPUPROBE, "record", "-o", tmp_path, "--nsys", *RANKS, "8", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as recorder:
        assert recorder.stdout.readline() == "done\n"
        for pid in children_of(recorder.pid):
            if b"\0profile\0" in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGKILL)
        time.sleep(3)
        assert recorder.poll() is None
        recorder.terminate()
        assert recorder.stdout.readline().startswith("export:"), "the server got the signal"
    assert recorder.returncode == 128 + signal.SIGKILL
