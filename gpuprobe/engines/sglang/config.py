"""SGLang's settings: who this rank is, and which graphs were asked for.

Up to 0.5.9 they are fields of ServerArgs, overwritten in place. Later ServerArgs keeps what the
user gave, and `runtime_context` has what that resolved to.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from ..downgrades import downgrades_in_log
from ..native import recorder
from ..patching import Call, Patcher, name_and_version

DISABLED = "disabled"
CAUSES = "why the graph mode changed"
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
                "attention_groups": self.attention_groups,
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
    if native is None:
        return
    patcher, in_place = Patcher(native, "SGLang"), _is_overwritten_in_place(module.ServerArgs)

    @contextmanager
    def resolution(call: Call) -> Iterator[None]:
        given = call.owner
        if given.model_path.lower() in ("none", "dummy") or vars(given).get("_resolution_finished"):
            yield
            return
        if in_place:
            os.environ[_REQUESTED_VARIABLE] = " ".join(_backends_of_switches(given))
        patcher.attempt("the given settings", lambda: native.facts(engine=_given_facts(given)))
        with downgrades_in_log(native):
            yield

    method = "__post_init__" if in_place else "resolve_once"
    patcher.observe_around(module.ServerArgs, method, "the requested graph mode", resolution)


def _given_facts(server_args: Any) -> dict[str, Any]:
    suffix = "" if _is_overwritten_in_place(server_args) else "_decode"
    listed = getattr(server_args, f"cuda_graph_bs{suffix}") is not None
    switches = {
        "--disable-cuda-graph": server_args.disable_cuda_graph,
        "--disable-decode-cuda-graph": suffix and server_args.disable_decode_cuda_graph,
        "--cuda-graph-backend-decode disabled": suffix
        and server_args.cuda_graph_backend_decode == DISABLED,
    }
    return {
        **name_and_version("sglang"),
        "capture_option": ("cuda_graph_bs" if listed else "cuda_graph_max_bs") + suffix,
        "eager_flag": next((flag for flag, given in switches.items() if given), None),
        "overlap_disabled_by_flag": bool(server_args.disable_overlap_schedule),
    }


def hook_http_server(module: ModuleType) -> None:
    """The server sends itself a request, whose steps and compilation are part of start-up."""
    if native := recorder():
        Patcher(native, "SGLang").observe(
            module,
            "_wait_and_warmup",
            "the end of warm-up",
            after=lambda call: native.facts(engine={"ready_ns": time.time_ns()}),
        )


def scheduling_facts(scheduler: Any) -> dict[str, Any]:
    """`max_running_requests` is this rank's share already. A pipeline divides it further."""
    if _is_overwritten_in_place(scheduler.server_args):
        parallel = speculation = scheduler.server_args
    else:
        parallel, speculation = _context().get_parallel(), _context().get_spec()
    if hasattr(scheduler, "get_admission_cap"):
        requests = scheduler.get_admission_cap()
    else:
        requests = min(scheduler.max_running_requests, parallel.pp_max_micro_batch_size)
    if hasattr(scheduler, "enable_overlap"):
        overlap = scheduler.enable_overlap
    else:
        overlap = _context().get_schedule().launches_before_result
    speculates = scheduler.spec_algorithm.name != "NONE"
    return {
        "max_requests": int(requests),
        "tokens_per_request": speculation.speculative_num_draft_tokens if speculates else 1,
        "overlap_scheduling": bool(overlap),
    }


def resolved_arguments(server_args: Any) -> dict[str, Any]:
    if not hasattr(server_args, "resolved_dict"):
        return dict(vars(server_args))
    return dict(_context().get_context().resolved_server_args_dict())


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
