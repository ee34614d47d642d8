"""`status` and `wait` as commands."""

import itertools
import json
import os
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpuprobe.live import polling
from gpuprobe.live.status import Status
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import invoke
from tests.support.common import GPUPROBE, ROOT, real_trace, run
from tests.support.live_servers import finished_log, puppet_fixture, watch_fixture  # noqa: F401


def seen(phase, **fields):
    return Status(1, False, phase, [], **fields)


UP, LOADING, FAILED = seen("ready", takes_requests=True), seen("loading"), seen("failed")
CRASHED = seen("failed", restart_expected=True)


@pytest.mark.parametrize(
    ("statuses", "exit_code", "unread"),
    [
        ([LOADING, UP, UP, FAILED], 0, 1),
        ([UP, LOADING, LOADING], 3, 0),
        ([seen("ready")] * 9, 3, 0),
        ([LOADING, seen("stalled"), UP], 4, 1),
        ([FAILED] * 9, 1, 6),
        ([seen("stopped", exit_code=0), UP], 1, 1),
        ([FAILED, LOADING, UP, UP], 0, 0),
        ([*[CRASHED] * 9, LOADING, UP, UP], 0, 0),
        ([*[LOADING, CRASHED] * 3, UP, UP], 1, 2),
        ([], 3, 0),
    ],
)
def test_what_ends_a_wait(statuses, exit_code, unread):
    remaining = iter(statuses)
    assert polling.outcome_of(remaining, clock=itertools.count().__next__)[0] == exit_code
    assert len(list(remaining)) == unread


def test_a_look_that_hangs_does_not_outlast_the_timeout(monkeypatch):
    monkeypatch.setattr(polling, "_PARTING_SECONDS", 0)
    released = threading.Event()
    watcher = SimpleNamespace(look=released.wait, close=lambda: None, target=None)
    with polling.looks(watcher, 0.01) as results:
        assert list(results) == []
    released.set()


def waiting(*arguments, **options):
    command = [*GPUPROBE, "wait", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes, **options)


@pytest.mark.slow
def test_wait_tells_each_change_and_is_not_held_up_by_nvml(puppet, nvml_folder, tmp_path):
    log = tmp_path / "server.log"
    hung = {"LD_LIBRARY_PATH": str(nvml_folder), "STANDIN_NVML_HANGS": "1"}
    with waiting(log, "--format", "json", "--timeout", 100, env=os.environ | hung) as wait:
        assert "is not there yet" in wait.stderr.readline()
        server = puppet(log)
        server("load()")
        assert any("] loading: " in line for line in wait.stderr)
        server("announce(), listen()")
        document = json.loads(wait.communicate()[0])
    assert (wait.returncode, document["schema"], document["phase"]) == (0, 1, "ready")

    (tmp_path / "0").write_text(str(server.pid))
    sampled = {"LD_LIBRARY_PATH": str(nvml_folder), "STANDIN_NVML_PIDS": str(tmp_path)}
    command = [*GPUPROBE, "status", log, "--watch", "--format", "json"]
    with subprocess.Popen(command, env=os.environ | sampled, stdout=subprocess.PIPE) as watch:
        documents = map(json.loads, itertools.islice(watch.stdout, 100))
        gpus = next((found["gpus"] for found in documents if found["gpus"]), [])
        watch.terminate()
    assert [(gpu["gpu"], gpu["utilisation_percent"]) for gpu in gpus] == [(0, 90)]


def test_ctrl_c_ends_a_wait_on_a_silent_stdin():
    def heed():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with waiting("-", stdin=subprocess.PIPE, preexec_fn=heed) as wait:
        wait.stderr.readline()
        wait.send_signal(signal.SIGINT)
        assert (wait.wait(60), wait.stderr.read()) == (130, "")


def test_a_fifo_with_no_writer_times_out(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    result = invoke("wait", tmp_path / "fifo", "--timeout", 0.2)
    assert result.exit_code == 3 and "timed out after 0.2 s" in result.stderr


def test_a_pipe_that_has_closed_shows_no_living_server(puppet, tmp_path):
    text = finished_log(puppet, tmp_path / "log", "come_up()").read_text()
    result = run("wait", "-", input=text)
    assert result.returncode == 3 and result.stdout.startswith("READY")
    assert "the log ended, with no sign that it answers now" in result.stderr


def test_a_failure_shows_its_lines_as_plain_text(puppet, tmp_path):
    log = finished_log(puppet, tmp_path / "log", "load(), crash('\\a with api_key=S3CR3T')")
    result = invoke("status", log)
    assert result.exit_code == 1 and result.stdout.startswith("FAILED")
    assert "api_key=***" in result.stdout
    assert "\x07" not in result.stdout and "S3CR3T" not in result.stdout
    metrics = invoke("status", log, "--format", "prometheus").stdout
    samples = [s for family in text_string_to_metric_families(metrics) for s in family.samples]
    assert [s.labels for s in samples if "phase" in s.labels and s.value] == [{"phase": "failed"}]


@pytest.mark.parametrize(
    ("name", "phase", "exit_code"),
    [
        ("vllm-0.25-cut-off.log", "compiling", 0),
        ("vllm-0.15-tp8.log", "failed", 1),
        ("sglang-spec-decode.log", "stopped", 0),
    ],
)
def test_real_logs(name, phase, exit_code):
    result = invoke("status", real_trace(f"logs/{name}"), "--format", "json")
    assert (json.loads(result.stdout)["phase"], result.exit_code) == (phase, exit_code)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["status", ROOT / "pyproject.toml"], "no line from vLLM"),
        (["status", ROOT / "docs"], "not a run folder"),
        (["status", ROOT / "nothing"], "no such file"),
        (["status", os.devnull], "not a file or a pipe"),
        (["status"], "no server was given"),
        (["status", "x", "--unit", "y"], "--unit without TARGET"),
        (["status", "x", "--stall-after", "nan"], "give seconds above 0"),
        (["wait", "x", "--timeout", "0"], "give seconds above 0"),
        *(([command, "--pid", 1 << 22], "no such process") for command in ("status", "wait")),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(GpuprobeError, match=words):
        invoke(*arguments)
