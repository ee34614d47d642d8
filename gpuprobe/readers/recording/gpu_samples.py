"""A run folder's gpu-samples.jsonl. Nothing in it can make the rest of a run unreadable."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from gpuprobe.model.gpu_readings import GpuReadings, Sampled, Samples
from gpuprobe.model.gpu_samples import (
    SCHEMA,
    End,
    Gap,
    Sample,
    SampledGpu,
    SampledHost,
    reason_bits,
)
from gpuprobe.record.bookmark import read_bookmark
from gpuprobe.util.columns import UNKNOWN, Ints, starts_of_runs
from gpuprobe.util.words import counted

_BLOCK_BYTES = 1 << 20
# Of a long file, the newest part is read whole, and what is before it in even stretches.
_NEWEST_BYTES = 8 << 20
_STRETCHES, _STRETCH_BYTES = 128, 64 << 10
_UNUSED = "so links and clocks are not checked"
_DAMAGE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# Anything else is a driver's way of saying that it does not know.
_PLAUSIBLE = {
    "utilisation_percent": (0, 100),
    "sm_clock_mhz": (1, 20_000),
    "power_limit_mw": (1, 20_000_000),
    "temperature_c": (1, 200),
    "pcie_generation": (1, 10),
    "pcie_width": (1, 32),
}


def read(path: Path, environment: Mapping[str, str], start: int = 1) -> list[GpuReadings]:
    """Reads only the start's first line. There is nothing if NVML was not there, or not asked."""

    def unusable(cause: str) -> list[GpuReadings]:
        return [GpuReadings(None, [], lambda: Sampled(caveats=[f"{cause}, {_UNUSED}."]))]

    try:
        if not path.is_file():
            return []
        with path.open("rb") as file:
            first = _first_line(file, path, start)
        if not first:
            return []
        head = msgspec.json.decode(first, type=SampledHost)
    except OSError as error:
        return unusable(_unreadable(path, error))
    except _DAMAGE:
        return unusable(f"The first line of {path.name} is damaged")
    if head.schema != SCHEMA:
        return unusable(f"{path.name} was written by another version of gpuprobe")
    if not head.gpus:
        return []
    for gpu in head.gpus:
        for name in ("sm_clock_mhz", "pcie_generation", "pcie_width"):
            least, most = _PLAUSIBLE[name]
            if not least <= (getattr(gpu, f"max_{name}") or 0) <= most:
                setattr(gpu, f"max_{name}", None)
    gpus = list({gpu.gpu: gpu for gpu in head.gpus}.values())
    return [
        GpuReadings(
            head.host, gpus, partial(_read_samples, path, gpus, start), environment, head.driver
        )
    ]


def _unreadable(path: Path, error: OSError) -> str:
    return f"{path.name} cannot be read ({error.strerror})"


def _first_line(file: BinaryIO, path: Path, start: int) -> bytes:
    """Of that start's samples. A start may have taken none."""
    bookmark = read_bookmark(path)
    if (bookmark.start if bookmark else 1) != start:
        return b""
    file.seek(bookmark.begins if bookmark else 0)
    return file.readline(_BLOCK_BYTES)


def _read_samples(path: Path, gpus: Sequence[SampledGpu], start: int) -> Sampled:
    tables = _Tables([gpu.gpu for gpu in gpus])
    try:
        with path.open("rb") as file:
            if not _first_line(file, path, start):
                return Sampled(tables.by_gpu())
            begins, size = file.tell(), os.fstat(file.fileno()).st_size
            stretches = _stretches(begins, size)
            for block in _blocks(file, stretches):
                tables.add(block)
                if tables.stop:
                    break
    except OSError as error:
        return Sampled(caveats=[f"{_unreadable(path, error)}, {_UNUSED}."])
    caveats = [f"The GPU samples end early: {tables.stop}."] if tables.stop else []
    bookmark = read_bookmark(path)
    if tables.has_gap or (bookmark and bookmark.left_out):
        caveats.append(f"Some of the older GPU samples were not kept; {path.name} says where.")
    if len(stretches) > 1:
        caveats.append(
            f"Of {(size - begins) / 1e6:,.0f} MB of GPU samples, the newest "
            f"{_NEWEST_BYTES / 1e6:.0f} MB were read, and {_STRETCHES} even stretches of the rest."
        )
    if tables.damaged:
        caveats.append(f"The checks skip {counted(tables.damaged, 'damaged line')} of {path.name}.")
    return Sampled(tables.by_gpu(), tables.pid_lists(), caveats)


