"""What this interpreter can run. Any task may crash, so each has a process of its own."""

import ctypes
import importlib.util
import os
from pathlib import Path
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


def try_recorder() -> dict[str, Any]:
    """Starts the driver as a worker would. It makes no context, so it takes no GPU memory."""
    answer: dict[str, Any] = {}
    if name := next(filter(importlib.util.find_spec, FRAMEWORKS), None):
        module = importlib.import_module(name)
        cuda = module.version.cuda if name == "torch" else _cuda_of_cupy(module)
        answer = {"framework": name, "version": str(module.__version__), "cuda_version": cuda}
        answer["spare_cupti"] = cuda and find_library("cupti", int(cuda.split(".")[0]))
    answer["cupti"] = recorders_cupti(_loaded_libraries())
    return answer | describe_gpu()


def _cuda_of_cupy(cupy: Any) -> str | None:
    try:
        version = cupy.cuda.runtime.runtimeGetVersion()
    except RuntimeError:
        return None
    return f"{version // 1000}.{version % 1000 // 10}"


class _LoadedLibrary(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("path", ctypes.c_char_p))


def _loaded_libraries() -> list[str]:
    """In the loader's order and spelling, as the recorder sees them."""
    paths = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_LoadedLibrary))  # type: ignore[untyped-decorator]
    def note(library: Any) -> int:
        paths.append(os.fsdecode(library.contents.path or b""))
        return 0

    ctypes.pythonapi.dl_iterate_phdr(note, None)
    return paths


def recorders_cupti(loaded: list[str]) -> str | None:
    """The search of csrc/cupti_library.cpp in a Python process, which never tries the toolkit."""

    def first(prefix: str) -> str | None:
        return next((path for path in loaded if os.path.basename(path).startswith(prefix)), None)

    chosen = os.environ.get("GPUPROBE_CUPTI_LIBRARY")
    if found := chosen or first("libcupti.so") or first("libcupti-"):
        return found
    folders = []
    if runtime := first("libcudart.so"):
        folders += [Path(runtime).parent, Path(runtime).parent / "../../cuda_cupti/lib"]
    if cupy := next((path for path in loaded if "/cupy_backends/" in path), None):
        wheels = Path(cupy.rpartition("/cupy_backends/")[0], "nvidia")
        folders += [wheels / "cu13/lib", wheels / "cuda_cupti/lib"]
    files = (folder / f"libcupti.so.{major}" for folder in folders for major in (13, 12))
    return next((str(file) for file in files if os.access(file, os.R_OK)), None)
