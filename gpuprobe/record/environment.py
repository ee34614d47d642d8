"""The variables that bring the recorder into a process and all that it starts."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from gpuprobe.errors import GpuprobeError

_PACKAGE = Path(__file__).resolve().parent.parent
LIBRARY = _PACKAGE / "libgpuprobe.so"
_BOOTSTRAP = _PACKAGE / "engines" / "bootstrap"
INJECTION_VARIABLES = ("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH")


def check_recorder(step: str | None) -> None:
    """The driver says nothing when it cannot load a library, so find that out beforehand."""
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise GpuprobeError(
            f"the recorder does not load ({error}); reinstall gpuprobe with pip on this machine"
        ) from error
    if step and not library.gpuprobe_step_pattern_is_valid(os.fsencode(step)):
        raise GpuprobeError(
            f"--step {step}: the recorder cannot use this pattern; write it in ECMAScript "
            "syntax, with no inline flags, named groups or look-behind"
        )


def held_by_another_tool(inherited: Mapping[str, str]) -> list[str]:
    return [
        name
        for name in INJECTION_VARIABLES
        if inherited.get(name) and Path(inherited[name]).name != LIBRARY.name
    ]


def recording_environment(
    inherited: Mapping[str, str], folder: Path, timing: str, step: str | None
) -> dict[str, str]:
    """Sets no VLLM_* variable: most are part of vLLM's compile cache key."""
    taken = held_by_another_tool(inherited)
    python_path = filter(None, (str(_BOOTSTRAP), inherited.get("PYTHONPATH")))
    return {
        **inherited,
        **{name: str(LIBRARY) for name in INJECTION_VARIABLES if name not in taken},
        "GPUPROBE_LIBRARY": str(LIBRARY),
        "GPUPROBE_RUN": str(folder.resolve()),
        "GPUPROBE_TIMING": timing,
        "GPUPROBE_STEP": step or "",
        "PYTHONPATH": os.pathsep.join(python_path),
    }
