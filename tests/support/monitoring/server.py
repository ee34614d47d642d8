"""Plays a server of several ranks: each runs the lines of stdin. usage: server.py RANKS

Rank r runs r + 1 of every 20 decode steps eager if asked to, though it claims a full replay.
"""

import os
import subprocess
import sys
import time

from gpuprobe.engines.native import recorder
from tests.standin.gpu import Gpu


class Rank:
    def __init__(self, number, ranks):
        self.number, self.gpu, self.native = number, Gpu(time.time_ns()), recorder()
        engine = {"name": "vllm", "version": "1"}
        self.native.facts(rank=number, world_size=ranks, group=0, engine=engine)
        self.phase = {"name": "capture", "start_ns": self.gpu.time}
        self.native.facts(phase=self.phase, graphs_planned=4, graphs_captured=number + 1)
        self.graph = self.gpu.graph_of(9)

    def serve(self, decode_ms, falls_off=False):
        """A prefill, a mixed step and 200 decode steps, of which 10 take three times as long."""
        self.native.facts(phase=self.phase | {"duration_ns": 1})
        self.gpu.set_time(max(self.gpu.time, time.time_ns()))
        self._step("prefill", 40, is_eager=True, request_waiting=False)
        self._step("mixed", 30, is_eager=True)
        for index in range(200):
            is_eager = falls_off and index % 20 <= self.number
            self._step("decode", decode_ms * (3 if index % 20 == 0 else 1), is_eager)

    def _step(self, kind, ms, is_eager, request_waiting=True):
        end = self.gpu.time + round(ms * 1e6)
        self.native.begin_step(kind, 1, 1, request_waiting)
        self.native.decide_step("full", 1, None)
        self.gpu.kernel() if is_eager else self.gpu.replay(self.graph)
        self.gpu.allreduce(8)
        self.gpu.driver.standin_wait_for_gpu()
        self.gpu.set_time(end)
        self.native.end_step()

    def hang(self):
        """Rank 0 begins a step, and the others do not."""
        if self.number == 0:
            self.native.begin_step("decode", 1, 1, False)


def main(ranks, number=None):
    if number is not None:
        names = {"rank": Rank(int(number), int(ranks))}
        print(flush=True)
        for line in sys.stdin:
            exec(line, names)
        return
    command = [sys.executable, "-m", __spec__.name, ranks]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([*command, str(n)], **pipes) for n in range(int(ranks))]
    for worker in workers:
        worker.stdout.readline()
    print(os.getpid(), 0, flush=True)
    for line in sys.stdin:
        for worker in workers:
            print(line, file=worker.stdin, flush=True)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    main(*sys.argv[1:])
