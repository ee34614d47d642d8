"""The status of a server that is not recorded: its log and its processes."""

import os
import shutil
import signal
import sys
import time

import psutil
import pytest

from gpuprobe.live.sources.processes import Proc
from tests.support.common import column, in_own_namespaces
from tests.support.live_servers import finished_log, puppet_fixture, until, watch_fixture  # noqa: F401


@pytest.fixture
def log(tmp_path):
    return tmp_path / "server.log"


def test_it_takes_requests_only_once_it_has_said_so_and_listens(puppet, watch, log):
    look = watch(log)
    assert (look().phase, look().summary) == ("unknown", f"{log} is not there yet.")
    server = puppet(log)
    for act, phase, takes_requests in [
        ("0", "starting", False),
        ("load()", "loading", False),
        ("say('an error that harms nothing', level='ERROR')", "loading", False),
        ("announce()", "unknown", None),
        ("listen()", "ready", True),
    ]:
        server(act)
        status = look()
        assert (status.phase, status.alive, status.takes_requests) == (phase, True, takes_requests)
    server("burn()")
    assert [look(seconds).phase for seconds in (1, 86400)] == ["ready", "ready"]
    server.kill()
    assert (look().phase, look().alive, look().takes_requests) == ("failed", False, False)


@pytest.mark.parametrize(
    ("act", "words"),
    [
        ("burn()", "used CPU time"),
        ("len(open('/dev/zero', 'rb').read(1 << 19))", "read"),
        ("kept.append(b'x' * (8 << 20))", "grew in memory"),
    ],
)
def test_a_silent_start_up_is_not_stalled_while_something_moves(puppet, watch, log, act, words):
    server, look = puppet(log), watch(log)
    server("load()")
    assert [look(seconds).phase for seconds in (0, 50)] == ["loading", "loading"]
    server(act)
    assert words in look(1).last_move
    assert look(50).phase == "loading"
    status = look(20)
    assert (status.phase, status.causes) == ("stalled", [])
    assert status.phase_seconds >= 70


def test_a_build_lock_is_a_cause_only_with_no_compiler_alive(puppet, watch, log, tmp_path):
    lock = tmp_path / "extensions/py311_cu130/fused/lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    os.utime(lock, (time.time() - 7200,) * 2)
    server = puppet(log, env={"TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")})
    server("load()")
    look, nvcc = watch(log), shutil.copy(shutil.which("sleep"), tmp_path / "nvcc")
    look()
    server(f"kept.append(__import__('subprocess').Popen([{str(nvcc)!r}, '600']))")
    status = look(1)
    assert (status.phase, status.usage.compilers) == ("compiling", ["nvcc"])
    assert look(100).causes == []
    server("kept[0].kill(), kept[0].wait()")
    (cause,) = look(100).causes
    assert cause.id == "build-lock" and f"{lock} is 2 h 3 min old" in cause.message


def test_an_idle_inductor_pool_is_not_at_work(puppet, watch):
    worker = puppet()
    pool = [sys.executable, "-c", "input()#torch/_inductor/compile_worker/__main__.py"]
    worker(f"kept.append(__import__('subprocess').Popen({pool!r}, stdin=-1))")
    (child,) = psutil.Process(worker.pid).children()
    until(lambda: child.status() == psutil.STATUS_SLEEPING)
    look = watch(pid=worker.pid)
    look()
    assert (look(10).usage.processes, look(10).usage.compilers) == (2, [])


def test_running_requests_stall_even_while_the_cpu_spins(puppet, watch, log):
    server, look = puppet(log), watch(log)
    server("come_up(), report(running=1)")
    assert [look(seconds).phase for seconds in (0, 59)] == ["serving", "serving"]
    assert look().takes_requests is None
    server("burn()")
    assert look(2).phase == "stalled"
    server("report(running=0)")
    assert look(100).phase == "ready"


def test_a_stopped_server_takes_no_requests(puppet, watch, log):
    server, look = puppet(log), watch(log)
    server("come_up()")
    assert look(1000).takes_requests
    server.freeze()
    status = look(1)
    assert (status.phase, status.takes_requests) == ("ready", False)
    assert f"kill -CONT {server.pid}" in status.causes[0].message
    assert look(60).phase == "stalled"
    os.kill(server.pid, signal.SIGCONT)
    server("0")
    assert look().takes_requests


@pytest.mark.parametrize(("act", "phase"), [("load()", "loading"), ("come_up()", "ready")])
def test_a_log_alone_proves_neither_life_nor_a_stall(puppet, watch, log, act, phase):
    look = watch(finished_log(puppet, log, act))
    look()
    status = look(1000)
    assert (status.phase, status.alive) == (phase, None) and not status.takes_requests
    assert status.last_move_seconds > 86400 and "stalled without logging it" in status.caveats[0]


