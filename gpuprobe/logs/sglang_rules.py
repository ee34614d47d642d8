"""What SGLang's messages mean."""

import re
from typing import Any

from gpuprobe.logs.records import Record
from gpuprobe.logs.rules import (
    Action,
    Rule,
    bar_in,
    downgrade_in,
    fail,
    moves,
    number_in,
    setting,
    show_bar,
    sizes,
    stop,
    switch,
    whole_number,
)
from gpuprobe.logs.start import Stage, Start

_DISABLED = "disabled"
_CAPTURE = r"Capture (?P<title>[\w ]*?) ?(?i:cuda) graph "
# SIGTERM to a whole process group may reach a child first.
_SAME_SIGNAL_SECONDS = 2


def _backends(text: str) -> dict[str, str]:
    found = re.findall(
        r"\b(decode|prefill)(?:=PhaseConfig\(backend=|': \{'backend': )'(\w+)'", text
    )
    if found or (is_off := switch(text, "disable_cuda_graph")) is None:
        return dict(found)
    has_pieces = switch(text, "enable_piecewise_cuda_graph") or (
        switch(text, "disable_piecewise_cuda_graph") is False
    )
    return {
        "decode": _DISABLED if is_off else "full",
        "prefill": "piecewise" if has_pieces else _DISABLED,
    }


def _mode(backends: dict[str, str]) -> str | None:
    is_known = {"decode", "prefill"} <= set(backends)
    return "decode={decode},prefill={prefill}".format(**backends) if is_known else None


def _settings(start: Start, record: Record) -> None:
    text, engine = record.message, start.engine
    start.move("read its arguments")
    is_headless = bool(whole_number(text, "node_rank"))
    if start.has_settings and is_headless and not record.is_rejoined:
        return
    start.has_settings, start.headless = True, is_headless
    engine.tensor_parallel = whole_number(text, "tp_size")
    engine.pipeline_parallel = whole_number(text, "pp_size")
    replicas, groups = whole_number(text, "dp_size"), whole_number(text, "attn_dp_size") or 1
    if switch(text, "enable_dp_attention") and groups == 1:
        replicas, groups = 1, replicas or 1
    engine.data_parallel = replicas and replicas * groups
    engine.attention_groups = groups if replicas else None
    general = setting(text, "attention_backend")
    names = {
        setting(text, f"{part}_attention_backend") or general for part in ("decode", "prefill")
    }
    engine.attention_backend = ", ".join(sorted(filter(None, names))) or engine.attention_backend
    engine.speculative_method = (setting(text, "speculative_algorithm") or "").lower() or None
    if engine.speculative_method:
        engine.tokens_per_request = whole_number(text, "speculative_num_draft_tokens")
    elif re.search(r"speculative_algorithm(?:=|': )None", text):
        engine.tokens_per_request = 1
    if (is_off := switch(text, "disable_overlap_schedule")) is not None:
        engine.overlap_scheduling = not is_off
    host, port = setting(text, "host"), whole_number(text, "port")
    start.address = (host, port) if host and port and not is_headless else None
    _read_modes(start, text)


def _read_modes(start: Start, text: str) -> None:
    """The printed settings are what the front end made of those that were given."""
    engine, start.backends = start.engine, _backends(text)
    defaults = {"decode": "full", "prefill": "breakable" if "graph_config" in text else "piecewise"}
    requested = dict(start.backends)
    changed = {(downgrade.mode or "").partition("=")[0] for downgrade in engine.downgrades or ()}
    if "decode" in changed and "graph_config" in text:  # That turns both off.
        changed.add("prefill")
    for part in changed & set(requested):
        if not switch(text, f"disable_{part}_cuda_graph"):
            requested[part] = setting(text, f"cuda_graph_backend_{part}") or defaults[part]
    engine.requested_mode = _mode(requested)
    engine.enforce_eager = requested["decode"] == _DISABLED if "decode" in requested else None
    start.settled |= {part for part, backend in start.backends.items() if backend == _DISABLED}
    _resolve(start)


def _resolve(start: Start) -> None:
    if "decode" in start.settled and ("prefill" in start.settled or start.is_initialised):
        start.engine.effective_mode = _mode(start.backends)


def _mode_change(start: Start, record: Record) -> None:
    downgrade = downgrade_in(record)
    if downgrade is None or re.search(r"because --\S+ is (?:not )?set", record.message):
        return
    part = (downgrade.mode or "").partition("=")[0]
    if part in ("decode", "prefill") and start.backends.get(part) != _DISABLED:
        start.add_downgrade(downgrade)
        start.move(f"turned {part} graphs off")
        if start.has_settings:
            start.backends[part] = _DISABLED
            start.settled.add(part)
            _resolve(start)


