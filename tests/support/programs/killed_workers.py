"""Starts workers one after another, and kills each at a random moment.

Prints, for each pid, how many steps it knew to be complete.
"""

import itertools
import json
import mmap
import os
import random
import signal
import sys
import time

from gpuprobe import draft, step
from tests.standin.gpu import Gpu


def endless_steps():
    """Gives the number of each step once it is complete."""
    gpu = Gpu()
    graph = gpu.graph_of(5)
    for done in itertools.count(1):
        with step("decode", requests=done):
            gpu.replay(graph), gpu.kernel()
            with draft():
                gpu.kernel(), gpu.kernel()
        yield done


def main(kills):
    choose = random.Random(0)
    completed = {}
    for _ in range(kills):
        progress = memoryview(mmap.mmap(-1, 8)).cast("q")
        # By progress and then by time, so that a slow machine still reaches the later steps.
        wanted = choose.choice([0, 1, 18, 300])
        if (pid := os.fork()) == 0:
            for done in endless_steps():
                progress[0] = done
        while progress[0] < wanted:
            time.sleep(0.0005)
        time.sleep(choose.uniform(0, 0.005))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        completed[pid] = progress[0]
    print(json.dumps(completed))


if __name__ == "__main__":
    main(int(sys.argv[1]))
