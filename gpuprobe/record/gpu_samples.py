"""Samples the GPUs through NVML, in a process of its own, where a hung call holds up nobody."""

import contextlib
import os
import platform
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from gpuprobe.model.gpu_samples import (
    SCHEMA,
    THROTTLE_REASONS,
    Gap,
    Sample,
    SampledGpu,
    SampledHost,
)
from gpuprobe.record.side_file import SideFile
from gpuprobe.record.signals import ignore_the_commands_signals
from gpuprobe.util.errors import CommandNotRunError

_PARTING_SECONDS = 1


@contextlib.contextmanager
def sampling(
    path: Path, interval: float, share: int, start: int = 1
) -> Iterator[subprocess.Popen[bytes] | None]:
    """The sampler also ends when we are killed, since its stdin then closes."""
    sampler = None
    if interval:
        with contextlib.suppress(OSError):
            sampler = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    __name__,
                    path.resolve(),
                    *map(str, (interval, share, start)),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=Path(__file__).parents[2],  # The user's folder may hold modules of any name.
                start_new_session=True,
            )
    try:
        yield sampler
    except CommandNotRunError:
        if sampler:
            sampler.kill()  # It is not to begin the samples of a start that never was.
        raise
    finally:
        if sampler:
            try:
                sampler.communicate(timeout=_PARTING_SECONDS)
            except subprocess.TimeoutExpired:
                sampler.kill()


class _Gpu:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml, self._index = nvml, index

    def _ask(self, name: str, *arguments: int, then: Callable[[Any], Any] | None = None) -> Any:
        try:
            handle = self._nvml.nvmlDeviceGetHandleByIndex(self._index)
            answer = getattr(self._nvml, f"nvmlDeviceGet{name}")(handle, *arguments)
        except Exception:  # Not only NVMLError: a driver older than pynvml raises others.
            return None
        return then(answer) if then else answer

    def describe(self) -> SampledGpu:
        ask = self._ask
        links = [ask("NvLinkState", link) for link in range(self._nvml.NVML_NVLINK_MAX_LINKS)]
        return SampledGpu(
            gpu=self._index,
            name=ask("Name", then=_text),
            uuid=ask("UUID", then=_text),
            pci_bus_id=ask("PciInfo", then=lambda pci: _text(pci.busId)),
            memory_total_bytes=ask("MemoryInfo", then=lambda memory: memory.total),
            max_sm_clock_mhz=ask("MaxClockInfo", self._nvml.NVML_CLOCK_SM),
            max_pcie_generation=ask("MaxPcieLinkGeneration"),
            max_pcie_width=ask("MaxPcieLinkWidth"),
            default_power_limit_mw=ask("PowerManagementDefaultLimit"),
            nvlinks=sum(filter(None, links)) if set(links) != {None} else None,
        )

    def sample(self) -> Sample:
        ask, nvml = self._ask, self._nvml
        reasons = ask("CurrentClocksEventReasons", then=_reason_names)
        if reasons is None:  # Its name before driver 535.
            reasons = ask("CurrentClocksThrottleReasons", then=_reason_names)
        return Sample(
            time_ns=time.time_ns(),
            gpu=self._index,
            utilisation_percent=ask("UtilizationRates", then=lambda rates: rates.gpu),
            sm_clock_mhz=ask("ClockInfo", nvml.NVML_CLOCK_SM),
            memory_clock_mhz=ask("ClockInfo", nvml.NVML_CLOCK_MEM),
            power_mw=ask("PowerUsage"),
            power_limit_mw=ask("EnforcedPowerLimit"),
            temperature_c=ask("Temperature", nvml.NVML_TEMPERATURE_GPU),
            throttle_reasons=reasons,
            memory_used_bytes=ask("MemoryInfo", then=lambda memory: memory.used),
            pcie_generation=ask("CurrPcieLinkGeneration"),
            pcie_width=ask("CurrPcieLinkWidth"),
            pcie_tx_kb_per_s=ask("PcieThroughput", nvml.NVML_PCIE_UTIL_TX_BYTES),
            pcie_rx_kb_per_s=ask("PcieThroughput", nvml.NVML_PCIE_UTIL_RX_BYTES),
            pids=ask("ComputeRunningProcesses", then=lambda found: tuple(p.pid for p in found)),
        )


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _reason_names(bits: int) -> tuple[str, ...]:
    names = dict(enumerate(THROTTLE_REASONS))
    return tuple(names.get(bit, f"bit_{bit}") for bit in range(64) if bits >> bit & 1)


def _lines(*records: msgspec.Struct) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)


def gap_record(remark: str) -> bytes:
    return _lines(Gap(remark))


def _save(file: SideFile, lines: bytes) -> None:
    file.append(lines)
    if file.needs_bookmark:
        file.save_bookmark()


def _main(path: str, interval: str, share: str, start: str) -> None:
    ignore_the_commands_signals()
    # By its descriptor, since the folder may be moved, and another run may take its name.
    folder = os.open(Path(path).parent, os.O_PATH)
    file = SideFile(
        Path(f"/proc/self/fd/{folder}", Path(path).name), int(share), int(start), gap_record
    )
    head = partial(SampledHost, schema=SCHEMA, host=platform.node())
    try:
        import pynvml

        pynvml.nvmlInit()
        driver = _text(pynvml.nvmlSystemGetDriverVersion())
        gpus = [_Gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except Exception as error:
        file.opening = _lines(head(gpus=None, unavailable=str(error)))
        _save(file, b"")
        return
    file.opening = _lines(head(driver=driver, gpus=[gpu.describe() for gpu in gpus]))
    _save(file, b"")
    while gpus:
        _save(file, _lines(*(gpu.sample() for gpu in gpus)))
        if select.select([sys.stdin], [], [], float(interval))[0]:
            return


if __name__ == "__main__":
    _main(*sys.argv[1:])
