"""What it costs to follow a long recording: the first poll, a later one, and peak memory.

Run from a checkout that is installed with its `test` extra: python scripts/bench/live_view.py
It needs no GPU. The real recorder records decode steps on the stand-in, in sampled mode: a million,
or as many as its argument says.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuprobe.live.recorded import RecordedRun

ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20
ROUNDS, STEPS_IN_A_ROUND = 21, 100
# For each number on stdin, so many steps of a graph of 300 kernels and three more launches.
WRITER = """
import ctypes, sys
import numpy as np
from gpuprobe import step
from tests.standin.gpu import Gpu
gpu = Gpu()
executable, _ = gpu.graph_of(300)
# The call's start and end, then each node's start, end and stream.
offsets = np.array([1, 2, *(n for i in range(300) for n in (3 + 10 * i, 12 + 10 * i, 7))])
is_time, times = np.array([1, 1, *[1, 1, 0] * 300]), np.zeros(902, np.int64)
address = ctypes.c_void_p(times.ctypes.data)
def replay():
    times[:] = offsets + is_time * gpu.time
    gpu.driver.standin_launch_graph(ctypes.c_uint64(executable), address)
    gpu.advance()
for line in sys.stdin:
    for _ in range(int(line)):
        with step("decode", requests=8):
            replay(), gpu.allreduce(8192), gpu.kernel(), gpu.kernel()
    gpu.driver.standin_wait_for_gpu()
    print(flush=True)
"""


def milliseconds(run: RecordedRun) -> float:
    start = time.process_time()
    run.poll()
    return (time.process_time() - start) * 1000


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(steps: int) -> None:
    sys.path.append(str(ROOT))
    from tests.standin.build import build_standin

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        record = [sys.executable, "-m", "gpuprobe", "record", "-o", str(folder), "--"]
        with subprocess.Popen(
            [*record, sys.executable, "-c", WRITER],
            cwd=ROOT,
            env=os.environ | {"STANDIN": str(build_standin(Path(scratch)))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as writer:

            def write(count: int) -> None:
                assert writer.stdout
                print(count, file=writer.stdin, flush=True)
                writer.stdout.readline()

            write(steps)
            size = sum(file.stat().st_size for file in folder.glob("processes/*.gprec"))
            run, before, later = RecordedRun(folder), peak_mib(), []
            first = milliseconds(run)
            for _ in range(ROUNDS):
                write(STEPS_IN_A_ROUND)
                later.append(milliseconds(run))
            idle = statistics.median(milliseconds(run) for _ in range(ROUNDS))
            total = steps + ROUNDS * STEPS_IN_A_ROUND
            assert run.poll().ranks[0].steps == {"decode": {"full": total}}

    print(f"{steps:,} synthetic steps in {size / MIB:.0f} MiB. Times are CPU time.")
    print(f"First poll: {first:.0f} ms")
    print(f"After {STEPS_IN_A_ROUND} more steps: {statistics.median(later):.1f} ms")
    print(f"With nothing new: {idle:.1f} ms")
    print(f"Peak memory: {peak_mib():.0f} MiB, of which {before:.0f} before the first poll")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
