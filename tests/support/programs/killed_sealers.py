"""Starts workers that seal and drop steps without pause, and kills each at a random moment.

Each has a folder of its own. Prints, for each, how many steps it knew to be complete.
"""

import itertools
import json
import mmap
import os
import random
import signal
import sys
import time
from pathlib import Path

from gpuprobe.engines.native import recorder
from gpuprobe.record.environment import Options, recording_environment
from gpuprobe.record.open_folder import create_or_join
from tests.standin.gpu import Gpu

# Below what the command line allows, so that steps are dropped within a few milliseconds.
OPTIONS = Options("off", None, 80_000)


def work(folder, progress):
    os.environ.update(recording_environment({}, folder, OPTIONS))
    gpu, native = Gpu(), recorder()
    for number in itertools.count():
        gpu.advance(random.randrange(10**9))
        native.begin_step(("decode", "prefill", "mixed")[number % 3], number % 5, number)
        native.end_step()
        progress[0] = number + 1


def main(parent, kills):
    choose, completed = random.Random(0), {}
    for name in map(str, range(kills)):
        create_or_join(parent / name, OPTIONS)
        progress = memoryview(mmap.mmap(-1, 8)).cast("q")
        wanted = choose.choice([1, 20, 300, 1200, 1500])
        if (pid := os.fork()) == 0:
            work(parent / name, progress)
        while progress[0] < wanted:
            time.sleep(0.0005)
        time.sleep(choose.uniform(0, 0.003))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        completed[name] = progress[0]
    print(json.dumps(completed))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
