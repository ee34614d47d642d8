"""What this interpreter can run. Either task may crash, so each has a process of its own."""

import ctypes
import importlib.util
import os
from typing import Any

from gpuprobe.hardware.workload.cuda_driver import Driver, DriverError
from gpuprobe.hardware.workload.frameworks import FRAMEWORKS
from gpuprobe.hardware.workload.libraries import find_library
from gpuprobe.hardware.workload.plan import Plan
from gpuprobe.hardware.workload.program import prepare


def describe_gpu() -> dict[str, Any]:
    answer: dict[str, Any] = {"installed": list(filter(importlib.util.find_spec, FRAMEWORKS))}
    try:
        driver = Driver()
    except OSError as error:
        return answer | {"no_driver": str(error)}
    except DriverError as error:
        return answer | {"no_gpu": str(error)}
    gpu = {
        "name": driver.device_name(),
        "architecture": f"sm_{driver.architecture()}",
        "driver_cuda_version": driver.cuda_version(),
    }
    return answer | {"gpu": gpu}


def try_framework(name: str) -> dict[str, Any]:
    """Runs every shape with no recorder, so that a later failure is the recorder's."""
    gpu = FRAMEWORKS[name]()
    prepare(gpu, Plan(steps=0))
    cupti = os.environ.get("GPUPROBE_CUPTI_LIBRARY") or find_library("cupti", gpu.cuda_major)
    version = ctypes.c_uint32()
    known = cupti is not None and ctypes.CDLL(cupti).cuptiGetVersion(ctypes.byref(version)) == 0
    return {
        "name": name,
        "version": gpu.version,
        "cuda_major": gpu.cuda_major,
        "cupti": cupti,
        "cupti_version": version.value if known else None,
    }