def _default_backend(start: Start, record: Record) -> None:
    if found := re.search(r"Use (\w+) backend", record.message):
        start.engine.attention_backend = start.engine.attention_backend or found[1]
    start.move("chose an attention backend")


def _joins(start: Start, record: Record) -> None:
    worker = start.workers.of(record, start.engine)
    if "begin" in record.message:
        worker.begin("init_device", start.now)
    else:
        worker.end("init_device", start.now, None)
    start.move("a worker is joining its group")


def _loads(start: Start, record: Record) -> None:
    worker = start.workers.of(record, start.engine)
    worker.reach("loading")
    if not worker.open_span("load_model"):
        worker.begin("load_model", start.now)
    start.move("began to load weights", "loading")


def _loaded(start: Start, record: Record) -> None:
    worker, resources = start.workers.of(record, start.engine), start.resources
    worker.reach("loading")
    span = worker.end("load_model", start.now, number_in("elapsed=N s", record.message))
    span.took = number_in("mem usage=N GB", record.message)
    # A draft model is loaded after the target.
    if size := sum(span.took or 0 for span in worker.spans if span.name == "load_model"):
        resources.weights_gib = max(round(size, 2), resources.weights_gib or 0)
    start.move("loaded weights", "loading")


def _captures(start: Start, record: Record) -> None:
    worker, text = start.workers.of(record, start.engine), record.message
    worker.reach("capturing")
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
        _resolve(start)
        _sizes(start, record)
    start.move(f"began to capture {capture.title} graphs", "capturing")


def _sizes(start: Start, record: Record) -> None:
    capture = start.workers.of(record, start.engine).open_span("capture")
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
    worker, text = start.workers.of(record, start.engine), record.message
    worker.reach("capturing")
    if record.is_rejoined and worker.captures:
        worker.captures[-1].is_open = True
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
    _resolve(start)
    start.move("the scheduler has warmed up")


def _ready(start: Start, record: Record) -> None:
    start.is_initialised = True
    _resolve(start)
    start.move("the server is ready", "ready")


def _node_ready(start: Start, record: Record) -> None:
    if start.headless or not start.has_settings:
        start.headless = True
        _ready(start, record)


def _terminated(start: Start, record: Record) -> None:
    fatal, failed = start.fatal, start.entered.get("failed")
    is_at_once = start.now and failed and start.now - failed <= _SAME_SIGNAL_SECONDS
    if fatal and "exit code -15" in fatal.message and is_at_once:
        start.fatal = None
        del start.entered["failed"]
    if not start.fatal:
        start.stop()


def _rule(sign: str, action: Action, stages: Stage = Stage.EARLY, **more: Any) -> Rule:
    return Rule(sign, action, "sglang", stages, **more)


_ARGUMENTS = r"server_args=(?:ServerArgs\(|\{'\w)"
RULES = (
    # The lines of several nodes may be in one file, and only the first node's open a start.
    _rule(
        _ARGUMENTS, _settings, Stage.ANY, comes_early=True, lead=r"(?=.*node_rank(?:=|': )[1-9])"
    ),
    _rule(_ARGUMENTS, _settings, Stage.ANY, opens=True),
    _rule(
        r"Attention backend not (?:specified|set)", _default_backend, Stage.ANY, comes_early=True
    ),
    _rule(
        r"[Cc]uda graph (?:and server warmup are|is) disabled|backend without CUDA graph"
        r"|[Dd]isabl(?:e|ing) (?:target )?(?:breakable |prefill |piecewise )+(?:CUDA|cuda) graph",
        _mode_change,
        Stage.ANY,
        lead=".*?",
        comes_early=True,
    ),
    _rule(r"Init torch distributed (?:begin|end)", _joins),
    _rule(r"Load weight begin", _loads),
    _rule(r"Load weight end", _loaded),
    _rule(r"Memory pool end", moves("allocated the KV cache")),
    _rule(r"Capture [\w ]{0,30}(?:CUDA|cuda) graph begin", _captures),
    _rule(r"Capture cuda graph bs", _sizes),
    Rule(r"Capturing (?:batches|num tokens|prefill shape)", _capture_bar, None),
    Rule(r"Compiling num tokens", moves("compiled a size"), None, Stage.START_UP),
    _rule(r"Capture [\w ]{0,30}(?:CUDA|cuda) graph end", _captured),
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
    _rule(r"SIGTERM received", _terminated, Stage.ANY),
    _rule(r"Gracefully exiting", stop, Stage.ALIVE),
    Rule(
        r"(?:sglang(?: serve)?|launch_server(?:\.py)?): error: ",
        fail,
        None,
        Stage.ANY,
        lead=r"(?:python[\d.]* -m sglang\.)?",
        engine="sglang",
        opens=True,
    ),
)
