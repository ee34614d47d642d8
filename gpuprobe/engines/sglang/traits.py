"""SGLang's flags, and how a server of it behaves."""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from ..traits import Traits
from . import labels
from .advice import SglangAdvice

if TYPE_CHECKING:
    from ..logs.dialect import Dialect

_ALLREDUCE_MOST_GPUS = 8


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

    pcie_allreduce_variable = "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE"

    read_label = staticmethod(labels.read_label)
    read_draft_range = staticmethod(labels.read_draft_range)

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

    @cached_property
    def dialect(self) -> "Dialect":
        from .logs.dialect import SglangDialect

        return SglangDialect()
