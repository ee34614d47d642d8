"""vLLM's front end: the only process that sees the graph mode that was asked for."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ..downgrades import downgrades_in_log
from ..native import Recorder, recorder
from ..patching import Call, Patcher, name_and_version

# vLLM passes our variables on only after an actor has imported it, too late for the hooks.
_UNDER_RAY = (
    "vLLM's workers are Ray actors. On a cluster that was already running, they are recorded only "
    "where `ray start` ran under `gpuprobe record` or with the variables of `gpuprobe env`, and "
    "into that node's run folder."
)


_RESOLVE = "resolve_cudagraph_mode_and_sizes"
# From the most specific. The first two came with 0.35, and cannot be combined with the others.
_CAPTURE_OPTIONS = (
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
)


def ranks_in_all(parallel_config: Any) -> int:
    # Under an external launcher, world_size already spans the data-parallel replicas.
    external = parallel_config.distributed_executor_backend == "external_launcher"
    return int(parallel_config.world_size * (1 if external else parallel_config.data_parallel_size))


def hook_config(module: ModuleType) -> None:
    native = recorder()
    if native is None:
        return
    seen = False

    @contextmanager
    def first_resolution(call: Call) -> Iterator[None]:
        nonlocal seen
        config = call.owner
        # Configs with no model are placeholders. Later ones hold the overwritten mode.
        if seen or config.model_config is None:
            yield
            return
        seen = True
        native.facts(engine=name_and_version("vllm"))
        mode = config.compilation_config.cudagraph_mode
        if mode is None:
            defaults = module.OPTIMIZATION_LEVEL_TO_CONFIG[config.optimization_level]
            mode = defaults["compilation_config"]["cudagraph_mode"]
        native.facts(engine={"requested_mode": mode.name})
        native.facts(world_size=ranks_in_all(config.parallel_config))
        native.facts(engine={"data_parallel": config.parallel_config.data_parallel_size})
        if config.parallel_config.distributed_executor_backend == "ray":
            native.problem(_UNDER_RAY)
        patcher.attempt("the given settings", _record_given, native, config)
        with downgrades_in_log(native):
            yield
        platform = sys.modules["vllm.platforms"].current_platform
        if mode.name != "NONE" and not platform.support_static_graph_mode():
            downgrade = {"cause": "platform", "subject": platform.device_type, "mode": "NONE"}
            native.facts(downgrade=downgrade)

    patcher = Patcher(native, "vLLM")
    patcher.observe_around(
        module.VllmConfig, "__post_init__", "the requested graph mode", first_resolution
    )


def _record_given(native: Recorder, config: Any) -> None:
    compilation = config.compilation_config
    # A worker may rebuild a config, which the front end has resolved by then.
    if None not in (compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size):
        return
    options = [name for name in _CAPTURE_OPTIONS if hasattr(compilation, name)]
    given = [name for name in options if getattr(compilation, name) is not None]
    native.facts(
        engine={
            "capture_option": given[0] if given else options[1],
            "overlap_disabled_by_flag": config.scheduler_config.async_scheduling is False,
        }
    )


def observe_resolution(native: Recorder, patcher: Patcher, compilation: Any) -> None:
    """From 0.33 the arguments give the cause, even where warnings are not logged."""

    @contextmanager
    def resolution(call: Call) -> Iterator[None]:
        before = call.owner.cudagraph_mode
        yield
        mode, support = call.owner.cudagraph_mode.name, call.argument("min_cg_support").name
        if before is None or mode == before.name or "FULL" not in before.name:
            return
        width = call.argument("uniform_decode_query_len") or 1
        if support == "UNIFORM_SINGLE_TOKEN_DECODE" and width > 1:
            cause = "speculation-with-backend"
        elif support == "NEVER" or (before.name == "FULL" and support != "ALWAYS"):
            cause = "attention-backend"
        else:
            return
        backend = call.argument("min_cg_attn_backend")
        native.facts(downgrade={"cause": cause, "subject": backend, "mode": mode})

    if hasattr(compilation, _RESOLVE):
        patcher.observe_around(type(compilation), _RESOLVE, "the backend's support", resolution)


def scheduling_facts(config: Any) -> dict[str, Any]:
    """From a worker's VllmConfig. Each data-parallel replica has a scheduler with these limits."""
    scheduler, speculation = config.scheduler_config, config.speculative_config
    width = getattr(config, "uniform_decode_query_len", None) or 1 + (
        speculation.num_speculative_tokens if speculation else 0
    )
    requests = getattr(scheduler, "max_num_active_seqs", None) or scheduler.max_num_seqs
    budget = (
        getattr(scheduler, "max_num_scheduled_tokens", None) or scheduler.max_num_batched_tokens
    )
    return {
        "max_requests": max(min(requests, budget // width), 1),
        "tokens_per_request": width,
        "overlap_scheduling": bool(scheduler.async_scheduling),
    }
