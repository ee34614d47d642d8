"""vLLM's flags, and how a server of it behaves."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from ..sharding import Sharding, size_of
from ..traits import Traits
from . import labels
from .advice import VllmAdvice, graph_mode

if TYPE_CHECKING:
    from ..logs.dialect import Dialect

_ALLREDUCE_SIZES = (2, 4, 6, 8, 16)


class Vllm(Traits):
    name = "vllm"
    title = "vLLM"
    advice = VllmAdvice

    launchers = ("serve", "vllm.entrypoints.openai.api_server")
    front_end = r"vllm(?: serve|\.entrypoints\.\S+)"
    flags: ClassVar = {
        "tensor_parallel": "--tensor-parallel-size -tp",
        "pipeline_parallel": "--pipeline-parallel-size -pp",
        "data_parallel": "--data-parallel-size -dp",
        "enable_expert_parallel": "--enable-expert-parallel -ep",
        "decode_context_parallel_size": "--decode-context-parallel-size -dcp",
        "prefill_context_parallel_size": "--prefill-context-parallel-size -pcp",
        "data_parallel_size_local": "--data-parallel-size-local -dpl",
        "nnodes": "--nnodes -n",
        "quantization": "--quantization -q",
        "compilation_config": "--compilation-config -cc",
        "attention_config": "--attention-config -ac",
        "speculative_config": "--speculative-config -sc",
        "enforce_eager": "--enforce-eager",
        "memory_fraction": "--gpu-memory-utilization",
        "max_model_len": "--max-model-len",
        "max_num_seqs": "--max-num-seqs",
        "max_num_batched_tokens": "--max-num-batched-tokens",
        "prefix_caching": "--enable-prefix-caching",
        "model": "--model",
    }
    consequences: ClassVar = {
        "compilation_config": ("compilation", "requested_mode"),
        "O": ("compilation", "requested_mode"),
        "speculative_config": ("speculative_method",),
    }
    eager_flag_stops_compiling = True
    eager_flag_warning = (
        "vLLM's --enforce-eager also turns off compilation, so a run with it lacks fused "
        f"kernels as well as graphs. {graph_mode('NONE')} drops the graphs alone."
    )
    spawn_setting = "VLLM_WORKER_MULTIPROC_METHOD=spawn"
    key_variable = "VLLM_API_KEY"

    default_port = 8000
    other_ports = (29550,)  # It waits there for data-parallel engines.
    listens_only_when_ready = True
    captures_before_compiling_ends = True
    ends_requests_with_an_empty_step = True
    labels_are_imitated = True
    replicas_count_alone = True
    catch_all_reason = "no-graph-for-batch"

    partition_variable = "VLLM_PP_LAYER_PARTITION"
    vocabulary_multiple = 64

    pcie_allreduce_variable = "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"

    read_label = staticmethod(labels.read_label)
    read_draft_range = staticmethod(labels.read_draft_range)
    label_caveat = staticmethod(labels.label_caveat)

    def sharding(
        self, tensor_parallel: int, data_parallel: int, groups: int, arguments: Mapping[str, Any]
    ) -> Sharding:
        """Experts span the data-parallel replicas, with or without expert parallelism."""
        own = {name.removeprefix("parallel_config."): value for name, value in arguments.items()}
        in_stage = tensor_parallel * data_parallel
        deals_experts = own.get("enable_expert_parallel") is True
        return Sharding.even(tensor_parallel)._replace(
            experts=in_stage,
            expert_groups=in_stage if deals_experts else 1,
            # Its ranks then divide the tokens instead.
            shared_experts=1 if deals_experts and data_parallel > 1 else tensor_parallel,
            context=size_of(own.get("decode_context_parallel_size")) or 1,
        )

    def custom_allreduce(
        self, gpus: int, by_links: bool | None, pair_lacks_p2p: bool, uses_uuids: bool
    ) -> tuple[bool | None, str] | None:
        """As of 0.35."""
        if by_links is not False and gpus not in _ALLREDUCE_SIZES:
            return False, f"it has no kernel for {gpus} GPUs"
        return None

    @cached_property
    def dialect(self) -> "Dialect":
        from .logs.dialect import VllmDialect

        return VllmDialect()
