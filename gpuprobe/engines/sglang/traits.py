"""SGLang's flags, and how a server of it behaves."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from ..sharding import Sharding, size_of
from ..traits import Traits
from . import labels
from .advice import SglangAdvice

if TYPE_CHECKING:
    from ..logs.dialect import Dialect

_ALLREDUCE_MOST_GPUS = 8
_NCCL_VARIABLES_OF_FLAGS = {
    "enable_nccl_nvls": {"NCCL_NVLS_ENABLE": "1"},
    "enable_symm_mem": {"NCCL_NVLS_ENABLE": "1", "NCCL_CUMEM_ENABLE": "1"},
    "enable_deterministic_inference": {
        "NCCL_ALGO": "allreduce:tree",
        "NCCL_MIN_NCHANNELS": "8",
        "NCCL_MAX_NCHANNELS": "8",
    },
}


class Sglang(Traits):
    name = "sglang"
    title = "SGLang"
    advice = SglangAdvice

    launchers = ("serve", "sglang.launch_server")
    front_end = r"sglang(?: serve|\.launch_server)"
    flags: ClassVar = {
        "tensor_parallel": "--tensor-parallel-size --tp-size --tp",
        "pipeline_parallel": "--pipeline-parallel-size --pp-size --pp",
        "data_parallel": "--data-parallel-size --dp-size --dp",
        "expert_parallel_size": "--expert-parallel-size --ep-size --ep",
        "speculative_method": "--speculative-algorithm",
        "enforce_eager": "--disable-cuda-graph",
        "memory_fraction": "--mem-fraction-static",
        "max_model_len": "--context-length",
        "max_num_seqs": "--max-running-requests",
        "max_num_batched_tokens": "--chunked-prefill-size",
        "model": "--model-path",
    }
    consequences: ClassVar = {
        "enable_torch_compile": ("compilation",),
        "disable_radix_cache": ("prefix_caching",),
    }
    mixed_steps_flag = "--enable-mixed-chunk"

    default_port = 30000
    every_rank_logs = True
    scheduler_title = "sglang::schedul"

    partition_variable = "SGLANG_PP_LAYER_PARTITION"
    vocabulary_multiple = 64
    spares_last_stage = False
    state_dtype = "float32"

    pcie_allreduce_variable = "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE"

    read_label = staticmethod(labels.read_label)
    read_draft_range = staticmethod(labels.read_draft_range)

    def sharding(
        self, tensor_parallel: int, data_parallel: int, groups: int, arguments: Mapping[str, Any]
    ) -> Sharding:
        """Every other kind of parallelism divides the TP group."""

        def size(name: str) -> int:
            return size_of(arguments.get(name)) or 1

        attention = max(tensor_parallel // groups // size("attn_cp_size"), 1)
        sends_tokens = arguments.get("moe_a2a_backend") not in (None, "none")
        return Sharding(
            attention=attention,
            mlp=size_of(arguments.get("moe_dense_tp_size")) or tensor_parallel,
            shared_experts=1 if sends_tokens else tensor_parallel,
            experts=max(tensor_parallel // size("moe_dp_size"), 1),
            embedding=attention if groups > 1 else tensor_parallel,
            lm_head=attention if arguments.get("enable_dp_lm_head") is True else tensor_parallel,
            expert_groups=tensor_parallel if sends_tokens else size("ep_size"),
            context=size("dcp_size"),
        )

    def custom_allreduce(
        self, gpus: int, by_links: bool | None, pair_lacks_p2p: bool, uses_uuids: bool
    ) -> tuple[bool | None, str] | None:
        """As of 0.5.23."""
        if uses_uuids and by_links is not False:
            return False, "its set-up fails on UUIDs in CUDA_VISIBLE_DEVICES; give indexes"
        if pair_lacks_p2p:
            return None, "it assumes P2P, and there is none; give --enable-p2p-check"
        if by_links and gpus > _ALLREDUCE_MOST_GPUS:
            return None, f"beyond {_ALLREDUCE_MOST_GPUS} GPUs it depends on their model"
        return None

    def nccl_variables(
        self, given: Mapping[str, str], arguments: Mapping[str, Any]
    ) -> dict[str, str]:
        """As of 0.5.23: its flags outrank the user's variables, and those its defaults."""
        uses_cumem = arguments.get("moe_a2a_backend") == "deepep_v2"
        defaults = {"NCCL_CUMEM_ENABLE": str(int(uses_cumem)), "NCCL_NVLS_ENABLE": "0"}
        own = {name: value for name, value in defaults.items() if name not in given}
        for flag, variables in _NCCL_VARIABLES_OF_FLAGS.items():
            if arguments.get(flag) is True:
                own |= variables
        return own

    @cached_property
    def dialect(self) -> "Dialect":
        from .logs.dialect import SglangDialect

        return SglangDialect()
