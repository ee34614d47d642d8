"""Gives each process the memory bandwidth that NVML reported for its GPU."""

from collections.abc import Iterable

from gpuprobe.model.topology import InstalledGpu, Topology
from gpuprobe.model.trace import Process
from gpuprobe.model.weights import Peak


def add_peaks(processes: Iterable[Process], topology: Topology) -> None:
    for process in processes:
        # Several hosts may share a folder, and the export of `record --nsys` may name none.
        if process.host in (topology.host, None):
            peaks = {gpu.memory_bytes_per_s for gpu in _candidates(process, topology.gpus)}
            if len(peaks) == 1 and (peak := peaks.pop()) and 0 < peak < 10**15:
                process.peak = Peak(float(peak), "nvml")


def _candidates(process: Process, gpus: list[InstalledGpu]) -> list[InstalledGpu]:
    """CUDA's device numbers are no help: an engine may give each worker its own set of devices."""
    if own := [gpu for gpu in gpus if gpu.uuid and gpu.uuid == process.gpu_uuid]:
        return own
    return [gpu for gpu in gpus if process.gpu_name in (gpu.name, None)]
