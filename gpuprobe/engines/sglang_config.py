"""SGLang's settings: who this rank is, and which graphs were asked for.

Up to 0.5.9 they are fields of ServerArgs, overwritten in place. Later ServerArgs keeps what the
user gave, and `runtime_context` has what that resolved to.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any, NamedTuple

from .native import recorder
from .patching import Call, Patcher

DISABLED = "disabled"
# Carries 0.5.9's flags, as they were given, from the front end to the schedulers that it starts.
_REQUESTED_VARIABLE = "GPUPROBE_SGLANG_REQUESTED"


class Backends(NamedTuple):
    """How each phase is captured, in SGLang's words."""

    decode: str
    prefill: str

    def __str__(self) -> str:
        return f"decode={self.decode},prefill={self.prefill}"


class Place(NamedTuple):
    tp_rank: int
    pp_rank: int
    dp_rank: int | None
    tp_size: int
    pp_size: int
    replicas: int
    attention_groups: int  # Data-parallel attention divides a TP group, and adds no ranks.

    def facts(self) -> dict[str, Any]:
        replica = (self.dp_rank or 0) if self.attention_groups == 1 else 0
        # SGLang's router numbers whole servers, and tells none of them how many there are.
        replicas = max(self.replicas, replica + 1)
        group = replica * self.pp_size + self.pp_rank
        return {
            "rank": group * self.tp_size + self.tp_rank,
            "world_size": replicas * self.pp_size * self.tp_size,
            "group": group,
            "engine": {
                "tensor_parallel": self.tp_size,
                "pipeline_parallel": self.pp_size,
                "data_parallel": replicas * self.attention_groups,
            },
        }


def _context() -> Any:
    return sys.modules["sglang.srt.runtime_context"]


def _is_overwritten_in_place(server_args: Any) -> bool:
    return not hasattr(server_args, "cuda_graph_config")


def read_place(creation: Call) -> Place:
    """From the call of Scheduler.__init__."""
    if creation.argument("tp_rank") is None:
        sizes = _context().get_parallel()
        ranks = sizes.tp_rank, sizes.pp_rank, sizes.dp_rank
    else:
        sizes = creation.argument("server_args")
        ranks = tuple(map(creation.argument, ("tp_rank", "pp_rank", "dp_rank")))
    if hasattr(sizes, "attn_dp_size"):
        data_parallel = sizes.dp_size, sizes.attn_dp_size
    else:
        data_parallel = (1, sizes.dp_size) if sizes.enable_dp_attention else (sizes.dp_size, 1)
    return Place(*ranks, sizes.tp_size, sizes.pp_size, *data_parallel)


def _backends_of_switches(server_args: Any) -> Backends:
    return Backends(
        DISABLED if server_args.disable_cuda_graph else "full",
        "piecewise" if server_args.enable_piecewise_cuda_graph else DISABLED,
    )


def hook_server_args(module: ModuleType) -> None:
    native = recorder()
    if native is None or not _is_overwritten_in_place(module.ServerArgs):
        return

    def before_resolution(call: Call) -> None:
        if call.owner.model_path.lower() not in ("none", "dummy"):
            os.environ[_REQUESTED_VARIABLE] = " ".join(_backends_of_switches(call.owner))

    Patcher(native, "SGLang").observe(
        module.ServerArgs, "__post_init__", "the requested graph mode", before_resolution
    )


def requested_backends(server_args: Any) -> Backends:
    if _is_overwritten_in_place(server_args):
        return Backends(*os.environ[_REQUESTED_VARIABLE].split())
    config = sys.modules["sglang.srt.model_executor.cuda_graph_config"]
    defaults, given = config.default_cuda_graph_config(), server_args.cuda_graph_config or {}
    given = given if isinstance(given, dict) else given.to_dict()

    def backend(phase: str) -> str:
        off = server_args.disable_cuda_graph or getattr(server_args, f"disable_{phase}_cuda_graph")
        return (
            given.get(phase, {}).get("backend")
            or getattr(server_args, f"cuda_graph_backend_{phase}")
            or (DISABLED if off else getattr(defaults, phase).backend)
        )

    return Backends(backend("decode"), backend("prefill"))


def resolved_graphs(server_args: Any) -> tuple[Backends, list[int]]:
    """Also the batch sizes that decode is to capture."""
    if _is_overwritten_in_place(server_args):
        return _backends_of_switches(server_args), server_args.cuda_graph_bs
    config = _context().get_exec().graph.cuda_graph_config
    return Backends(config.decode.backend, config.prefill.backend), config.decode.bs
