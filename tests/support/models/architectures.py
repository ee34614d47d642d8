"""Synthetic steps of many architectures, each kernel with its true layer and operator.

The orders follow the engines' model code, and the names are those of real kernels. A word is
`kernel:operator`, or a kernel whose operator is in OPERATORS. `~` before it means that the evidence
need not settle it, and `@` puts it on another stream.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpuprobe.analysis.layers import label_kernels
from gpuprobe.analysis.layers.blocks import Kernels
from gpuprobe.analysis.layers.reading import read_step
from gpuprobe.analysis.layers.roles import role_of
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.kernels.categories import COLLECTIVE, category_of
from gpuprobe.model.operators import Operator
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import CallKind, Calls, Markers, OperationKind, Operations, Process, Trace

_ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}>(int)"
NAMES = {
    "mm": "nvjet_tst_64x8_64x16_4x1_v_bz_TNT",
    "split": "void cublasLt::splitKreduce_kernel<32, 16, int, float>(float const*)",
    "fp8": "void cutlass::device_kernel<vllm::cutlass_3x_gemm_sm90_fp8<float>>(Params)",
    "fp4": "void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<float_e2m1_t>>(P)",
    "marlin": "void marlin::Marlin<__half, 1125899906843648l, 256>(int4 const*)",
    "awq": "void vllm::awq::gemm_forward_4bit_cuda_m16nXk32<128>(int)",
    "gptq": "void vllm::gptq::gemm_half_q_half_gptq_4bit_kernel<true, 1>(__half const*)",
    "dot": "void dot_kernel<float, 128, 0>(cublasDotParams)",
    "dotsum": "void reduce_1Block_kernel<float, 128, 7>(float const*)",
    "routermm": "void router_gemm_kernel<__nv_bfloat16, 128, 8, 1, 256, 7168>(float*)",
    "shrink": "_lora_shrink_kernel",
    "expand": "_lora_expand_kernel",
    "quant": "void vllm::dynamic_per_token_scaled_fp8_quant_kernel<c10::BFloat16>(float*)",
    "quant4": "void vllm::cvt_fp16_to_fp4<__nv_bfloat16, false>(int)",
    "norm": "void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>(c10::BFloat16*)",
    "ln": "void at::native::vectorized_layer_norm_kernel<c10::Half, float>(int)",
    "tnorm": "triton_red_fused__to_copy_add_mean_mul_pow_rsqrt_2",
    "gatednorm": "layer_norm_fwd_kernel",
    "rope": "void vllm::rotary_embedding_kernel<c10::BFloat16, true>(long const*)",
    "kv": "void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>(long const*)",
    "mlakv": "void vllm::concat_and_cache_mla_kernel<__nv_bfloat16>(long const*)",
    "fa": "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<1>>>(P)",
    "combine": "void cutlass::device_kernel<flash::FlashAttnFwdCombine<1>>(P)",
    "varlen": "void flash::prepare_varlen_num_blocks_kernel<1, true>(int)",
    "prefill": "void flashinfer::BatchPrefillWithPagedKVCacheKernel<Traits>(Params)",
    "decode": "void flashinfer::BatchDecodeWithPagedKVCacheKernel<Traits>(Params)",
    "merge": "void vllm::merge_attn_states_kernel<__nv_bfloat16, 128u>(float*)",
    "context": "void vllm::gather_and_maybe_dequant_cache<__nv_bfloat16>(int)",
    "mla": "void flash::flash_fwd_splitkv_mla_kernel<Traits>(Params)",
    "indexk": "void vllm::indexer_k_quant_and_cache_kernel<__nv_bfloat16>(int)",
    "logits": "void deep_gemm::sm90_fp8_paged_mqa_logits<1u, 64u>(int)",
    "conv": "_causal_conv1d_update_kernel",
    "delta": "fused_recurrent_gated_delta_rule_fwd_kernel",
    "ssm": "_selective_scan_update_kernel",
    "chunk": "_chunk_state_fwd_kernel",
    "bmmchunk": "_bmm_chunk_fwd_kernel",
    "silu": "void vllm::act_and_mul_kernel<c10::BFloat16, &vllm::silu_kernel>(int)",
    "siluquant": "void vllm::act_and_mul_quant_kernel<c10::BFloat16>(int)",
    "tsilu": "triton_poi_fused_mul_silu_slice_1",
    "gelu": _ELEMENTWISE.format("GeluCUDAKernelImpl"),
    "relu": _ELEMENTWISE.format("launch_clamp_scalar"),
    "sigmoid": _ELEMENTWISE.format("sigmoid_kernel_cuda"),
    "add": _ELEMENTWISE.format("CUDAFunctor_add"),
    "mul": _ELEMENTWISE.format("MulFunctor"),
    "poi": "triton_poi_fused_3",
    "red": "triton_red_fused_2",
    "topk": "void vllm::moe::topkGatingSoftmax<8, 64, 4, 16, int>(float const*)",
    "align": "void vllm::moe::moe_align_block_size_kernel<int>(int const*)",
    "moe": "fused_moe_kernel",
    "sum": "void at::native::reduce_kernel<128, 4, at::native::func_wrapper_t<float>>(int)",
    "lookup": "void at::native::vectorized_gather_kernel<16, long>(char*)",
    "softmax": "void at::native::cunn_SoftMaxForward<4, float>(float*)",
    "argmax": "void at::native::reduce_kernel<512, 1, at::native::ArgMaxOps<float>>(int)",
    "ar": "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(RankData*)",
    "arnorm": "void flashinfer::allreduce_fusion_kernel_oneshot_lamport<1, 8>(Params)",
    "gather": "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
    "send": "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)",
    "dispatch": "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(Params)",
    "return": "void deep_ep::internode_ll::combine<false, 6144, 11, 4>(void*)",
    "heads": "void tensorrt_llm::kernels::helixAllToAllKernel<false>(Params)",
    "mega": "void deep_gemm::sm100_fp8_fp4_mega_moe_impl<256u, 7168u>(void*)",
    "mmar": "kernel_cake_blackwell_gemm_allreduce_oneshot_n16_bf16_ws8",
    "publish": "kernel_cutlass_kernel_comm_SharedOnlyPublishDeviceKernel_object_at__0",
    "lamport": "kernel_cutlass_kernel_comm_LamportResidualRMSNormDeviceKernel_object_at__0",
    "backward": "void flash::flash_bwd_dq_dk_dv_loop_kernel<Traits>(Params)",
    "mystery": "kernel_7f3a",
}
OPERATORS = {
    **dict.fromkeys(("norm", "ln", "tnorm", "gatednorm"), "norm"),
    **dict.fromkeys(("fa", "combine", "varlen", "prefill", "decode", "merge"), "attention"),
    **dict.fromkeys(("mla", "context"), "attention"),
    **dict.fromkeys(("silu", "siluquant", "tsilu", "gelu", "relu"), "activation"),
    **dict.fromkeys(("topk", "align", "moe", "sum"), "experts"),
    **dict.fromkeys(("delta", "ssm", "chunk", "bmmchunk"), "linear_attention"),
    **dict.fromkeys(("kv", "mlakv"), "kv_write"),
    **dict.fromkeys(("indexk", "logits"), "indexer"),
    **dict.fromkeys(("softmax", "argmax"), "sampler"),
    "rope": "rope",
    "conv": "linear_conv",
}
_SHORT = {
    **{name: f"{name}_proj" for name in ("qkv", "o", "down", "qkv_a", "q_b", "kv_b")},
    "up": "gate_up_proj",
    "in": "linear_in_proj",
    "out": "linear_out_proj",
    "shared": "shared_experts",
}


@dataclass(frozen=True)
class Kernel:
    name: str
    operator: Operator
    layer: int = -1
    stream: int = 7
    is_settled: bool = True
    is_draft: bool = False


def kernels(words, layer=-1, is_draft=False):
    found = []
    for word in words.split():
        key, _, label = word.strip("~@").partition(":")
        label = _SHORT.get(label, label) or OPERATORS.get(key, "unassigned")
        stream = 9 if "@" in word else 7
        found.append(
            Kernel(NAMES[key], Operator[label.upper()], layer, stream, "~" not in word, is_draft)
        )
    return found


EMBED, HEAD = "add lookup:embedding", "norm lookup mm:lm_head softmax argmax"


def forward(layers, before=EMBED, after=HEAD, is_draft=False):
    inner = [k for number, words in enumerate(layers) for k in kernels(words, number, is_draft)]
    return kernels(before, -1, is_draft) + inner + kernels(after, -1, is_draft)


ATTENTION = "norm mm:qkv rope kv fa mm:o "
MLP = "norm mm:up silu mm:down "
LLAMA = ATTENTION + MLP
_ROUTED = "topk align moe silu:experts moe sum "
_SHARED = "mm:shared silu:shared mm:shared "
_GATE = "dot:shared dotsum:shared sigmoid:shared ~mul:shared "
_MOE = "norm mm:router " + _ROUTED
_LATENTS = "norm mm:qkv_a norm norm mm:q_b rope "
_MLA = _LATENTS + "mlakv mm:kv_b mla mm:kv_b mm:o ar "
_SIDE_BY_SIDE = (
    "norm @mm:shared routermm:router topk @silu:shared align @mm:shared moe silu:experts moe sum "
    "add ar "
)
_INDEXER = "mm:indexer mm:indexer ~ln:indexer ~rope:indexer indexk logits "
_DELTA = "norm mm:in mm:in poi conv delta gatednorm mm:out "
_MAMBA2 = "norm mm:in conv ssm gatednorm mm:out "
_MAMBA1 = "norm mm:in conv mm:linear_attention norm norm norm mm:linear_attention ssm mm:out "


def _quantised(product, before="", after=""):
    def projection(name):
        return " ".join(f"{key}:{name}" for key in f"{before} {product} {after}".split())

    qkv, o, up, down = map(projection, ("qkv", "o", "up", "down"))
    return [f"norm {qkv} rope kv fa {o} norm {up} silu {down}"] * 8


def _deepseek(attention):
    return [attention + MLP + "ar"] * 3 + [attention + _SIDE_BY_SIDE] * 7


LAYERS = {
    "llama": [LLAMA] * 8,
    "qwen3": ["norm mm:qkv norm @norm rope kv varlen fa combine mm:o ar " + MLP + "ar"] * 8,
    "compiled": ["tnorm mm:qkv red poi kv fa mm:o tnorm mm:up tsilu mm:down"] * 8,
    "compiled, nameless": ["red mm:qkv poi kv fa mm:o red mm:up poi:activation mm:down"] * 8,
    "gemma": [
        f"norm mm:qkv norm norm rope kv {attention} mm:o norm norm mm:up gelu mm:down norm"
        for attention in ("fa", "fa combine")
    ]
    * 4,
    "opt": ["ln mm:qkv kv fa mm:o add ln mm:up relu mm:down add"] * 8,
    "fused activation": ["ln mm:qkv kv fa mm:o add ln mm:up mm:down add"] * 8,
    "falcon": ["ln mm:qkv rope kv fa mm:o mm:up gelu mm:down add ar add"] * 8,
    "unfused": ["norm mm:qkv mm:qkv mm:qkv rope kv fa mm:o norm mm:up mm:up silu mm:down"] * 8,
    "transformers": [
        "norm mm:qkv norm mm:qkv norm mm:qkv mul add fa mm:o add "
        "norm mm:up gelu mm:up ~mul:activation mm:down add"
    ]
    * 8,
    "fp8": _quantised("fp8", before="quant"),
    "nvfp4": _quantised("fp4", before="quant4"),
    "marlin": _quantised("marlin"),
    "gptq": _quantised("gptq"),
    "awq": _quantised("awq", after="~sum"),
    "split-k": _quantised("mm", after="split"),
    "lora": _quantised("mm", after="shrink expand"),
    "fused quantisation": [ATTENTION + "norm fp8:up siluquant fp8:down"] * 8,
    "fused allreduce": ["mm:qkv rope kv fa mm:o arnorm mm:up silu mm:down arnorm"] * 8,
    "mixed batch": ["norm mm:qkv rope kv prefill merge decode mm:o " + MLP] * 8,
    "mixtral": [ATTENTION + _MOE] * 8,
    "expert parallel": [ATTENTION + "norm mm:router topk dispatch " + _ROUTED + "return"] * 8,
    "expert parallel, plain products": [
        ATTENTION + "norm mm:router topk dispatch mm:experts silu:experts mm:experts return"
    ]
    * 8,
    "context parallel": ["norm mm:qkv rope kv fa heads mm:o " + MLP] * 8,
    "fused collectives": ["norm mm:qkv rope kv fa mmar:o norm mm:router topk mega:experts"] * 8,
    "allreduce in two kernels": [ATTENTION + "publish lamport mm:up silu mm:down ar"] * 8,
    "llama4": [LLAMA, ATTENTION + "norm mm:router " + _SHARED + _ROUTED + "add"] * 4,
    "qwen-moe": [ATTENTION + "norm " + _SHARED + _GATE + "mm:router " + _ROUTED + "add"] * 8,
    "qwen-moe, router first": [ATTENTION + "norm mm:router " + _SHARED + _GATE + _ROUTED] * 8,
    "qwen-moe, shared last": [ATTENTION + _MOE + _SHARED + _GATE + "add"] * 8,
    "glm": [LLAMA] + [ATTENTION + _SIDE_BY_SIDE] * 7,
    "deepseek": _deepseek(_MLA),
    "deepseek, sglang": _deepseek(
        "norm mm:qkv_a norm @norm mm:q_b mm:kv_b rope mlakv mla mm:kv_b mm:o ar "
    ),
    "deepseek, prefill": _deepseek(_LATENTS + "mlakv mm:kv_b fa context mm:kv_b fa merge mm:o ar "),
    "deepseek, mixed": _deepseek(_LATENTS + "mlakv mm:kv_b fa mm:kv_b mla mm:kv_b mm:o ar "),
    "deepseek, sparse": _deepseek(_LATENTS + _INDEXER + "mlakv mm:kv_b mla mm:kv_b mm:o ar "),
    "deepseek, sparse, sglang": _deepseek(
        "norm mm:qkv_a norm norm @mm:q_b " + _INDEXER + "mm:kv_b rope mlakv mla mm:kv_b mm:o ar "
    ),
    "deepseek, plain kernels": _deepseek(
        "norm mm:qkv_a norm norm mm:q_b mm:kv_b rope kv fa mm:kv_b mm:o ar "
    ),
    "deepseek lite": _deepseek("norm mm:qkv_a norm mm:q_b rope mlakv mm:kv_b mla mm:kv_b mm:o "),
    "qwen3-next": (
        [_DELTA + _MOE] * 3 + ["norm mm:qkv norm norm rope kv fa sigmoid mul mm:o " + _MOE]
    )
    * 3,
    "jamba": [_MAMBA1 + MLP, _MAMBA1 + _MOE, LLAMA, _MAMBA1 + _MOE] * 3,
    "granite, prefill": ["norm mm:in conv chunk bmmchunk chunk gatednorm mm:out " + MLP, LLAMA] * 4,
    "falcon-h1": ["norm mm:qkv rope kv fa ~mm:o ~mm:in conv ssm gatednorm mm:out add " + MLP] * 8,
    "nemotron-h": [_MAMBA2, MLP, _MAMBA2, _MAMBA2, MLP, _MAMBA2, ATTENTION, _MOE] * 3,
}
MODELS = {name: forward(layers) for name, layers in LAYERS.items()}
DRAFT = forward(
    [LLAMA],
    before="~lookup:embedding ~norm ~norm mm",
    after="norm mm:lm_head argmax",
    is_draft=True,
)


def renamed(kernel):
    return replace(kernel, name=NAMES["mystery"], is_settled=False)


def rank_of(*steps, marked=lambda kernel: None, drafts_are_told=False, first_layer=0):
    """Each kernel has a launch of its own. `marked` gives a kernel's mark, if it has one."""
    every = [kernel for step in steps for kernel in step]
    names = list(dict.fromkeys(kernel.name for kernel in every))
    start = 100_000 * np.arange(1, len(every) + 1)
    marks = [marked(kernel) for kernel in every]
    ends = np.cumsum([len(step) for step in steps])
    process = Process(
        pid=1,
        names=names,
        calls=Calls.of(
            len(every),
            start=start - 2000,
            end=start - 1000,
            kind=CallKind.KERNEL,
            correlation=start,
            count=1,
            draft=[drafts_are_told and kernel.is_draft for kernel in every],
        ),
        operations=Operations.of(
            len(every),
            start=start,
            end=start + _durations(every),
            kind=OperationKind.KERNEL,
            stream=[kernel.stream for kernel in every],
            correlation=start,
            name=[names.index(kernel.name) for kernel in every],
            layer=[k.layer + first_layer if m else -1 for k, m in zip(every, marks, strict=True)],
            operator=[mark or -1 for mark in marks],
        ),
        hook_steps=Markers.of(
            len(steps),
            start=start[[0, *ends[:-1]]] - 3000,
            end=start[ends - 1],
            closed=1,
            kind=StepKind.DECODE,
        ),
    )
    return analyse(Trace([process])).ranks[0]


