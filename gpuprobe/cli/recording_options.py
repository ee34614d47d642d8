"""The options that `record` and `env` share."""

import re
from enum import Enum
from typing import Annotated

import typer

from gpuprobe.model.selection import compile_step
from gpuprobe.record.environment import Options, check_recorder
from gpuprobe.util.errors import GpuprobeError

DEFAULT_MAX_SIZE = "16G"
_SMALLEST_SIZE = 1 << 20
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?) ?(?:([KMGT])I?)?B?", re.IGNORECASE | re.ASCII)


class Timing(str, Enum):
    SAMPLED = "sampled"
    FULL = "full"
    OFF = "off"


TimingOption = Annotated[
    Timing,
    typer.Option(
        help="Time kernels in a sample of steps, in all, or in none. Launches are always counted."
    ),
]
RangeOption = Annotated[
    str | None,
    typer.Option(
        metavar="REGEX", help="Treat each NVTX range whose name starts with REGEX as a step."
    ),
]
MaxSizeOption = Annotated[
    str,
    typer.Option(
        metavar="SIZE",
        help=(
            "Size limit of the run folder. Beyond it the oldest per-step records are dropped, but "
            "their counts are kept."
        ),
    ),
]


def checked_options(timing: Timing, step: str | None, max_size: str) -> Options:
    compile_step(step)
    check_recorder(step)
    return Options(timing.value, step, _parse_size(max_size))


def _parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    size = float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()) if match else 0
    if not _SMALLEST_SIZE <= size < 2**62:
        raise GpuprobeError(f"--max-size {text}: give a size of 1M or more, such as 500M or 2G")
    return int(size)
