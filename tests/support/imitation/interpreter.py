"""Runs a script with imitations of torch and CuPy: interpreter.py LIBRARY SCRIPT ARGUMENT...

IMITATION_HAS lists the frameworks that are installed. For IMITATION_FAULT, see also gpu.cpp.
"""

import ctypes
import json
import os
import runpy
import sys
import tempfile
import time
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import SimpleNamespace as Namespace

FAULT = os.environ.get("IMITATION_FAULT")
RECORDED = "GPUPROBE_RUN" in os.environ
LIBRARY = sys.argv[1]
load_library = ctypes.CDLL
gpu = load_library(LIBRARY)
gpu.imitation_now.restype = ctypes.c_int64


def recorder():
    return sys.modules["gpuprobe.engines.native"].recorder()


class Stream:
    current = None
    last_handle = 6

    def __init__(self, non_blocking=True):
        gpu.standin_set_time(ctypes.c_int64(gpu.imitation_now()))
        gpu.cuInit(0)
        if RECORDED:
            recorder().facts(synthetic=True)
            if FAULT == "crash":
                raise RuntimeError("an imitated crash")
        self.ptr = self.cuda_stream = Stream.last_handle = Stream.last_handle + 1

    def use(self):
        Stream.current = self

    def wait_stream(self, other):
        gpu.imitation_wait(self.ptr, other.ptr)

    def record(self, event):
        event.stream = self
        return event

    def wait_event(self, event):
        self.wait_stream(event.stream)

    def begin_capture(self):
        gpu.imitation_begin_capture(self.ptr)

    def end_capture(self, graph=None):
        graph = graph or Graph()
        graph.handle = gpu.imitation_end_capture(self.ptr)
        return graph


class Graph:
    def replay(self):
        gpu.imitation_replay(self.handle, Stream.current.ptr)

    launch = replay

    def __del__(self):
        gpu.standin_destroy_executable(ctypes.c_uint64(self.handle))


class Array:
    def __init__(self, size, dtype, device="cuda"):
        self.memory = (dtype * size)()
        self.data, self.ptr = self, ctypes.addressof(self.memory)

    def add_(self, one):
        gpu.imitation_add(Stream.current.ptr, self.memory)
        return self

    def copy_(self, source, size=None, stream=None):
        gpu.imitation_copy(Stream.current.ptr)

    __iadd__, copy_from_device_async = add_, copy_

    def data_ptr(self):
        return self.ptr

    def get(self):
        return self.memory

    def item(self):
        return self.memory[0]


@contextmanager
def capture(graph, stream):
    gpu.imitation_synchronize()
    stream.begin_capture()
    yield
    stream.end_capture(graph)


def event(category, name, start, end, **arguments):
    times = {"ts": start / 1000, "dur": (end - start) / 1000}
    return {"ph": "X", "cat": category, "name": name, "pid": 1, **times, "args": arguments}


ranges = []


@contextmanager
def record_function(name):
    start = gpu.imitation_now()
    yield
    ranges.append(event("user_annotation", name, start, gpu.imitation_now()))


@contextmanager
def profile(activities):
    def export_chrome_trace(path):
        with open(path, "w") as file:
            json.dump({"schemaVersion": 1, "traceEvents": ranges + events}, file)

    # What the hook on the real torch's profiler does.
    if RECORDED and FAULT != "keeps-cupti":
        recorder().step_aside("the torch profiler")
    with tempfile.NamedTemporaryFile("r") as log:
        gpu.imitation_profile(log.name.encode())
        yield Namespace(export_chrome_trace=export_chrome_trace)
        gpu.imitation_profile(None)
        events = [
            event(
                {"call": "cuda_runtime"}.get(kind, kind),
                name,
                int(start),
                int(end),
                correlation=int(call),
                stream=8 if "reduce" in name else 7,
            )
            for kind, name, call, start, end in map(str.split, log)
        ]


COMMON = {"__version__": "0.imitation", "zeros": Array}
COMMON |= {"int32": ctypes.c_int32, "uint8": ctypes.c_uint8}
MODULES = {
    "torch": Namespace(
        **COMMON,
        version=Namespace(cuda=None if FAULT == "cpu-torch" else "13.0"),
        cuda=Namespace(
            Stream=Stream,
            set_stream=Stream.use,
            CUDAGraph=Graph,
            graph=capture,
            synchronize=gpu.imitation_synchronize,
        ),
    ),
    "torch.profiler": Namespace(
        ProfilerActivity=Namespace(CPU=0, CUDA=1), profile=profile, record_function=record_function
    ),
    "cupy": Namespace(
        **COMMON,
        cuda=Namespace(
            Stream=Stream,
            Event=lambda disable_timing: Namespace(),
            nvrtc=Namespace(getVersion=lambda: (13, 0)),
            runtime=Namespace(
                runtimeGetVersion=lambda: 13000, deviceSynchronize=gpu.imitation_synchronize
            ),
        ),
    ),
}


def load_imitation(name, *arguments):
    if name == "libcuda.so.1":
        return load_library("/nowhere/libcuda.so.1" if FAULT == "no-driver" else LIBRARY)
    if "libcupti" in name:  # The stand-in aborts if it is asked its version with no subscriber.
        return Namespace(cuptiGetVersion=lambda version: 999)
    return load_library(name, *arguments)


for name, module in MODULES.items():
    if name.split(".")[0] in os.environ.get("IMITATION_HAS", "torch cupy"):
        module.__spec__ = ModuleSpec(name, None)
        sys.modules[name] = module
ctypes.CDLL = load_imitation
time.perf_counter_ns = gpu.imitation_now
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
