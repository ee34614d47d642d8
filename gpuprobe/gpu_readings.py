"""What NVML said of a host's GPUs during a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuReadings:
    """Of one GPU."""

    host: str | None
