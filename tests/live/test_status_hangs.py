"""Hangs that look like rest, and rest that looks like a hang."""

import json
import os
import signal
import socket
import time

import pytest

from gpuprobe.live.polling import outcome_of
from gpuprobe.live.status import Status
from gpuprobe.render.prometheus import render_prometheus
from tests.support.commands import invoke
from tests.support.common import GPUPROBE
from tests.support.live_servers import puppet_fixture, until, watch_fixture  # noqa: F401
from tests.support.server_logs import access, sglang, sglang_opening, statistics

PREFILL = sglang("Prefill batch, #new-seq: 2, #new-token: 9, #running-req: 0, #queue-req: 0")
ANSWER, CHECK = access("POST /generate", second=0), access("GET /health", second=0)
STEP = "native.begin_step('decode', 2, 2), native.end_step()"
EMPTY_STEP = "native.begin_step('empty', 0, 0), native.end_step()"


def decode(queued=0):
    return sglang(f"Decode batch, #running-req: 2, cuda graph: True, gen, #queue-req: {queued}")


def write(server, text):
    server(f"print({text!r}, end='', flush=True)")


def start_sglang(server, **settings):
    write(
        server,
        sglang_opening(port=server.port, **settings) + sglang("The server is fired up and ready"),
    )
    server("listen()")
    return server


@pytest.fixture
def log(tmp_path):
    return tmp_path / "server.log"


@pytest.fixture
def recorded(puppet, tmp_path):
    folder = tmp_path / "run"

    def start(engine):
        server = puppet(
            before=[*GPUPROBE, "record", "-o", folder, "--nvml-interval", "0", "--"], name=engine
        )
        server(
            f"be_front_end().facts(rank=0, world_size=1, group=0, engine={{'name': {engine!r}}})"
        )
        server("native.expect_steps()")
        return server

    def saved(words):
        until(lambda: words in (folder / "output.log").read_text())

    return start, folder, saved


@pytest.mark.parametrize(
    ("lines", "settings", "polls", "phase"),
    [
        (PREFILL + decode() + CHECK, {}, False, "stalled"),
        (PREFILL + decode() + ANSWER + PREFILL, {}, False, "stalled"),
        (ANSWER + PREFILL + decode(queued=5), {}, False, "stalled"),
        (ANSWER + PREFILL + decode(queued=5), {}, True, "unknown"),
        (PREFILL + decode() + ANSWER, {}, False, "ready"),
        (ANSWER + PREFILL + decode(), {}, False, "ready"),
        (ANSWER + PREFILL + decode(), {"sleep_on_idle": False}, False, "stalled"),
        (PREFILL + PREFILL + decode() + ANSWER, {}, True, "ready"),
        (PREFILL + PREFILL + decode() + ANSWER, {"sleep_on_idle": True}, False, "ready"),
        (PREFILL + decode(), {"log_level_http": "warning"}, False, "ready"),
    ],
    ids=range(10),
)
def test_a_silent_sglang_is_frozen_or_idle(puppet, watch, log, lines, settings, polls, phase):
    server, look = start_sglang(puppet(log, name="sglang"), **settings), watch(log)
    write(server, lines)
    look(), look(70)
    server("burn(0.1)" if polls else "0")
    status = look(1)
    assert (status.phase, bool(status.takes_requests)) == (phase, phase == "ready")


def test_clients_that_still_wait_show_that_a_stream_is_unfinished(puppet, watch, log):
    server, look = start_sglang(puppet(log, name="sglang")), watch(log)
    write(server, ANSWER * 2 + PREFILL + decode())
    with (
        socket.create_connection(("127.0.0.1", server.port)),
        socket.create_connection(("127.0.0.1", server.port)),
    ):
        server("kept.extend([kept[0].accept(), kept[0].accept()])")
        assert [look(seconds).phase for seconds in (0, 70)] == ["serving", "stalled"]
    assert look(1).phase == "ready"


@pytest.mark.parametrize(
    "settings",
    [{"log_level_http": "warning"}, {"uvicorn_access_log_exclude_prefixes": ["/metrics"]}],
)
def test_a_scraper_that_is_not_logged_is_no_waiting_client(puppet, watch, log, settings):
    server, look = start_sglang(puppet(log, name="sglang"), **settings), watch(log)
    write(server, PREFILL + decode() + ANSWER)
    with socket.create_connection(("127.0.0.1", server.port)):
        server("kept.append(kept[0].accept())")
        assert [look(seconds).phase for seconds in (0, 70)][-1] == "ready"


def test_failed_checks_that_stop_may_have_passed_unlogged(puppet, watch, log):
    server, look = start_sglang(puppet(log, name="sglang"), log_level_http="warning"), watch(log)
    write(server, "".join(sglang("Health check failed. Server", second=n) for n in (60, 200)))
    assert [look(seconds).phase for seconds in (0, 2, 200)][1:] == ["stalled", "unknown"]


