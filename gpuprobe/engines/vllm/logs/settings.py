"""vLLM's settings and graph mode, from the lines that print them."""

import re

from ...downgrades import read_downgrade
from ...logs.record import Record
from ...logs.rules import read_custom_allreduce_flag, setting, sizes, switch, whole_number
from ...logs.start import Start
from ...logs.workers import Bar

# By their values, which is how releases before 0.11.1 print them.
_MODES = {
    "0": "NONE",
    "1": "PIECEWISE",
    "2": "FULL",
    "[2,0]": "FULL_DECODE_ONLY",
    "[2,1]": "FULL_AND_PIECEWISE",
}
_MODE = re.compile(
    r"""cudagraph_mode(?:=|['"]: ?)(?:<CUDAGraphMode\.(\w+):|['"](\w+)['"]|(\d\b|\[\d,\d\]))"""
)
_CHANGED_FROM = re.compile(r"(?:CUDAGraphMode\.|Cudagraph mode |from |cudagraph_mode )([A-Z_]+) ")
_DEFAULT_OF_LEVEL = {"0": "NONE", "1": "PIECEWISE"}
_DECIDED_BY_WORKERS = ("speculation-with-backend", "attention-backend")
_SIZES = ("tensor_parallel", "pipeline_parallel", "data_parallel")
# From 0.35, decode and prefill have sizes of their own. These exclude the older settings.
_DECODE_SIZES = "decode_cudagraph_capture_request_sizes"
_PREFILL_SIZES = "prefill_cudagraph_capture_token_sizes"
_SIZED_BY_PHASE = (_DECODE_SIZES, "max_decode_cudagraph_capture_requests")


def _mode_in(text: str) -> str | None:
    found = _MODE.search(text)
    mode = found and _MODES.get(found[3], (found[1] or found[2] or "").upper())
    return mode if mode in _MODES.values() else None


def read_arguments(start: Start, record: Record) -> None:
    text, engine = record.message, start.engine
    start.arguments = start.arguments or text
    for name in _SIZES:
        setattr(engine, name, getattr(engine, name) or whole_number(text, f"{name}_size"))
    engine.requested_mode = engine.requested_mode or _mode_in(text)
    engine.enforce_eager = engine.enforce_eager or switch(text, "enforce_eager")
    engine.max_requests = whole_number(text, "max_num_seqs")
    start.resources.max_batched_tokens = whole_number(text, "max_num_batched_tokens")
    by_phase = (name for name in _SIZED_BY_PHASE if re.search(rf"{name}['\"]: ?[\[\d]", text))
    engine.capture_option = next(by_phase, None)
    read_custom_allreduce_flag(start, text)
    start.move("read its arguments")


def read_settings(start: Start, record: Record) -> None:
    text, engine = record.message, start.engine
    start.move("the engine is starting")
    if start.has_settings and not record.is_rejoined:
        return
    start.has_settings, start.settings = True, text
    if version := re.search(r"engine \(v([^\s)]+)\)", text):
        engine.version = version[1]
    for name in _SIZES:
        # Each replica of a dense model takes itself for the only one.
        known = (getattr(engine, name), whole_number(text, f"{name}_size"))
        setattr(engine, name, max(filter(None, known), default=None))
    if (is_eager := switch(text, "enforce_eager")) is not None:
        engine.enforce_eager = is_eager
    start.resources.max_model_length = whole_number(text, "max_seq_len")
    if speculation := re.search(r"speculative_config=(?:None|SpeculativeConfig(\(.*?\)))", text):
        drafted = whole_number(speculation[1], "num_spec_tokens") if speculation[1] else 0
        engine.speculative_method = setting(speculation[1] or "", "method")
        engine.tokens_per_request = None if drafted is None else drafted + 1
    engine.capture_sizes = sizes(text, "cudagraph_capture_sizes")
    start.mode = _mode_in(text) or ("NONE" if engine.enforce_eager else None)
    if engine.enforce_eager or not engine.downgrades:
        engine.requested_mode = engine.requested_mode or start.mode
    elif (start.arguments or "").rstrip().endswith("}"):
        # The settings hold what the front end made of the default, and not the default.
        level = re.search(r"optimization_level': \D*(\d)", start.arguments or "")
        default = _DEFAULT_OF_LEVEL.get(level[1] if level else "", "FULL_AND_PIECEWISE")
        engine.requested_mode = engine.requested_mode or default
    if start.mode == "NONE":
        resolve_mode(start)


