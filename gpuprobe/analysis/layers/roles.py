"""What a kernel's name says of its part in a model, as one letter, so that a step is a string."""

import re
from functools import lru_cache

import numpy as np

from gpuprobe.model.kernels.categories import COLLECTIVE, category_of
from gpuprobe.model.kernels.collectives import Collective, classify
from gpuprobe.model.kernels.names import short_name
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import Bools, Ints

PRODUCT = "G"  # of activations and a weight matrix
PRODUCT_TAIL = ","  # finishes the product before it, as the reduction of split-K does
GATE = "w"  # a product whose shape shows that it gives one number for each token
QUANTISE = "q"
NORM = "n"
ROPE = "r"
LONE_ROPE = "R"  # all that shows of its layer's attention
KV_WRITE = "k"
LATENT_WRITE = "l"  # MLA's
ATTENTION = "A"
LATENT_ATTENTION = "L"
ATTENTION_AID = "h"  # prepares or merges, and may also run outside any layer
INDEXER = "i"
CONVOLUTION = "C"
SCAN = "S"  # linear attention, or a state-space model's update
ACTIVATION = "a"
SIGMOID = "s"
ROUTING = "t"  # chooses experts, or moves tokens to them and back
EXPERT_PRODUCT = "X"
EMBEDDING = "e"
LOOKUP = "g"  # of rows: of the embedding, or of the tokens whose logits are wanted
INDEXING = "j"  # of rows that are not the embedding's
PICKING = "z"  # of tokens, from their logits
SOFTMAX = "y"
EXCHANGE = "c"  # a collective
EXCHANGE_AND_NORM = "N"
TRANSFER = "p"  # to or from one other rank
SUM = "u"
REDUCTION = "v"  # made by torch.compile, and named after nothing that tells
BOUNDARY = "B"  # stands where a norm would, and is not known to be one
FUSED = "f"  # as REDUCTION, and pointwise
GLUE = "."  # known to multiply no matrices
BACKWARD = "b"
UNKNOWN_ROLE = "?"
COPY = " "  # no kernel

SAMPLING = PICKING + SOFTMAX
NORMS = NORM + EXCHANGE_AND_NORM + BOUNDARY
EXCHANGES = EXCHANGE + EXCHANGE_AND_NORM + TRANSFER
SMALL = GLUE + FUSED + SUM + REDUCTION + QUANTISE + LOOKUP + INDEXING + SIGMOID

# Within a layer, these need no more evidence than their names.
_EVIDENT = {
    NORM: Operator.NORM,
    ROPE: Operator.ROPE,
    LONE_ROPE: Operator.ROPE,
    KV_WRITE: Operator.KV_WRITE,
    LATENT_WRITE: Operator.KV_WRITE,
    ATTENTION: Operator.ATTENTION,
    LATENT_ATTENTION: Operator.ATTENTION,
    INDEXER: Operator.INDEXER,
    CONVOLUTION: Operator.LINEAR_CONV,
    SCAN: Operator.LINEAR_ATTENTION,
    ROUTING: Operator.EXPERTS,
    EXPERT_PRODUCT: Operator.EXPERTS,
}
_EVIDENT_TABLE = bytes(_EVIDENT.get(chr(code), Operator.UNASSIGNED) for code in range(256))