def labels_of(*steps, **options):
    return label_kernels(rank_of(*steps, **options))


def mistakes(step, labels, may_be_unassigned=False, first_row=0):
    """A norm may be counted to the layer before or after it, and the indexer's is a norm too."""
    found = []
    for row, kernel in enumerate(step, first_row):
        operator, layer = Operator(labels.operator[row]), labels.layer[row]
        if operator == Operator.UNASSIGNED and (may_be_unassigned or not kernel.is_settled):
            continue
        if kernel.operator == Operator.INDEXER and operator in (Operator.NORM, Operator.ROPE):
            continue
        is_placed = layer == kernel.layer or (may_be_unassigned and layer == -1)
        is_placed = is_placed and labels.is_draft[row] == kernel.is_draft
        if operator != kernel.operator or not (is_placed or operator in (0, Operator.NORM)):
            found.append(
                f"{row}: {kernel.operator.name} of {kernel.layer} as {operator.name} of {layer}"
            )
    return found


def read(step):
    """As `labels_of` for one step with no marks, and many times quicker."""
    roles = "".join(role_of(kernel.name) for kernel in step)
    streams = "".join(chr(kernel.stream) for kernel in step)
    reading = read_step(Kernels(roles, streams), _durations(step))
    reading.operator[[category_of(kernel.name) == COLLECTIVE for kernel in step]] = 0
    return reading


def _durations(step):
    return np.array([80_000 if k.operator == Operator.LM_HEAD else 10_000 for k in step])
