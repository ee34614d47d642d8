"""Which kernels are collectives. The build compiles this same table into the recorder."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple


class Collective(IntEnum):
    """These numbers are part of the recording format."""

    NONE = 0
    ALLREDUCE = 1
    ALLGATHER = 2
    REDUCE_SCATTER = 3
    SENDRECV = 4
    OTHER = 5
    AMBIGUOUS = 6  # One entry point for every operation: it may or may not be an allreduce.
    ALL_TO_ALL = 7


class Part(IntEnum):
    """A kernel joins the one just before it if both are of one backend, and its part is later."""

    HELPER = 0  # joins whichever collective of its backend is beside it
    FIRST = 1
    SECOND = 2
    MAIN = 3  # the last kernel, or the only one
    RING = 4  # any number of these in a row are one collective
    # As MAIN, but it may run twice, to send and later to receive. Whole calls of the two alternate.
    DISPATCH = 5
    COMBINE = 6
    # The rest are not collectives by their names.
    FUSED = 7  # computes too, and counts as compute
    LOCAL = 8  # stays on its GPU, even inside an engine's collective call
    UNLISTED = 9


class Pattern(NamedTuple):
    """A name must hold each word of `text`, in any case. Words survive C++ name mangling.

    A word that begins with = must be a whole identifier.
    """

    text: str
    kind: Collective
    backend: str | None
    part: Part


NAME_LIMIT = 4095  # characters that are searched
_REDUCE, _GATHER, _SCATTER = Collective.ALLREDUCE, Collective.ALLGATHER, Collective.REDUCE_SCATTER
_TO_ALL, _OTHER = Collective.ALL_TO_ALL, Collective.OTHER
# What a call may be made of. Its own kind then says more than its kernels' names.
PIECES = (
    *((_REDUCE, _SCATTER), (_REDUCE, _GATHER), (_TO_ALL, Collective.SENDRECV)),
    # With uneven sizes, these run as a broadcast or a reduce for each rank.
    *((_GATHER, _OTHER), (_SCATTER, _OTHER)),
)
COMMUNICATING_WORDS = (
    *("allreduce", "all_reduce", "allgather", "all_gather", "reducescatter", "reduce_scatter"),
    *("alltoall", "all_to_all", "all2all", "sendrecv", "send_recv", "cross_device", "rdma"),
    *("nccl", "rccl", "msccl", "nvshmem", "rocshmem", "userbuffers", "symm_mem"),
    *("multimem", "lamport", "mnnvl", "nvlink", "nvls"),
)


def _rows(
    backend: str | None, kind: Collective, *texts: str, part: Part = Part.MAIN
) -> list[Pattern]:
    return [Pattern(text, kind, backend, part) for text in texts]


def _helpers(backend: str, *texts: str) -> list[Pattern]:
    return _rows(backend, _OTHER, *texts, part=Part.HELPER)


def _low_latency(backend: str, words: str) -> list[Pattern]:
    halved = Part.DISPATCH, Part.COMBINE
    return [Pattern(f"{words} ={part.name.lower()}", _TO_ALL, backend, part) for part in halved]


def _cute(name: str) -> tuple[str, str]:
    """A short class name, which in a launched name follows its module's."""
    return f"={name}", f"{name}_object_at_"


def _by_operation(backend: str, lead: str) -> list[Pattern]:
    """For a library that names a kernel after its operation."""
    kinds = {"allreduce": _REDUCE, "allgather": _GATHER, "reducescatter": _SCATTER}
    kinds |= {"alltoall": _TO_ALL, "sendrecv": Collective.SENDRECV}
    return [Pattern(lead + word, kind, backend, Part.MAIN) for word, kind in kinds.items()]


def _nccl(prefix: str) -> list[Pattern]:
    return [
        *_by_operation("NCCL", prefix),
        *_rows("NCCL", Collective.AMBIGUOUS, f"{prefix}Generic"),
        *_rows("NCCL", _OTHER, prefix),
    ]


def _by_primitive(kernel: str) -> list[Pattern]:
    """An enum among the template's arguments tells: as it is printed, or mangled."""
    return [
        Pattern(f"={kernel} Primitive{spelling}", kind, "custom", Part.MAIN)
        for number, name, kind in ((1, "RS", _SCATTER), (2, "AG", _GATHER), (3, "AR", _REDUCE))
        for spelling in (f"){number}", f"::{name}", f"E{number}E", f"{number}E")
    ] + _rows("custom", Collective.AMBIGUOUS, f"={kernel}")


