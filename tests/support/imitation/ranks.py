"""Runs a script with the real torch, changed in two ways: ranks.py SCRIPT ARGUMENT...

RANKS_FAULTS maps NAME=VALUE, or "always", to what befalls rank 1 there: `hang`, `wrong`,
`wrong-late`, `wrong-in-graph` or `die`. RANKS_GPUS lists the free GiB of imitated GPUs, whose NCCL
is gloo and whose clock is made up. They refuse what CUDA and NCCL would.
"""

import json
import os
import runpy
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

FAULTS = json.loads(os.environ.get("RANKS_FAULTS", "{}"))
GPUS = json.loads(os.environ.get("RANKS_GPUS", "null"))
LAUNCHER = os.getpid()
real_all_reduce = dist.all_reduce
state = SimpleNamespace(ns=0, calls=0, capturing=None, stream=None, device=None, warm=set())


def fault():
    for condition, name in FAULTS.items():
        variable, _, value = condition.partition("=")
        if dist.get_rank() == 1 and (condition == "always" or os.environ.get(variable) == value):
            return name
    return None


def made_up_ns(size):
    """SYS shortens everything. LL shortens the latency more, and halves the bandwidth."""
    latency, bytes_per_ns = 48_000, 20
    if os.environ.get("NCCL_P2P_LEVEL") == "SYS":
        latency = 26_000
    if os.environ.get("NCCL_PROTO") == "LL":
        latency, bytes_per_ns = latency - 6000, 10
    return latency + size / bytes_per_ns


def all_reduce(tensor, in_graph=False):
    if state.capturing is not None:
        assert tensor.nbytes in state.warm, "NCCL would connect during the capture"
        return state.capturing.append(tensor)
    if os.environ.get("NCCL_DEBUG") == "INFO" and tensor.nbytes not in state.warm:
        algorithm = "RING" if os.environ.get("NCCL_NVLS_ENABLE") == "0" else "NVLS"
        chosen = f"Algo {algorithm} proto {os.environ.get('NCCL_PROTO', 'SIMPLE')} channel"
        print(f"made-up:1:1 [0] NCCL INFO AllReduce: {tensor.nbytes} Bytes -> {chosen}", flush=True)
    state.warm.add(tensor.nbytes)
    state.calls += 1
    state.ns += made_up_ns(tensor.nbytes) + 5000 * (not in_graph)
    befalls = fault()
    if befalls == "hang":
        Path(os.environ["TMPDIR"], "hanging").touch()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
        signal.pause()
    if befalls == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    # The imitation is spared the thousands of sums of zeros.
    if GPUS is None or tensor.any():
        real_all_reduce(tensor)
    if befalls in ("wrong", "wrong-in-graph" * in_graph, "wrong-late" * (state.calls == 8)):
        tensor[-1] += 1


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        assert state.capturing is None
        self.ns, self.syncs = state.ns, len(syncs)

    def elapsed_time(self, end):
        assert end.syncs < len(syncs), "the event has not completed"
        return (end.ns - self.ns) / 1e6


class Graph(list):
    def replay(self):
        for tensor in self:
            all_reduce(tensor, in_graph=True)


@contextmanager
def capture(graph, stream, capture_error_mode):
    assert stream is state.stream is not None, "the default stream cannot be captured"
    assert capture_error_mode != "global", "the watchdog would end the capture"
    state.capturing = graph
    yield
    state.capturing = None


syncs = []


def synchronize():
    assert state.capturing is None
    syncs.append(state.ns)


def visible():
    assert os.getpid() != LAUNCHER, "CUDA cannot be used after a fork from here"
    names = [f"GPU-synthetic-{number}" for number in range(len(GPUS))]
    chosen = []
    for name in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(names)).split(","):
        if name not in names:
            break
        chosen.append(names.index(name))
    if not chosen:
        raise RuntimeError("No CUDA GPUs are available")
    return chosen


def mem_get_info(index):
    free = GPUS[visible()[index]]
    assert free >= 12, "a context would take memory from the server"
    return int(free * 2**30), 24 << 30


def free_bytes_by_nvml(uuid):
    return int(GPUS[int(uuid.rpartition("-")[2])] * 2**30)


def on_cpu(make):
    def made(*arguments, device, **options):
        assert device == f"cuda:{state.device}"
        return make(*arguments, **options)

    return made


def imitate_gpus():
    real_init = dist.init_process_group

    def init(backend, rank, **options):
        assert backend == "nccl" and state.device == rank
        real_init("gloo", rank=rank, **options)

    dist.init_process_group, dist.is_nccl_available = init, lambda: True
    torch.version.cuda = "13.0"
    torch.zeros, torch.tensor = on_cpu(torch.zeros), on_cpu(torch.tensor)
    sleep, time.sleep = time.sleep, lambda seconds: sleep(min(seconds, 0.02))
    sys.modules["gpuprobe.hardware.allreduce.worker.libraries"] = SimpleNamespace(
        free_bytes_by_nvml=free_bytes_by_nvml, loaded_nccl_version=lambda: "2.30.7"
    )
    vars(torch.cuda).update(
        synthetic=True,
        init=visible,
        device_count=lambda: len(visible()),
        get_device_properties=lambda index: SimpleNamespace(
            name="Imitation", total_memory=24 << 30, uuid=f"synthetic-{visible()[index]}"
        ),
        mem_get_info=mem_get_info,
        set_device=lambda index: setattr(state, "device", range(len(visible()))[index]),
        set_stream=lambda stream: setattr(state, "stream", stream),
        Stream=object,
        Event=Event,
        CUDAGraph=Graph,
        graph=capture,
        synchronize=synchronize,
    )


if __name__ == "__main__":
    dist.all_reduce = all_reduce
    if GPUS is not None:
        imitate_gpus()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
