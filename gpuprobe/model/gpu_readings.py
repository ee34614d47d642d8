"""What NVML said of a host's GPUs during a run, as tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from gpuprobe.model.gpu_samples import SampledGpu
from gpuprobe.util.columns import Columns, Ints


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
