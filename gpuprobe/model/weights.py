"""The weights that one rank holds, from its hooks or from the model's files."""

from typing import Literal

import msgspec

Mixer = Literal["attention", "mla", "linear"]


class Weight(msgspec.Struct, array_like=True):
    bytes: int  # as stored, with scales, zero points and biases
    parameters: int | None = None  # before packing


class Experts(msgspec.Struct):
    total: int
    held: int  # by this rank. The weight of `experts` is that of all these.
    per_token: int


class LayerWeights(msgspec.Struct, omit_defaults=True):
    index: int  # in the whole model
    mixer: Mixer | None  # None for a layer that is only an MLP
    operators: dict[str, Weight]  # by Operator.label
    kv_bytes_per_token: int | None = None
    window: int | None = None  # the most tokens of a request that attention reads
    state_bytes: int | None = None  # of linear attention, for each request
    experts: Experts | None = None


class Weights(msgspec.Struct, omit_defaults=True):
    source: Literal["recorded", "headers", "config"]
    architecture: str | None
    layers: list[LayerWeights]  # in running order; empty if the architecture is not known
    # `embedding`, the last `norm`, `lm_head` even if it is tied, and `unassigned` for the rest.
    outside_layers: dict[str, Weight]
    unused_bytes: int = 0  # that a text step does not read, such as a vision tower's
    notes: list[str] = []  # whole sentences on what had to be assumed
    kv_notes: list[str] = []  # likewise, of the KV cache alone
    # From a config: the whole model's attention heads, and the ranks that they were split over.
    heads: int | None = None
    kv_heads: int | None = None
    tensor_parallel: int | None = None
    hidden_size: int | None = None
    vocabulary: int | None = None


class Peak(msgspec.Struct, frozen=True):
    """A GPU's memory bandwidth."""

    bytes_per_s: float
    source: Literal["given", "nvml", "nsys", "table"]
