"""The lines of gpu-samples.jsonl. What NVML does not support, or fails to give, is None.

The sampler runs beside the server and imports this module, so it must not import numpy.
"""

from typing import Annotated

import msgspec

SCHEMA = 1
# NVML's bits, whose names in pynvml have changed over time.
THROTTLE_REASONS = (
    *("idle", "application_clocks", "power_cap", "hardware_slowdown", "sync_boost"),
    *("software_thermal", "hardware_thermal", "power_brake", "display_clocks"),
    *("board_limit", "reliability"),
)
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]  # It goes into a column of int64.


def reason_bits(*names: str) -> int:
    return sum(1 << bit for bit, name in enumerate(THROTTLE_REASONS) if name in names)


class SampledGpu(msgspec.Struct):
    gpu: int  # NVML's index, which need not be CUDA's
    name: str | None = None
    uuid: str | None = None
    pci_bus_id: str | None = None
    memory_total_bytes: int | None = None
    max_sm_clock_mhz: int | None = None
    # The most that this GPU and its slot can do together.
    max_pcie_generation: int | None = None
    max_pcie_width: int | None = None
    default_power_limit_mw: int | None = None
    nvlinks: int | None = None  # that are active


class _Line(msgspec.Struct, tag_field="record", gc=False):
    pass


class SampledHost(_Line, tag="host", kw_only=True):
    """The first line of each start."""

    schema: int
    host: str
    driver: str | None = None
    gpus: list[SampledGpu] | None
    unavailable: str | None = None  # why NVML could not be used


class Sample(_Line, tag="sample", kw_only=True):
    time_ns: _Number
    gpu: _Number
    utilisation_percent: _Number | None
    sm_clock_mhz: _Number | None
    memory_clock_mhz: int | None = None
    power_mw: int | None = None
    power_limit_mw: _Number | None
    temperature_c: _Number | None
    throttle_reasons: tuple[str, ...] | None
    memory_used_bytes: int | None = None
    pcie_generation: _Number | None
    pcie_width: _Number | None
    pcie_tx_kb_per_s: int | None = None
    pcie_rx_kb_per_s: int | None = None
    pids: tuple[int, ...] | None

    @property
    def power_share(self) -> float | None:
        power, limit = self.power_mw, self.power_limit_mw
        return power / limit if power and limit else None


class Gap(_Line, tag="gap"):
    """It stands for older samples that were cut to make room."""

    reason: str = ""


class End(_Line, tag="end"):
    """Written by releases whose samples stopped when they had no more room."""
