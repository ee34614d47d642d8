"""An SGLang scheduler's setup, under the names that both engines share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..native import Recorder
from ..setup_facts import Readers, record_setup, resolve_revision
from .config import resolved_arguments


def record_scheduler_setup(native: Recorder, scheduler: Any, server_args: Any) -> None:
    arguments = resolved_arguments(server_args)
    settings = _settings(scheduler, arguments)
    record_setup(native, settings, lambda: scheduler.max_total_num_tokens, lambda: arguments)


def _settings(scheduler: Any, arguments: Mapping[str, Any]) -> Readers:
    def revision() -> str | None:
        given = arguments["model_path"], arguments["revision"]
        return resolve_revision(*given, scheduler.model_config.hf_config, arguments["download_dir"])

    return {
        "model": lambda: arguments["model_path"],
        "revision": revision,
        "dtype": lambda: scheduler.model_config.dtype,
        "quantization": lambda: scheduler.model_config.quantization,
        "kv_cache_dtype": lambda: scheduler.tp_worker.model_runner.kv_cache_dtype,
        "compilation": lambda: "TORCH_COMPILE" if arguments["enable_torch_compile"] else "NONE",
        "memory_fraction": lambda: arguments["mem_fraction_static"],
        "max_model_len": lambda: scheduler.model_config.context_len,
        "max_num_seqs": lambda: scheduler.max_running_requests,
        "max_num_batched_tokens": lambda: (
            scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
        ),
        "prefix_caching": lambda: not scheduler.tree_cache.disable,
        "vocab_size": lambda: scheduler.model_config.vocab_size,
    }
