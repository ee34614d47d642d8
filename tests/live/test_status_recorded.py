"""The status of a recorded server: ranks, stalls and endings."""

import json
import os
import shutil
import signal
import time

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.live.sources.locating import recording_processes
from gpuprobe.model.manifest import GPU_SAMPLES
from gpuprobe.record import environment
from gpuprobe.record.open_folder import create_or_join
from gpuprobe.render.text.status import render_status
from tests.support.commands import invoke
from tests.support.common import GPUPROBE, ROOT, analysed
from tests.support.gpu_samples import HEALTHY
from tests.support.live_servers import (  # noqa: F401
    BEGIN,
    EMPTY_STEP,
    END,
    STEP,
    VLLM,
    phase,
    puppet_fixture,
    until,
    watch_fixture,
)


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
@pytest.mark.slow_after_first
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
        load = {"record": "sample"} | HEALTHY | load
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
    assert "GPU 0: busy but drawing at most 15% of the power limit" in render_status(status)
    sample(watts=500, ahead=62)
    assert (look(2).phase, look().last_move) == (
        "starting",
        "GPU 0 drew enough power to be working",
    )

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
    assert "`gpuprobe record` saved no exit code" in " ".join(status.caveats)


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
    assert text.startswith("SYNTHETIC") and " 0%\n" in text


def test_the_view_has_each_ranks_pace_and_the_breakdown_that_report_gives(record, watch):
    folder = record("""
        import time
        gpu.set_time(time.time_ns() - 90 * 10**9)
        graph = gpu.graph_of(3)
        for _ in range(150):
            with step("decode", requests=4):
                gpu.replay(graph), gpu.allreduce(1024)
            gpu.advance(10**7)
        gpu.driver.standin_wait_for_gpu()
        """)
    status, kind = watch(folder)(), build_report(analysed(folder)).kinds["decode"]
    timed = status.ranks[0].recorded.breakdown
    assert (timed.steps, timed.headlines) == (kind.timed_steps, kind.headlines)
    *_, pace, breakdown = (block.splitlines() for block in render_status(status).split("\n\n"))
    assert pace[1].split() == ["Rank", "steps/s", "batch", "p50", "ms", "p99", "ms", "replayed"]
    period = f"{kind.period_ns.median / 1e6:.2f}"
    assert pace[2].split() == ["0", "0.0", "4", period, period, "100%"]
    assert breakdown[2].split()[1:3] in (["1", "min"], ["2", "min"])
    assert f"{kind.headlines['host'].ns.median / 1e6:.2f}" in breakdown[2].split()
    assert max(map(len, pace + breakdown)) <= 100


def test_the_view_does_not_take_unrecognised_communication_for_none(record, watch):
    folder = record("""
        recorder().facts(rank=0, world_size=2)
        for _ in range(30):
            with step("decode", requests=4):
                gpu.kernel("kernel_7f3a")
        gpu.driver.standin_wait_for_gpu()
        """)
    status = watch(folder)()
    assert status.ranks[0].recorded.breakdown.headlines["communication"].ns is None
    assert "Communication is not known: no collective was recognised." in render_status(status)


@pytest.mark.slow
def test_a_hang_after_max_size_was_passed_is_a_stall(puppet, watch, folder):
    server = puppet(before=[*GPUPROBE, "record", "-o", folder, "--max-size", "1M", "--"], name="w")
    server(f"be_rank(0), len([({STEP}) for _ in range(200_000)]), {BEGIN}")
    assert not list(folder.glob("processes/*-0.gpsteps")), "the first steps are gone"
    look = watch(folder)
    status = [look(seconds) for seconds in (0, 59, 2)][-1]
    assert status.phase == "stalled"
    assert status.ranks[0].recorded.steps == {"decode": {"unknown": 200_000}}


def test_a_worker_whose_file_was_deleted_and_written_again_is_found(workers, watch, folder):
    ranks = workers()
    for rank in ranks:
        rank(STEP)
    for file in (files := list(folder.glob("processes/*.gprec"))):
        file.unlink()
    until(lambda: all(file.exists() for file in files))
    assert recording_processes(folder, [r.pid for r in ranks]) == {r.pid: r.pid for r in ranks}
    assert recording_processes(folder, [os.getpid()]) == {}
    assert [rank.process for rank in watch(folder)().ranks] == ["running"] * 2


def verdict_of(folder):
    result = invoke("verify", folder, "--format", "json")
    assert result.exit_code == 3
    found = json.loads(result.stdout)
    return " ".join([found["message"], *found["caveats"]])


def test_verify_says_at_each_stage_that_the_server_is_starting(recorded, folder, tmp_path):
    server = recorded()
    stages = {
        "0": "no process has recorded",
        f"be_front_end(), {VLLM}": "only its front end",
        "be_rank(0)": "yet to warm up",
        phase("load_model"): "yet to warm up",
        (capture := phase("capture", is_open=True)): "capturing graphs",
        capture.replace("}", ", 'duration_ns': 1}") + f", {phase('warm_up')}": "no request yet",
    }
    for expression, words in stages.items():
        server(expression)
        said = verdict_of(folder)
        assert said.startswith("the server is starting") and words in said
        assert "no CUDA" not in said and "No process attached" not in said
    assert "server is starting" in invoke("report", folder).stdout
    assert "starting" not in verdict_of(shutil.copytree(folder, tmp_path / "copy"))

    server.kill()  # `record` too, so that no end is noted.
    until(lambda: "holds no CUDA activity" in verdict_of(folder))


def test_a_folder_of_env_is_starting_only_while_its_server_lives(puppet, variables, folder):
    assert "starting" not in verdict_of(folder)
    server = puppet(env=variables)
    assert "no process has recorded" in verdict_of(folder)
    server(f"be_rank(0), {VLLM}, {phase('load_model', is_open=True)}")
    assert "loading the model" in verdict_of(folder)
    server.kill()
    assert "starting" not in verdict_of(folder)
