"""`record --nsys` and scripts/nsys, with the real Nsight Systems."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from gpuprobe.record.nsys import EXPORT_FLAGS, PROFILE_FLAGS
from gpuprobe.record.nsys_privacy import remove_environments
from tests.support.common import GPUPROBE, ROOT, analysed, as_json, column, python, run, steps_of
from tests.support.recordings import RANKS, caveats

SCRIPTS = ROOT / "scripts/nsys"


def without_times(rows):
    return [row | dict.fromkeys(("time", "duration_ns", "period_ns", "traced")) for row in rows]


def test_the_export_has_the_steps_of_a_plain_recording(nsys, tmp_path):
    plain, folder = tmp_path / "plain", tmp_path / "50%p under nsys"
    assert run("record", "-o", plain, *RANKS, 25).returncode == 3
    result = run("record", "-o", folder, "--nsys", *RANKS, 25, env=nsys)
    assert (result.returncode, result.stdout) == (3, "done\n"), result.stderr

    export = shutil.copy(folder / "nsys/capture.sqlite", tmp_path)
    expected = without_times(steps_of(plain))
    assert len(expected) == 2 * 28 and set(column(expected, "draft_path")) == {None, "unknown"}
    assert without_times(as_json("steps", export)["steps"]) == expected
    assert without_times(steps_of(folder)) == expected
    assert column(expected, "context_tokens")[:4] == [0, 0, 100, 200]
    assert [len(rank.process.weights.layers) for rank in analysed(folder).ranks] == [1, 401]
    report = as_json("report", export)
    assert (report["step_source"], report["engine"]["name"]) == ("hooks", "made up")
    assert "stepped aside" not in caveats(folder) and "--trace-fork" not in caveats(folder)


def test_launches_in_an_export_go_to_their_step_and_to_its_draft(nsys, tmp_path):
    """nsys saw no GPU, so made-up launch calls are added to its real export."""
    assert run("record", "-o", tmp_path, "--nsys", *RANKS, 2, env=nsys).returncode == 3
    with closing(sqlite3.connect(tmp_path / "nsys/capture.sqlite")) as export, export:
        export.executescript("""
            INSERT INTO StringIds VALUES (900001, 'cuGraphLaunch'), (900002, 'cuLaunchKernel');
            DROP TABLE IF EXISTS CUPTI_ACTIVITY_KIND_RUNTIME;
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME AS
                SELECT start, start AS end, globalTid, rowid AS correlationId,
                    900001 + (text = 'gpuprobe.draft') AS nameId
                FROM NVTX_EVENTS WHERE text = 'gpuprobe.draft' OR text LIKE 'gpuprobe.decision%';
            """)
    rows = [(row["path"], row["draft_path"]) for row in steps_of(tmp_path) if row["requests"]]
    assert rows == [("graph", None), ("graph", "eager")] * 2


def test_the_capture_is_bounded_by_steps_and_the_program_runs_on(nsys, tmp_path):
    bounds = ["--nsys", "--nsys-skip", 11, "--nsys-steps", 5]
    result = run("record", "-o", tmp_path, *bounds, *RANKS, 30, env=nsys)
    assert (result.returncode, result.stdout) == (3, "done\n")
    assert column(steps_of(tmp_path), "requests") == [12, 13, 14, 15, 16] * 2
    assert "nsys captured 5 of 33 steps" in caveats(tmp_path)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_export_is_finished_before_the_server_is_stopped(nsys, tmp_path, send):
    command = [*GPUPROBE, "record", "-o", tmp_path, "--nsys", *RANKS, "8", "serve"]
    with subprocess.Popen(
        command, env=os.environ | nsys, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        assert server.stdout.readline() == "done\n"
        send(server.pid, signal.SIGTERM)
        assert server.stdout.read() == "export: True\n"
    assert server.returncode == 9
    assert len(steps_of(tmp_path)) == 2 * 9


def test_a_program_that_marks_no_steps_is_told_how_to_get_a_capture(nsys, tmp_path):
    program = python("import nvtx\nfor name in 'abab':\n with nvtx.annotate(name): pass")
    result = run("record", "-o", tmp_path / "none", "--nsys", *program, env=nsys)
    assert result.returncode == 0
    assert "--nsys-steps 0" in caveats(tmp_path / "none")
    run("record", "-o", tmp_path / "ranges", "--nsys", "--step", "a", *program, env=nsys)
    assert len(steps_of(tmp_path / "ranges")) == 2


def test_under_the_users_own_nsys_the_steps_are_in_its_trace(nsys, tmp_path):
    session = f"gpuprobe-test-{os.getpid()}"
    program = python("""
        import gpuprobe, os, time
        while not os.path.exists("enough"):
            with gpuprobe.step("decode", requests=7):
                time.sleep(0.02)
            open("serving", "w").close()
        """)
    options = {"env": os.environ | nsys | {"ODD": "S3CR3T"}, "cwd": tmp_path, "text": True}
    command = [SCRIPTS / "capture", session, *GPUPROBE, "record", "-o", "run", "--", *program]
    with subprocess.Popen(command, **options) as server:
        try:
            while not (tmp_path / "serving").exists() and server.poll() is None:
                time.sleep(0.05)
            window = [SCRIPTS / "window", session, "1", "my %p trace"]
            assert subprocess.check_output(window, **options) == "my %p trace.sqlite\n"
            assert server.poll() is None
        finally:
            (tmp_path / "enough").touch()
    assert set(column(steps_of(tmp_path / "my %p trace.sqlite"), "requests")) == {7}
    assert b"S3CR3T" not in (tmp_path / "my %p trace.sqlite").read_bytes()
    assert "stepped aside for Nsight Systems" in caveats(tmp_path / "run")


def test_nsys_is_asked_for_graph_nodes_children_and_a_bounded_capture(tmp_path):
    run("record", "-o", tmp_path, "--nsys", "true", env={"GPUPROBE_NSYS": "echo"})
    wanted = {"--cuda-graph-trace=node", "--trace-fork-before-exec=true", "--capture-range=nvtx"}
    assert wanted <= set((tmp_path / "nsys/nsys.log").read_text().split())


def test_the_scripts_give_the_flags_that_record_gives():
    scripts = " ".join(script.read_text() for script in SCRIPTS.iterdir()).split()
    assert {*PROFILE_FLAGS, *EXPORT_FLAGS} - set(scripts) == {"--kill=none"}


@pytest.mark.parametrize(
    ("arguments", "code", "remedy"),
    [
        (["--nsys-steps", "5", "true"], 2, "add --nsys"),
        (["--nsys", "--timing", "off", "true"], 2, "drop --timing"),
        (["--nsys", "--step", "a", "--nsys-skip", "1", "true"], 2, "gpuprobe.step"),
        (["--nsys", "no-such-program"], 127, "check the command"),
    ],
)
def test_bad_usage_starts_nothing_and_leaves_the_name_free(tmp_path, arguments, code, remedy):
    result = run("record", "-o", tmp_path, *arguments, env={"GPUPROBE_NSYS": "true"})
    assert (result.returncode, remedy in result.stderr) == (code, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("program", "words"), [("/nowhere/nsys", "install Nsight Systems"), ("true", "did not start")]
)
def test_a_missing_or_broken_nsys_is_an_error(tmp_path, program, words):
    result = run("record", "-o", tmp_path, "--nsys", "true", env={"GPUPROBE_NSYS": program})
    assert (result.returncode, words in result.stderr) == (2, True)


def test_the_server_has_its_secrets_and_no_file_of_nsyss_has(nsys, tmp_path):
    program = python("""
        import nvtx, os, subprocess, sys
        print(sys.argv[1:], *(os.environ[name] for name in ("HF_TOKEN", "ODD", "NSYS_ODD")))
        print("libm.so.6" in os.environ["LD_PRELOAD"], "/proc/" in os.environ["LD_PRELOAD"])
        child = "import nvtx, time\\nwith nvtx.annotate('a'): time.sleep(0.3)"
        own = os.environ | {"MADE_HERE": "S3CR3T"[::-1]}
        subprocess.run([sys.executable, "-c", child, "S3CR3T"[::-1]], env=own)
        """)
    env = {"HF_TOKEN": "S3CR3T-1", "ODD": "xS3CR3Tvalue2", "NSYS_ODD": "xS3CR3Tvalue3"}
    options = ["-o", tmp_path, "--nsys", "--step", "a", *program, "--api-key", "S3CR3T-4"]
    result = run("record", *options, env=nsys | env | {"LD_PRELOAD": "libm.so.6"})
    assert result.stdout == f"['--api-key', 'S3CR3T-4'] {' '.join(env.values())}\nTrue False\n"
    # The report is compressed, so its export speaks for it, as long as nothing was taken out.
    assert (tmp_path / "nsys/capture.nsys-rep").exists() and len(steps_of(tmp_path)) == 1
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert not re.search(b"S3CR3T|T3RC3S", file.read_bytes()), file


@pytest.mark.parametrize("stored", [[], ["A=S3CR3T\0GPUPROBE_NSYS_STEPS=5", "ALONE=S3CR3T"]])
def test_environments_that_reach_an_export_are_taken_out(tmp_path, stored):
    names = ["gpuprobe.step decode n=1", "Kernel<a, b=1>"]
    with closing(sqlite3.connect(tmp_path / "export")) as export, export:
        export.execute("CREATE TABLE StringIds (value TEXT)")
        export.executemany("INSERT INTO StringIds VALUES (?)", zip(names + stored))
    assert remove_environments(tmp_path / "export") == bool(stored)
    left = (tmp_path / "export").read_bytes()
    assert b"S3CR3T" not in left and all(name.encode() in left for name in names)