_ACTIVATIONS = r"silu|gelu|relu|swi(glu|sh)|geglu|xielu|act_and_mul|activation_kernel"
# torch.compile names a kernel after every operation near it, even those that it does not run.
_COMPILED = (
    (NORM, r"^triton_(red|per)_.*(rsqrt|rms_norm|layer_norm|mean.*pow|var_mean)"),
    (ACTIVATION, _ACTIVATIONS),
    (SIGMOID, r"sigmoid"),
    (QUANTISE, r"reciprocal|abs.*max"),
    (UNKNOWN_ROLE, r"^triton_(red|per)_.*_(add|b)?mm_"),
    (PICKING, r"argmax"),
    (EMBEDDING, r"^triton_poi_(?!.*(rsqrt|norm)).*embedding(?<!rotary_embedding)"),
    (ROPE, r"^triton_poi_.*(rotary|rope|cat.*index_select|cat.*neg|index_select.*mul.*sub)"),
    (REDUCTION, r"^triton_(red|per)_"),
    (FUSED, r""),
)
# The first match wins. Each rule has the categories in which it holds, or "" for all.
_RULES = (
    (BACKWARD, "", r"backward|(?<![a-z])bwd|dgrad|wgrad|bprop|fused_?adam"),
    (PRODUCT, "gemm", r"^(custom_)?cijk_(?!.*postgsu)|^nvjet_"),
    (PRODUCT_TAIL, "", r"split_?k_?reduc|postgsu|reduce_1block|lora_(shrink|expand)|^epilogue::"),
    (PRODUCT_TAIL, "gemm", r"gemm\w*_reduce_kernel"),
    (PRODUCT, "", r"router_gemm|(?<![a-z])dot_kernel|mul_mat"),
    (CONVOLUTION, "", r"causal_conv1d|short_conv"),
    (SCAN, "", r"delta_rule|selective_(scan|state)|(?<![a-z])(gdn|kda|ssd)_|fused_recurrent"),
    (SCAN, "", r"^_?chunk_(scan|state|cumsum|fwd|gla|local|scaled)|state_passing|_bmm_chunk"),
    (SCAN, "", r"solve_tril|recompute_w_u|_inverse_kernel|l2norm_fwd|linear_attn|lightning_attn"),
    (INDEXER, "", r"indexer|mqa_logits|topkperrow|topk_transform|hadamard_transform"),
    (NORM, "moe", r"gemma_rmsnorm"),
    (ROUTING, "moe", r"reorder|pre_compute|gemm_(starts|data)|strides"),
    (EXPERT_PRODUCT, "moe", r"gemm(?!a)|matmul_ogs|marlin|^bmm_|_mm|fused_moe_kernel|fmoe"),
    (EXPERT_PRODUCT, "moe", r"mega_moe\w*_impl"),
    (ROUTING, "moe", r""),
    (QUANTISE, "attention", r"^_?per_(tensor|token_group)_quant"),
    (ATTENTION_AID, "", r"kv_indices|mla_metadata|prepare_varlen|merge_?(attn_)?state|concat_?mla"),
    (ATTENTION_AID, "", r"gather\w*_cache|get_mla_kv|concat\w*_mha_k|mla_sched"),
    (ATTENTION_AID, "attention", r"metadata|gather|copy|plan|indices|cp_out|prepare|transfer"),
    # These may run anywhere in a layer, and must not be taken for one more.
    (UNKNOWN_ROLE, "attention", r"attn_res|(attention|output)_gate"),
    (LATENT_WRITE, "attention", r"mla.*(cache|kv_buffer|store)|(cache|store|set_).*mla"),
    (ROPE, "attention", r"cos_?sin_?cache"),
    (KV_WRITE, "attention", r"and_cache|(store|set|append|write|save)\w*kv|rope\w*cache"),
    (KV_WRITE, "attention", r"kv_?cache_(scatter|write|store|update)|qkv_kv_cache"),
    (ROPE, "attention", r"rotary|rope"),
    (LATENT_ATTENTION, "attention", r"mla"),
    (ATTENTION, "attention", r""),
    (KV_WRITE, "other", r"(store|write|set)_?kv|kv_?(write|store)|cache_(write|store)"),
    (PRODUCT, "gemm", r""),
    (NORM, "norm", r""),
    (NORM, "", r"<rsqrt_kernel"),
    (ACTIVATION, "", _ACTIVATIONS),
    (QUANTISE, "quantisation", r""),
    (SOFTMAX, "sampling", r"^(?!.*(log_?softmax|sampl)).*softmax"),
    (PICKING, "sampling", r""),
    (SIGMOID, "", r"sigmoid"),
    (EMBEDDING, "", r"^(?!.*(lora|prepare|shift)).*embed"),
    (LOOKUP, "", r"vectorized_gather|indexselect"),
    (INDEXING, "", r"index_elementwise_kernel<index_kernel"),
    (SUM, "", r"^at::native::reduce_kernel"),
    (GLUE, "", r"^at::native::|elementwise|cub::|^rocprim::|^mem(cpy|set)|rocclr_(fill|copy)"),
)
_FUSES_NORM = re.compile(
    r"(?!.*qk_?norm).*(fusion|norm|mhc|LamportTwoShot|Boundary|beam)", re.IGNORECASE
)
_MOVES_TOKENS = re.compile(r"moe|_ep\b|^(?!.*(lse|dcp)).*(dispatch|combine)", re.IGNORECASE)


@lru_cache(maxsize=4096)
def role_of(name: str) -> str:
    category = category_of(name)
    if category == COLLECTIVE:
        return role_of_collective(name, classify(name)[0])
    short = short_name(name).lower()
    if re.match(r"triton_(poi|red|per|for|spl)_", short):
        return next(role for role, pattern in _COMPILED if re.search(pattern, short))
    for role, within, pattern in _RULES:
        if within in ("", category) and re.search(pattern, short):
            return role
    return UNKNOWN_ROLE


def role_of_collective(name: str, kind: int) -> str:
    if kind == Collective.SENDRECV:
        return TRANSFER
    short = short_name(name)
    if kind == Collective.ALL_TO_ALL:
        # Others exchange attention's heads or its context.
        return ROUTING if _MOVES_TOKENS.search(short) else EXCHANGE
    return EXCHANGE_AND_NORM if _FUSES_NORM.match(short) else EXCHANGE


def includes_compute(collective: str) -> bool:
    """Whether a collective's kernel is named as one that does the norm beside it too."""
    short = short_name(collective)
    return "norm" in short.lower() or bool(_FUSES_NORM.match(short))


def is_among(codes: Ints, roles: str) -> Bools:
    return np.isin(codes, list(roles.encode()))


def evident_operators(roles: str) -> bytearray:
    return bytearray(roles, "ascii").translate(_EVIDENT_TABLE)


def with_lone_ropes(roles: str) -> str:
    """A layer that has lost its attention's records must still be counted."""
    marked, lone = re.subn(r"r(?=[^rklALiatX]*[atX])", LONE_ROPE, roles)
    return marked if 4 * lone < roles.count(ROPE) else roles


def with_boundaries(roles: str, mixers: int) -> str:
    """Where the norms have no known name, they are among the kernels that have none."""
    if sum(map(roles.count, NORMS)) >= mixers:
        return roles
    stand_in = REDUCTION if roles.count(REDUCTION) >= mixers else UNKNOWN_ROLE
    return re.sub(f"[{stand_in}](?={QUANTISE}?{PRODUCT})", BOUNDARY, roles)
