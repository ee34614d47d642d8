"""`gpuprobe accept` around a mock server that runs its steps on the stand-in GPU."""

import json
import os
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support.accept_runs import NO_KEYS, SMALL, accept, by_name, mock_command, saved
from tests.support.common import GPUPROBE, ROOT, as_json, column, python, run, steps_of, unwrapped
from tests.support.live_servers import until
from tests.support.programs.mock_server import RIGHT_ANSWERS, serving
from tests.support.real_servers import free_port

KEY = "correct-horse-battery"


@pytest.fixture
def gpu(standin):
    return {"STANDIN": str(standin)}


def living(pid_file):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, pid_file.read_text().split()) if is_alive(pid)]


def test_a_sound_server_passes_with_proven_paths_and_leaves_nothing_behind(gpu, tmp_path):
    folder, pids = tmp_path / "new", tmp_path / "pids"
    server = ["sh", "-c", 'echo "given $VLLM_API_KEY"; shift; exec "$@"', "sh", f"--api-key={KEY}"]
    server += mock_command(key=KEY, stray=str(pids), context=300)
    options = ["--long-context", "--require", "decode=full", "--require", "mixed=piecewise"]
    result, found = accept(folder, *options, "--", *server, env=gpu | {"VLLM_API_KEY": KEY})

    assert (result.returncode, found["verdict"], found["correctness"]) == (0, "passed", "passed")
    assert result.stdout.startswith("SYNTHETIC") and "\nPASSED: " in result.stdout
    assert found["synthetic"] and not found["warm"] and found["cold_start_s"] > 0
    assert set(by_name(found["rows"], "status").values()) == {"exercised"}
    steps = by_name(found["rows"], "steps")
    assert {name: sample["paths"] for name, sample in steps.items()} == {
        "single": {"full": 1},
        "batch": {"full": 1},
        "mixed": {"piecewise": 1},
    }
    assert [steps[name]["requests"]["median"] for name in ("single", "batch")] == [1, 4]
    # Three repeats of two requests, and five requests to time: none of the warm-up's steps.
    assert steps["single"]["steps"] == (3 * 2 + 5) * 23
    assert all(sample["evidence"].get("executed") for sample in steps.values())
    for row in found["rows"]:
        requests = row["load"]["requests"]
        assert column([row["warm_up"], *row["repeats"]], "completed") == [requests] * 4
        assert row["latency"]["output_tokens"] == 3 * requests * 24
        assert row["latency"]["itl_ms"]["samples"] == 3 * requests * 23
    assert "284 tokens was served" in by_name(found["answers"], "reason")["long-context"]

    assert not living(pids) and "warning" not in result.stderr
    assert as_json("verify", folder)["verdict"] == "proven"
    assert as_json("report", folder)["manifests"][0]["exit_code"] == 128 + signal.SIGTERM
    assert "given ***" in (folder / "output.log").read_text()
    kept = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    assert not any(
        KEY.encode() in data for data in [*kept, (result.stdout + result.stderr).encode()]
    )


@pytest.mark.slow
def test_an_eager_server_fails_the_default_and_an_unmixed_row_is_not_exercised(gpu, tmp_path):
    server = mock_command(paths={}, mixes=False, max_requests=3, context=40)
    one_of_two = gpu | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    result, found = accept(tmp_path / "new", "--format", "json", "--", *server, env=one_of_two)
    assert json.loads(result.stdout) == found and found["lacks"] == "rank 1"
    assert (result.returncode, found["required"]["verdict"]) == (1, "failed")
    assert "decode=graph does not hold" in found["message"]
    single, batch, mixed = found["rows"]
    assert single["steps"]["paths"] == batch["steps"]["paths"] == {"eager": 1}
    assert (mixed["status"], mixed["steps"]) == ("not-exercised", None)
    assert mixed["latency"]["completed"] == 3 * 6
    assert batch["load"]["concurrency"] == 3
    assert batch["load"]["input_tokens"] + batch["load"]["output_tokens"] == 40 - 8


