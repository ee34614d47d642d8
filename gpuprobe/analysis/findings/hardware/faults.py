"""Links and clocks that stayed low under load, against their maximum or their peers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.findings.hardware.load import LoadedGpu
from gpuprobe.model.gpu_readings import Samples
from gpuprobe.model.gpu_samples import reason_bits
from gpuprobe.util.columns import UNKNOWN, Bools, Ints

LEAST_SAMPLES, _LEAST_SHARE = 3, 0.1
# A healthy GPU at its power cap loses up to a quarter of its clock, and its like about as much.
_SHARE_OF_MAXIMUM, _SHARE_OF_PEERS = 0.7, 0.85
# NVML sets `hardware_slowdown` with either of the first two, so they come before it.
_FAULTS = {
    "thermal": reason_bits("software_thermal", "hardware_thermal"),
    "power_brake": reason_bits("power_brake"),
    "hardware_slowdown": reason_bits("hardware_slowdown"),
}
_POWER_CAP = reason_bits("power_cap")
Against = Literal["maximum", "peers", "itself"]
Speeds = NDArray[np.float64]  # of each sample, as a share of what it should be


class Link(NamedTuple):
    generation: int  # UNKNOWN if it is
    width: int


@dataclass(frozen=True)
class Fault(ABC):
    on: LoadedGpu
    slow: Bools  # for each of its samples
    against: Against

    @property
    def samples(self) -> int:
        return len(self.slow)

    @property
    def slow_samples(self) -> int:
        return int(self.slow.sum())

    @abstractmethod
    def speeds(self, samples: Samples) -> Speeds: ...

    @property
    def loss(self) -> float:
        """The time that it adds to work that depends on it alone, as a share of that work."""
        return float(np.mean(self.slow * (1 / self.speeds(self.on.samples) - 1)))

    def speed_at(self, times: Ints) -> float:
        """By the next sample under load after each time."""
        samples = self.on.all_samples
        rows = np.searchsorted(samples.time_ns, times).clip(max=len(samples) - 1)
        return float(np.median(self.speeds(samples)[rows]))

    def evidence(self) -> dict[str, Any]:
        on, times = self.on, self.on.samples.time_ns[self.slow]
        return {
            "host": on.readings.host,
            "gpu": on.gpu.gpu,
            "uuid": on.gpu.uuid,
            "pci_bus_id": on.gpu.pci_bus_id,
            "ranks": [rank.number for rank in on.ranks] if on.is_tied else None,
            "samples": self.samples,
            "slow_samples": self.slow_samples,
            "first_ns": int(times[0]),
            "last_ns": int(times[-1]),
            "against": self.against,
        }


@dataclass(frozen=True)
class LinkFault(Fault):
    link: Link  # the commonest of the slow samples
    expected: Link

    def speeds(self, samples: Samples) -> Speeds:
        return _link_speeds(samples, self.expected)

    def evidence(self) -> dict[str, Any]:
        names = ("generation", "width", "expected_generation", "expected_width")
        values = (None if value == UNKNOWN else value for value in (*self.link, *self.expected))
        return super().evidence() | dict(zip(names, values, strict=True))


@dataclass(frozen=True)
class ClockFault(Fault):
    cause: str
    expected_mhz: int | None
    # Medians of the slow samples.
    clock_mhz: int | None
    temperature_c: int | None
    power_limit_w: int | None

    @property
    def is_below_default(self) -> bool:
        default = self.on.gpu.default_power_limit_mw
        return bool(default and self.power_limit_w and self.power_limit_w < default // 1000)

    @property
    def is_by_design(self) -> bool:
        """Cards of low power run far below their maximum at the limit that they came with."""
        is_known = self.on.gpu.default_power_limit_mw and self.power_limit_w
        is_capped = self.cause == "power_cap" and self.against != "peers"
        return bool(is_capped and is_known and not self.is_below_default)

    def speeds(self, samples: Samples) -> Speeds:
        clock = samples.sm_clock_mhz
        if not self.expected_mhz:
            return np.ones(len(clock))
        return np.where(clock == UNKNOWN, 1, np.minimum(clock / self.expected_mhz, 1))

    def evidence(self) -> dict[str, Any]:
        names = ("cause", "clock_mhz", "expected_mhz", "temperature_c", "power_limit_w")
        return super().evidence() | {name: getattr(self, name) for name in names}


def link_faults(gpus: Sequence[LoadedGpu]) -> Iterator[LinkFault]:
    for on in (gpu for gpu in gpus if gpu.is_chosen):
        samples, peers = on.samples, _peers(on, gpus)
        most = Link(on.gpu.max_pcie_generation or UNKNOWN, on.gpu.max_pcie_width or UNKNOWN)
        # The maximum counts the slot, so only its peers show that a GPU sits in a poor one.
        links = [Link(_typical(p.pcie_generation), _typical(p.pcie_width)) for p in peers]
        best = max(links, key=lambda link: link.width * 2.0**link.generation, default=most)
        references: dict[Against, Link] = {"maximum": most, "peers": best}
        for against, expected in references.items():
            slow = _link_speeds(samples, expected) < 1
            if _is_lasting(slow):
                pairs = np.stack((samples.pcie_generation[slow], samples.pcie_width[slow]), axis=1)
                seen, counts = np.unique(pairs, axis=0, return_counts=True)
                link = Link(*seen[counts.argmax()].tolist())
                yield LinkFault(on, slow, against, link, expected)
                break


def _link_speeds(samples: Samples, expected: Link) -> Speeds:
    """Each generation about doubles the speed of a lane."""
    generation, width = samples.pcie_generation, samples.pcie_width
    speed = np.ones(len(samples))
    if expected.generation != UNKNOWN:
        speed *= np.where(generation == UNKNOWN, 1, 2.0 ** (generation - expected.generation))
    if expected.width != UNKNOWN:
        speed *= np.where(width == UNKNOWN, 1, width / expected.width)
    return np.minimum(speed, 1)


def clock_faults(gpus: Sequence[LoadedGpu]) -> Iterator[ClockFault]:
    for on in (gpu for gpu in gpus if gpu.is_chosen):
        samples, most = on.samples, on.gpu.max_sm_clock_mhz
        clock, reasons = samples.sm_clock_mhz, samples.throttle_reasons.clip(min=0)
        healthy = [peer for peer in _peers(on, gpus) if not _has_fault(peer)]
        of_peers = _median(np.array([_typical(p.sm_clock_mhz) for p in healthy], np.int64)) or 0
        # Medians are compared, since a heavy prefill brings every GPU's clock down for a moment.
        is_behind = 0 < _typical(clock) < _SHARE_OF_PEERS * of_peers
        too_low = max(_SHARE_OF_MAXIMUM * (most or 0), _SHARE_OF_PEERS * of_peers * is_behind)
        causes = {cause: reasons & bits != 0 for cause, bits in _FAULTS.items()}
        causes["power_cap"] = (reasons & _POWER_CAP != 0) & (clock != UNKNOWN) & (clock < too_low)
        if not (cause := next((name for name, rows in causes.items() if _is_lasting(rows)), None)):
            continue
        slow = causes[cause]
        # Many GPUs never reach their maximum, so it is the last thing to compare with.
        references: dict[Against, int | None] = {
            "peers": of_peers if is_behind or cause != "power_cap" else None,
            "itself": max(_typical(clock[~slow]), 0),
            "maximum": most,
        }
        against = next((name for name, mhz in references.items() if mhz), None) or "maximum"
        low, heat, limit = (
            _median(values[slow])
            for values in (clock, samples.temperature_c, samples.power_limit_mw)
        )
        watts = limit and limit // 1000
        yield ClockFault(on, slow, against, cause, references[against], low, heat, watts)


def _has_fault(samples: Samples) -> bool:
    return _is_lasting(samples.throttle_reasons.clip(min=0) & sum(_FAULTS.values()) != 0)


def _peers(on: LoadedGpu, gpus: Sequence[LoadedGpu]) -> list[Samples]:
    """The run's other GPUs of the same model."""
    return [
        gpu.samples for gpu in gpus if gpu is not on and gpu.gpu.name == on.gpu.name is not None
    ]


def _is_lasting(slow: Bools) -> bool:
    return bool(slow.sum() >= max(LEAST_SAMPLES, _LEAST_SHARE * len(slow)))


def _median(values: Ints) -> int | None:
    """The higher of two middle values, so that it is one that was seen."""
    known = values[values != UNKNOWN]
    return int(np.partition(known, len(known) // 2)[len(known) // 2]) if len(known) else None


def _typical(values: Ints) -> int:
    enough = np.count_nonzero(values != UNKNOWN) >= LEAST_SAMPLES
    return (_median(values) if enough else None) or UNKNOWN
