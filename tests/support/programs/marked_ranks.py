"""Two ranks in lockstep that mark steps as an engine's hooks do, with no GPU.

Argument: the number of steps. With "serve" after it, they then wait to be stopped.
"""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import gpuprobe
from gpuprobe.engines.native import recorder


def work(rank, steps, barrier):
    native = recorder()
    native.facts(rank=rank, world_size=2, group=0, engine={"name": "made up", "version": "1"})
    # A large model's are too long for a range.
    layers = [
        {"index": i, "mixer": None, "operators": {"norm": [8, 4]}} for i in range(1 + 400 * rank)
    ]
    weights = {"source": "recorded", "architecture": None, "layers": layers, "outside_layers": {}}
    native.facts(weights=weights)
    for index in range(steps):
        barrier.wait()
        if index % 10 == 0:
            with gpuprobe.step("empty", requests=0, tokens=0):
                pass
        with gpuprobe.step(
            "decode" if index else "prefill", requests=1 + index, context_tokens=100 * index
        ):
            native.decide_step("full" if index % 3 else "eager", 64, "a reason", tokens=2 * index)
            if index % 2:
                with gpuprobe.draft():
                    pass
    barrier.wait()


def say_what_is_there(*_):
    print("export:", Path(os.environ["GPUPROBE_RUN"], "nsys/capture.sqlite").exists(), flush=True)
    os._exit(9)


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    arguments = (int(sys.argv[1]), context.Barrier(2))
    other = context.Process(target=work, args=(1, *arguments))
    other.start()
    work(0, *arguments)
    other.join()
    signal.signal(signal.SIGTERM, say_what_is_there)
    print("done", flush=True)
    if "serve" in sys.argv:
        signal.pause()
    sys.exit(3)
