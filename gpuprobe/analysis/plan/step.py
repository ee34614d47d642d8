"""One model of a decode step. Every lever changes it, so that no gain is counted twice."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpuprobe.analysis.roofline.bandwidth import BOUND_BY_LATENCY
from gpuprobe.analysis.roofline.result import OperatorCost


@dataclass(frozen=True)
class Kernels:
    """Those of one operator in a step."""

    measured: OperatorCost
    ns: float
    # No lever shortens this: minor kernels such as a split-K reduction, and attention's start-up.
    fixed_ns: float
    shortest_ns: float  # if it had nothing to read
    bits: float | None
    size: float = 1  # its bytes, as a multiple of those measured

    @property
    def name(self) -> str:
        return self.measured.name

    @property
    def most_bytes(self) -> float:
        return (self.measured.most_bytes_per_step or 0) * self.size

    def reading_at(self, bytes_per_s: float) -> "Kernels":
        """Of a range it takes the most bytes, which leaves the least to gain."""
        ns = max(self.fixed_ns + 1e9 * self.most_bytes / bytes_per_s, self.shortest_ns)
        return replace(self, ns=min(ns, self.ns))

    def resized(self, factor: float, peak: float) -> "Kernels":
        """With `factor` times the bytes, at the same share of peak."""
        at_peak = 1e9 * self.most_bytes / peak
        reads_a_cache = self.name == "attention" and self.most_bytes
        if self.measured.caveat or reads_a_cache or at_peak >= BOUND_BY_LATENCY * self.ns:
            ns = self.fixed_ns + (self.ns - self.fixed_ns) * factor
        else:
            ns = self.ns + at_peak * (factor - 1)
        return replace(self, ns=max(ns, self.shortest_ns), size=self.size * factor)


@dataclass(frozen=True)
class Step:
    """On the rank with the median compute time. Times are in ns."""

    operators: Mapping[str, Kernels]
    exposure: float  # GPU time for each ns of their kernels, which is less where streams overlap
    other_compute: float
    allreduces: float  # their transfer, with their waiting where the two were not told apart
    # Waiting for other ranks: for each ns of compute, for each ns of launches, and besides.
    wait_by_compute: float
    wait_by_launches: float
    other_wait: float
    # How much longer the slowest rank computes, as a share. A slow host can hide some of that.
    lateness: float
    launches: float
    gaps: float
    rest: float
    # What the host needs to issue the step. Faster kernels cannot take it below this.
    host_pace: float
    is_replayed: bool
    ranks: int | None
    peak: float | None  # bytes a second
    measured_floor: float | None

    @property
    def compute(self) -> float:
        return self.other_compute + self.exposure * sum(k.ns for k in self.operators.values())

    @property
    def waiting(self) -> float:
        in_step = self.wait_by_compute * self.compute + self.wait_by_launches * self.launches
        return in_step + self.other_wait

    @property
    def floor(self) -> float | None:
        if not (self.measured_floor and self.peak):
            return None
        more = sum((k.measured.bytes_per_step or 0) * (k.size - 1) for k in self.operators.values())
        return self.measured_floor + 1e9 * more / self.peak

    @property
    def ns(self) -> float:
        idle = self.launches + self.gaps + self.rest
        on_gpu = self.compute + self.allreduces + self.waiting + idle
        return max(on_gpu, self.host_pace, self.floor or 0)

    @property
    def rate(self) -> float:
        return 1e9 / self.ns

    def with_kernels(self, changed: list[Kernels]) -> "Step":
        return replace(self, operators={**self.operators, **{k.name: k for k in changed}})

    def with_waiting(self, part: float) -> "Step":
        return replace(
            self,
            wait_by_compute=self.wait_by_compute * part,
            wait_by_launches=self.wait_by_launches * part,
            other_wait=self.other_wait * part,
            lateness=self.lateness * part,
        )
