"""Windows that are asked for from outside, with the stand-in CUPTI."""

import os
import subprocess
import time
from contextlib import ExitStack

import pytest

from gpuprobe.live.recording import timing_request
from gpuprobe.live.recording.timing_now import listeners_of, living_workers
from gpuprobe.live.recording.timing_request import REQUEST, timing_requested
from gpuprobe.model.manifest import create_run_folder, describe_run
from gpuprobe.record.environment import Options, recording_environment
from tests.support.common import PRELUDE, ROOT, python, steps_of

RANK = """
import sys
print(flush=True)
for line in sys.stdin:
    for kind in line.split():
        with step(kind):
            if kind != "empty":
                gpu.kernel()
    gpu.driver.standin_wait_for_gpu()
    print(flush=True)
"""
FIRST_WINDOW = list(range(21))


class Server:
    """Its ranks are idle but for `serve`, and end by SIGKILL, as an engine's do."""

    def __init__(self, folder, stack, env):
        self.folder, self.stack, self.env, self.ranks = folder, stack, env, []

    def start(self, ranks=1, timing="sampled", **env):
        env = recording_environment(self.env | env, self.folder, Options(timing, None, 1 << 30))
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            process = subprocess.Popen(python(PRELUDE + RANK), env=env | place, cwd=ROOT, **pipes)
            self.ranks.append(self.stack.enter_context(process))
            self.stack.callback(process.kill)
        assert all(process.stdout.readline() for process in self.ranks)

    def serve(self, steps, kinds="decode "):
        for process in self.ranks:
            process.stdin.write(f"{kinds * steps}\n".encode())
        assert all(process.stdout.readline() for process in self.ranks)

    def asked_for(self, steps):
        listeners = listeners_of(living_workers(self.folder) or [])
        return timing_requested(self.folder, listeners, steps)

    def timed(self, rank=0):
        rows = [row for row in steps_of(self.folder) if row["kind"] != "empty"]
        return [row["index"] for row in rows if row["rank"] == rank and row["wall_ns"] is not None]


@pytest.fixture
def server(standin, tmp_path, monkeypatch):
    # A busy machine must not look like a process that has ended.
    monkeypatch.setattr(timing_request, "_PATIENCE_SECONDS", 60)
    create_run_folder(tmp_path / "run", describe_run(["ranks"], "sampled", None))
    with ExitStack() as stack:
        yield Server(tmp_path / "run", stack, os.environ | {"STANDIN": str(standin)})


def test_every_rank_times_the_same_steps_of_each_request(server):
    server.start(ranks=3)
    server.serve(30)
    with server.asked_for(4):
        server.serve(6, "empty decode ")
    server.serve(3)
    with server.asked_for(100):
        server.serve(2)
    server.serve(3)
    with server.asked_for(100):
        server.serve(2)
    # No later step closes the last window, and the ranks are still running.
    for rank in range(3):
        assert server.timed(rank) == [*FIRST_WINDOW, 31, 33, 35, 37, 45, 46, 50, 51]
    assert not list(server.folder.glob(".*"))


def test_a_request_that_is_never_withdrawn_ends_at_its_bound(server):
    server.start()
    server.serve(30)
    with server.asked_for(3):
        server.serve(3)
        time.sleep(0.3)
        server.serve(1976)
        assert server.timed() == [*FIRST_WINDOW, 30, 31, 32, *range(200, 211), *range(2000, 2006)]


def test_an_interrupted_caller_withdraws_its_request(server):
    with pytest.raises(KeyboardInterrupt), server.asked_for(3):
        assert (server.folder / REQUEST).exists()
        raise KeyboardInterrupt
    assert not (server.folder / REQUEST).exists()


@pytest.mark.slow
def test_an_older_request_and_garbage_open_no_window(server):
    path = server.folder / REQUEST
    path.write_text("7 1000 0\n* 0 30\n")
    server.start()
    server.serve(30)
    garbage = [
        b"",
        b"8 9 0\n* 0 31",
        b"9 -1 0\n* 0 32\n",
        b"10 5 x\n",
        b"11 5 0\n1-1 0 34\n",
        b"\xff" * 999,
    ]
    makers = [lambda text=text: path.write_bytes(text) for text in garbage]
    for make in *makers, lambda: os.mkfifo(path), lambda: path.write_text("7 1000 0\n* 0 30\n"):
        path.unlink()
        make()
        time.sleep(0.15)
        server.serve(1)
    with server.asked_for(1):
        server.serve(2)
    assert server.timed() == [*FIRST_WINDOW, 38]


@pytest.mark.slow
def test_unasked_windows_leave_half_of_the_budget_to_requests(server):
    server.start(GPUPROBE_RECORD_BUDGET="40")
    server.serve(300)
    for _ in range(2):
        with server.asked_for(100):
            server.serve(30)
    assert server.timed() == [*FIRST_WINDOW, *range(300, 330)]


@pytest.mark.parametrize(("timing", "timed"), [("off", []), ("full", list(range(34)))])
@pytest.mark.slow_after_first
def test_other_modes_ignore_it(server, timing, timed):
    server.start(timing=timing)
    server.serve(30)
    with server.asked_for(1):
        server.serve(2)
    server.serve(2)
    server.ranks[0].communicate()
    assert server.timed() == timed


def test_a_process_that_has_ended_is_not_waited_for_for_ever(server, monkeypatch):
    server.start()
    server.serve(1)
    request = server.asked_for(1)
    server.ranks[0].communicate()
    monkeypatch.setattr(timing_request, "_PATIENCE_SECONDS", 0.5)
    with request:
        assert (server.folder / REQUEST).exists()


def test_a_folder_that_cannot_be_written_is_reported(tmp_path, capsys):
    with timing_requested(tmp_path / "gone", [], 1):
        assert "cannot ask for timed steps" in capsys.readouterr().err