def _stretches(begins: int, size: int) -> list[tuple[int, int]]:
    newest = size - _NEWEST_BYTES
    if newest - begins <= _STRETCHES * _STRETCH_BYTES:
        return [(begins, size)]
    firsts = (begins + (newest - begins) * index // _STRETCHES for index in range(_STRETCHES))
    return [*((first, first + _STRETCH_BYTES) for first in firsts), (newest, size)]


def _blocks(file: BinaryIO, stretches: Sequence[tuple[int, int]]) -> Iterator[bytes]:
    """The lines that begin within each."""
    for first, end in stretches:
        file.seek(first - 1)
        file.readline(_BLOCK_BYTES)
        while block := file.read(min(max(end - file.tell(), 0), _BLOCK_BYTES)):
            yield block if block.endswith(b"\n") else block + file.readline(_BLOCK_BYTES)


class _Tables:
    def __init__(self, indexes: Sequence[int]) -> None:
        self.damaged = 0
        self.has_gap = False
        self.stop: str | None = None
        self._parts: dict[int, list[Samples]] = {index: [Samples.of()] for index in indexes}
        self._decoder = msgspec.json.Decoder(Sample | SampledHost | Gap | End)
        self._pid_lists: dict[tuple[int, ...], int] = defaultdict(lambda: len(self._pid_lists))

    def add(self, block: bytes) -> None:
        samples = self._decode(block)
        columns = {name: _numbers(samples, name) for name in ("time_ns", "gpu", *_PLAUSIBLE)}
        for name, (least, most) in _PLAUSIBLE.items():
            values = np.where(
                (columns[name] < least) | (columns[name] > most), UNKNOWN, columns[name]
            )
            columns[name] = values.astype(np.min_scalar_type(-most))
        reasons = [sample.throttle_reasons for sample in samples]
        bits = {names: UNKNOWN if names is None else reason_bits(*names) for names in set(reasons)}
        columns["throttle_reasons"] = np.array([bits[names] for names in reasons], np.int16)
        columns["pids"] = np.array([self._pid_lists[s.pids or ()] for s in samples], np.int32)
        gpu = columns.pop("gpu")
        self.damaged += len(samples)
        for index, parts in self._parts.items():
            parts.append(Samples(**columns).take(gpu == index))
            self.damaged -= len(parts[-1])

    def _decode(self, block: bytes) -> list[Sample]:
        try:
            records = self._decoder.decode_lines(block)
        except _DAMAGE:
            records = []
            for line in filter(bytes.strip, block.splitlines(keepends=True)):
                try:
                    records.append(self._decoder.decode(line))
                except _DAMAGE:
                    # The last line may still be being written.
                    self.damaged += line.endswith((b"\n", b"\r")) or not line.startswith(b"{")
        if set(map(type, records)) <= {Sample}:
            return records
        self.has_gap |= Gap in map(type, records)
        records = [record for record in records if type(record) is not Gap]
        end = next((at for at, record in enumerate(records) if type(record) is not Sample), None)
        if end is None:
            return records
        is_full = isinstance(records[end], End)
        self.stop = (
            "there was no room for more" if is_full else "another run's follow in their file"
        )
        return records[:end]

    def by_gpu(self) -> dict[int, Samples]:
        tables = {}
        for index in list(self._parts):
            samples = Samples.concatenate(self._parts.pop(index))
            samples = samples.sorted_by(samples.time_ns)
            tables[index] = samples.take(starts_of_runs(samples.time_ns))
        return tables

    def pid_lists(self) -> list[tuple[int, ...]]:
        return list(self._pid_lists)


def _numbers(samples: Sequence[Sample], name: str) -> Ints:
    values = list(map(attrgetter(name), samples))
    try:
        return np.array(values, np.int64)
    except TypeError:
        return np.array([UNKNOWN if value is None else value for value in values], np.int64)
