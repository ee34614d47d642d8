"""A vLLM worker's setup, under the names that both engines share."""

from __future__ import annotations

import copy
from importlib import import_module
from typing import Any

from ..native import Recorder
from ..setup_facts import Readers, record_setup, resolve_revision


def record_worker_setup(native: Recorder, worker: Any, blocks: int | None = None) -> None:
    """From 0.35 a GPU's KV cache gets its final size, `blocks`, only after warm-up."""
    config = worker.vllm_config
    record_setup(native, _settings(config), lambda: _kv_capacity(worker, blocks), lambda: config)


def _settings(config: Any) -> Readers:
    model, scheduler = config.model_config, config.scheduler_config

    def kv_cache_dtype() -> Any:
        given = config.cache_config.cache_dtype
        return model.dtype if given == "auto" else given

    def memory_fraction() -> Any:
        cache = config.cache_config
        return cache.gpu_memory_utilization or cache.resolved_gpu_memory_utilization

    return {
        "model": lambda: model.model,
        "revision": lambda: resolve_revision(
            model.model, model.revision, model.hf_config, config.load_config.download_dir
        ),
        "dtype": lambda: model.dtype,
        "quantization": lambda: model.quantization,
        "kv_cache_dtype": kv_cache_dtype,
        "compilation": lambda: config.compilation_config.mode,
        "memory_fraction": memory_fraction,
        "max_model_len": lambda: model.max_model_len,
        "max_num_seqs": lambda: scheduler.max_num_seqs,
        "max_num_batched_tokens": lambda: scheduler.max_num_batched_tokens,
        "prefix_caching": lambda: config.cache_config.enable_prefix_caching,
        "vocab_size": lambda: model.get_vocab_size(),
    }


def _kv_capacity(worker: Any, blocks: int | None) -> Any:
    """The figure that vLLM logs as its KV cache size."""
    config, cache = worker.vllm_config, worker.model_runner.kv_cache_config
    if blocks is not None:
        cache = copy.copy(cache)
        cache.num_blocks = blocks
    elif getattr(config.cache_config, "enable_extensible_kv_cache", False):
        return None
    helpers = import_module("vllm.v1.core.kv_cache_utils")  # A worker of 0.16 has not loaded it.
    if hasattr(helpers, "get_kv_cache_capacity"):
        return helpers.get_kv_cache_capacity(config, cache)[0]
    groups, parallel = cache.kv_cache_groups, config.parallel_config
    shards = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    block = min(group.kv_cache_spec.block_size for group in groups)
    return cache.num_blocks // len(groups) * block * shards
