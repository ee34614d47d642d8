"""A kind of step by operator, against the memory roofline. The fields are the JSON names.

Times are means over the steps that `compute` rests on. All that rests on bytes is an estimate.
"""

from typing import Literal

import msgspec

DRAFT = "draft"  # the row of all a draft model's kernels


class OperatorKernel(msgspec.Struct):
    name: str
    short_name: str
    ns_per_step: float
    count_per_step: float


class OperatorCost(msgspec.Struct, kw_only=True):
    name: str  # an Operator's label, or DRAFT
    ns_per_step: float
    count_per_step: float  # of kernels
    inferred: bool
    # The least that it must read, and the most. They differ for the experts that a batch picks.
    bytes_per_step: float | None = None
    most_bytes_per_step: float | None = None
    bytes_per_s: float | None = None
    most_bytes_per_s: float | None = None
    share_of_peak: float | None = None
    most_share_of_peak: float | None = None
    weight_bits: float | None = None  # for each parameter, with scales
    # Why its share of peak is no measure of its kernels.
    caveat: Literal["above_peak", "arithmetic", "other_width"] | None = None
    note: str | None = None
    ns_by_layer: list[float]  # without its time outside layers
    kernels: list[OperatorKernel]  # the slowest first


class Model(msgspec.Struct, kw_only=True):
    layers: int  # on this rank
    source: Literal["recorded", "inferred"]
    first_layer: int = 0  # its number in the whole model, where a pipeline stage's is known
    architecture: str | None = None
    weights_source: Literal["recorded", "headers", "config"] | None = None
    peak_bytes_per_s: float | None = None
    peak_source: Literal["given", "nvml", "nsys", "table"] | None = None
    tokens_per_step: float | None = None  # that the matrix products ran on
    context_tokens: float | None = None  # over all the requests of a step
    bytes_per_step: float | None = None
    most_bytes_per_step: float | None = None
    # Over the whole step, idle time and communication included.
    bytes_per_s: float | None = None
    most_bytes_per_s: float | None = None
    share_of_peak: float | None = None
    most_share_of_peak: float | None = None
    floor_ns: float | None = None  # `bytes_per_step` at peak
    operators: list[OperatorCost]  # the slowest first; they sum to `kernel_ns_per_step`
    notes: list[str] = []
