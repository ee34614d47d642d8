"""The file of `report --floor`: the JSON of `gpuprobe allreduce`, or `all_reduce_perf` output."""

import json
from pathlib import Path

import msgspec

from gpuprobe.errors import InputError
from gpuprobe.floor import Floor, Point
from gpuprobe.hardware.allreduce.result import Result, Timing
from gpuprobe.readers.nccl_tests import ACCEPTED, read_nccl_tests

_LARGEST_BYTES = 64 << 20
_AGAIN = "run `gpuprobe allreduce -o FILE` on the server's GPUs"


def read_floor(path: Path) -> Floor:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(path, f"cannot read it ({error.strerror})", ACCEPTED) from error
    if len(data) > _LARGEST_BYTES:
        raise InputError(path, "too large to be a benchmark's result", ACCEPTED)
    text = data.decode(json.detect_encoding(data), errors="replace")
    return _from_result(path, text) if text.lstrip()[:1] == "{" else read_nccl_tests(path, text)


def _from_result(path: Path, text: str) -> Floor:
    try:
        result = msgspec.json.decode(text, type=Result)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"not a whole result of `gpuprobe allreduce` ({error})"
        raise InputError(path, cause, ACCEPTED) from error
    if result.schema != 1:
        raise InputError(path, f"it has schema {result.schema}", "upgrade gpuprobe")
    if result.device != "gpu" or result.backend != "nccl":
        raise InputError(path, "it holds CPU figures (gloo), which are no floor for GPUs", _AGAIN)
    series: dict[str | None, list[Timing]] = {None: result.timings}
    if sweep := result.sweep:
        series |= {one.name: one.timings for one in sweep.settings if one.name == sweep.best}
    points = [
        Point(result.ranks or 0, t.bytes, t.mode, t.median_ns, t.tokens, t.host_bound, setting)
        for setting, timings in series.items()
        for t in timings
    ]
    if not points:
        raise InputError(path, f"it holds no timing ({result.message.rstrip('.')})", _AGAIN)
    if (result.ranks or 0) < 2:
        raise InputError(path, "it timed one rank, which exchanges nothing", _AGAIN)
    if not all(0 < point.ns < 1e15 and 0 < point.bytes < 2**50 for point in points):
        raise InputError(path, "it holds a time or a size that cannot be", _AGAIN)
    faults = {f.id for f in result.findings if f.setting and f.id != "trade-off"}
    notes = [f"Other settings of that sweep failed: {', '.join(sorted(faults))}."] if faults else []
    notes += [
        f"`{found.setting}`: {found.message}"
        for found in result.findings
        if found.id == "trade-off" and found.setting in series
    ]
    return Floor(
        "gpuprobe", points, result.hosts, notes, result.environment, result.synthetic, bool(sweep)
    )