def test_a_reused_pid_is_not_the_server(puppet, watch, log):
    other = puppet()
    log.write_text(
        f"(APIServer pid={other.pid}) INFO 01-01 00:00:00 [a.py:1] Starting to load model m"
    )
    status = watch(log)()
    assert (status.phase, status.alive) == ("loading", None)


@pytest.mark.parametrize("act", ["come_up()", "load(), crash()"])
def test_an_earlier_start_in_the_log_is_not_the_new_ones(puppet, watch, log, act):
    server = puppet(finished_log(puppet, log, act))
    assert watch(log)().phase == "starting"
    server("print('a warning before any line of the engine', flush=True)")
    look = watch(log)
    assert (look().phase, look().takes_requests) == ("starting", False)
    server("come_up()")
    assert look().takes_requests


@pytest.mark.parametrize("how", ["moved", "truncated"])
def test_a_log_is_followed_through_a_rotation(puppet, watch, log, how):
    server, look = puppet(log), watch(log)
    server("load()")
    assert look().phase == "loading"
    if how == "moved":
        log.rename(log.with_suffix(".1"))
        server(f"os.dup2(os.open({str(log)!r}, os.O_WRONLY | os.O_CREAT), 1)")
    else:
        os.truncate(log, 0)
    # It is longer than before by the next look.
    server("announce(), listen(), print('filler\\n' * 500, flush=True)")
    assert look().takes_requests


def test_a_server_is_found_behind_tee_and_its_pipe_is_left_alone(puppet, watch, log):
    server = puppet(before=["sh", "-c", '"$@" | tee "$0"', log])
    server("come_up()")
    until(lambda: log.exists() and "startup complete" in log.read_text())
    assert watch(log)().alive
    status = watch(pid=server.pid)()
    assert (status.phase, status.sources) == ("ready", ["processes"])
    assert watch(log, pid=server.pid)().sources == ["log", "processes"]


@pytest.mark.parametrize(
    ("act", "phase", "code"),
    [("os._exit(3)", "failed", 3), ("os.kill(os.getpid(), 15)", "stopped", 143)],
)
def test_a_zombie_gives_its_exit_code(puppet, watch, log, act, phase, code):
    server = puppet(log)
    server("load()")
    look = watch(pid=server.pid)
    assert look().phase == "loading"
    server(act)
    until(lambda: psutil.Process(server.pid).status() == psutil.STATUS_ZOMBIE)
    assert (look().phase, look().exit_code) == (phase, code)


def test_the_servers_own_key_is_masked_in_a_failure(puppet, watch, log):
    server = puppet(log, flags=["--api-key", "S3CR3TS3CR3T"])
    server("load(), crash('S3CR3TS3CR3T is wrong')")
    status = watch(log)()
    assert status.phase == "failed" and "*** is wrong" in " ".join(status.failure.lines)
    assert "S3CR3T" not in repr(status)


def test_sglangs_log_shows_the_rank_that_lags(watch, log):
    lines = [f"TP{rank}] Init torch distributed begin." for rank in (0, 1)]
    lines.append("TP0] Load weight begin. avail mem=9.00 GB")
    log.write_text("".join(f"[2026-01-01 00:00:00 {line}\n" for line in lines))
    assert watch(log)().lagging_ranks == [1]


def test_a_server_in_a_pid_namespace_of_its_own_is_found(puppet, watch, log):
    server = puppet(log, before=in_own_namespaces("--pid", "--fork"))
    server("come_up()")
    status = watch(log)()
    assert (server.pid, status.alive, status.takes_requests) == (1, True, True)


def test_front_ends_are_told_by_their_command_line():
    cases = [
        {"line": "/env/bin/python3.12 /env/bin/vllm serve m --port 81", "port": 81},
        {"line": "python -u -m vllm.entrypoints.openai.api_server --port=82", "port": 82},
        {"line": "python3 -m sglang.launch_server --model m --port 83", "port": 83},
        {"line": "vllm serve m", "port": None},
        {"line": "python /env/bin/vllm bench serve", "port": None},
        {"line": "python -m gpuprobe record -- vllm serve m", "port": None},
        {"line": "docker run vllm/vllm-openai vllm serve m", "port": None},
    ]
    procs = [Proc(1, 1, 0, 0, "x", c["line"].split(), "running", 0, 0, 0, 0) for c in cases]
    assert [proc.port for proc in procs] == column(cases, "port")
