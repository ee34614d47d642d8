"""The form of vLLM's lines, tracebacks, statistics and settings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from ...facts import EngineFacts
from ...logs.dialect import CLOCK, FRACTION, Dialect
from ...logs.start import Start
from ...logs.workers import Bar
from .rules import RULES
from .settings import describe_graphs

_PROCESS = r"(?:A[Pp][Ii]Server|EngineCore|(?:Vllm)?Worker)"
_INTERVAL_SECONDS = 10.0
_COMPILATION_MODES = {
    0: "NONE",
    1: "STOCK_TORCH_COMPILE",
    2: "DYNAMO_TRACE_ONCE",
    3: "VLLM_COMPILE",
}


class VllmDialect(Dialect):
    name = "vllm"
    rules = RULES

    header = (
        rf"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) (?P<stamp>\d\d-\d\d {CLOCK}){FRACTION} "
        r"\[?(?P<source>[\w./-]+):\d+\] ?"
    )
    header_sign = b".py:"
    own_process = re.compile(_PROCESS)
    own_line = rf"{CLOCK}\S* \S*\.py:\d+\]|\({_PROCESS}\S* pid="
    interleaved = rf"(?:pid=\d+\)|\.py:\d+\]).*\({_PROCESS}"

    entry_frame = re.compile(
        r' *File "[^"]*(?:bin/vllm|vllm/entrypoints/[\w/]+\.py)", line \d+, in <module>'
    )
    # `vllm bench`, `chat` and `complete`. A server imports these files too, and calls no `cmd`.
    client_frame = r'entrypoints/cli/(?:benchmark/\w+|openai)\.py", line \d+, in cmd\b'
    in_capture = r"in (?:capture_model|_capture_cudagraphs|profile_cudagraph_memory)$"

    statistics = re.compile(
        r"(?P<engine>[\w ]*(?:: )?)Avg prompt throughput: .*?, Running: (\d{1,9}) "
    )
    running_sign = b", Running: "
    no_tokens_sign = b"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 "
    tokens_sign = rb"Avg (?:prompt|generation) throughput: (?!0\.0 )"

    captures_once = True
    setting_names: ClassVar = {
        "model": "model",
        "revision": "revision",
        "dtype": "dtype",
        "kv_cache_dtype": "kv_cache_dtype",
        "memory_fraction": "gpu_memory_utilization",
        "max_num_seqs": "max_num_seqs",
        "prefix_caching": "enable_prefix_caching",
        "quantization": "quantization",
    }

    def statistics_interval(self, variables: Mapping[str, str]) -> float:
        with suppress(KeyError, ValueError):
            return max(float(variables["VLLM_LOG_STATS_INTERVAL"]), _INTERVAL_SECONDS)
        return _INTERVAL_SECONDS

    def may_count_aborted_requests(self, version: str | None) -> bool:
        """Before 0.33."""
        return bool(re.match(r"0\.(?:[12]?\d|3[0-2])\.", version or ""))

    def describe_graphs(self, start: Start, bars: list[Bar]) -> str | None:
        engine, budget = start.engine, start.resources.max_batched_tokens
        if engine.max_requests and budget and (width := engine.tokens_per_request):
            engine.max_requests = max(min(engine.max_requests, budget // width), 1)
        return describe_graphs(start, bars) if engine.capture_finished else None

    def settings(self, arguments: Mapping[str, Any], engine: EngineFacts) -> dict[str, Any]:
        settings = super().settings(arguments, engine)
        if "max_seq_len" in arguments and "quantization" in arguments:  # It has read the model.
            settings["quantization"] = arguments["quantization"]
        for name in "compilation_config.level", "compilation_config.mode":
            if isinstance(mode := arguments.get(name), (int, str)):
                settings["compilation"] = (
                    _COMPILATION_MODES.get(mode) if isinstance(mode, int) else mode
                )
        return settings
