"""What a kernel computes, as far as its name tells. Collectives are in collectives.py."""

import re
from functools import lru_cache
from typing import NamedTuple

from gpuprobe.model.kernels.collectives import COMMUNICATING_WORDS, Part, classify, pattern_of
from gpuprobe.model.kernels.names import demangled, short_name

CATEGORIES = ("attention", "gemm", "moe", "quantisation", "norm", "sampling", "other")
COLLECTIVE = "collective"


class Rule(NamedTuple):
    category: str
    pattern: str  # searched for in the short name, in lower case
    whole_name_has: str = ""  # where only a template argument tells


# The first match wins, so a fused kernel goes to the earliest of its parts.
RULES = (
    # torch.compile names a kernel after every operation near it, even those that it does not run.
    # Only its templates multiply matrices, and only its reductions normalise.
    Rule("attention", r"^triton_tem_.*attention"),
    Rule("gemm", r"^triton_(tem_.*mm|b?mm)"),
    Rule("norm", r"^triton_(red|per)_.*(rsqrt|rms_norm|layer_norm)"),
    Rule("other", r"^triton_(poi|red|per|tem|for|spl)_"),
    # These names are lists of tuning parameters, which may spell anything.
    Rule("gemm", r"^(custom_)?cijk_|^nvjet_"),
    Rule("other", r"fprop|dgrad|wgrad|implicit_(convolve|gemm)|upsample|grid_sampler"),
    # Routing, moving tokens to their experts, and the experts' own multiplications.
    Rule("moe", r"moe|expert|routing|route[rd_]|topk_?gating|group(ed)?_topk|deep_?ep|_ep_[sg]"),
    Rule("moe", r"group(ed)?_?(gemm|mm)|^bmm_.*_t\d+x\d+|matmul_ogs|finalize_matmul|bitmatrix"),
    Rule(
        "moe", r"^_topk_forward|(expand|shuffle)inputrows|doactivation|src2dst|(pre|post)_reorder"
    ),
    Rule("moe", r"gemm", "GroupProblemShape"),
    Rule("moe", r"^deep_gemm::.*gemm", r"GemmType\)[12]"),
    # With the KV cache, rotary embedding, sparse indexers and linear attention.
    Rule("attention", r"attention|attn|fmha|(?<!gem)mla|mqa|(?<![a-z])mha|flash_(fwd|bwd)|sdpa"),
    Rule("attention", r"^flash::|^aiter::pa_|(decode|prefill)with\w*kv|merge_?state|xqa"),
    Rule("attention", r"^_fwd_(grouped_)?kernel(_stage\d|_unified)?$|reduce_segments"),
    Rule("attention", r"and_cache|kv_?cache|kv_buffer|kv_indices|rotary|rope(?!r)"),
    Rule("attention", r"indexer|topkperrow|delta_rule|(?<![a-z])(gdn|kda)_"),
    Rule("quantisation", r"repack|reconstruct_(gptq|exllama)|(silu|and)_mul_.*quant"),
    # Not the model Gemma, nor all else in the namespaces deep_gemm and fbgemm_gpu.
    Rule("gemm", r"(?<!^deep_)(?<!^fb)gemm(?!a(\d|_|rms|fused))|gemv|matmul|matvec|marlin|machete"),
    Rule("gemm", r"scaled_mm|(?<![a-z])bmm_|xmma|splitkreduce|wvsplitk|^cublas|^epilogue::impl"),
    Rule("gemm", r"lora_(shrink|expand)"),
    Rule("sampling", r"sampl|top_?p(?!a)|min_p|gumbel|penalt|temperature|logprob|logit_bias"),
    Rule("sampling", r"argmax|multinomial|exponential|bitmask|rejection|renormprob|bad_words"),
    Rule("sampling", r"verify_?tree|topkmask|mbtopk|gathertopk|log_softmax|softmaxforward"),
    # Sorting logits, for top-p. Indices are sorted as integers.
    Rule("sampling", r"radixsort", r"(?:Policy|policy_hub)<float"),
    Rule("sampling", r"sort_postprocess|fill_index_and_segment|scan_innermost_dim"),
    Rule("norm", r"(?<!re)(?<!de)norm(?!al_)|rowwisemoments|gammabeta"),
    Rule("quantisation", r"quant|cvt_(fp|bf)|convert_fp8|absmax|segmented_max|ue8m0|scale_1x128"),
)
_COMMUNICATES = re.compile(rf"(?<![a-z])(?:{'|'.join(COMMUNICATING_WORDS)}|a2a(?![a-z0-9]))")
# Kernels that stay on one GPU use these words too.
_MAY_COMMUNICATE = re.compile(
    r"(?<![a-z])(?:dispatch|p2p|peer|ipc|int(?:er|ra)_?node|(?:one|two|1|2)_?shot"
    r"|(?:moe|ep|expert|token)s?[_:]+combine|(?<=::)combine$)"
)


@lru_cache(maxsize=4096)
def category_of(name: str) -> str:
    """One of CATEGORIES, or COLLECTIVE."""
    if classify(name)[0]:
        return COLLECTIVE
    short = short_name(name).lower()
    for category, pattern, whole_name_has in RULES:
        if re.search(pattern, short) and re.search(whole_name_has, demangled(name)):
            return category
    return "other"


@lru_cache(maxsize=4096)
def looks_like_communication(name: str, may_have_peers: bool = True) -> bool:
    """Of a kernel that the table of collectives lacks."""
    if pattern_of(name).part != Part.UNLISTED:
        return False
    short = short_name(name)
    # Each word of a name in camel case begins after an underscore.
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=A2A)(?=[A-Z])", "_", short).lower()
    if _COMMUNICATES.search(words) or _COMMUNICATES.search(short.lower()):
        return True
    return may_have_peers and bool(_MAY_COMMUNICATE.search(words))