@pytest.mark.slow
def test_a_warm_server_is_judged_by_this_run_s_steps_and_is_left_running(gpu, tmp_path):
    live, port = tmp_path / "live", free_port()
    record = [*GPUPROBE, "record", "-o", live, "--", *mock_command(port, max_requests=1)]
    with subprocess.Popen(record, env=os.environ | gpu, cwd=ROOT) as server:
        try:
            until(
                lambda: any(
                    (c.laddr.port, c.status) == (port, psutil.CONN_LISTEN)
                    for c in psutil.net_connections("tcp")
                )
            )
            options = ["--repeats", "1", "--url", f"127.0.0.1:{port}/v1/"]
            _, first = accept(tmp_path / "a", *options, "--workload", "single", live)
            result, second = accept(tmp_path / "b", *options, "--baseline", tmp_path / "a", live)
            with serving() as other:
                _, wrong = accept(tmp_path / "c", "--repeats", "1", "--url", other.url, live)
            assert server.poll() is None
        finally:
            server.terminate()
    assert first["verdict"] == "passed" and first["warm"] and first["cold_start_s"] is None
    assert os.listdir(tmp_path / "a") == ["accept.json"]
    assert first["rows"][0]["steps"]["steps"] == second["rows"][0]["steps"]["steps"]
    assert set(by_name(second["agreements"], "outcome").values()) == {"same"}
    assert result.returncode == 3 and "already running (warm)" in result.stdout
    assert column(second["rows"], "status") == ["exercised", "not-exercised", "not-exercised"]
    assert "the scheduler admits one" in second["rows"][1]["reason"]
    assert set(column(wrong["rows"], "status")) == {"unconfirmed"} and wrong["required"] is None

    ended = run("accept", "-o", tmp_path / "d", *options, live)
    assert ended.returncode == 2 and "its server has stopped" in ended.stderr


@pytest.mark.slow
def test_a_server_that_dies_fails_its_row_and_what_came_before_is_kept(gpu, tmp_path):
    folder, pids = tmp_path / "new", tmp_path / "pids"
    server = mock_command(fault="die", from_stream=4 * 2 + 5 + 4, stray=str(pids))
    result, found = accept(folder, "--", *server, env=gpu)
    assert result.returncode == 1 and "exited with code 7" in unwrapped(result.stdout)
    single, batch, mixed = found["rows"]
    assert single["status"] == "exercised" and single["latency"]["completed"] == 6
    assert batch["status"] == mixed["status"] == "failed"
    assert batch["reason"].startswith("in repeat 1, the connection broke")
    assert mixed["reason"].startswith("it was not run") and mixed["latency"] is None
    assert steps_of(folder) and not living(pids)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("raise SystemExit(9)", "exited during start-up: It exited with code 9"),
        ("import time; time.sleep(600)", "not taking requests after 3 s"),
    ],
)
@pytest.mark.slow_after_first
def test_a_server_that_never_comes_up_fails_every_row(tmp_path, program, reason):
    timeout = "3" if "sleep" in program else "60"
    with serving() as other:
        # That port is another's, so it must not be taken for this server's.
        server = [*python(program), "--port", other.server_port, "--api-key", KEY]
        result, found = accept(tmp_path / "new", "--start-timeout", timeout, "--", *server)
    assert result.stderr.startswith("gpuprobe: warning: the server is given --api-key")
    assert result.returncode == 1 and reason in found["message"] and not other.received
    assert set(column(found["rows"], "status")) == {"failed"} and found["correctness"] == "unknown"


