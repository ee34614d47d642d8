"""An engine's arguments and variables, without secrets or anything that differs at every start."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.util
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any

_DEEPEST = 6
_LONGEST_VALUE = 2000
_VARIABLE = re.compile(
    r"(NCCL|RCCL|VLLM|SGLANG|SGL|CUDA|CUBLAS|CUBLASLT|CUDNN|NVIDIA|NVSHMEM|PYTORCH|TRITON"
    r"|FLASHINFER|DG|UCX|GLOO|OMP|HIP|HSA|ROCR)_\w+|TORCH\w+|HF_HUB_OFFLINE"
)
# These say where a process is, or are made up or measured as it starts.
_PASSING = re.compile(
    r"(^|_)(ports?|ips?|host|addr|address|endpoint|rank_local|injection\d\d_path)$"
    r"|(^|_)(node|local|dp|tp|pp|kv|parallel|process)_rank$|^rank$"
    r"|(^|_)(instance_id|engine_id|run_id|comm_id|ident|uuid|pid|buffer_name)$"
    r"|(^|_)(cache_(dir|path|root)|workspace_base)$"
    r"|(^|_)(port_list|port_\d+_\w+|service_port_\w+|compilation_time|init_method)$"
    r"|^(random_seed|data_parallel_index|placement_group|ray_runtime_env|traced_files)$"
    r"|^(static_forward_context|static_all_moe_layers|(en|dis)abled_custom_ops)$"
    r"|^(num_[gc]pu_blocks|kv_cache_size_tokens|kv_cache_max_concurrency)$"
    # The model's own files, and the target's settings again inside a draft model's.
    r"|^(\w*hf_(text_|image_processor_)?|model_arch_|target_model_|target_parallel_)config$",
    re.IGNORECASE,
)
_MASKING = "_gpuprobe_masking"


@cache
def _masking() -> Any:
    """By its path, since a worker may have this package and not its parent."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    path = os.path.join(package, "util", "masking", "__init__.py")
    spec: Any = importlib.util.spec_from_file_location(_MASKING, path)
    module = sys.modules[_MASKING] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def secrets_of(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    return list(_masking().find_secrets(command, environment))


def relevant_variables(environment: Mapping[str, str], secrets: Sequence[str]) -> dict[str, str]:
    return flatten({k: v for k, v in environment.items() if _VARIABLE.fullmatch(k)}, secrets)


def flatten(arguments: object, secrets: Sequence[str] = ()) -> dict[str, Any]:
    """Nested names are joined by dots, and every value can be written as JSON."""
    found = dict(sorted(_leaves("", arguments, _DEEPEST), key=lambda leaf: leaf[0]))
    secrets = [*secrets, *_masking().secrets_in_settings(found)]
    short = {name: _short(value, secrets) for name, value in found.items()}
    return dict(_masking().mask_settings(short, secrets))


def _short(value: Any, secrets: Sequence[str]) -> Any:
    """A digest still shows that a long value, such as a chat template, has changed."""
    text = json.dumps(value)
    if len(text) <= _LONGEST_VALUE:
        return value
    if _masking().mask_text(text, secrets) != text:  # A guess could be checked against a digest.
        return _masking().MASK
    return f"{len(text):,} characters, SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = getattr(type(value), "__struct_fields__", [])
    return {name: getattr(value, name, None) for name in names} or None


def _leaves(prefix: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    fields = _fields(value)
    if not fields or not depth:
        if prefix:
            yield prefix, _plain(value, depth)
        return
    for key, item in list(fields.items()):
        name = str(_plain(key, 0))
        is_passing = _PASSING.search(name) and not isinstance(item, bool)
        if not (name.startswith("_") or is_passing):
            yield from _leaves(f"{prefix}.{name}" if prefix else name, item, depth - 1)


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, (str, os.PathLike)):
        return str(value).encode(errors="replace").decode()
    if type(value).__module__ == "torch":  # a dtype or a device
        return str(value).removeprefix("torch.") if type(value).__name__ != "Tensor" else "<Tensor>"
    if depth and isinstance(value, (list, tuple, set, frozenset)):
        items = [_plain(item, depth - 1) for item in value]
        return items if isinstance(value, Sequence) else sorted(items, key=str)
    if depth and _fields(value) is not None:
        return dict(_leaves("", value, depth)) if _fields(value) else {}
    # Never its repr, which may hold an address or a secret.
    return f"<{(value if isinstance(value, type) else type(value)).__name__}>"
