"""A stepped wall clock changes no age, and neither hides a stall nor makes one up."""

import os
import time

import pytest

from gpuprobe.live.recording.run import RecordedRun
from gpuprobe.model.manifest import OUTPUT
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from tests.support.common import GPUPROBE
from tests.support.live_servers import (  # noqa: F401
    BEGIN,
    STEP,
    VLLM,
    phase,
    puppet_fixture,
    until,
    watch_fixture,
)

HOUR = 3600


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def server(puppet, wall_clock, folder):
    record = [*GPUPROBE, "record", "-o", folder, "--nvml-interval", "0", "--"]
    return puppet(before=[*record, "env", f"LD_PRELOAD={wall_clock}"])


@pytest.fixture
def step_clocks(server, monkeypatch):
    def step_clocks(whose, seconds):
        if whose != "reader":
            server(f"step_wall_clock({seconds})")
        if whose != "worker":
            real = time.time_ns
            monkeypatch.setattr("time.time_ns", lambda: real() + seconds * 10**9)
            monkeypatch.setattr("time.time", lambda: time.time_ns() / 1e9)

    return step_clocks


def assert_stalls_on_time(look, phase):
    status = look(2)
    assert status.phase == phase and status.last_move_seconds < 30
    status = look(61)
    assert status.phase == "stalled" and 60 < status.last_move_seconds < 100
    return status


@pytest.mark.parametrize("seconds", [HOUR, -HOUR])
@pytest.mark.parametrize("whose", ["worker", "reader", "both"])
@pytest.mark.slow_after_first
def test_a_hung_step(server, step_clocks, watch, folder, whose, seconds):
    server(f"come_up(), be_rank(0), {VLLM}, {STEP}")
    until(lambda: "startup complete" in (folder / OUTPUT).read_text())
    earlier = watch(folder)
    earlier()
    step_clocks(whose, seconds)
    server(f"{STEP}, {BEGIN}")
    later = watch(folder)
    later()
    for look in earlier, later:
        status = assert_stalls_on_time(look, "serving")
        snapshot = status.ranks[0].recorded
        assert 0 <= snapshot.polled_ns - snapshot.step_open_since_ns < 30e9
        assert "log" in status.sources, "it is not taken for an earlier start's"


@pytest.mark.parametrize("seconds", [HOUR, -HOUR])
def test_a_start_up_whose_worker_is_stopped_and_so_notes_no_step(
    server, step_clocks, watch, folder, seconds
):
    server(f"load(), be_rank(0), {VLLM}, {phase('load_model', is_open=True)}")
    until(lambda: "Starting to load" in (folder / OUTPUT).read_text())
    server.freeze()
    earlier = watch(folder)
    earlier()
    step_clocks("reader", seconds)
    later = watch(folder)
    later()
    for look in earlier, later:
        assert_stalls_on_time(look, "loading")


@pytest.mark.parametrize("seconds", [HOUR, -HOUR])
def test_a_log_alone_goes_on_ageing(puppet, step_clocks, watch, tmp_path, seconds):
    unrecorded = puppet(log := tmp_path / "log")
    unrecorded("load()")
    unrecorded.freeze()
    look = watch(log)
    look()
    step_clocks("reader", seconds)
    assert_stalls_on_time(look, "loading")

    os.utime(log, (time.time(),) * 2)
    assert look().phase == "stalled", "a time alone is no progress"


def test_a_dead_workers_times_follow_our_clock_unless_it_was_of_another_boot(
    server, step_clocks, folder, monkeypatch
):
    def age():
        (snapshot,) = RecordedRun(folder).poll().ranks
        return (snapshot.polled_ns - snapshot.last_step_ns) / 1e9

    server(f"be_rank(0), {STEP}")
    step_clocks("both", HOUR)
    server(f"{STEP}, {BEGIN}")
    (file,) = folder.glob("processes/*.gprec")
    until(lambda: len(ProcessFile(file).wall_clock) > 1)
    server.kill()
    step_clocks("reader", HOUR)
    assert 0 <= age() < 60
    monkeypatch.setattr("gpuprobe.live.sources.clocks._own_boot", lambda: b"another")
    assert HOUR <= age() < HOUR + 60
