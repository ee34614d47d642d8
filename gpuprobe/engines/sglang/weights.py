"""What SGLang's modules and memory pools tell of a layer's cache and experts."""

from __future__ import annotations

from typing import Any

from ..native import Recorder
from ..weights import Fields, record_weights, size_of
from .config import resolved_arguments

_BUFFERS = ("k_buffer", "v_buffer", "kv_buffer")
_SCALES = ("k_scale_buffer", "v_scale_buffer", "kv_scale_buffer")


def record_runner_weights(native: Recorder, runner: Any, is_last_stage: bool) -> None:
    shards = resolved_arguments(runner.server_args).get("dcp_size") or 1
    sparse_window = getattr(runner.model_config.hf_text_config, "index_topk", None)

    def describe(module: Any, layer: int) -> Fields:
        own, fields = vars(module), _state_fields(runner.req_to_token_pool, layer)
        if "moe_runner_config" in own and "num_local_experts" in own:
            # Not every model tells its experts how many of them a token takes.
            per_token = module.top_k or runner.model_config.hf_text_config.num_experts_per_tok
            counts = module.num_experts, module.num_local_experts, per_token
            fields["experts"] = dict(zip(("total", "held", "per_token"), counts, strict=True))
        elif "tp_k_head_num" in own and "layer_id" in own:
            size = _bytes_per_token(runner.token_to_kv_pool, module.layer_id)
            # SGLang's window leaves out the token itself.
            window = module.sliding_window_size + 1 if module.sliding_window_size > 0 else None
            fields |= {"kv_bytes_per_token": size and size // shards}
            fields |= {"window": window or sparse_window}
        return fields

    record_weights(native, runner.model, describe, is_last_stage and runner.is_generation)


def _bytes_per_token(pool: Any, layer: int) -> int | None:
    """From its buffers, since the pool's own getters may wait for a transfer, or dequantise."""
    _, is_windowed = getattr(pool, "layers_mapping", {}).get(layer, (0, False))
    pool = pool.swa_kv_pool if is_windowed else getattr(pool, "full_kv_pool", pool)
    # The layers of one pool are alike.
    firsts = [buffers[0] for name in _BUFFERS + _SCALES if (buffers := _listed(pool, name))]
    # In other layouts the first dimension is not the token.
    if not firsts or any(buffer.shape[0] < pool.size for buffer in firsts):
        return None
    return sum(size_of(buffer) // buffer.shape[0] for buffer in firsts)


def _listed(pool: Any, name: str) -> list[Any]:
    buffers = getattr(pool, name, None)
    return buffers if isinstance(buffers, list) else []


def _state_fields(pool: Any, layer: int) -> Fields:
    if layer not in getattr(pool, "mamba_map", ()):
        return {}
    cache = pool.mamba_pool.mamba_cache
    # Each has a row for each layer, and in that one for each request.
    states = [*cache.conv, cache.temporal]
    return {
        "state_bytes": sum(size_of(s) // (s.shape[0] * s.shape[1]) for s in states if s.numel())
    }