_FI, _TORCH, _MODEL = "FlashInfer", "torch symmetric memory", "model-specific"
# The first match wins.
PATTERNS: tuple[Pattern, ...] = (
    # torch.compile names compute kernels after their neighbours: triton_poi_fused_all_reduce_add.
    *_rows(
        None,
        Collective.NONE,
        *(f"triton_{kind}_" for kind in ("poi", "red", "per", "tem", "for", "spl")),
        "triton_fused_",
        part=Part.LOCAL,
    ),
    *_rows(_FI, _REDUCE, "cake_ _gemm_allreduce_", part=Part.FUSED),
    *_rows("DeepGEMM", _TO_ALL, "_mega_moe_ _impl", part=Part.FUSED),
    *_rows("custom", _SCATTER, "DenseGemmReduceScatter", part=Part.FUSED),
    *_rows("custom", _GATHER, "all_gather_gemm DenseGemmKernel", part=Part.FUSED),
    # These only pack or check what a collective sends.
    *_rows(
        None,
        Collective.NONE,
        "_dcp_ a2a pack_",
        "moe_pre_dispatch",
        "moe_dispatch_index",
        "_dispatch_fill_masked_",
        "dispatch_layout",
        "=dispatch_probability_kernel",
        "_validate_lamport_",
        "moeA2A SanitizeExpertIds",
        "moe_alltoall_sanitize_",
        part=Part.LOCAL,
    ),
    *_nccl("ncclDevKernel_"),
    *_nccl("ncclKernel_"),
    *_nccl("ncclSymkDevKernel_"),
    *_nccl("ncclSymDevKernel_"),
    *_rows("RCCL", Collective.AMBIGUOUS, "rccl_main_kernel", "mscclKernel"),
    *_by_operation("MSCCL++", "mscclpp "),
    *_rows("MSCCL++", _REDUCE, "=allreducePacket", "=allreduceNvlsPacket"),
    *_helpers("NVSHMEM", "barrier_on_stream_kernel", "nvshmemi_ sync_on_stream_kernel"),
    *_rows("NVSHMEM", _TO_ALL, "alltoall_on_stream_kernel"),
    *_rows("NVSHMEM", _GATHER, "fcollect_on_stream_kernel"),
    *_rows("NVSHMEM", _SCATTER, "reducescatter_on_stream_kernel"),
    *_rows("NVSHMEM", _REDUCE, "rdxn_on_stream_kernel"),
    *_rows("NVSHMEM", _OTHER, "broadcast_on_stream_kernel"),
    *_rows("userbuffers", _SCATTER, "userbuffers_fp16_sum_ _rs"),
    *_rows("userbuffers", _GATHER, "userbuffers_fp16_sum_ _ag"),
    *_rows("userbuffers", _REDUCE, "userbuffers_fp16_sum_"),
    # Tokens on their way to the experts, and back.
    *_low_latency("DeepEP", "deep_ep internode_ll"),
    *_rows("DeepEP", _TO_ALL, "deep_ep notify_dispatch", "deep_ep cached_notify", part=Part.FIRST),
    *_rows(
        "DeepEP",
        _TO_ALL,
        "deep_ep =dispatch",
        "deep_ep =combine",
        "deep_ep dispatch_impl",
        "deep_ep combine_impl",
        "hybrid_ep =dispatch_kernel",
        "hybrid_ep =combine_kernel",
    ),
    *_helpers(
        "DeepEP",
        "deep_ep _epilogue_impl",
        "deep_ep =barrier",
        "deep_ep =barrier_impl",
        "deep_ep =clean_low_latency_buffer",
    ),
    *_low_latency("NIXL", "nixl_ep"),
    *_rows("pplx", _TO_ALL, "=dispatchKernel", "=combineKernel"),
    *_rows(
        _FI,
        _TO_ALL,
        "moeA2APrepare",
        "moe_alltoall_prepare_dispatch",
        "moe_alltoall_stage_combine",
        part=Part.FIRST,
    ),
    *_rows(
        _FI, _TO_ALL, "moeA2ACombinePushKernel", "moe_alltoall_publish_combine", part=Part.SECOND
    ),
    *_rows(
        _FI,
        _TO_ALL,
        "moeA2A DispatchKernel",
        "moeA2A CombineKernel",
        "moeAllToAllKernel",
        "mnnvl_moe_alltoall_dispatch",
        "mnnvl_moe_alltoall_combine",
    ),
    # Attention over a context that is divided among ranks.
    *_rows(_FI, _TO_ALL, "helixAllToAllKernel", "cake_dcp_alltoall_"),
    *_rows("custom", _TO_ALL, "=dispatch_output_lse_kernel", part=Part.FIRST),
    *_helpers(
        "custom",
        *(f"{unnamed} =signal_kernel" for unnamed in ("anonymous", "<unnamed>", "_GLOBAL__N")),
    ),
    *_rows("custom", _TO_ALL, "ipc_a2a =bump_signal_kernel", part=Part.FIRST),
    *_rows("custom", _TO_ALL, "ipc_a2a =spin_wait_kernel"),
    *_rows("custom", _TO_ALL, "=wait_lse_combine_kernel"),
    *_rows("custom", _GATHER, "direct_dcp_ _gather_multimem_kernel"),
    # That model's attention and gating kernels share the inkling_ prefix.
    *_rows(
        _MODEL,
        _REDUCE,
        "inkling_ar_",
        "inkling_multimem_",
        "inkling_two_shot_",
        "=allReduceConvMixKernel",
        "minimax_reduce_",
        "=parallel_qknorm_across_head",
        "_AllReduceDualNormKernel",
        "AllReduceRMSNormWithReduceScatterEarlyExit",
    ),
    *_rows(
        _MODEL,
        _SCATTER,
        "inkling =reduceScatterKernel",
        "=reduce_scatter_res_kernel",
        "=reduce_scatter_res_unrolled_kernel",
        "=reduce_scatter_pull_kernel",
    ),
    *_rows(
        _MODEL,
        _GATHER,
        "=all_gather_kernel",
        "=all_gather_push_kernel",
        "=all_gather_direct_kernel",
        "=front_all_gather_kernel",
        "muse_spark_all_gather_",
    ),
    *_helpers(
        _MODEL,
        "inkling =pushBarrier",
        "inkling =gatherBarrier",
        "inkling =barrier",
        "=_peer_barrier_kernel",
    ),
    *_rows(_MODEL, _SCATTER, "=_publish_input_kernel", part=Part.FIRST),
    *_rows(_MODEL, _SCATTER, "=_reduce_insert_kernel"),
    *_rows(_MODEL, _GATHER, "=_sconv_publish_kernel", part=Part.FIRST),
    *_rows(_MODEL, _GATHER, "=_gather_norm_kernel"),
    *_rows(_MODEL, _REDUCE, "beam =finalizeScatter", part=Part.FIRST),
    *_rows(
        _MODEL,
        _REDUCE,
        "beam =oneshot",
        "beam =finishTwoshot",
        "beam_ar =kernel",
        "=all_reduce_mhc_post_kernel",
        "_DraftAllReduceBoundaryKernel",
    ),
    *_rows(
        _MODEL,
        _GATHER,
        *_cute("_AllGatherKernel"),
        "AllGatherRows",
        "_AllGatherDualNormKernel",
        "_AllGather DeviceKernel",
    ),
    *_rows(_MODEL, _TO_ALL, *_cute("EpDispatch"), *_cute("EpCombine")),
    *_helpers(_MODEL, *_cute("LamportCopy")),
    *_rows(
        "custom",
        _REDUCE,
        "cross_device_reduce_1stage",
        "cross_device_reduce_2stage",
        "all_reduce_1shot_",
        "all_reduce_2shot_",
        "all_reduce_pull_",
        "all_reduce_push_",
        "=fused_all_reduce_1shot",
        "=fused_all_reduce_2shot",
        "=fused_all_reduce_pull",
        "=moe_finalize_all_reduce_kernel",
        "all_reduce_rmsnorm_ shot_push_kernel",
        "=all_reduce_ring_simple_kernel",
        "=all_reduce_hier_ring_kernel",
    ),
    *_rows(
        "custom",
        _GATHER,
        "cross_device_all_gather",
        "mnnvl_lamport_all_gather",
        "=_all_gather_kernel_inner",
        "=all_gather_inbox_kernel",
    ),
    *_rows(
        "custom",
        _SCATTER,
        "cross_device_reduce_scatter",
        "mnnvl_lamport_reduce_scatter",
        "mnnvl_multimem_reduce_scatter",
    ),
    *_helpers("custom", "mnnvl_multimem_barrier_kernel"),
    *_by_primitive("nvlink_push_kernel"),
    *_by_primitive("nvlink_pull_kernel"),
    *_rows(
        _TORCH,
        _REDUCE,
        "multimem_all_reduce_kernel",
        "one_shot_all_reduce_kernel",
        "two_shot_all_reduce_kernel",
        "multimem_one_shot_reduce_kernel",
    ),
    *_rows(_TORCH, _GATHER, "multimem_all_gather_kernel"),
    *_helpers(_TORCH, "symmetric_memory =barrier_kernel"),
    *_rows(
        _FI,
        _REDUCE,
        "allreduce_fusion_kernel_",
        "oneShotAllReduceKernel",
        "twoShotAllReduceKernel",
        "oneshotAllreduceFusionKernel",
        "one_shot_ all_reduce_norm_kernel",
        "ipc_tp2_remote_push_kernel",
        "ipc_rsag_",
        "ipc_topo_rsag8_",
        "push_oneshot_param_kernel",
        "=allreduce_kernel",
        "=fused_allreduce_allgather_kernel",
        "=fused_reducescatter_allreduce_kernel",
        "cake_fp4_allreduce_",
        "cake_trtllm_moe_allreduce_",
        "cake_trtllm_moe_finalize_ _ws",
        "=_fp8_blockscale_2shot_kernel",
    ),
    *_helpers(_FI, "rmsNormLamport"),
    *_rows(_FI, _GATHER, "=allgather_kernel", "=flat_push_kernel", "=recursive_doubling_kernel"),
    *_rows(
        _FI,
        _SCATTER,
        "=reducescatter_kernel",
        "=flat_cyclic_kernel",
        "=flat_one_pack_kernel",
        "=topology_4plus4_cyclic_kernel",
        "=topology_4plus4_one_pack_kernel",
    ),
    *_rows(
        _FI,
        _REDUCE,
        "=ce_publish_flag_kernel",
        "=ce_wait_flag_kernel",
        "=ce_add_kernel",
        part=Part.RING,
    ),
    # CuTe's classes, which a launched name holds. vLLM's models adapt FlashInfer's.
    *_rows(
        _FI,
        _REDUCE,
        "PublishDeviceKernel",
        part=Part.FIRST,
    ),
    *_rows(_FI, _REDUCE, "_OwnerReduceMulticastDeviceKernel", part=Part.SECOND),
    *_rows(
        _FI,
        _REDUCE,
        "_LamportResidualRMSNormDeviceKernel",
        "_LamportMHCDeviceKernel",
        "_MaterializeRMSNormDeviceKernel",
        "BoundaryDeviceKernel",
        "all_reduce_norm NormDeviceKernel",
        "_LamportTwoShotDeviceKernel",
        "_LamportGemmaRMSNormMxfp8Kernel",
        "_FusedAllReduceDeviceKernel",
        "_MoeFinalizeAllReduceRMSNormHTDeviceKernel",
    ),
    *_rows(_MODEL, _REDUCE, "TwoShotAllReduce"),
    *_rows("quick reduce", _REDUCE, "allreduce_prototype_twoshot"),
    # The rest matter only inside a collective call. What sounds like communication is not local.
    *_rows(
        None,
        Collective.NONE,
        *COMMUNICATING_WORDS,
        "a2a",
        "_dispatch",
        "_combine",
        part=Part.UNLISTED,
    ),
    *_rows(
        None,
        Collective.NONE,
        "at::native",
        "2at6native",
        "at_cuda_detail",
        "cub::",
        "3cub",
        "rocprim",
        "elementwise",
        "memcpy",
        "memset",
        "copy",
        "fill",
        "concat",
        "gemm",
        "gemv",
        "nvjet",
        "cijk_",
        "cublas",
        "matmul",
        "marlin",
        "attention",
        "attn",
        "fmha",
        "flash_fwd",
        "rotary",
        "norm",
        "quant",
        "silu",
        "gelu",
        "act_and_mul",
        "softmax",
        "topk",
        "permute",
        "fused_moe",
        "moe_align",
        "moe_sum",
        part=Part.LOCAL,
    ),
)
UNLISTED = Pattern("", Collective.NONE, None, Part.UNLISTED)
_WORDS = [(pattern.text.lower().replace("=", "").split(), pattern) for pattern in PATTERNS]


@lru_cache(maxsize=4096)
def pattern_of(kernel_name: str) -> Pattern:
    name = kernel_name[:NAME_LIMIT].lower()
    for words, pattern in _WORDS:
        if words[0] in name and all(_holds(name, word) for word in pattern.text.lower().split()):
            return pattern
    return UNLISTED


def _holds(name: str, word: str) -> bool:
    if not word.startswith("="):
        return word in name
    word = word[1:]
    if name.startswith("_z"):  # Mangled, so each identifier follows its length.
        return f"{len(word)}{word}" in name
    return re.search(rf"(?<!\w){word}(?!\w)", name, re.ASCII) is not None


def classify(kernel_name: str) -> tuple[Collective, str | None]:
    """The kind of collective that a kernel is, and the backend that it belongs to."""
    _, kind, backend, part = pattern_of(kernel_name)
    return (kind, backend) if part < Part.FUSED else (Collective.NONE, None)


def fused_with(kernel_name: str) -> Collective:
    """The collective that a compute kernel also performs."""
    _, kind, _, part = pattern_of(kernel_name)
    return kind if part == Part.FUSED else Collective.NONE
