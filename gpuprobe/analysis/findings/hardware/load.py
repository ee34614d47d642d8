"""Which of a host's GPUs are this run's, and their samples from while its steps were running."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.intervals import covered_before
from gpuprobe.model.gpu_readings import GpuReadings, Samples
from gpuprobe.model.gpu_samples import SampledGpu, reason_bits
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Bools, Ints, at

# NVML averages over up to a second, and clocks and links take a moment to wake.
_LOOK_BACK_NS = 10**9
# Below this a GPU may slow itself down to save power.
_LEAST_UTILISATION = 30
# Where nothing says that a request was waiting, a step this much longer than most holds a pause.
_PAUSE_IN_STEPS = 10


@dataclass(frozen=True)
class LoadedGpu:
    readings: GpuReadings
    gpu: SampledGpu
    ranks: list[Rank]  # those that it may serve
    is_tied: bool  # it serves them all
    is_chosen: bool  # else it is only there to be compared with
    samples: Samples  # under load, in the chosen steps
    all_samples: Samples  # under load


def gpus_under_load(analysis: Analysis) -> list[LoadedGpu]:
    found: dict[object, LoadedGpu] = {}
    for readings in analysis.trace.gpus:
        for gpu in _of_host(analysis, readings):
            # Two recorders on one host both sample all of its GPUs.
            key = readings.host, gpu.gpu.uuid or gpu.gpu.gpu
            if key not in found or len(found[key].samples) < len(gpu.samples):
                found[key] = gpu
    return list(found.values())


def sample_caveats(analysis: Analysis) -> Iterator[str]:
    """It reads the samples, so it is for commands that use them."""
    for readings in analysis.trace.gpus:
        yield from readings.sampled.caveats


def _of_host(analysis: Analysis, readings: GpuReadings) -> Iterator[LoadedGpu]:
    # The export of `record --nsys` may name no host.
    ranks = [rank for rank in analysis.all_ranks if rank.process.host in (readings.host, None)]
    if not (readings.gpus and any(len(rank.places) for rank in ranks)):
        return
    tables, chosen = readings.sampled.by_gpu, {rank.number: rank for rank in analysis.ranks}
    busy: dict[int, dict[int, Bools]] = {index: {} for index in tables}
    for rank in ranks:
        start, end = _spans(rank)
        chosen_steps = np.isin(rank.places, chosen.get(rank.number, rank).places)
        for index, samples in tables.items():
            busy[index][rank.number] = _activity(start, end, chosen_steps, samples.time_ns)
    owners = _Owners(readings, ranks, busy)
    for gpu in readings.gpus:
        if not (served := owners.tied.get(gpu.gpu) or owners.untied.get(gpu.gpu)):
            continue
        is_tied, samples = gpu.gpu in owners.tied, tables[gpu.gpu]
        # A GPU that may be any of several ranks' is sure to be at work only when they all are.
        combine = np.logical_or if is_tied else np.logical_and
        in_steps, in_chosen = reduce(combine, (busy[gpu.gpu][rank.number] for rank in served))
        is_chosen = (any if is_tied else all)(rank.number in chosen for rank in served)
        awake = _is_awake(samples)
        under_load = samples.take(in_chosen & awake), samples.take(in_steps & awake)
        yield LoadedGpu(readings, gpu, served, is_tied, is_chosen, *under_load)


def _spans(rank: Rank) -> tuple[Ints, Ints]:
    """From each step's start on the host, for as long as it kept the rank at work."""
    start, end = rank.markers.start[rank.places], rank.markers.end[rank.places]
    length = (
        np.maximum(rank.steps["step_ns"], np.where(end < LATEST, end - start, 0)) * rank.not_empty
    )
    if (length > 0).any():
        most = int(_PAUSE_IN_STEPS * np.median(length[length > 0]))
        waiting = np.append(rank.markers.request_waiting[1:], 0)[rank.places] == 1
        length = np.where(waiting, length, length.clip(max=most))
        length = np.maximum(length, rank.steps["wall_ns"] * rank.not_empty)
    return start, start + length


def _activity(start: Ints, end: Ints, is_chosen: Bools, times: Ints) -> Bools:
    """Two rows: whether a step ran at each time and for most of the second before, and whether
    that was a chosen one."""
    every = np.ones(len(start), bool)
    before, now = (covered_before(t, start, end, every) for t in (times - _LOOK_BACK_NS, times))
    step = np.searchsorted(start, times, side="right") - 1
    in_steps = (times < at(end, step, EARLIEST)) & (2 * (now - before) >= _LOOK_BACK_NS)
    return np.stack((in_steps, in_steps & at(is_chosen, step, False)))


