"""A server's setup, from the arguments that it printed."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from gpuprobe.engines.arguments import flatten
from gpuprobe.model.log_state import LogState
from gpuprobe.model.trace import Configuration

_DEEPEST = 6
_OPENING = re.compile(r"with config: |(?:ServerArgs|Namespace)\(|\{")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[][(){},'"]""")
_ITEM = re.compile(r"""\s*(?:(\w+)=|['"]([\w.-]+)['"]: ?)(.*)""", re.DOTALL)
_NESTED = re.compile(r"\{(?=.*:)|[A-Z]\w*\((?=\w+=)")
_ENUM = re.compile(r"<\w+\.(\w+): .*>")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_COMPILATION_MODES = {
    0: "NONE",
    1: "STOCK_TORCH_COMPILE",
    2: "DYNAMO_TRACE_ONCE",
    3: "VLLM_COMPILE",
}
# Ours, and the engine's.
_VLLM_NAMES = {
    "model": "model",
    "revision": "revision",
    "dtype": "dtype",
    "kv_cache_dtype": "kv_cache_dtype",
    "memory_fraction": "gpu_memory_utilization",
    "max_num_seqs": "max_num_seqs",
    "prefix_caching": "enable_prefix_caching",
    "quantization": "quantization",
}
_SGLANG_NAMES = {
    "model": "model_path",
    "revision": "revision",
    "dtype": "dtype",
    "kv_cache_dtype": "kv_cache_dtype",
    "memory_fraction": "mem_fraction_static",
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "quantization": "quantization",
}


def configuration_of(state: LogState) -> Configuration:
    printed: dict[str, Any] = {}
    for line in state.setting_lines:
        if opening := _OPENING.search(line):
            printed |= _items(line[opening.end() :], _DEEPEST)
    arguments, resources = flatten(printed), state.resources
    is_sglang = state.engine.name == "sglang"
    settings = sglang_settings(arguments) if is_sglang else _vllm_settings(arguments)
    resolved = {
        "max_model_len": resources.max_model_length,
        "max_num_batched_tokens": resources.max_batched_tokens,
        "max_num_seqs": state.engine.max_requests if is_sglang else None,
    }
    return Configuration(
        versions={"nccl": state.nccl_version} if state.nccl_version else {},
        settings=settings | {name: value for name, value in resolved.items() if value},
        arguments=arguments or None,
        kv_capacity_tokens=resources.kv_cache_tokens,
    )


def _renamed(arguments: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """A default that the engine has yet to resolve is not known."""
    given = {ours: arguments.get(theirs) for ours, theirs in names.items()}
    if given["kv_cache_dtype"] == "auto":
        given["kv_cache_dtype"] = given["dtype"]
    return {name: value for name, value in given.items() if value not in (None, "auto")}


def _vllm_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    settings = _renamed(arguments, _VLLM_NAMES)
    if "max_seq_len" in arguments and "quantization" in arguments:  # It has read the model by then.
        settings["quantization"] = arguments["quantization"]
    for name in "compilation_config.level", "compilation_config.mode":
        if isinstance(mode := arguments.get(name), (int, str)):
            settings["compilation"] = (
                _COMPILATION_MODES.get(mode) if isinstance(mode, int) else mode
            )
    return settings


def sglang_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    settings = _renamed(arguments, _SGLANG_NAMES)
    if isinstance(is_off := arguments.get("disable_radix_cache"), bool):
        settings["prefix_caching"] = not is_off
    if isinstance(compiles := arguments.get("enable_torch_compile"), bool):
        settings["compilation"] = "TORCH_COMPILE" if compiles else "NONE"
    if isinstance(chunk := arguments.get("chunked_prefill_size"), int) and chunk > 0:
        settings["max_num_batched_tokens"] = chunk
    return settings


def _parts(text: str) -> Iterator[str]:
    """Up to the bracket that closes `text`. One that may have been cut short is left out."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("'", '"'):
            return
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield text[start : token.start()]
            start = token.end()
        if depth < 0:
            return
    if depth == 0 and text.rstrip().endswith((")", "}")):
        yield text[start:]


def _items(text: str, depth: int) -> dict[str, Any]:
    found = filter(None, map(_ITEM.fullmatch, _parts(text)))
    return {item[1] or item[2]: _value(item[3].strip(), depth) for item in found}


def _value(text: str, depth: int) -> Any:
    if (
        depth
        and (nested := _NESTED.match(text))
        and (items := _items(text[nested.end() :], depth - 1))
    ):
        return items
    if member := _ENUM.fullmatch(text):
        return member[1]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _JSON_WORDS.get(text, re.sub(r"^torch\.| at 0x[0-9a-f]+", "", text))
