"""Which kernels are collectives. The build compiles this same table into the recorder."""

from enum import IntEnum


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


_NCCL_PREFIXES = ("ncclDevKernel_", "ncclKernel_", "ncclSymkDevKernel_", "ncclSymDevKernel_")
_NCCL_OPERATIONS = (
    ("AllReduce", Collective.ALLREDUCE),
    ("AllGather", Collective.ALLGATHER),
    ("ReduceScatter", Collective.REDUCE_SCATTER),
    ("SendRecv", Collective.SENDRECV),
    ("Generic", Collective.AMBIGUOUS),
    ("", Collective.OTHER),
)

# (substring, kind, backend); the first match wins. Substrings survive C++ name mangling. They are
# narrow because torch.compile names compute kernels after neighbours: triton_fused_all_reduce_add.
PATTERNS: tuple[tuple[str, Collective, str], ...] = (
    *((prefix + op, kind, "NCCL") for prefix in _NCCL_PREFIXES for op, kind in _NCCL_OPERATIONS),
    ("rccl_main_kernel", Collective.AMBIGUOUS, "RCCL"),
    ("mscclKernel", Collective.AMBIGUOUS, "RCCL"),
    ("cross_device_reduce_1stage", Collective.ALLREDUCE, "custom"),
    ("cross_device_reduce_2stage", Collective.ALLREDUCE, "custom"),
    ("cross_device_reduce_scatter", Collective.REDUCE_SCATTER, "custom"),
    ("cross_device_all_gather", Collective.ALLGATHER, "custom"),
    ("mnnvl_lamport_all_gather", Collective.ALLGATHER, "custom"),
    ("mnnvl_lamport_reduce_scatter", Collective.REDUCE_SCATTER, "custom"),
    ("mnnvl_multimem_reduce_scatter", Collective.REDUCE_SCATTER, "custom"),
    ("all_reduce_1shot_", Collective.ALLREDUCE, "custom"),
    ("all_reduce_2shot_", Collective.ALLREDUCE, "custom"),
    ("all_reduce_pull_", Collective.ALLREDUCE, "custom"),
    ("all_reduce_push_", Collective.ALLREDUCE, "custom"),
    ("multimem_all_reduce_kernel", Collective.ALLREDUCE, "torch symmetric memory"),
    ("one_shot_all_reduce_kernel", Collective.ALLREDUCE, "torch symmetric memory"),
    ("two_shot_all_reduce_kernel", Collective.ALLREDUCE, "torch symmetric memory"),
    ("multimem_all_gather_kernel", Collective.ALLGATHER, "torch symmetric memory"),
    ("allreduce_fusion_kernel_", Collective.ALLREDUCE, "FlashInfer"),
    ("oneShotAllReduceKernel", Collective.ALLREDUCE, "FlashInfer"),
    ("twoShotAllReduceKernel", Collective.ALLREDUCE, "FlashInfer"),
    ("oneshotAllreduceFusionKernel", Collective.ALLREDUCE, "FlashInfer"),
    ("twoshotAllreduceKernel", Collective.ALLREDUCE, "FlashInfer"),
    # It follows twoshotAllreduceKernel, so as an allreduce it would count the call twice.
    ("rmsNormLamport", Collective.OTHER, "FlashInfer"),
    ("ipc_tp2_remote_push_kernel", Collective.ALLREDUCE, "FlashInfer"),
    ("ipc_rsag_", Collective.ALLREDUCE, "FlashInfer"),
    ("ipc_topo_rsag8_", Collective.ALLREDUCE, "FlashInfer"),
    ("push_oneshot_param_kernel", Collective.ALLREDUCE, "FlashInfer"),
    ("allreduce_prototype_twoshot", Collective.ALLREDUCE, "quick reduce"),
    ("minimax_reduce_", Collective.ALLREDUCE, "model-specific"),
    # That model's attention and gating kernels share the inkling_ prefix.
    ("inkling_ar_", Collective.ALLREDUCE, "model-specific"),
    ("inkling_multimem_", Collective.ALLREDUCE, "model-specific"),
    ("inkling_two_shot_", Collective.ALLREDUCE, "model-specific"),
)


def classify(kernel_name: str) -> tuple[Collective, str | None]:
    """The kind of collective that a kernel is, and the backend that it belongs to."""
    for text, kind, backend in PATTERNS:
        if text in kernel_name:
            return kind, backend
    return Collective.NONE, None
