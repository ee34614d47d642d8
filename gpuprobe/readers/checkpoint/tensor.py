"""What a config, safetensors and GGUF are all turned into."""

import math
from typing import NamedTuple

MOST_TENSORS = 65_536  # with a layer's experts counted as one
MOST_NAME_LENGTH = 256


class Tensor(NamedTuple):
    name: str  # as in a Hugging Face checkpoint
    shape: tuple[int, ...]  # ends in rows and columns; one tensor may stand for all experts'
    bytes: int
    parameters: int | None  # 0 for scales, and None where the packing is not known
    is_plain: bool  # unquantised, so an engine casts it to the dtype that it serves

    @classmethod
    def plain(cls, name: str, shape: tuple[int, ...], width: int = 2) -> "Tensor":
        return cls(name, shape, math.prod(shape) * width, math.prod(shape), True)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")
