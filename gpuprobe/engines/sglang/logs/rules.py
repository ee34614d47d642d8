"""What SGLang's messages mean."""

import re
from typing import Any

from ...logs.record import Record
from ...logs.rules import (
    Action,
    Rule,
    bar_in,
    fail,
    loads,
    moves,
    number_in,
    read_custom_allreduce_off,
    read_nccl_version,
    setting,
    show_bar,
    sizes,
    stop,
    whole_number,
)
from ...logs.start import Stage, Start
from ...own_allreduce import CUSTOM_ALLREDUCE_OFF
from .settings import (
    read_default_backend,
    read_mode_change,
    read_settings,
    resolve_mode,
)

_CAPTURE = r"Capture (?P<title>[\w ]*?) ?(?i:cuda|npu) graph "


def _joins(start: Start, record: Record) -> None:
    worker = start.workers.of(record, start.engine)
    if "begin" in record.message:
        worker.begin("init_device", start.now)
    else:
        worker.end("init_device", start.now, None)
    is_alone = start.engine.tensor_parallel == start.engine.pipeline_parallel == 1
    if not is_alone and any(other.open_span("init_device") for other in start.workers):
        start.join("a worker is joining its group", "peers")
    else:
        start.move("a worker is setting up its device")


def _loaded(start: Start, record: Record) -> None:
    worker, resources = start.worker(record, "loading", "load_model"), start.resources
    span = worker.end("load_model", start.now, number_in("elapsed=N s", record.message))
    span.took = number_in("mem usage=N GB", record.message)
    # A draft model is loaded after the target.
    if size := sum(span.took or 0 for span in worker.spans if span.name == "load_model"):
        resources.weights_gib = max(round(size, 2), resources.weights_gib or 0)
    start.move("loaded weights", "loading")


def _captures(start: Start, record: Record) -> None:
    worker, text = start.worker(record, "capturing", "capture"), record.message
    capture = worker.open_span("capture") if record.is_rejoined else None
    capture = capture or worker.begin("capture", start.now)
    found = re.match(_CAPTURE, text)
    capture.title = (found and found["title"]) or "decode"
    capture.free_before = number_in("avail mem=N GB", text)
    if "draft" not in capture.title:
        part = "prefill" if re.search("prefill|piecewise", capture.title) else "decode"
        usual = "full" if part == "decode" else "piecewise"
        start.backends[part] = setting(text, "backend") or start.backends.get(part, usual)
        start.settled.add(part)
        resolve_mode(start)
        _sizes(start, record)
    start.move(f"began to capture {capture.title} graphs", "capturing")


def _sizes(start: Start, record: Record) -> None:
    capture = start.workers.of(record, start.engine).open_span("capture")
    if record.message.startswith("Capture cuda graph bs"):  # Only releases with the older flags.
        start.engine.capture_option = start.engine.capture_option or "cuda_graph_max_bs"
    if capture and not re.search("draft|prefill|piecewise", capture.title or ""):
        start.sizes = sizes(record.message, "bs") or start.sizes
        width = whole_number(record.message, "num_tokens_per_req")
        start.engine.tokens_per_request = width or start.engine.tokens_per_request


def _capture_bar(start: Start, record: Record) -> None:
    """A bar has no prefix. It is from the first rank of a group."""
    ranks = sorted(rank for rank in start.workers.found if isinstance(rank, int))
    captures = (start.workers.found[rank].open_span("capture") for rank in ranks)
    if start.engine.name == "sglang" and (bar := bar_in(record)):
        bar.title = ""  # It changes with each graph.
        if capture := next(filter(None, captures), None):
            # The bars of several replicas take turns.
            if not capture.bars or capture.bars[-1].total != bar.total:
                capture.bars = []
            if not capture.bars or bar.done > capture.bars[-1].done:
                show_bar(start, capture, bar)


def _captured(start: Start, record: Record) -> None:
    worker, text = start.worker(record, "capturing", "capture"), record.message
    _sizes(start, record)
    capture = worker.end("capture", start.now, number_in("elapsed(?:=|: )N s", text))
    capture.took = number_in("mem usage=N GB", text)
    capture.free_after = number_in("avail mem=N GB", text)
    start.move("finished a capture", "capturing")


def _initialised(start: Start, record: Record) -> None:
    text, resources = record.message, start.resources
    resources.kv_cache_tokens = whole_number(text, "max_total_num_tokens")
    resources.max_model_length = whole_number(f"{text.rstrip()},", "context_len")
    resources.max_batched_tokens = whole_number(text, "chunked_prefill_size")
    start.engine.max_requests = whole_number(text, "max_running_requests")
    start.is_initialised = True
    resolve_mode(start)
    start.move("the scheduler has warmed up")


