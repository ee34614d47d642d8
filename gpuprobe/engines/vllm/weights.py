"""What vLLM's modules tell of a layer's cache and experts."""

from __future__ import annotations

from math import prod
from typing import Any

from ..native import Recorder
from ..weights import Fields, record_weights


def record_worker_weights(native: Recorder, worker: Any) -> None:
    config = worker.vllm_config
    names = {id(layer): n for n, layer in config.compilation_config.static_forward_context.items()}
    specs = _cache_specs(worker.model_runner.kv_cache_config)
    parallel = config.parallel_config
    shards = getattr(parallel, "decode_context_parallel_size", 1)

    def describe(module: Any, layer: int) -> Fields:
        if moe := vars(module).get("moe_config"):
            counts = moe.num_experts, moe.num_local_experts, moe.experts_per_token
            return {"experts": dict(zip(("total", "held", "per_token"), counts, strict=True))}
        # A layer with no cache of its own reads an earlier one's.
        name = getattr(module, "kv_sharing_target_layer_name", None) or names.get(id(module))
        return _cache_fields(module, specs[name], shards) if name in specs else {}

    stage = (
        worker.rank % parallel.world_size * parallel.pipeline_parallel_size // parallel.world_size
    )
    is_last = stage == parallel.pipeline_parallel_size - 1
    generates = getattr(config.model_config, "runner_type", "generate") == "generate"
    record_weights(native, worker.get_model(), describe, is_last and generates)


def _cache_specs(cache: Any) -> dict[str, Any]:
    """By the name of their layer."""
    specs: dict[str, Any] = {}
    for group in cache.kv_cache_groups:
        # Before 0.35 a group has one spec, which may hold one for each layer.
        shared = group if hasattr(group, "kv_cache_specs") else group.kv_cache_spec
        specs |= getattr(shared, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, shared)
    return specs


def _cache_fields(module: Any, spec: Any, shards: int) -> Fields:
    if hasattr(spec, "shapes"):
        states = zip(spec.shapes, spec.dtypes, strict=True)
        return {"state_bytes": sum(prod(shape) * dtype.itemsize for shape, dtype in states)}
    # Pages may be padded to the size of another kind of layer's.
    page = getattr(spec, "real_page_size_bytes", None) or spec.page_size_bytes
    window = (
        getattr(module, "sliding_window", None)
        or getattr(module, "attention_chunk_size", None)
        or getattr(getattr(module, "indexer", None), "topk_tokens", None)
    )
    return {"kv_bytes_per_token": page // (spec.block_size * shards), "window": window}
