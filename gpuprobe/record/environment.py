"""The variables that bring the recorder into a process and all that it starts."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpuprobe.util.errors import GpuprobeError

_PACKAGE = Path(__file__).resolve().parent.parent
LIBRARY = _PACKAGE / "libgpuprobe.so"
_BOOTSTRAP = _PACKAGE / "engines" / "bootstrap"
INJECTION_VARIABLES = ("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH")


class Options(NamedTuple):
    timing: str
    step: str | None
    max_size: int  # of the run folder, in bytes

    @property
    def side_file_bytes(self) -> int:
        """For the saved output, and again for the GPU samples: neither may starve the steps."""
        return self.max_size // 10


def check_recorder(step: str | None) -> None:
    """The driver says nothing when it cannot load a library, so find that out beforehand."""
    import ctypes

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


def under_nsys(inherited: Mapping[str, str]) -> bool:
    return "NSYS_PROFILING_SESSION_ID" in inherited


def held_by_another_tool(inherited: Mapping[str, str]) -> list[str]:
    return [
        name
        for name in INJECTION_VARIABLES
        if inherited.get(name) and Path(inherited[name]).name != LIBRARY.name
    ]


def recording_environment(
    inherited: Mapping[str, str], folder: Path, options: Options
) -> dict[str, str]:
    """Sets no VLLM_* variable: most are part of vLLM's compile cache key."""
    taken = held_by_another_tool(inherited)
    python_path = filter(None, (str(_BOOTSTRAP), inherited.get("PYTHONPATH")))
    return {
        **inherited,
        **{name: str(LIBRARY) for name in INJECTION_VARIABLES if name not in taken},
        "GPUPROBE_LIBRARY": str(LIBRARY),
        "GPUPROBE_RUN": str(folder.resolve()),
        "GPUPROBE_TIMING": options.timing,
        "GPUPROBE_STEP": options.step or "",
        "GPUPROBE_MAX_BYTES": str(options.max_size - 2 * options.side_file_bytes),
        "PYTHONPATH": os.pathsep.join(python_path),
    }
