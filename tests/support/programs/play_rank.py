"""One rank of a small run with known answers, on a clock of its own, through the stand-in.

Each step replays a kernel and an allreduce. Higher ranks arrive later, and all leave together.
Arguments: those of `play`, as JSON.
"""

import json
import sys

import gpuprobe
from gpuprobe.engines.native import recorder
from tests.standin.gpu import STREAM, Gpu

US = 1000
HOUR = 3600 * 10**9
STEPS, TIMED_STEPS = 24, 21


def transfer_ns(step):
    """It differs in every step, so that pairing the wrong steps gives wrong answers."""
    return (25 + step) * US


def wait_ns(rank, ranks):
    return (ranks - 1 - rank) * 35 * US


def play(rank, ranks, clock=HOUR, steps=STEPS, ranges=False, requests=1, facts=None):
    gpu = Gpu(start=clock)
    if facts:
        recorder().facts(**facts)
    gpu.begin_capture()
    gpu.kernel()
    gpu.allreduce(4096)
    graph = gpu.end_capture()
    for step in range(steps):
        start = clock + (step + 1) * 10_000 * US
        last_arrives = start + 1000 * US
        arrives = last_arrives - wait_ns(rank, ranks)
        kernels = [(start + 9 * US, arrives), (arrives, last_arrives + transfer_ns(step))]
        gpu.set_time(start)
        with gpu.range("forward") if ranges else gpuprobe.step("decode", requests=requests):
            gpu.launch_graph(graph, (start + US, start + 5 * US), [(*k, STREAM) for k in kernels])
    gpu.driver.standin_wait_for_gpu()


if __name__ == "__main__":
    play(**json.loads(sys.argv[1]))