def test_a_recorded_sglang_that_freezes_between_steps(recorded, watch):
    start, folder, saved = recorded
    server = start_sglang(start("sglang"))
    server(STEP), saved("fired up")
    look = watch(folder)
    assert [look(seconds).phase for seconds in (0, 70)] == ["serving", "stalled"]
    assert 'gpuprobe_phase{phase="stalled"} 1' in render_prometheus(look())
    write(server, ANSWER * 2), saved("POST")
    assert (look().phase, look().causes) == ("ready", [])


def test_health_checks_do_not_make_a_hung_vllms_log_new(puppet, watch, log):
    server = puppet(log, env={"TZ": "Asia/Tokyo"})
    server("come_up(), report(running=1)")
    write(server, access("GET /health") + access("GET /metrics"))
    os.utime(log, (time.time() + 1000,) * 2)
    look = watch(log)
    look(1000), server("burn()")
    status = look(1)
    assert status.phase == "stalled" and status.last_move_seconds > 990


@pytest.mark.parametrize(("version", "phase"), [("0.35.0", "stalled"), ("0.16.0", "unknown")])
def test_vllm_at_rest_with_requests_and_no_tokens(puppet, watch, log, version, phase):
    server, look = puppet(log), watch(log)
    write(server, f"INFO 08-04 07:00:00 [a.py:1] vLLM API server version {version}\n")
    server("announce(), listen()")
    write(server, statistics(3, 70, tokens=0.0).partition(") ")[2])
    assert [look(seconds).phase for seconds in (0, 70)][-1] == phase


def test_spinning_after_nccls_start_is_a_stall(puppet, watch, log):
    server, look = puppet(log), watch(log)
    server("say('vLLM API server version 0.35.0'), say('vLLM is using nccl==2.28.9', 'Worker')")
    assert (look().summary, look().causes) == ("It is setting up NCCL.", [])
    look(60), server("burn()")
    status = look(1)
    assert status.phase == "stalled" and "NCCL_P2P_DISABLE=1" in status.causes[0].message


def test_a_recording_that_ends_early_leaves_it_to_the_log(recorded, watch):
    start, folder, saved = recorded
    server = start("vllm")
    server(f"come_up(), {STEP}, {EMPTY_STEP}"), saved("startup complete")
    look = watch(folder)
    assert look(5).phase == "ready"
    server.freeze()
    (file,) = folder.glob("processes/*.gprec")
    os.rename(file, file.with_suffix(".moved"))
    os.mkdir(file)  # So it cannot be written again.
    os.kill(server.pid, signal.SIGCONT)
    assert (look(5).phase, look().takes_requests) == ("unknown", None)
    server("report(running=0)"), saved("Running: 0")
    assert look(1).phase == "ready"
    server("report(running=2)"), saved("Running: 2")
    look(), look(70), server("burn()")
    assert look(1).phase == "stalled"


@pytest.mark.parametrize("steps", ["0", f"{STEP}, {EMPTY_STEP}"])
def test_requests_that_no_step_shows_are_reported(recorded, watch, steps):
    start, folder, saved = recorded
    server = start("vllm")
    server(f"come_up(), {steps}"), saved("startup complete")

    def reported():
        verdict = json.loads(invoke("verify", folder, "--format", "json").stdout)
        causes = [cause.id for cause in watch(folder)(40).causes]
        advice = {finding["id"]: finding["advice"] for finding in verdict["findings"]}
        return (
            "unseen-steps" in causes,
            "--distributed-executor-backend mp" in advice.get("unseen-steps", ""),
            "no step was seen" in verdict["message"],
        )

    assert reported() == (False,) * 3
    write(server, access("POST /v1/completions")), saved("POST")
    assert reported() == (steps == "0",) * 3
    later = time.time() + 40
    stamp = time.strftime("%m-%d %H:%M:%S", time.localtime(later))
    rates = "Avg prompt throughput: 1.0 tokens/s, Avg generation throughput: 9.0 tokens/s"
    write(server, f"INFO {stamp} [loggers.py:1] {rates}, Running: 0 reqs\n"), saved("Running")
    os.utime(folder / "output.log", (later,) * 2)
    assert reported() == (True,) * 3


@pytest.mark.parametrize(("moved_ago", "exit_code"), [([1, 2, 3], 3), ([1, 2, 0], 0)])
def test_wait_passes_a_busy_server_only_once_it_moves(moved_ago, exit_code):
    now = [0]

    def statuses():
        for now[0], ago in enumerate(moved_ago):
            yield Status(1, False, "serving", [], takes_requests=True, last_move_seconds=ago)

    assert outcome_of(statuses(), clock=lambda: now[0])[0] == exit_code


def test_a_label_holds_no_control_character():
    status = Status(
        1, False, "ready", [], engine="vllm", engine_version='1\x1b[2J\x07\x9b\r\n"\ud800'
    )
    (line,) = [line for line in render_prometheus(status).split("\n") if "info{" in line]
    assert line.endswith(r'version="1\\x1b[2J\\x07\\x9b\\r\n\"\\ud800"} 1')
