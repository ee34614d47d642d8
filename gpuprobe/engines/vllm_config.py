"""vLLM's front end: the only process that sees the graph mode that was asked for."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .native import recorder
from .patching import Call, Patcher, name_and_version

# vLLM passes our variables on only after an actor has imported it, too late for the hooks.
_UNDER_RAY = (
    "vLLM's workers are Ray actors. On a cluster that was already running, they are recorded only "
    "where `ray start` ran under `gpuprobe record` or with the variables of `gpuprobe env`, and "
    "into that node's run folder."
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

    def before_first_resolution(call: Call) -> None:
        nonlocal seen
        config = call.owner
        # Configs with no model are placeholders. Later ones hold the overwritten mode.
        if seen or config.model_config is None:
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

    Patcher(native, "vLLM").observe(
        module.VllmConfig, "__post_init__", "the requested graph mode", before_first_resolution
    )
