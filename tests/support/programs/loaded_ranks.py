"""Ranks that keep pace with each other on the wall clock, until a file named `stop` appears.

They serve while there is a file named `load`. Files named `eager` and `slow` change how.
Arguments: that folder, the number of ranks, and `tensor` or `data` for their parallelism.
"""

import itertools
import multiprocessing
import sys
import time
from pathlib import Path

from gpuprobe import step
from gpuprobe.engines.native import recorder
from tests.standin.gpu import Gpu

SWITCHES = ("stop", "load", "eager", "slow")


def kind_of(number, rank, is_data_parallel):
    if is_data_parallel and rank % 2:
        return "dummy"
    return "prefill" if number % 37 == 5 * (rank if is_data_parallel else 1) else "decode"


def serve(folder, rank, ranks, is_data_parallel, barrier, switches):
    gpu = Gpu(time.time_ns())
    engine = {"data_parallel": ranks} if is_data_parallel else {"tensor_parallel": ranks}
    recorder().facts(rank=rank, world_size=ranks, group=rank * is_data_parallel, engine=engine)
    gpu.begin_capture()
    gpu.kernel(), gpu.kernel(), gpu.kernel(), gpu.allreduce(4096)
    graph, numbers = (gpu.end_capture(), 4), itertools.count()
    while True:
        if rank == 0:
            switches[:] = [(folder / name).exists() for name in SWITCHES]
        barrier.wait()
        stop, load, eager, slow = switches
        barrier.wait()
        if stop:
            return
        if not load:
            time.sleep(0.02)
            continue
        number = next(numbers)
        # Its times are made up, so that a busy machine changes none.
        gpu.advance(3_000_000 if slow else 2_000_000)
        if is_data_parallel and rank == 0 and number % 7 == 0:
            with step("empty"):
                pass
        with step(kind_of(number, rank, is_data_parallel), requests=4):
            (gpu.kernel(), gpu.kernel()) if eager else gpu.replay(graph)
            gpu.advance()
        time.sleep(0.002)


def main(folder, ranks, parallelism):
    context = multiprocessing.get_context("fork")
    shared = parallelism == "data", context.Barrier(ranks), context.RawArray("b", len(SWITCHES))
    workers = [
        context.Process(target=serve, args=(folder, rank, ranks, *shared)) for rank in range(ranks)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
