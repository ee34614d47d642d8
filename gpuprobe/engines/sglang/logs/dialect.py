"""The form of SGLang's lines, tracebacks, statistics and settings."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ...facts import EngineFacts
from ...logs.dialect import CLOCK, FRACTION, Batches, Dialect, Habits
from ...logs.rules import setting, switch
from ...logs.start import Start
from ...logs.workers import Bar
from .rules import RULES

_HEALTH_CHECKS_PREFILL = b"#new-seq: 1, #new-token: 1, #cached-token: 0,"
_REPLAYED, _EAGER = b"cuda graph: True, gen", b"cuda graph: False, gen"
_EAGER_DECODE = re.compile(rb"#running-req: (\d{1,6}),[^\n]*" + _EAGER)
_LOGGED_REQUEST = re.compile(rb"(?:Receive(?: OpenAI)?|Finish): [^\n]*")


class SglangDialect(Dialect):
    name = "sglang"
    rules = RULES

    header = rf"\[(?P<stamp>\d{{4}}-\d\d-\d\d {CLOCK}){FRACTION}(?P<label>(?: [A-Z_]+\d+)*)\] ?"
    header_sign = b"[20"
    interleaved = r"P\d+\] .*\[20\d\d-\d\d-\d\d \d\d:"

    entry_frame = re.compile(
        r' *File "[^"]*(?:bin/sglang|sglang/(?:launch_server|cli/main)\.py)", line \d+, in <module>'
    )
    # Early releases log nothing else of a failure.
    fatal_functions = r"run_(?:scheduler|detokenizer|data_parallel_controller)_process"
    fatal_frame = re.compile(rf' *File "[^"]*sglang/srt/[^"]*", line \d+, in {fatal_functions}')
    in_capture = r"in capture_one_\w+$|Capture (?:\w+ )?(?i:cuda|npu) graph failed"

    statistics = re.compile(r"(?P<engine>)(?:Decode|Prefill) batch\b.*?#running-req: (\d{1,9}),")
    running_sign = b"#running-req: "
    quiet_seconds = 60  # It logs every 40 decode steps, and nothing when idle.

    setting_names: ClassVar = {
        "model": "model_path",
        "revision": "revision",
        "dtype": "dtype",
        "kv_cache_dtype": "kv_cache_dtype",
        "memory_fraction": "mem_fraction_static",
        "max_model_len": "context_length",
        "max_num_seqs": "max_running_requests",
        "quantization": "quantization",
    }

    def count_batches(self, lines: bytes) -> Batches:
        if b"=" in lines:  # A logged request has one, and statistics have none.
            lines = _LOGGED_REQUEST.sub(b"", lines)
        if prefills := lines.count(b"#new-seq"):
            prefills -= lines.count(_HEALTH_CHECKS_PREFILL)
        last_eager, last_replayed = lines.rfind(_EAGER), lines.rfind(_REPLAYED)
        return Batches(
            prefills,
            lines.count(_REPLAYED),
            Counter(map(int, _EAGER_DECODE.findall(lines) if last_eager >= 0 else ())),
            None if last_eager == last_replayed else last_eager > last_replayed,
        )

    def habits(self, settings: str, commands: Sequence[Sequence[str]]) -> Habits:
        level = setting(settings, "log_level_http") or setting(settings, "log_level") or "info"
        was_told_to_sleep = any("--sleep-on-idle" in command for command in commands)
        return Habits(
            logs_answers=level.lower() in ("debug", "info"),
            hides_some_paths=bool(re.search(r"access_log_exclude_prefixes\W{1,6}/", settings)),
            sleeps_when_idle=was_told_to_sleep or switch(settings, "sleep_on_idle"),
        )

    def describe_graphs(self, start: Start, bars: list[Bar]) -> None:
        engine = start.engine
        if start.sizes and engine.tokens_per_request:
            engine.capture_sizes = [size * engine.tokens_per_request for size in start.sizes]
            if engine.capture_finished:
                engine.captured_sizes = engine.capture_sizes
                is_whole = start.backends.get("decode") == "full"
                engine.full_graph_sizes = engine.capture_sizes if is_whole else []

    def settings(self, arguments: Mapping[str, Any], engine: EngineFacts) -> dict[str, Any]:
        settings = super().settings(arguments, engine)
        if isinstance(is_off := arguments.get("disable_radix_cache"), bool):
            settings["prefix_caching"] = not is_off
        if isinstance(compiles := arguments.get("enable_torch_compile"), bool):
            settings["compilation"] = "TORCH_COMPILE" if compiles else "NONE"
        if isinstance(chunk := arguments.get("chunked_prefill_size"), int) and chunk > 0:
            settings["max_num_batched_tokens"] = chunk
        if engine.max_requests:
            settings["max_num_seqs"] = engine.max_requests
        return settings
