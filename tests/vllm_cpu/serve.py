"""Records real vLLM on the CPU, sends it requests, and stops it so that its workers are killed.

Arguments: the vLLM environment, the run folder, the requests as JSON, then flags for `vllm serve`.
The model has two layers and random weights. Run it in a network namespace of its own where one
can be had: it then has loopback and nothing else.
"""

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
from pathlib import Path

HERE = Path(__file__).resolve().parent
START_UP_SECONDS = 420
SIOCSIFFLAGS, LOOPBACK_UP = 0x8914, 0x49
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment():
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(HERE / "plugin"),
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


def complete(url, number, prompt_lengths, new_tokens):
    # Prompts differ from their first token, so that the prefix cache never shortens a prefill.
    prompts = [[100 * number + i + 5] * length for i, length in enumerate(prompt_lengths)]
    body = {"model": "m", "prompt": prompts, "max_tokens": new_tokens, "ignore_eos": True}
    body["temperature"] = 0  # Random sampling takes seconds in Triton's interpreter.
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"content-type": "application/json"}
    )
    usage = json.load(NO_PROXY.open(request, timeout=120))["usage"]
    assert usage["completion_tokens"] == new_tokens * len(prompts), usage


def worker_pids(folder):
    command = [sys.executable, "-m", "gpuprobe", "report", folder, "--format", "json"]
    return [rank["pid"] for rank in json.loads(subprocess.check_output(command))["ranks"]]


def main(venv, folder, requests, *flags):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [
        *(sys.executable, "-m", "gpuprobe", "record", "-o", folder, "--"),
        *(f"{venv}/bin/vllm", "serve", HERE / "model", "--served-model-name", "m"),
        *("--load-format", "dummy", "--skip-tokenizer-init", "--dtype", "float32"),
        *("--host", "127.0.0.1", "--port", str(port), "--max-model-len", "256"),
        *("--max-num-batched-tokens", "64", "--max-num-seqs", "8", *flags),
    ]
    server = subprocess.Popen(command, env=environment(), start_new_session=True)
    try:
        wait_until_ready(server, url)
        for number, request in enumerate(json.loads(requests)):
            complete(url, number, *request)
        time.sleep(1)  # Only rank 0 answers, so the other may still be in its last step.
        workers = worker_pids(folder)
        server.terminate()
        # Newer releases do this themselves. Older ones would let their workers exit in good order.
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        server.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
