"""The load on the server's GPUs, from samples that another process takes."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import msgspec

from gpuprobe.live.sources.activity import Move, latest
from gpuprobe.live.status import GpuLoad
from gpuprobe.model.gpu_samples import Sample
from gpuprobe.model.manifest import GPU_SAMPLES
from gpuprobe.record.gpu_samples import sampling

_INTERVAL_SECONDS = 0.5
_FRESH_SECONDS = 10
_TAIL_BYTES = 128 << 10
_MOST_BYTES = 8 << 20
# A kernel that waits for a peer keeps a GPU fully "utilised", at little more than idle power.
_BUSY_PERCENT = 90
_LOW_POWER, _WORKING_POWER = 0.35, 0.5


class GpuWatch:
    def __init__(self) -> None:
        self.moves: dict[int, Move] = {}  # by the pid that uses the GPU
        self._sampler = contextlib.ExitStack()
        self._own_file: Path | None = None

    def look(self, recorded: Path | None, pids: Collection[int], now: float) -> list[GpuLoad]:
        """`recorded` has `record`'s samples. A GPU counts only if NVML names one of `pids`."""
        by_gpu = defaultdict(list)
        for sample in _last_samples(recorded or self._sampled()) if pids else ():
            is_ours = any(pid in pids for pid in sample.pids or ())
            if is_ours and now - sample.time_ns / 1e9 < _FRESH_SECONDS:
                by_gpu[sample.gpu].append(sample)
        loads = []
        for gpu, samples in sorted(by_gpu.items()):
            last = samples[-1]
            for pid in last.pids or ():
                if move := latest([self.moves.get(pid), _move_in(samples)]):
                    self.moves[pid] = move
            spinning = len(samples) > 1 and all(map(_spins, samples))
            used = last.memory_used_bytes
            loads.append(GpuLoad(gpu, last.utilisation_percent, last.power_share, used, spinning))
        return loads

    def _sampled(self) -> Path | None:
        with contextlib.suppress(OSError):
            if self._own_file is None:
                folder = self._sampler.enter_context(tempfile.TemporaryDirectory("-gpuprobe"))
                self._own_file = Path(folder, GPU_SAMPLES)
                self._sampler.enter_context(
                    sampling(self._own_file, _INTERVAL_SECONDS, _MOST_BYTES)
                )
        return self._own_file

    def close(self) -> None:
        self._own_file = None
        self._sampler.close()


def _spins(sample: Sample) -> bool:
    is_busy = (sample.utilisation_percent or 0) >= _BUSY_PERCENT
    return is_busy and (sample.power_share or 1) < _LOW_POWER


def _move_in(samples: list[Sample]) -> Move | None:
    move = None
    for earlier, sample in zip([samples[0], *samples], samples, strict=False):
        if (sample.power_share or 0) >= _WORKING_POWER:
            move = Move(sample.time_ns / 1e9, f"GPU {sample.gpu} drew enough power to be working")
        elif (sample.memory_used_bytes or 0) > (earlier.memory_used_bytes or 1 << 62):
            move = Move(sample.time_ns / 1e9, f"GPU {sample.gpu} allocated more memory")
    return move


def _last_samples(path: Path | None) -> list[Sample]:
    samples = []
    with contextlib.suppress(OSError):
        if path and path.is_file():
            with path.open("rb") as file:
                file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
                for line in file.read(_TAIL_BYTES).splitlines():
                    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
                        samples.append(msgspec.json.decode(line, type=Sample))
    return samples
