"""Steps of every kind and path on the stand-in GPU, some with a draft model.

Arguments: the number of steps, and how many pauses to make for each thousand places where one can
be. In a pause it prints a line and waits for one. With a third argument, NVTX ranges mark them.
"""

import random
import sys
import time

import gpuprobe
from gpuprobe.engines.native import recorder
from tests.standin.gpu import Gpu

LABELS = {"decode": "DECODE", "prefill": "EXTEND", "mixed": "MIXED", "dummy": "IDLE"}


def main(steps, pauses, by_ranges=False):
    gpu, choose = Gpu(start=time.time_ns()), random.Random(5)
    whole, piece = gpu.graph_of(9), gpu.graph_of(2)
    forwards = {
        "full": lambda: gpu.replay(whole),
        "piecewise": lambda: [gpu.replay(piece) for _ in range(4)],
        "eager": lambda: [gpu.kernel() for _ in range(6)],
        None: lambda: [gpu.replay(piece), *(gpu.kernel() for _ in range(5))],
    }

    def pause():
        if choose.randrange(1000) < int(pauses):
            print(flush=True)
            input()

    def work(index):
        path = choose.choice(["full"] * 4 + list(forwards))
        recorder().decide_step(path, 8, None)
        forwards[path]()
        pause()
        for _ in range(2):
            start = gpu.time + 4_000
            gpu.allreduce(64, ran=(start, start + 1_000 + index % 97))
        gpu.memory()
        if index % 3 == 0:
            with gpuprobe.draft():
                gpu.kernel()
                pause()
                gpu.replay(whole)

    for index in range(int(steps)):
        kind = choose.choice(["decode"] * 8 + [*LABELS, "empty"])
        label = f"step[{LABELS.get(kind, 'OTHER')} bs=3] {index}"
        with gpu.range(label) if by_ranges else gpuprobe.step(kind, requests=3):
            if kind != "empty":
                work(index)
        if index % 50 == 7:
            gpu.kernel()
        gpu.advance()
        pause()
    gpu.driver.standin_wait_for_gpu()


if __name__ == "__main__":
    main(*sys.argv[1:])
