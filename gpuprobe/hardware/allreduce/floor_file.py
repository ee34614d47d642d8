"""The file of `report --floor`: the JSON of `gpuprobe allreduce`, or `all_reduce_perf` output."""

from pathlib import Path

import msgspec

from gpuprobe.hardware.allreduce.nccl_tests_floor import ACCEPTED, read_nccl_tests
from gpuprobe.hardware.allreduce.result import Result, Setting, Timing, shared_gpu_caveats
from gpuprobe.hardware.allreduce.settings import ALREADY_SET, as_commands
from gpuprobe.model.floor import Floor, Point
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import read_text
from gpuprobe.util.masking import mask_settings
from gpuprobe.util.words import some_of

_LARGEST_BYTES = 64 << 20
_AGAIN = "run `gpuprobe allreduce -o FILE` on the server's GPUs"


def read_floor(path: Path) -> Floor:
    text = read_text(path, most_bytes=_LARGEST_BYTES)
    return _from_result(path, text) if text.lstrip()[:1] == "{" else read_nccl_tests(path, text)


def _from_result(path: Path, text: str) -> Floor:
    try:
        result = msgspec.json.decode(text, type=Result)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"it is not a whole result of `gpuprobe allreduce` ({error})"
        raise InputError(path, cause, ACCEPTED) from error
    if result.schema != 1:
        raise InputError(
            path,
            f"it has schema {result.schema}, and this gpuprobe reads schema 1",
            "upgrade gpuprobe",
        )
    if result.device != "gpu" or result.backend != "nccl":
        raise InputError(
            path, "it holds CPU figures (gloo), which say nothing about the speed of GPUs", _AGAIN
        )
    series: dict[str | None, list[Timing]] = {None: result.timings}
    settings = result.sweep.settings if result.sweep else []
    best = next((one for one in settings if result.sweep and one.name == result.sweep.best), None)
    if best:
        # Its name would not do where one of the user's variables overrules it until it is unset.
        unsets = None in best.variables.values()
        series["; ".join(as_commands(best.variables)) if unsets else best.name] = best.timings
    points = [
        Point(result.ranks or 0, t.bytes, t.mode, t.median_ns, t.tokens, t.host_bound, setting)
        for setting, timings in series.items()
        for t in timings
    ]
    if not points:
        raise InputError(path, f"it holds no timing ({result.message.rstrip('.')})", _AGAIN)
    if (result.ranks or 0) < 2:
        raise InputError(path, "it timed one rank, and an allreduce needs two or more", _AGAIN)
    if not all(0 < point.ns < 1e15 and 0 < point.bytes < 2**50 for point in points):
        raise InputError(path, "it holds an impossible time or size", _AGAIN)
    lacking = [f"{one.name} ({one.note or one.status})" for one in settings if _was_lost(one)]
    notes = [f"That sweep has no timing for: {some_of(lacking)}."] if lacking else []
    notes += shared_gpu_caveats(result.gpus)
    notes += [
        f"`{found.setting}`: {found.message}"
        for found in result.findings
        if found.id == "trade-off" and best and found.setting == best.name
    ]
    return Floor(
        "gpuprobe",
        points,
        result.hosts,
        notes,
        mask_settings(result.environment),
        result.synthetic,
        swept=bool(result.sweep and result.sweep.is_conclusive),
        best_variables=best.variables if best else {},
    )


def _was_lost(setting: Setting) -> bool:
    return not setting.timings and setting.note != ALREADY_SET
