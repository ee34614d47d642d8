"""Whether an operator's kernel is for weights of another width than the model's."""

import re
from typing import Literal

from gpuprobe.analysis.roofline.result import OperatorCost

_PLAIN_FROM = 12  # bits a weight
_QUANTISED = re.compile(
    r"marlin|machete|awq|gptq|e4m3|e2m1|fp[48]|w[48]a\d|scaled_mm|4bit|mul_mat_(vec_)?q|^nvjet_qq"
)
_PLAIN = re.compile(r"^nvjet_(sm\d+_)?(tst|hsh)|gemvx|_s16\d+gemm_(bf|f)16|_gemm_(bf|f)16(bf|f)16")


def other_width(cost: OperatorCost) -> Literal["quantised", "unquantised"] | None:
    """What its slowest kernel reads, if its name says so and the model's files say otherwise."""
    # Engines unpack MLA's kv_b_proj as they load it.
    has_products = cost.name.endswith(("_proj", "experts", "lm_head")) and cost.name != "kv_b_proj"
    if not (has_products and cost.weight_bits and cost.kernels):
        return None
    name = cost.kernels[0].name.lower()
    if _QUANTISED.search(name):
        return "quantised" if cost.weight_bits >= _PLAIN_FROM else None
    return "unquantised" if cost.weight_bits < _PLAIN_FROM and _PLAIN.search(name) else None
