"""The status of a recorded server: ranks, stalls and endings."""

import json
import os
import signal
import time

import pytest

from gpuprobe.record import environment
from gpuprobe.record.manifest import GPU_SAMPLES
from gpuprobe.record.open_folder import create_or_join
from gpuprobe.render.status_text import render_status
from tests.live import puppet_fixture, until, watch_fixture  # noqa: F401
from tests.support import GPUPROBE, ROOT

BEGIN, END = "native.begin_step('decode', 1, 1), until_open_step_is_written()", "native.end_step()"
STEP = f"native.begin_step('decode', 1, 1), {END}"
EMPTY_STEP = f"native.begin_step('empty', 0, 0), {END}"
VLLM = "native.facts(engine={'name': 'vllm'})"


def phase(name, is_open=False):
    ended = "" if is_open else ", 'duration_ns': 1"
    return f"native.facts(phase={{'name': {name!r}, 'start_ns': {time.time_ns()}{ended}}})"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def variables(folder):
    options = environment.Options("off", None, 1 << 28)
    create_or_join(folder, options)
    return environment.recording_environment({"PYTHONPATH": str(ROOT)}, folder, options)


@pytest.fixture
def workers(puppet, variables):
    def start():
        ranks = [puppet(name="worker", env=variables) for _ in range(2)]
        for number, rank in enumerate(ranks):
            rank(f"be_rank({number})")
        return ranks

    return start


@pytest.mark.parametrize(
    ("first", "second", "stopped", "lagging"),
    [
        (BEGIN, "0", None, [1]),
        (BEGIN, STEP, None, [0]),
        ("0", STEP, None, [0]),
        (BEGIN, BEGIN, None, []),
        (BEGIN, BEGIN, 1, [1]),
        ("0", "0", 0, [0]),
    ],
)
def test_a_stall_names_the_rank_that_the_others_wait_for(
    workers, watch, folder, first, second, stopped, lagging
):
    ranks, look = workers(), watch(folder)
    assert (look().phase, look().takes_requests) == ("starting", False)
    for rank in ranks:
        rank(STEP)
    assert look().takes_requests and look(1000).phase == "ready"

    ranks[0](first), ranks[1](second)
    if stopped is not None:
        ranks[stopped].freeze()
    assert look().phase != "stalled" and look(59).phase != "stalled"
    ranks[0 if stopped == 1 else 1]("burn()")
    status = look(2)
    assert (status.phase, status.lagging_ranks) == ("stalled", lagging)
    assert [cause.id for cause in status.causes] == ["stopped-process"] * (stopped is not None)


def test_vllm_is_ready_with_its_front_end_and_idle_after_its_empty_step(
    puppet, workers, variables, watch, folder, tmp_path
):
    front = puppet(tmp_path / "log", env=variables)
    front("load()")
    ranks, look = workers(), watch(folder)
    for rank in ranks:
        rank(f"{VLLM}, {phase('load_model')}")
    ranks[1](phase("profile_and_compile", is_open=True))
    look()
    status = look()
    assert (status.phase, status.lagging_ranks) == ("loading", [0])
    assert [rank.phase for rank in status.ranks] == ["loading", "compiling"]

    ranks[1].kill()
    status = look()
    assert (status.phase, status.ranks[1].phase) == ("failed", "failed")

    front.kill(), ranks[0].kill()
    time.sleep(0.06)  # Beyond the grain of the clocks that tell two starts apart.
    front = puppet(tmp_path / "log", env=variables)
    look()
    assert (look().phase, look().ranks) == ("starting", [])
    front("load()")
    ranks = workers()
    for rank in ranks:
        rank(f"{VLLM}, {phase('warm_up')}")
    status = look()
    assert (status.phase, [rank.phase for rank in status.ranks]) == ("starting", ["ready"] * 2)
    front("announce(), listen()")
    assert look().takes_requests

    for rank in ranks:
        rank(STEP)
    assert [look(seconds).phase for seconds in (0, 30, 40)] == ["serving", "serving", "stalled"]
    for rank in ranks:
        rank(EMPTY_STEP)
    assert [look(seconds).phase for seconds in (0, 1000)] == ["ready", "ready"]


@pytest.fixture
def recorded(puppet, folder):
    record = [*GPUPROBE, "record", "-o", folder, "--nvml-interval", "0", "--"]
    return lambda: puppet(before=record)


def test_gpus_that_spin_at_low_power_are_no_progress(recorded, watch, folder):
    server = recorded()
    server(f"load(), be_rank(0), {phase('init_device', is_open=True)}")
    look = watch(folder)
    look(), look(58)

    def sample(watts, ahead):
        times = [int((time.time() + ahead - age) * 1e9) for age in (2, 0)]
        load = {"utilisation_percent": 100, "power_mw": watts * 1000, "power_limit_mw": 600_000}
        lines = [
            json.dumps(load | {"time_ns": moment, "gpu": gpu, "pids": [pid]}) + "\n"
            for moment in times
            for gpu, pid in enumerate([server.pid, 1 << 30])
        ]
        (folder / GPU_SAMPLES).write_text("".join(lines))

    sample(watts=90, ahead=60)
    server("burn()")
    status = look(2.5)
    assert (status.phase, [cause.id for cause in status.causes]) == ("stalled", ["gpus-spinning"])
    assert "GPU 0: busy at no more than 15% of the power limit" in render_status(status)
    sample(watts=500, ahead=62)
    assert (look(2).phase, look().last_move) == ("starting", "GPU 0 drew working power")

    server("os._exit(7)")
    server.process.wait()
    assert (look().phase, look().exit_code) == ("failed", 7)


def test_a_server_that_outlives_a_killed_record(recorded, watch, folder):
    server = recorded()
    server("come_up()")
    os.kill(server.process.pid, signal.SIGKILL)
    until(lambda: (found := watch(folder)()).takes_requests and "log" in found.sources)
    assert watch(pid=server.pid)().phase == "ready"

    server.kill()
    status = until(lambda: (found := watch(folder)(10)).alive is False and found)
    assert (status.phase, status.exit_code) == ("failed", None)
    assert "`record` noted no exit code" in " ".join(status.caveats)


def test_another_hosts_open_step_may_be_a_stall_or_a_death(workers, watch, folder, monkeypatch):
    for rank in workers():
        rank(BEGIN)
        rank.kill()
    assert watch(folder)().phase == "stopped"
    monkeypatch.setattr("platform.node", lambda: "elsewhere")
    status = watch(folder)(100)
    assert (status.phase, status.alive, status.takes_requests) == ("unknown", None, None)


def test_the_share_replayed_is_from_launches_and_never_the_engines_word(record, watch):
    folder = record("""
        from gpuprobe.engines.native import recorder
        for _ in range(4):
            with step("decode", requests=1):
                recorder().decide_step("full", 1, "graph-matches")
                gpu.allreduce(1024)
        """)
    status = watch(folder)()
    assert (status.phase, status.exit_code) == ("stopped", 0)
    assert status.ranks[0].recorded.replayed_share == 0
    text = render_status(status)
    assert text.startswith("SYNTHETIC") and " 0% " in text
