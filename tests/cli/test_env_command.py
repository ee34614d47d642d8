"""`gpuprobe env`. Where a consumer's own parser can be had, it reads what we print."""

import json
import os
import shlex
import socketserver
import stat
import subprocess
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from gpuprobe.record.environment import LIBRARY
from tests.support.common import (
    GPUPROBE,
    ROOT,
    as_json,
    column,
    python,
    real_program,
    run,
    steps_of,
)
from tests.support.recordings import AWKWARD, BOOTSTRAP

STEP = r'step\[\d+ "%n"\]$'
PRINT_ENVIRONMENT = python("import json, os; print(json.dumps(dict(os.environ)))")
MARK_A_STEP = python("import gpuprobe\nwith gpuprobe.step('decode'): pass")


def printed(folder, *options, **how):
    result = run("env", "-o", folder, *options, errors="surrogateescape", **how)
    assert result.returncode == 0, result.stderr
    return result


def refused(folder, *options):
    result = run("env", "-o", folder, *options)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    return line


def in_shell(script, command, **variables):
    shell = ["sh", "-uc", script + 'exec "$@"', "sh", *command]
    return subprocess.check_output(shell, env=variables, cwd=ROOT)


def test_a_service_is_recorded_and_is_not_said_to_be_killed(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir(mode=0o755)
    result = printed("run", cwd=tmp_path)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert f"read {LIBRARY.parent} and to write in {folder}" in result.stderr
    assert "the service's user must own it" in result.stderr
    in_shell(result.stdout, MARK_A_STEP)
    assert column(steps_of(folder), "kind") == ["decode"]
    assert "killed" not in " ".join(as_json("report", folder)["caveats"])


def test_the_variables_are_those_of_record(tmp_path):
    options = ("--timing", "off", "--step", STEP, "--max-size", "1G")
    variables = as_json("env", "-o", tmp_path / "a", *options)["variables"]
    bare = {"PYTHONPATH": ""}
    recorded = run("record", "-o", tmp_path / "b", *options, *PRINT_ENVIRONMENT, env=bare)
    added = {k: v for k, v in json.loads(recorded.stdout).items() if os.environ.get(k) != v}
    assert added.pop("GPUPROBE_LAUNCHER"), "only `record` listens for unrecorded processes"
    assert variables == added | {"GPUPROBE_RUN": str(tmp_path / "a")}


@pytest.mark.parametrize("own", [None, "/the service's:/own"])
def test_a_shell_gets_any_name_as_it_is_and_keeps_its_pythonpath(tmp_path, own):
    folder = tmp_path / (AWKWARD + "$HOME\n\udcff")
    ours = {"PYTHONPATH": "/not/the/services", "PYTHONIOENCODING": "ascii"}
    script = printed(folder, "--step", STEP, env=ours).stdout
    seen = json.loads(in_shell(script, PRINT_ENVIRONMENT, **({"PYTHONPATH": own} if own else {})))
    assert (seen["GPUPROBE_RUN"], seen["GPUPROBE_STEP"]) == (str(folder), STEP)
    assert seen["PYTHONPATH"] == (f"{BOOTSTRAP}:{own}" if own else BOOTSTRAP)


def test_systemd_reads_the_values_back(tmp_path):
    folder = tmp_path / (AWKWARD + "$HOME")
    unit = tmp_path / "served.service"
    unit.write_text("[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/bin/true\n")
    (tmp_path / "served.service.d").mkdir()
    drop_in = printed(folder, "--step", STEP, "--format", "systemd").stdout
    (tmp_path / "served.service.d/gpuprobe.conf").write_text(drop_in)
    dump = subprocess.run(
        [real_program("systemd-analyze"), "verify", "--man=no", unit],
        env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"},
        capture_output=True,
        text=True,
    ).stdout
    assert f"Environment: GPUPROBE_RUN={folder}\n" in dump
    assert f"Environment: GPUPROBE_STEP={STEP}\n" in dump


class EngineThatOnlyListens(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Api-Version", "1.44")
        self.end_headers()

    def do_POST(self):
        self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(201)
        self.end_headers()
        self.wfile.write(b'{"Id": "0"}')

    def log_message(self, *_):
        pass


def test_dockers_client_reads_the_values_and_the_mounts_back(tmp_path, monkeypatch):
    docker = real_program("docker")
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    folder = tmp_path / (AWKWARD + "$HOME")
    result = printed(folder, "--step", STEP, "--format", "docker")
    (tmp_path / "FILE").write_text(result.stdout)
    flags = shlex.split(result.stderr.split("docker run ")[1].split(" ...\n")[0])
    with socketserver.UnixStreamServer("engine", EngineThatOnlyListens) as engine:
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        command = [docker, "--config", tmp_path, "-H", "unix://engine", "create", *flags, "image"]
        client = subprocess.run(command, env={}, capture_output=True, text=True, timeout=60)
        engine.shutdown()
    assert client.returncode == 0, client.stderr
    assert {f"GPUPROBE_RUN={folder}", f"GPUPROBE_STEP={STEP}"} <= set(engine.asked["Env"])
    mounts = engine.asked["HostConfig"]["Mounts"]
    assert [(m["Source"], m["Target"], m.get("ReadOnly", False)) for m in mounts] == [
        (str(LIBRARY.parent), str(LIBRARY.parent), True),
        (str(folder), str(folder), False),
    ]


@pytest.mark.parametrize("consumer", ["systemd", "docker", "json"])
def test_a_pythonpath_that_cannot_be_seen_is_not_lost_in_silence(tmp_path, consumer):
    assert "REPLACES the service's PYTHONPATH" in printed(tmp_path, "--format", consumer).stderr
    result = printed(tmp_path, "--format", consumer, "--pythonpath", "/app")
    assert f"{BOOTSTRAP}:/app" in result.stdout and "REPLACES" not in result.stderr


@pytest.mark.parametrize(
    ("consumer", "name", "words"),
    [
        ("docker", "a\nLD_PRELOAD=b", "line break"),
        ("docker", "a\r", "line break"),
        ("systemd", "a\nb", "line break"),
        ("systemd", "a\udcff", "not UTF-8"),
        ("json", "a\udcff", "not UTF-8"),
        ("ray", "a$HOME", "Ray would expand"),
        ("ray", "a${B}", "Ray would expand"),
    ],
)
def test_what_a_consumer_cannot_carry_is_refused_before_the_folder_is_made(
    tmp_path, consumer, name, words
):
    message = refused(tmp_path / name, "--format", consumer)
    assert words in message and "; change that path" in message
    assert not list(tmp_path.iterdir())


def test_another_tools_injection_is_left_alone(tmp_path):
    result = printed(tmp_path, env={"CUDA_INJECTION64_PATH": "/other/tool.so"})
    assert "CUDA_INJECTION64_PATH" not in result.stdout and "NVTX_INJECTION64_PATH" in result.stdout
    assert "another tool has set CUDA_INJECTION64_PATH" in result.stderr


def test_many_nodes_may_make_one_folder_at_once(tmp_path):
    # Forked, so that they really do arrive together.
    program = python(f"""
        import multiprocessing, pathlib
        from gpuprobe.record.environment import Options
        from gpuprobe.record.open_folder import create_or_join
        forks = multiprocessing.get_context("fork")
        together = forks.Barrier(8)
        def node():
            for job in range(50):
                together.wait(20)
                create_or_join(pathlib.Path("{tmp_path}/jobs", str(job)), Options("off", None, 1))
        nodes = [forks.Process(target=node) for _ in range(8)]
        [process.start() for process in nodes], [process.join() for process in nodes]
        assert not any(process.exitcode for process in nodes)
        """)
    subprocess.run(program, check=True)
    contents = {tuple(sorted(os.listdir(job))) for job in tmp_path.glob("jobs/*")}
    assert contents == {("manifest.json", "processes")}


def test_a_second_call_keeps_what_was_recorded(tmp_path):
    script = printed(tmp_path).stdout
    in_shell(script, MARK_A_STEP)
    assert printed(tmp_path).stdout == script
    assert len(steps_of(tmp_path)) == 1
    assert "it was made with --timing sampled; give the same" in refused(tmp_path, "--timing=off")


def test_only_its_own_folders_are_joined(tmp_path):
    subprocess.run([*GPUPROBE, "record", "-o", tmp_path / "run", "true"], capture_output=True)
    (tmp_path / "file").touch()
    assert "`gpuprobe env` did not make it" in refused(tmp_path / "run")
    assert "`gpuprobe env` did not make it" in refused(tmp_path)
    assert "a file with that name exists" in refused(tmp_path / "file")
    assert "cannot write there" in refused(tmp_path / "file/below")
    assert sorted(os.listdir(tmp_path)) == ["file", "run"]
