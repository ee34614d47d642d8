"""What is left around a server is not the server: wrappers, old lines, pipes and guesses."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from gpuprobe.live.sources.pipes import Feeder, feeder_of, leave
from gpuprobe.render.prometheus import render_prometheus
from gpuprobe.util.errors import InputError
from tests.support.commands import invoke
from tests.support.common import run
from tests.support.live_servers import finished_log, puppet_fixture, until, watch_fixture  # noqa: F401

BAD_FLAG = "print('vllm: error: unrecognized arguments: --x', flush=True)"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "server.log"


@pytest.fixture
def start():
    """Gives the process once `program` runs in it or below it."""
    started = []

    def start(command, program, **options):
        started.append(subprocess.Popen(list(map(str, command)), start_new_session=True, **options))
        until(lambda: runs(started[-1].pid, program))
        return started[-1]

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def runs(pid, program):
    with contextlib.suppress(psutil.NoSuchProcess):
        top = psutil.Process(pid)
        return any(p.name() == program for p in [top, *top.children(recursive=True)])


@pytest.mark.parametrize(
    "wrapper",
    [
        ["sh", "-c", '"$@"; sleep 600; true', "sh"],
        [sys.executable, "-c", "import os, sys; os.spawnv(0, sys.argv[1], sys.argv[1:]); input()"],
    ],
)
def test_a_wrapper_that_outlives_the_server_is_no_sign_of_life(puppet, watch, log, wrapper):
    server = puppet(log, before=wrapper)
    server("come_up()")
    os.kill(server.pid, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(server.pid))
    look = watch(log)
    for status in look(), watch(pid=server.process.pid)():
        assert (
            not status.takes_requests and f"not listening on port {server.port}" in status.summary
        )
    server.kill()
    assert not look().takes_requests


@pytest.mark.parametrize(
    ("act", "phase"), [("come_up()", "unknown"), ("load(), crash()", "starting")]
)
def test_a_launchers_greeting_does_not_renew_the_last_start(puppet, watch, start, log, act, phase):
    with open(finished_log(puppet, log, act), "ab") as output:
        start(["sh", "-c", "echo starting; sleep 600; true"], "sleep", stdout=output)
    look = watch(log)
    assert look().phase == phase and not look().takes_requests
    puppet(log)("come_up()")
    assert look().takes_requests


def test_an_unrelated_pid_does_not_vouch_for_an_old_log(puppet, watch, start, log):
    finished_log(puppet, log, "come_up()")
    for other in start(["sleep", 600], "sleep"), puppet(name="other.py"):
        assert not watch(log, pid=other.pid)().takes_requests


def test_a_server_that_we_do_not_recognise_passes_on_its_own_word(puppet, watch, log, tmp_path):
    text = finished_log(puppet, tmp_path / "played", "come_up()").read_text()
    player, look = puppet(log, name="player.py"), watch(log)
    assert not look().takes_requests
    player(f"print({text!r}, flush=True)")
    assert look().takes_requests and watch(log)().takes_requests
    assert watch(pid=player.pid)().takes_requests


def test_an_old_ending_waits_for_the_new_start_and_no_longer(puppet, watch, log):
    server = puppet(finished_log(puppet, log, BAD_FLAG))
    server("print('a warning', flush=True)")
    look = watch(log)
    assert look().phase == "starting"
    server(BAD_FLAG)
    server.kill()
    assert look().phase == "failed"


def test_a_bad_flag_fails_while_its_wrapper_lives(puppet, watch, log):
    server = puppet(log, before=["sh", "-c", '"$@"; sleep 600; true', "sh"])
    server(BAD_FLAG)
    os.kill(server.pid, signal.SIGKILL)
    until(lambda: runs(server.process.pid, "sleep"))
    assert watch(log)().phase == "failed"


def test_a_server_can_still_print_when_wait_has_left_its_pipe(puppet, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    server = puppet(fifo)
    server("come_up()")
    result = run("wait", "-", "--timeout", 60, stdin=reader)
    os.close(reader)
    assert result.returncode == 0
    assert server("print('x' * (1 << 20), flush=True)") == "None\n"


@pytest.mark.parametrize(
    ("line", "feeder", "is_drained"),
    [
        ("docker logs", Feeder.CONTAINER_LOG, False),
        ("journalctl logs", Feeder.JOURNAL, False),
        ("docker run", Feeder.CLIENT, False),
        ("server run", Feeder.PROGRAM, True),
    ],
)
def test_only_what_may_be_a_server_is_drained(start, tmp_path, capsys, line, feeder, is_drained):
    name, verb = line.split()
    shutil.copy("/bin/sh", tmp_path / name)
    (tmp_path / name).chmod(0o755)
    (tmp_path / verb).write_text("read line")
    reader, writer = os.pipe()
    through_tee = start(["tee"], "tee", stdin=subprocess.PIPE, stdout=writer)
    start([f"./{name}", verb], name, cwd=tmp_path, stdin=subprocess.PIPE, stdout=through_tee.stdin)
    assert feeder_of(reader) is feeder
    leave(reader, feeder)
    os.close(reader)
    with contextlib.nullcontext() if is_drained else pytest.raises(BrokenPipeError):
        os.write(writer, b"a line\n")
    os.close(writer)
    assert ("nothing reads the pipe" in capsys.readouterr().err) == (feeder is Feeder.CLIENT)


def test_what_tail_replays_is_no_sign_of_life(puppet, watch, start, log, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(fifo, "r+b", buffering=0) as pipe:
        start(["tail", "-n+1", "-F", finished_log(puppet, log, "come_up()")], "tail", stdout=pipe)
    look = watch(fifo)
    until(lambda: look().phase == "ready")
    assert not look().takes_requests and "only old lines" in " ".join(look().caveats)
    puppet(log)("come_up()")
    until(lambda: look().takes_requests)


def test_a_port_that_is_not_given_is_not_guessed(puppet, watch):
    server = puppet(before=["sh", "-c", 'exec "$1" "$2" serve --config c.yaml', "sh"])
    look = watch(pid=server.pid)
    assert [look(seconds).phase for seconds in (0, 100, 100)] == ["unknown"] * 3
    server("listen()")
    assert look(100).takes_requests


def test_a_socket_file_counts_as_a_port(puppet, watch):
    server = puppet(flags=["--uds", name := f"@gpuprobe-test-{os.getpid()}"])
    look = watch(pid=server.pid)
    assert look().phase == "starting"
    server(f"kept.append(socket.create_server({chr(0) + name[1:]!r}, family=socket.AF_UNIX))")
    assert look(100).takes_requests


@pytest.mark.parametrize("act", ["load()", "come_up()"])
def test_an_old_lock_is_not_blamed_beside_a_stopped_process(puppet, watch, log, tmp_path, act):
    (tmp_path / "fused").mkdir()
    (tmp_path / "fused/lock").touch()
    server, look = puppet(log, env={"TORCH_EXTENSIONS_DIR": str(tmp_path)}), watch(log)
    server(act)
    server.freeze()
    look()
    status = look(100)
    assert (status.phase, [c.id for c in status.causes]) == ("stalled", ["stopped-process"])


def test_a_stale_count_of_requests_is_no_stall(puppet, watch, log):
    server, look = puppet(log), watch(log)
    server("come_up(), report(running=1)")
    assert [look(seconds).phase for seconds in (0, 100)] == ["serving", "unknown"]
    server.freeze()
    assert look(100).phase == "stalled"


def test_a_log_alone_gives_no_duration_and_no_lag(puppet, watch, log):
    worker = "say('Starting to load model m...', 'Worker_TP1')"
    status = watch(finished_log(puppet, log, "load()", worker))()
    assert (status.phase, status.phase_seconds) == ("loading", None)
    assert status.ranks and "rank_lagging" not in render_prometheus(status)


def test_a_program_that_marks_no_steps_has_no_rate(record):
    result = invoke("status", record("gpu.kernel()"), "--format", "json")
    (rank,) = json.loads(result.stdout)["ranks"]
    assert rank["recorded"]["steps_per_second"] is None


def test_wait_refuses_an_old_file_of_another_kind(watch, log, monkeypatch):
    monkeypatch.setattr("gpuprobe.live.watcher._OPENING_SECONDS", 0)
    log.write_text("host:1:1 [0] NCCL INFO Init COMPLETE\n")
    assert invoke("wait", log, "--timeout", 0.7).exit_code == 3
    os.utime(log, (time.time() - 600,) * 2)
    with pytest.raises(InputError, match="no line from vLLM"):
        invoke("wait", log, "--timeout", 60)
    assert "is not a run folder yet" in watch(log.parent)().summary


def test_sglangs_port_says_nothing_of_its_warm_up(puppet, watch):
    server = puppet(name="sglang")
    server("listen()")
    assert "before it warms up" in " ".join(watch(pid=server.pid)().caveats)