def _ready(start: Start, record: Record) -> None:
    start.is_initialised = True
    resolve_mode(start)
    start.move("the server is ready", "ready")


def _node_ready(start: Start, record: Record) -> None:
    if start.headless or not start.has_settings:
        start.headless = True
        _ready(start, record)


def _watchdog(start: Start, record: Record) -> None:
    start.wait("watchdog", number_in("watchdog_timeout=N", record.message))


def _check_failed(start: Start, record: Record) -> None:
    start.fail_health_check(number_in("for last N seconds", record.message))


def _rule(sign: str, action: Action, stages: Stage = Stage.EARLY, **more: Any) -> Rule:
    return Rule(sign, action, "sglang", stages, **more)


_ARGUMENTS = r"server_args=(?:ServerArgs\(|\{'\w)"
_TURNED_OFF = (
    r"[Cc]uda graph (?:and server warmup are|is) disabled|backend without CUDA graph"
    r"|[Dd]isabl(?:e|ing) (?:target )?(?:breakable |prefill |piecewise )+(?:CUDA|cuda) graph"
)
RULES = (
    # The lines of several nodes may be in one file, and only the first node's open a start.
    _rule(
        _ARGUMENTS,
        read_settings,
        Stage.ANY,
        comes_early=True,
        lead=r"(?=.*node_rank(?:=|': )[1-9])",
    ),
    _rule(_ARGUMENTS, read_settings, Stage.ANY, opens=True),
    _rule(
        r"Attention backend not (?:specified|set)",
        read_default_backend,
        Stage.ANY,
        comes_early=True,
        precedes_opening=True,
    ),
    _rule(_TURNED_OFF, read_mode_change, Stage.ANY, comes_early=True, precedes_opening=True),
    _rule(_TURNED_OFF, read_mode_change, lead=".*?"),
    _rule(r"Init (?:torch distributed|parallel) (?:begin|end)", _joins),
    _rule(r"Load weight begin", loads("began to load weights")),
    _rule(r"Load weight end", _loaded),
    _rule(r"Memory pool end", moves("allocated the KV cache")),
    _rule(r"Capture [\w ]{0,30}(?:CUDA|cuda|NPU|npu) graph begin", _captures),
    _rule(r"Capture cuda graph bs", _sizes),
    Rule(r"Capturing (?:batches|num tokens|prefill shape)", _capture_bar, None),
    Rule(r"Compiling num tokens", moves("compiled a size"), None, Stage.START_UP),
    _rule(r"Capture [\w ]{0,30}(?:CUDA|cuda|NPU|npu) graph end", _captured),
    _rule(r"sglang is using nccl==", read_nccl_version),
    _rule(CUSTOM_ALLREDUCE_OFF, read_custom_allreduce_off),
    _rule(r"max_total_num_tokens=", _initialised),
    _rule(r"The server is fired up and ready", _ready),
    _rule(r"Dummy health check server (?:started|scheduled)", _node_ready),
    _rule(r"(?:Decode|Prefill) batch[,. ]", lambda *_: None, Stage.UNKNOWN),
    _rule(
        r"(?:Scheduler|TpModelWorkerClient|okenizerManager|DataParallelController) hit an exception"
        r"|Received sigquit from a child|SIGQUIT received|Initialization failed\. warmup error"
        r"|Subprocess \S+ \(pid=\d+\) crashed|Rank \d+ scheduler is dead"
        r"|Scheduler or DataParallelController \d+ terminated with -?[1-9]"
        r"|atchdog timeout \(self\.watchdog_timeout=[\d.]+(?:\)|, self\.soft=False)",
        fail,
        Stage.ALIVE,
        lead=r"(?:T|Det|W|\w+ w)?",
    ),
    _rule(r"SIGTERM received", lambda start, _: start.terminate(), Stage.ANY),
    _rule(r"Gracefully exiting", stop, Stage.ALIVE),
    _rule(r"kill_process_tree called: parent_pid=\w+, include_parent=True", stop, Stage.ALIVE),
    Rule(
        r"(?:sglang(?: serve)?|launch_server(?:\.py)?): error: ",
        fail,
        None,
        Stage.ANY,
        lead=r"(?:python[\d.]* -m sglang\.)?",
        engine="sglang",
        opens=True,
    ),
    _rule(
        r"atchdog timeout \(self\.watchdog_timeout=[\d.]+, self\.soft=True",
        _watchdog,
        Stage.ALIVE,
        lead=r"(?:W|\w+ w)",
    ),
    _rule(r"Health check failed\. Server", _check_failed, Stage.ALIVE),
)
