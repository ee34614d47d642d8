"""All that differs between a GPU and a CPU: memory, clocks and graphs."""

import time
from collections.abc import Callable
from typing import Any

import torch

from gpuprobe.hardware.allreduce.worker.libraries import free_bytes_by_nvml, loaded_nccl_version

Batch = Callable[[], None]
# torch's watchdog looks at finished calls every 100 ms.
_WATCHDOG_SECONDS = 0.25


class Cpu:
    name = "cpu"
    most_calls = 1  # in a batch: the host's clock can time each

    def mark(self) -> Any:
        return time.perf_counter_ns()

    def between(self, first: Any, second: Any) -> float:
        return second - first

    def finish(self) -> None:
        pass


class Cuda:
    # An event costs a few microseconds, and a graph's launch more, so they are spread over many.
    most_calls = 20

    def __init__(self, index: int) -> None:
        # An index counts within CUDA_VISIBLE_DEVICES, which CUDA itself reads, UUIDs included.
        torch.cuda.set_device(index)
        self.name = f"cuda:{index}"
        # The default stream cannot be captured, so warm-up, capture and replay all use this one.
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self._graphs: list[Any] = []  # Kept to the end, as is the memory that they use.

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, first: Any, second: Any) -> float:
        return first.elapsed_time(second) * 1e6

    def finish(self) -> None:
        torch.cuda.synchronize()

    def capture(self, batch: Batch) -> Batch:
        """The batch must have run before: NCCL connects on first use, for each algorithm."""
        self.finish()
        # The watchdog queries the events of earlier calls from its own thread, which ends a
        # capture in the global mode. So it is left time to finish, and the mode is per thread.
        time.sleep(_WATCHDOG_SECONDS)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            batch()
        self._graphs.append(graph)
        return graph.replay


def probe(backend: str, first: int, wanted: int | None) -> dict[str, Any]:
    """Describes `wanted` GPUs from index `first`, or all. No others are touched."""
    if backend == "gloo":
        return {}
    if not (torch.version.cuda or torch.version.hip):
        return {"no_cuda": "it is a CPU-only build"}
    if not torch.distributed.is_nccl_available():
        return {"no_cuda": "it was built without NCCL"}
    try:
        # Before this, torch guesses the count from its own reading of CUDA_VISIBLE_DEVICES.
        torch.cuda.init()
    except RuntimeError as error:
        return {"no_gpu": " ".join(str(error).split())}
    visible = torch.cuda.device_count()
    return {
        "nccl": loaded_nccl_version() or ".".join(map(str, torch.cuda.nccl.version())),
        "visible": visible,
        # An imitation of a GPU says so, and its figures are labelled wherever they go.
        "synthetic": getattr(torch.cuda, "synthetic", False),
        "gpus": [_describe_gpu(index) for index in range(visible)[first:][:wanted]],
    }


def _describe_gpu(index: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(index)
    gpu = {"index": index, "name": properties.name, "total_bytes": properties.total_memory}
    if hasattr(properties, "uuid"):
        gpu["uuid"] = f"GPU-{properties.uuid}"
        # CUDA would make a context there, out of the little memory that a server has left.
        free = free_bytes_by_nvml(gpu["uuid"])
        if free is not None and free < properties.total_memory / 2:
            return gpu | {"free_bytes": free}
    try:
        return gpu | {"free_bytes": torch.cuda.mem_get_info(index)[0]}
    except RuntimeError as error:
        # Asking takes a context, for which a full GPU has no room.
        return gpu | {"unusable": str(error).strip().partition("\n")[0]}