def _is_awake(samples: Samples) -> Bools:
    used, reasons = samples.utilisation_percent, samples.throttle_reasons
    is_idle = (reasons != UNKNOWN) & (reasons & reason_bits("idle") != 0)
    return ((used == UNKNOWN) | (used >= _LEAST_UTILISATION)) & ~is_idle


class _Owners:
    """CUDA's device numbers are no help: an engine may give each worker its own set of devices."""

    def __init__(
        self, readings: GpuReadings, ranks: Sequence[Rank], busy: dict[int, dict[int, Bools]]
    ) -> None:
        self.tied: dict[int, list[Rank]] = {}
        self.untied: dict[int, list[Rank]] = {}
        self._readings, self._busy = readings, busy
        listed = {rank.number: self._listing(rank) for rank in ranks}
        # In a container NVML may give the host's pids, and one of ours may match by chance.
        pids = {pid for pids in readings.sampled.pid_lists for pid in pids}
        if all(rank.process.pid in pids for rank in ranks):
            self._by_pid(ranks, listed)
        else:
            self._by_count(ranks)

    def _pids(self, index: int, ranks: Sequence[Rank]) -> set[int] | None:
        """Those that a GPU mostly held while all these ranks worked. None if it did no work."""
        sampled = self._readings.sampled
        during = reduce(np.logical_and, (self._busy[index][rank.number][0] for rank in ranks))
        samples = sampled.by_gpu[index]
        if during.any() and not samples.utilisation_percent[during].any():
            return None
        times: Counter[int] = Counter()
        for code, count in zip(*np.unique(samples.pids[during], return_counts=True), strict=True):
            times.update(dict.fromkeys(sampled.pid_lists[code], int(count)))
        return {pid for pid, count in times.items() if 2 * count >= during.sum()}

    def _listing(self, rank: Rank) -> set[int]:
        return {i for i in self._busy if rank.process.pid in (self._pids(i, [rank]) or ())}

    def _by_pid(self, ranks: Sequence[Rank], listed: dict[int, set[int]]) -> None:
        # A worker may also hold a context on another rank's GPU.
        taken = {index for found in listed.values() if len(found) == 1 for index in found}
        for rank in ranks:
            found = listed[rank.number]
            found = found if len(found) == 1 else found - taken
            same_process = [other for other in ranks if other.process.pid == rank.process.pid]
            if len(found) == len(same_process) == 1:
                self.tied.setdefault(min(found), []).append(rank)
            elif len(found) == len(same_process):
                self.untied |= dict.fromkeys(found, same_process)

    def _by_count(self, ranks: Sequence[Rank]) -> None:
        """If no more GPUs worked than the ranks need, none of them is another job's."""
        working = {i: pids for i in self._visible() if (pids := self._pids(i, ranks)) is not None}
        groups = Counter(rank.process.group for rank in ranks if rank.process.group is not None)
        devices = {rank.process.device for rank in ranks} - {None}
        # The ranks of a group cannot share a GPU.
        needed = max([1, len(devices), *groups.values()])
        held = {pid for pids in working.values() for pid in pids}
        only_ours = all(working.values()) and len(held) == len({r.process.pid for r in ranks})
        if len(working) == needed or (only_ours and len(working) == len(ranks)):
            owned = self.tied if len(working) == 1 else self.untied
            owned |= {index: list(ranks) for index in working}

    def _visible(self) -> list[int]:
        """Those that CUDA_VISIBLE_DEVICES left to the run, where it names them as NVML does."""
        environment, indexes = self._readings.environment, []
        by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        gpus = sorted(self._readings.gpus, key=lambda gpu: gpu.pci_bus_id or "")
        for word in map(str.strip, environment.get("CUDA_VISIBLE_DEVICES", "").split(",")):
            named = [
                gpu.gpu
                for place, gpu in enumerate(gpus)
                if (word.startswith("GPU-") and (gpu.uuid or "").startswith(word))
                or (by_bus and word == str(place))
            ]
            if len(named) != 1:
                return list(self._busy)
            indexes += named
        return [index for index in indexes if index in self._busy]
