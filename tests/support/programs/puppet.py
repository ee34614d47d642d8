"""Plays a vLLM server or one of its workers: runs each line of stdin, and answers on a pipe.

Tests install this file under the name `vllm`, so that its command line is a front end's.
"""

import ctypes
import importlib
import os
import socket
import sys
import time
from pathlib import Path

port = int(sys.argv[sys.argv.index("--port") + 1]) if "--port" in sys.argv else 0
kept = []
READER = "gpuprobe.readers.recording.sealed.process_file"


def say(text, who="APIServer", level="INFO"):
    stamp = time.strftime("%m-%d %H:%M:%S")
    print(f"({who} pid={os.getpid()}) {level} {stamp} [core.py:1] {text}", flush=True)


def load():
    say("vLLM API server version 0.35.0")
    say("non-default args: {'model': 'm'}")
    say("Initializing a V1 LLM engine (v0.35.0) with config: model='m'", "EngineCore")
    say("Starting to load model m...", "EngineCore")


def announce():
    say("init engine (profile, create kv cache, warmup model) took 1.00 seconds", "EngineCore")
    say(f"Starting vLLM server on http://127.0.0.1:{port}")
    print(f"(APIServer pid={os.getpid()}) INFO:     Application startup complete.", flush=True)


def listen():
    kept.append(socket.create_server(("127.0.0.1", port)))


def come_up():
    load(), announce(), listen()


def report(running):
    say(
        "Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 9.0 tokens/s, "
        f"Running: {running} reqs, Waiting: 0 reqs, GPU KV cache usage: 0.1%"
    )


def crash(cause="it broke"):
    frame = '  File "core.py", line 1, in run_engine_core'
    lines = "EngineCore failed to start.", "Traceback (most recent call last):", frame
    for line in (*lines, f"ValueError: {cause}"):
        say(line, "EngineCore", "ERROR")


def burn(seconds=0.15):
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass


def step_wall_clock(seconds):
    """With tests/standin/wall_clock.cpp preloaded."""
    ctypes.CDLL(None).step_wall_clock(ctypes.c_long(seconds))


def be_front_end():
    from gpuprobe.engines.native import recorder

    importlib.import_module(READER)  # Later, the bytes that this reads would count as progress.
    globals()["native"] = recorder()
    return recorder()


def be_rank(rank):
    native = be_front_end()
    native.expect_steps()
    native.facts(rank=rank, world_size=2, group=0)


def until_open_step_is_written():
    """An open step is written by the recorder's own thread, a moment after it begins."""
    ProcessFile = sys.modules[READER].ProcessFile
    (path,) = Path(os.environ["GPUPROBE_RUN"]).glob(f"processes/{os.getpid()}-*.gprec")
    while (file := ProcessFile(path)).steps_begun == file.steps:
        time.sleep(0.01)


if __name__ == "__main__":
    with os.fdopen(int(os.environ["PUPPET_ANSWERS"]), "w", 1) as answers:
        for line in sys.stdin:
            print(repr(eval(line)), file=answers)
