"""Finds NVIDIA's libraries for this interpreter."""

import os
import sys
from pathlib import Path


def find_library(name: str, cuda_major: int) -> str | None:
    """The copy that is loaded, else a wheel's, else the toolkit's. `name` is as in libNAME.so."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        path = line.split(maxsplit=5)[-1]
        file = os.path.basename(path)
        # Wheels may add a hash: libcupti-1a2b3c.so.12.
        if file.startswith((f"lib{name}.so", f"lib{name}-")) and "builtins" not in file:
            return path
    wheels = (f"nvidia/cu{cuda_major}/lib", f"nvidia/cuda_{name}/lib")
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    folders = [
        *(Path(entry, wheel) for entry in sys.path for wheel in wheels),
        Path(sys.prefix, "lib"),
        Path(toolkit, "lib64"),
        Path(toolkit, "extras/CUPTI/lib64"),
    ]
    candidates = (folder / f"lib{name}.so.{cuda_major}" for folder in folders)
    return next((str(path) for path in candidates if os.path.exists(path)), None)