def resolve_mode(start: Start) -> None:
    """Until the workers have asked the attention backends, the mode may still change."""
    start.engine.effective_mode = start.mode


def read_mode_change(start: Start, record: Record) -> None:
    downgrade, engine = read_downgrade(record.message.rstrip()), start.engine
    before = _CHANGED_FROM.search(record.message)
    by_workers = (
        record.message.startswith("CUDAGraphMode.") or "requires piecewise" in record.message
    )
    if downgrade is None or downgrade["mode"] not in _MODES.values():
        if by_workers and record.level == "WARNING":  # It was cut short before the new mode.
            start.mode = engine.effective_mode = None
        return
    by_workers |= downgrade["cause"] in _DECIDED_BY_WORKERS
    # A draft model's settings go through the front end's checks again.
    if start.has_settings and not by_workers:
        return
    if before and before[1] in _MODES.values() and not engine.enforce_eager:
        engine.requested_mode = engine.requested_mode or before[1]
    start.add_downgrade(downgrade)
    start.move(f"changed the graph mode to {downgrade['mode']}")
    if by_workers:
        start.mode = downgrade["mode"]
        resolve_mode(start)


def describe_graphs(start: Start, bars: list[Bar]) -> str | None:
    """The bars of a finished capture show the kinds of graph, and how many. Gives any caveat."""
    engine = start.engine
    totals: dict[str, int] = {}
    for bar in bars:
        if kind := re.fullmatch(r"Capturing CUDA graphs \((?:(.*), )?(\w+)\)", bar.title):
            totals.setdefault(kind[2], bar.total)
    mode, planned = engine.effective_mode, engine.capture_sizes
    if len(totals) > 1:
        shown = {"FULL_AND_PIECEWISE"}
    else:
        shown = {"FULL", "FULL_DECODE_ONLY"} if "FULL" in totals else set(totals)
    if mode is None and len(shown) == 1:
        mode = next(iter(shown))
    if shown and mode and mode not in shown:
        engine.effective_mode = None
        return (
            f"The log's settings give the mode {mode}, and its progress bars show only "
            f"{' and '.join(totals)} graphs, so the effective mode is not known."
        )
    engine.effective_mode = mode
    if not planned:
        return None
    if (requests := sizes(start.settings or "", _DECODE_SIZES)) is not None:
        _describe_by_phase(start, requests, totals)
        return None
    # Speculation and LoRA change the sizes, and the log does not say to what.
    is_plain = engine.tokens_per_request == 1 and "'enable_lora': True" not in (
        start.arguments or ""
    )
    if is_plain and totals.get("FULL", len(planned) + 1) <= len(planned):
        engine.full_graph_sizes = planned[: totals["FULL"]]
    elif mode == "PIECEWISE":
        engine.full_graph_sizes = []
    if mode == "FULL_DECODE_ONLY":
        engine.captured_sizes = engine.full_graph_sizes
    elif max(totals.values(), default=len(planned) if is_plain else 0) == len(planned):
        engine.captured_sizes = planned
    return None


def _describe_by_phase(start: Start, requests: list[int], totals: dict[str, int]) -> None:
    """The shared list is then the union of both, and says nothing of either."""
    engine = start.engine
    text, mode, width = start.settings or "", engine.effective_mode, engine.tokens_per_request
    prefill = sizes(text, _PREFILL_SIZES)
    if not (width and mode and prefill is not None and engine.capture_sizes):
        return
    most_tokens = engine.capture_sizes[-1]
    budget = whole_number(text, "max_decode_cudagraph_capture_tokens") or most_tokens
    limit = min(most_tokens, budget) // width
    decode = sorted({min(size, limit) * width for size in requests if limit})
    full = prefill if mode == "FULL" else decode if mode.startswith("FULL") else []
    pieces = prefill if mode.endswith("PIECEWISE") else []
    # Adapters multiply the graphs. Any other count comes of sizes that the log does not give.
    has_adapters = "'enable_lora': True" in (start.arguments or "")

    def agrees(kind: str, listed: list[int]) -> bool:
        total = totals.get(kind, len(listed) if width == 1 or not listed else -1)
        return total == len(listed) or bool(has_adapters and listed and total % len(listed) == 0)

    if agrees("FULL", full):
        engine.full_graph_sizes = full
        if agrees("PIECEWISE", pieces):
            engine.captured_sizes = sorted({*full, *pieces})
