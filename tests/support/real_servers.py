"""Runs a real inference server under `gpuprobe record`, on the CPU and on loopback alone."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from functools import cache
from pathlib import Path

# Two layers and no weights: the servers make up random ones.
MODEL = Path(__file__).resolve().parent / "vllm_cpu/model"
START_UP_SECONDS = 420
SIOCSIFFLAGS, LOOPBACK_UP = 0x8914, 0x49
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@cache
def own_network():
    """A prefix that gives a command a network with only loopback, where one can be had."""
    command = ["unshare", "--map-root-user", "--net"]
    works = subprocess.run(["env", *command, "true"], capture_output=True).returncode == 0
    return [*command, "env", "OWN_NETWORK=1"] if works else []


def offline_environment():
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


def free_port():
    with socket.socket() as probe:
        if os.environ.get("OWN_NETWORK"):
            fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", LOOPBACK_UP))
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_ready(server, url):
    deadline = time.monotonic() + START_UP_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return NO_PROXY.open(f"{url}/health", timeout=5)
        time.sleep(0.5)
    raise SystemExit("the server did not become ready")


def ask(command, *arguments):
    """The exit code and the document of `gpuprobe status` or `gpuprobe wait`."""
    line = [sys.executable, "-m", "gpuprobe", command, *map(str, arguments), "--format", "json"]
    result = subprocess.run(line, stdout=subprocess.PIPE)
    return result.returncode, json.loads(result.stdout)


def wait_for(*target):
    """The first request follows at once, so it tests that `wait` does not pass early."""
    exit_code, status = ask("wait", *target, "--timeout", START_UP_SECONDS)
    assert exit_code == 0, status


def prompts_of(number, lengths):
    """They differ from their first token, so that the prefix cache never shortens a prefill."""
    return [[100 * number + i + 5] * length for i, length in enumerate(lengths)]


def post(url, body):
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return json.load(NO_PROXY.open(request, timeout=120))


def worker_pids(folder):
    command = [sys.executable, "-m", "gpuprobe", "report", folder, "--format", "json"]
    return [rank["pid"] for rank in json.loads(subprocess.check_output(command))["ranks"]]


@contextlib.contextmanager
def recorded_server(command, folder, env):
    """Gives the URL of the server, once it is ready. Its workers are killed at the end."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    record = [sys.executable, "-m", "gpuprobe", "record", "-o", folder, "--"]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen([*record, *command, *address], env=env, start_new_session=True)
    try:
        wait_for(folder)
        yield url
        time.sleep(1)  # Only rank 0 answers, so another may still be in its last step.
        workers = worker_pids(folder)
        server.terminate()
        # Some releases do this themselves. Others would let their workers exit in good order.
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        server.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
