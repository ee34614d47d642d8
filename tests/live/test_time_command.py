"""`gpuprobe time`, and the windows that are timed unasked, on ranks of the stand-in under load."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from gpuprobe.live.recording.timing_now import living_workers
from tests.support.common import GPUPROBE, ROOT, as_json, run, steps_of, unwrapped
from tests.support.live_servers import until
from tests.support.recordings import decode_loop


class Loaded:
    def __init__(self, folder, standin):
        self.folder, self.run, self.standin, self.process = folder, folder / "run", standin, None

    def start(self, ranks, parallelism="tensor", *options, load=True, **env):
        program = [sys.executable, "-m", "tests.support.programs.loaded_ranks", self.folder, ranks]
        command = [*GPUPROBE, "record", "-o", self.run, *options, "--", *program, parallelism]
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {"STANDIN": str(self.standin)} | env,
            cwd=ROOT,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        until(lambda: len(living_workers(self.run) or []) == ranks)
        if load:
            self.switch_on("load", for_steps=30)
        return self.run

    def steps(self):
        return min(file.steps for file in living_workers(self.run))

    def switch_on(self, name, for_steps):
        (self.folder / name).touch()
        wanted = self.steps() + for_steps
        until(lambda: self.steps() >= wanted)

    def stop(self):
        (self.folder / "stop").touch()
        assert self.process.wait(60) == 0

    def timed(self, cause):
        """For each rank, its steps in such windows, counted without the empty ones."""
        rows = [row for row in steps_of(self.run) if row["kind"] != "empty"]
        return [
            [
                number
                for number, row in enumerate(row for row in rows if row["rank"] == rank)
                if row["traced_for"] == cause and row["wall_ns"] is not None
            ]
            for rank in sorted({row["rank"] for row in rows})
        ]


@pytest.fixture
def server(standin, tmp_path):
    yield (server := Loaded(tmp_path, standin))
    if server.process:
        with suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()


def test_eight_ranks_under_load_time_the_same_steps(server):
    folder = server.start(8)
    report = as_json("time", folder, "--steps", 12)
    server.stop()
    first, *others = server.timed("request")
    assert others == [first] * 7 and first == list(range(first[0], first[-1] + 1))
    decode, chosen = report["kinds"]["decode"], report["chosen"]
    assert (decode["steps"], decode["timed_steps"], decode["edge_steps_left_out"]) == (12, 12, 0)
    assert (chosen["first_index"], chosen["last_index"]) == (first[1], first[-1])
    assert [rank["steps"] for rank in report["ranks"]] == [len(first) - 1] * 8
    assert decode["allreduce"]["transfer_ns_each"], "collectives were matched between the ranks"


@pytest.mark.slow
def test_replicas_with_dummy_and_empty_steps_time_the_same_steps(server):
    report = as_json("time", server.start(4, "data"), "--steps", 10)
    server.stop()
    first, *others = server.timed("request")
    assert others == [first] * 3 and len(first) >= 11
    assert report["kinds"]["dummy"]["timed_steps"] == len(first) - 1


@pytest.mark.slow
def test_it_prints_the_formats_of_report_and_callers_take_turns(server, tmp_path):
    folder = server.start(1)
    commands = [["-o", tmp_path / name] for name in ("now.html", "now.pftrace", "now.txt")]
    callers = [subprocess.Popen([*GPUPROBE, "time", folder, *more]) for more in commands]
    assert [caller.wait(90) for caller in callers] == [0, 0, 0]
    assert "PROVEN: 20 of 20 decode steps" in (tmp_path / "now.txt").read_text()
    assert "20 of 20 decode steps" in (tmp_path / "now.html").read_text()
    assert b"gemm" in (tmp_path / "now.pftrace").read_bytes()


@pytest.mark.slow
def test_an_idle_server_cannot_tell_and_a_stopped_one_is_bad_input(server):
    folder = server.start(2, load=False)
    result = run("time", folder, "--timeout", 3)
    assert (result.returncode, result.stdout) == (3, "")
    assert "the server is idle" in result.stderr
    until(lambda: not any(file.header["progress"]["request"] for file in living_workers(folder)))
    server.switch_on("load", for_steps=60)
    server.stop()
    assert server.timed("request") == [[], []], "the request was withdrawn"
    result = run("time", folder)
    assert result.returncode == 2 and "it has stopped" in result.stderr


@pytest.mark.parametrize(
    ("options", "env", "words"),
    [
        (["--timing", "off"], {}, "start the server again without that option"),
        ([], {"STANDIN_TAKEN": "1"}, "CUPTI refused"),
        ([], {"STANDIN_VERSION": "130000"}, "13.0.0 can deadlock"),
    ],
)
@pytest.mark.slow_after_first
def test_a_server_that_cannot_be_timed_gives_the_remedy(server, options, env, words):
    result = run("time", server.start(1, "tensor", *options, **env))
    assert (result.returncode, result.stdout) == (2, "") and words in result.stderr


def test_bad_arguments(tmp_path):
    for arguments, words in [
        ([tmp_path / "none"], "no such file"),
        ([tmp_path], "not a run folder"),
        ([tmp_path, "--steps", 0], "give 1 to 1000"),
        ([tmp_path, "--timeout", "nan"], "give seconds above 0"),
    ]:
        result = run("time", *arguments)
        assert result.returncode == 2 and words in result.stderr


@pytest.mark.parametrize(("change", "what"), [("eager", "path"), ("slow", "step_time")])
@pytest.mark.slow
def test_a_change_is_timed_unasked_on_all_ranks_and_only_once(server, change, what):
    folder = server.start(2)
    server.switch_on("load", for_steps=350)
    assert server.timed("change") == [[], []]
    server.switch_on(change, for_steps=200)
    until(lambda: all(len(steps) == 6 for steps in server.timed("change")))
    (server.folder / change).unlink()
    server.switch_on("load", for_steps=200)
    server.switch_on(change, for_steps=500)
    server.stop()
    first, second = server.timed("change")
    assert first == second and len(first) == 6
    found = json.loads(run("report", folder, "--format", "json").stdout)["changes"][0]
    assert found["what"] == what and found["breakdown"]["after"]["index"] in first
    assert found["breakdown"]["before"]["index"] < found["index"] < first[0]


def test_after_the_end_of_a_short_program_there_is_nothing_to_time(record):
    result = run("time", record(decode_loop(3)))
    assert result.returncode == 2 and "gpuprobe report" in unwrapped(result.stderr)
