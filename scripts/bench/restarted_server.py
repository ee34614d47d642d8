"""Real vLLM at TP=2 on the CPU serves past --max-size, is killed, and starts again in the folder.

Run from a checkout that is installed with its `test` extra:
    python scripts/bench/restarted_server.py VLLM_ENV/bin/vllm [SECONDS_OF_LOAD [FOLDER]]
Requests come one at a time, so each step serves one token, and the two counts must be equal. The
server logs each step, so that its output passes the limit too. The second start is half as long.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import httpx
import vllm_servers
from vllm_servers import GPUPROBE, MODEL_NAME, Host, free_port

MAX_SIZE, OUTPUT_TOKENS = 1 << 20, 200
QUESTIONS = ("status", "verify", "report --last 30s", "steps --slowest 5")
SECONDS_BETWEEN_QUESTIONS = 60


class Watch(threading.Thread):
    """The folder's largest size, and how much has been written to its files of steps."""

    def __init__(self, folder: Path) -> None:
        super().__init__(daemon=True)
        self.folder, self.largest = folder, 0
        self.sealed: dict[Path, int] = {}

    def run(self) -> None:
        while True:
            with suppress(FileNotFoundError):
                sizes = {f: f.stat().st_size for f in self.folder.rglob("*") if f.is_file()}
                self.largest = max(self.largest, sum(sizes.values()))
                self.sealed |= {f: size for f, size in sizes.items() if f.suffix == ".gpsteps"}
            time.sleep(0.5)


def ask(question: str, folder: Path) -> Any:
    name, *options = question.split()
    command = [*GPUPROBE, name, folder, *options, "--format", "json"]
    result = subprocess.run(command, capture_output=True, text=True)
    # With no GPU, `verify` cannot tell.
    if result.returncode != (3 if name == "verify" else 0):
        raise SystemExit(f"`{question}` exited {result.returncode}: {result.stdout}{result.stderr}")
    return json.loads(result.stdout)


def serve(port: int, seconds: float, folder: Path) -> int:
    """Returns the tokens served."""
    request = {"model": MODEL_NAME, "prompt": [3, 4, 5], "max_tokens": OUTPUT_TOKENS}
    request |= {"ignore_eos": True, "temperature": 0}
    served, ends = [], time.monotonic() + seconds

    def send() -> None:
        with httpx.Client(trust_env=False, timeout=600) as client:
            while time.monotonic() < ends:
                answer = client.post(f"http://127.0.0.1:{port}/v1/completions", json=request)
                served.append(answer.json()["usage"]["completion_tokens"])

    (load := threading.Thread(target=send)).start()
    load.join(min(seconds / 2, SECONDS_BETWEEN_QUESTIONS))
    while load.is_alive():
        status, _, report, slowest = (ask(question, folder) for question in QUESTIONS)
        recent, worst = report["ranks"][0]["steps"], slowest["steps"][0]
        print(f"  {status['phase']}: {recent} steps in 30 s; the slowest began at {worst['time']}")
        load.join(SECONDS_BETWEEN_QUESTIONS)
    return sum(served)


def one_start(host: Host, folder: Path, seconds: float, output: IO[bytes]) -> bool:
    port = free_port()
    command = [*GPUPROBE, "record", "-o", folder, "--max-size", str(MAX_SIZE), "--"]
    command += [*host.command_for("eager"), "--host", "127.0.0.1", "--port", str(port)]
    command.append("--enable-logging-iteration-details")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(
        command, env=host.environment, start_new_session=True, stdout=output, stderr=output
    )
    try:
        time.sleep(3)
        subprocess.run([*GPUPROBE, "wait", folder, "--timeout", "900"], check=True, **quiet)
        tokens = serve(port, seconds, folder)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    counted = []
    for rank in 0, 1:
        report = ask(f"report --rank {rank}", folder)
        counted.append(
            sum(kind["steps"] for name, kind in report["kinds"].items() if name != "empty")
        )
    kept_from = report["ranks"][0]["recording"]["single_steps_from_index"]
    print(f"Killed after {tokens:,} tokens. Steps on each rank: {counted}, kept from {kept_from}.")
    return counted == [tokens, tokens]


def main(vllm: Path, seconds: float, folder: Path) -> int:
    host, watch = vllm_servers.cpu_host(vllm, tp=2), Watch(folder)
    watch.start()
    with tempfile.TemporaryFile() as output:
        agree = [one_start(host, folder, seconds / share, output) for share in (1, 2)]
        printed = os.fstat(output.fileno()).st_size
    sealed = sum(watch.sealed.values())
    print(f"The folder held {watch.largest:,} bytes at most, of {MAX_SIZE:,}.")
    print(f"{sealed:,} bytes of sealed steps and {printed:,} of output went through it.")
    return not (all(agree) and watch.largest <= MAX_SIZE)


if __name__ == "__main__":
    vllm_servers.enter_own_network()
    with tempfile.TemporaryDirectory() as scratch:
        load_seconds = float(sys.argv[2]) if len(sys.argv) > 2 else 600
        run = Path(sys.argv[3] if len(sys.argv) > 3 else Path(scratch, "run"))
        sys.exit(main(Path(sys.argv[1]), load_seconds, run))
