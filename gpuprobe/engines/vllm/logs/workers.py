"""What vLLM's workers log as they load, compile and capture."""

import re

from ...logs.record import Record
from ...logs.rules import bar_in, number_in, show_bar
from ...logs.start import Start
from ...logs.workers import Span
from . import settings

_BACKEND = re.compile(
    r"Using (?:AttentionBackendEnum\.)?"
    r"(\w+|Flash Attention|[\w ]+ MLA|Triton Attention) (?:attention )?backend"
    r"(?: out of| on V1| \(selected via --attention|\.\s*$)"
)
_CHOOSES_ATTENTION = re.compile(r"(?:cuda|rocm|xpu|tpu|cpu|selector)\.py$|json")


def names_rank(start: Start, record: Record) -> None:
    engine, text = start.engine, record.message
    found = re.search(r"world_size=(\d+) rank=(\d{1,6}) |/rank_(\d{1,6})_(\d{1,6})/", text)
    in_replica = (engine.tensor_parallel or 1) * (engine.pipeline_parallel or 1)
    rank = None
    if assigned := re.search(r"DP rank (\d{1,6}), PP rank (\d{1,6}),.* TP rank (\d{1,6})\b", text):
        replica, stage, within = map(int, assigned.groups())
        rank = replica * in_replica + stage * (engine.tensor_parallel or 1) + within
    elif found and found[3]:
        rank = int(found[4]) * in_replica + int(found[3])
    elif found:
        rank = int(found[2])
    # Replicas may each count from 0, and are told apart by their processes' names.
    if rank is not None and record.pid and (engine.data_parallel or 1) == 1:
        start.workers.name(record, rank)
    if found and found[3]:
        compiles(start, record)
    elif found and int(found[1]) > 1:
        start.join("a worker is joining its group", "peers")
    else:
        start.move("a worker joined its group")


def loaded(start: Start, record: Record) -> None:
    worker, resources = start.worker(record, "loading", "load_model"), start.resources
    seconds = number_in("and N seconds", record.message)
    worker.end("load_model", start.now, seconds)
    if size := number_in("took N Gi?B", record.message):
        resources.weights_gib = max(size, resources.weights_gib or 0)
    start.move("loaded the model", "loading")
    start.backdate("loading", seconds or 0)


def chooses_backend(start: Start, record: Record) -> None:
    found = _BACKEND.match(record.message)
    if found and _CHOOSES_ATTENTION.search(record.source or ""):
        _add_backend(start, found[1])


def lists_backend(start: Start, record: Record) -> None:
    if found := re.match(r" +attention +\| +\d+ \| (\w+)[^|]*\|", record.message):
        _add_backend(start, found[1])


def _add_backend(start: Start, name: str) -> None:
    known = filter(None, (start.engine.attention_backend or "").split(", "))
    start.engine.attention_backend = ", ".join(sorted({*known, name})[:8])


def compiles(start: Start, record: Record) -> None:
    worker = start.worker(record, "compiling", "compile")
    if "in total" in record.message:
        seconds = number_in(r"(?:takes|took) N s", record.message)
        worker.end("compile", start.now, seconds)
    else:
        seconds = number_in("transform time: N s", record.message)
        if not worker.open_span("compile") and "Initial profiling" not in record.message:
            worker.begin("compile", start.now)
    start.move("compiled" if "in total" in record.message else "a step of compilation", "compiling")
    start.backdate("compiling", seconds or 0)


def measures_graphs(start: Start, record: Record) -> None:
    counts = re.findall(r"(?:PIECEWISE|FULL)=(\d{1,9}) ", record.message)
    start.workers.of(record, start.engine).planned = sum(map(int, counts)) or None
    settings.resolve_mode(start)
    start.move("measured the memory that graphs take")


def measures_memory(start: Start, record: Record) -> None:
    known = (start.resources.kv_cache_gib, number_in("memory: N GiB", record.message))
    start.resources.kv_cache_gib = min((size for size in known if size is not None), default=None)
    start.move("measured the free memory")


def sizes_cache(start: Start, record: Record) -> None:
    if found := re.search(r"size: (\d[\d,]{0,15}) tokens", record.message):
        start.resources.kv_cache_tokens = int(found[1].replace(",", ""))
    start.settled.add("kv cache")
    start.move("sized the KV cache")


def _capture_of(start: Start, record: Record) -> Span:
    worker = start.worker(record, "capturing", "capture")
    settings.resolve_mode(start)
    if capture := worker.open_span("capture"):
        return capture
    for earlier in worker.captures:
        earlier.is_trial = True
    capture = worker.begin("capture", start.now)
    # From 0.33 there is a whole capture before the KV cache is sized, to measure its memory.
    capture.is_trial = start.has_settings and "kv cache" not in start.settled
    return capture


def captures(start: Start, record: Record) -> None:
    _capture_of(start, record)
    start.move("began to capture graphs", "capturing")


def shows_capture(start: Start, record: Record) -> None:
    if not (start.engine.name == "vllm" and (bar := bar_in(record))):
        return
    # stderr, which has the bars, may reach the file after stdout.
    done = start.workers.of(record, start.engine).captures
    is_late = done and not done[-1].is_open and not done[-1].is_trial
    show_bar(start, done[-1] if is_late else _capture_of(start, record), bar)


def captured(start: Start, record: Record) -> None:
    worker = start.worker(record, "capturing", "capture")
    capture, seconds = _capture_of(start, record), number_in("in N secs", record.message)
    worker.end("capture", start.now, seconds)
    capture.took = number_in("took N GiB", record.message)
    start.move("finished capturing graphs", "capturing")
    start.backdate("capturing", seconds or 0)
    if not capture.is_trial:
        warmed_up(start, record)


def skips_capture(start: Start, record: Record) -> None:
    # It is skipped only in this mode, whatever the settings were before.
    start.mode = "NONE"
    settings.resolve_mode(start)
    warmed_up(start, record)


def warmed_up(start: Start, record: Record) -> None:
    """A node that has only workers logs nothing later."""
    if start.headless and not start.has_engine_core:
        start.move("its workers have warmed up", "ready")
