"""What NVML said of a host's GPUs during a run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from gpuprobe.record.gpu_samples import THROTTLE_REASONS
from gpuprobe.util.columns import Columns, Ints


def reason_bits(*names: str) -> int:
    return sum(1 << bit for bit, name in enumerate(THROTTLE_REASONS) if name in names)


class SampledGpu(msgspec.Struct):
    gpu: int  # NVML's index, which need not be CUDA's
    name: str | None = None
    uuid: str | None = None
    pci_bus_id: str | None = None
    max_sm_clock_mhz: int | None = None
    default_power_limit_mw: int | None = None
    # The most that this GPU and its slot can do together.
    max_pcie_generation: int | None = None
    max_pcie_width: int | None = None
    nvlinks: int | None = None  # that are active


@dataclass(frozen=True)
class Samples(Columns):
    """Of one GPU, in order of time."""

    time_ns: Ints
    utilisation_percent: Ints
    sm_clock_mhz: Ints
    power_limit_mw: Ints
    temperature_c: Ints
    pcie_generation: Ints
    pcie_width: Ints
    throttle_reasons: Ints  # a bit for each of THROTTLE_REASONS
    pids: Ints  # index into Sampled.pid_lists


@dataclass(frozen=True)
class Sampled:
    by_gpu: dict[int, Samples] = field(default_factory=dict)
    pid_lists: list[tuple[int, ...]] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GpuReadings:
    """Of one run folder. Its samples are read only when they are needed."""

    host: str | None
    gpus: list[SampledGpu]
    read: Callable[[], Sampled]
    environment: Mapping[str, str] = field(default_factory=dict)  # that the command was given
    driver: str | None = None

    @cached_property
    def sampled(self) -> Sampled:
        return self.read()
