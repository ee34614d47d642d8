"""The tensors that the headers of safetensors files list.

The `safetensors` library maps the whole file, and tells nothing of one that is cut short.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec

from gpuprobe.readers.checkpoint.quantisation import Quantisation
from gpuprobe.readers.checkpoint.tensor import MOST_NAME_LENGTH, MOST_TENSORS, Tensor
from gpuprobe.util.errors import InputError

_MOST_HEADER_BYTES = 100_000_000  # the format's own limit, here for all shards together
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
_PLAIN = ("F64", "F32", "F16", "BF16")
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_SCALE = re.compile(
    r"(?:scales?|scale_inv|scale_2|zero_point|qzeros|g_idx|weight_shape|absmax|quant_map|SCB"
    r"|weight_format|bitsandbytes__\w+)$"
)
_PACKED = re.compile(r"(?:\.(?:qweight|weight_packed|weight)|[._]blocks)$")


class _Entry(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Count, _Count]


def read_tensors(files: Sequence[Path], quantisation: Quantisation | None) -> list[Tensor]:
    """One stands for the like tensors of all a layer's experts."""
    entries: dict[str, _Entry] = {}
    room = _MOST_HEADER_BYTES
    for file in files:
        header, size = _header(file, room)
        entries |= header
        room -= size
    alike = Counter(
        (_EXPERT.sub("0", name), one.dtype, one.shape, one.data_offsets[1] - one.data_offsets[0])
        for name, one in entries.items()
    )
    if len(alike) > MOST_TENSORS:
        cause = f"the model has over {MOST_TENSORS:,} tensors, far more than any does"
        raise InputError(files[0], cause, "check that it is the right folder")

    @cache
    def bits_of(module: str) -> int | None:
        scheme = quantisation and quantisation.scheme_of(module)
        return scheme.bits if scheme else None

    tensors = []
    for (name, dtype, shape, size), copies in alike.items():
        shape, size = (copies, *shape) if copies > 1 else shape, size * copies
        parameters: int | None = math.prod(shape)
        if is_scale := bool(_SCALE.search(name)):
            parameters = 0
        elif dtype.startswith(("I", "U")) and _PACKED.search(name):
            bits = bits_of(_PACKED.sub("", name))
            parameters = size * 8 // bits if bits else None
        tensors.append(Tensor(name, shape, size, parameters, dtype in _PLAIN and not is_scale))
    return tensors


def _header(path: Path, room: int) -> tuple[dict[str, _Entry], int]:
    def damaged(why: str) -> InputError:
        cause = f"its safetensors header {why}"
        return InputError(path, cause, "download it again, or give a copy of its config.json alone")

    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > path.stat().st_size - 8:
            raise damaged("is damaged or cut short")
        if size > room:
            raise damaged(f"takes the headers over {_MOST_HEADER_BYTES // 10**6} MB")
        text = file.read(size)
    try:
        listed = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        listed.pop("__metadata__", None)
        decode = msgspec.json.Decoder(_Entry).decode
        entries = {name: decode(raw) for name, raw in listed.items()}
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged("is damaged") from error
    for name, (dtype, shape, (start, end)) in zip(
        entries, map(msgspec.structs.astuple, entries.values()), strict=True
    ):
        # No type takes under 4 bits, or over 64.
        fits = math.prod(shape) // 2 <= end - start <= math.prod(shape) * 8
        if not (fits and dtype and len(name) <= MOST_NAME_LENGTH):
            raise damaged(f"is damaged at {name[:80]!r}")
    return entries, size
