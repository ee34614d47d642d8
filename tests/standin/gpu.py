"""Drives the stand-in from a test program that runs under `gpuprobe record`."""

import ctypes
import os
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int64, c_uint64

from gpuprobe.engines.native import recorder

DROPPED = -1
STREAM = 7
NCCL_KERNEL = "_Z40ncclDevKernel_AllReduce_Sum_bf16_RING_LL24ncclDevKernelArgsStorageILm4096EE"


def _times(values):
    return (c_int64 * len(values))(*values)


class Gpu:
    """Calls take their times as arguments, or else follow one another by 10 µs."""

    def __init__(self, start=1_000_000):
        # Loading the driver maps libcupti too, as importing torch does.
        self.driver = ctypes.CDLL(os.path.join(os.environ["STANDIN"], "libcuda.so.1"))
        self.launches = 0
        self.set_time(start)
        self.driver.cuInit(0)
        recorder().facts(synthetic=True)

    def set_time(self, time):
        self.time = int(time)
        self.driver.standin_set_time(c_int64(self.time))

    def advance(self, ns=10_000):
        self.set_time(self.time + ns)

    def _place(self, call, ran):
        call = call or (self.time + 1_000, self.time + 3_000)
        self.time = call[1]
        return [*call, *(ran or (call[1] + 1_000, call[1] + 6_000))]

    def kernel(self, name="gemm", call=None, ran=None, stream=STREAM, fails=False):
        self.launches += 1
        self.driver.standin_launch_kernel(
            self.launches % 5,  # every launch API in turn
            c_char_p(name and name.encode()),
            c_uint64(stream),
            _times(self._place(call, ran)),
            c_bool(fails),
        )
        if call is None:
            self.advance(7_000)

    def memory(self, is_set=False, call=None, ran=None, stream=STREAM):
        times = _times(self._place(call, ran))
        self.driver.standin_copy_or_set(c_bool(is_set), c_uint64(stream), times)
        if call is None:
            self.advance(7_000)

    def nccl_range(self, size, old_payload=False):
        self.driver.standin_nccl_allreduce_range(c_uint64(size), c_bool(old_payload))

    def allreduce(self, size, **launch):
        self.nccl_range(size)
        self.kernel(NCCL_KERNEL, **launch)

    def begin_capture(self, side_stream=None):
        self.driver.standin_begin_capture(c_uint64(STREAM))
        if side_stream:
            self.driver.standin_join_capture(c_uint64(side_stream), c_uint64(STREAM))

    def end_capture(self, fails=False):
        """Returns the instantiated graph."""
        graph = self.driver.standin_end_capture(c_uint64(STREAM), c_bool(fails))
        return None if fails else self.driver.standin_instantiate(c_uint64(graph))

    def capture(self, work):
        """Returns the graph, not yet instantiated."""
        self.begin_capture()
        work()
        return self.driver.standin_end_capture(c_uint64(STREAM), c_bool(False))

    def graph_of(self, kernels):
        self.begin_capture()
        for _ in range(kernels):
            self.kernel()
        return self.end_capture(), kernels

    def replay(self, graph, lost=0):
        executable, kernels = graph
        call = (self.time + 1_000, self.time + 3_000)
        nodes = [(call[1] + 1_000 * i, call[1] + 1_000 * i + 900, STREAM) for i in range(kernels)]
        nodes[:lost] = [(DROPPED, 0, STREAM)] * lost
        self.launch_graph(executable, call, nodes)
        self.advance(1_000 * kernels)

    def launch_graph(self, executable, call, nodes):
        self.time = call[1]
        times = [*call, *(value for node in nodes for value in node)]
        self.driver.standin_launch_graph(c_uint64(executable), _times(times))

    def push(self, name):
        self.driver.standin_push_range(name.encode())

    def pop(self):
        self.driver.standin_pop_range()

    @contextmanager
    def range(self, name):
        self.push(name)
        yield
        self.pop()