def test_a_port_that_another_process_shares_gets_no_request(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as older:
        port = older.getsockname()[1]
        program = f"""
            import socket, time
            held = socket.create_server(("127.0.0.1", {port}), reuse_port=True)
            time.sleep(600)"""
        result, found = accept(tmp_path / "new", "--", *python(program), "--port", port)
    assert result.returncode == 1 and "another process also listens" in found["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_signal_leaves_no_process_and_keeps_the_result(gpu, tmp_path, number):
    folder, pids = tmp_path / "new", tmp_path / "pids"
    is_deaf = number == signal.SIGINT  # to SIGTERM, so that it takes a second Ctrl-C
    server = mock_command(
        fault="deaf" if is_deaf else "hang", from_stream=2 * 2 + 5, stray=str(pids)
    )
    with subprocess.Popen(
        [
            *GPUPROBE,
            "accept",
            "-o",
            folder,
            *SMALL,
            "--repeats=1",
            "--request-timeout=30",
            "--",
            *server,
        ],
        env=os.environ | NO_KEYS | gpu,
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as accepting:
        for awaited in ["batch: warm-up", "stopping the server"][: 1 + is_deaf]:
            assert any(awaited in line for line in accepting.stderr)
            os.killpg(accepting.pid, number)
        assert "Traceback" not in accepting.stderr.read()
    if number == signal.SIGKILL:
        itself, daemon = map(int, pids.read_text().split())
        os.kill(daemon, signal.SIGKILL)  # Only a living `accept` can find that one.
        until(lambda: itself not in living(pids))
        return
    found = saved(folder)
    assert accepting.returncode == 128 + number and not living(pids)
    assert found["interrupted"] and (found["verdict"], found["correctness"]) == (
        "unknown",
        "passed",
    )
    assert column(found["rows"], "status") == ["exercised", "not-exercised", "not-exercised"]


@pytest.mark.slow
def test_prompts_never_repeat_and_no_proxy_is_used(tmp_path):
    with serving() as server, serving() as proxy:
        env = dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), proxy.url)
        env |= {"no_proxy": "", "NO_PROXY": ""}
        for name in "ab":
            result, found = accept(tmp_path / name, "--repeats", "2", "--url", server.url, env=env)
    assert not proxy.received
    beginnings = [tuple(body["prompt"][:4]) for body in server.received if body.get("stream")]
    assert len(set(beginnings)) == len(beginnings) == 2 * 3 * (2 + 4 + 8)
    # With no recording, nothing shows the shapes or the paths.
    assert result.returncode == 3 and set(column(found["rows"], "status")) == {"unconfirmed"}


def test_an_answer_that_leaves_the_baseline_fails_with_its_first_token(tmp_path):
    quick = ["--workload", "single", "--repeats", "1"]
    with serving() as server:
        accept(tmp_path / "old", *quick, "--url", server.url)
        server.behaviour.answers = RIGHT_ANSWERS | {"May,": " June, \x1b[2JOctober"}
        options = [*quick, "--baseline", tmp_path / "old/accept.json", "--url", server.url]
        result, found = accept(tmp_path / "new", *options)
    assert (result.returncode, found["correctness"]) == (1, "failed")
    assert "months: differs: first differs at token 1, ' July' before" in unwrapped(result.stdout)
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize(
    ("behaviour", "reason", "goes_on"),
    [
        ({"key": "another"}, "refused the key in GPUPROBE_API_KEY", False),
        ({"fault": "hang"}, "stopped at chunk 2 and did not finish within 2 s", False),
        ({"fault": "error"}, "no room for Bearer ***", True),
    ],
)
@pytest.mark.slow_after_first
def test_a_failed_request_fails_its_row_with_the_reason(tmp_path, behaviour, reason, goes_on):
    with serving(**behaviour) as server:
        options = ["--request-timeout", "2" if "within" in reason else "60", "--url", server.url]
        result, found = accept(tmp_path / "new", *options, env={"GPUPROBE_API_KEY": KEY})
    assert result.returncode == 1 and set(column(found["rows"], "status")) == {"failed"}
    assert all(reason in row["reason"] for row in found["rows"])
    assert found["rows"][-1]["reason"].startswith("in the warm-up") == goes_on
    assert ("answered nothing" in result.stdout) == ("key" in behaviour)
    assert KEY not in result.stdout + result.stderr + json.dumps(found)
    assert "\x1b" not in result.stdout
