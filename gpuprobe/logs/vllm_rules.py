"""What vLLM's messages mean, from its first engine (V0) on."""

import re
from typing import Any

from gpuprobe.logs import vllm_settings
from gpuprobe.logs.records import Record
from gpuprobe.logs.rules import (
    Action,
    Rule,
    bar_in,
    fail,
    listens,
    moves,
    number_in,
    read_address,
    show_bar,
    stop,
)
from gpuprobe.logs.start import Stage, Start
from gpuprobe.logs.workers import Span

_BACKEND = re.compile(
    r"Using (?:AttentionBackendEnum\.)?"
    r"(\w+|Flash Attention|[\w ]+ MLA|Triton Attention) (?:attention )?backend"
    r"(?: out of| on V1| \(selected via --attention|\.\s*$)"
)
_CHOOSES_ATTENTION = re.compile(r"(?:cuda|rocm|xpu|tpu|cpu|selector)\.py$|json")


def _version(start: Start, record: Record) -> None:
    if found := re.search(r"(?:version |\(v)(\d[\w.+!-]*|dev)", record.message):
        start.engine.version = start.engine.version or found[1]
    start.move("the server is starting")


def _headless(start: Start, record: Record) -> None:
    # The lines of several nodes may be in one file.
    if not start.has_opening:
        start.headless, start.has_engine_core = True, "multiproc" not in record.message
        _version(start, record)


def _api_servers(start: Start, record: Record) -> None:
    start.api_servers = int(number_in("Started N ", record.message) or 1)
    start.move("started its API servers")


def _rank(start: Start, record: Record) -> None:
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
        _compiles(start, record)
    else:
        start.move("a worker joined its group")


def _loads(start: Start, record: Record) -> None:
    worker = start.workers.of(record, start.engine)
    worker.reach("loading")
    if not worker.open_span("load_model"):
        worker.begin("load_model", start.now)
    start.move("began to load the model", "loading")


def _loaded(start: Start, record: Record) -> None:
    worker, resources = start.workers.of(record, start.engine), start.resources
    worker.reach("loading")
    seconds = number_in("and N seconds", record.message)
    worker.end("load_model", start.now, seconds)
    if size := number_in("took N Gi?B", record.message):
        resources.weights_gib = max(size, resources.weights_gib or 0)
    start.move("loaded the model", "loading")
    start.backdate("loading", seconds or 0)


def _backend(start: Start, record: Record) -> None:
    found = _BACKEND.match(record.message)
    if found and _CHOOSES_ATTENTION.search(record.source or ""):
        _add_backend(start, found[1])


def _backend_in_table(start: Start, record: Record) -> None:
    if found := re.match(r" +attention +\| +\d+ \| (\w+)[^|]*\|", record.message):
        _add_backend(start, found[1])


def _add_backend(start: Start, name: str) -> None:
    known = filter(None, (start.engine.attention_backend or "").split(", "))
    start.engine.attention_backend = ", ".join(sorted({*known, name})[:8])


def _compiles(start: Start, record: Record) -> None:
    worker = start.workers.of(record, start.engine)
    worker.reach("compiling")
    if "in total" in record.message:
        seconds = number_in(r"(?:takes|took) N s", record.message)
        worker.end("compile", start.now, seconds)
    else:
        seconds = number_in("transform time: N s", record.message)
        if not worker.open_span("compile") and "Initial profiling" not in record.message:
            worker.begin("compile", start.now)
    start.move("compiled" if "in total" in record.message else "a step of compilation", "compiling")
    start.backdate("compiling", seconds or 0)


def _trial(start: Start, record: Record) -> None:
    counts = re.findall(r"(?:PIECEWISE|FULL)=(\d{1,9}) ", record.message)
    start.workers.of(record, start.engine).planned = sum(map(int, counts)) or None
    vllm_settings.resolve_mode(start)
    start.move("measured the memory that graphs take")


def _kv_memory(start: Start, record: Record) -> None:
    known = (start.resources.kv_cache_gib, number_in("memory: N GiB", record.message))
    start.resources.kv_cache_gib = min((size for size in known if size is not None), default=None)
    start.move("measured the free memory")


def _kv_size(start: Start, record: Record) -> None:
    if found := re.search(r"size: (\d[\d,]{0,15}) tokens", record.message):
        start.resources.kv_cache_tokens = int(found[1].replace(",", ""))
    start.settled.add("kv cache")
    start.move("sized the KV cache")


def _capture_of(start: Start, record: Record) -> Span:
    worker = start.workers.of(record, start.engine)
    worker.reach("capturing")
    vllm_settings.resolve_mode(start)
    if capture := worker.open_span("capture"):
        return capture
    for earlier in worker.captures:
        earlier.is_trial = True
    capture = worker.begin("capture", start.now)
    # From 0.33 there is a whole capture before the KV cache is sized, to measure its memory.
    capture.is_trial = start.has_settings and "kv cache" not in start.settled
    return capture


def _captures(start: Start, record: Record) -> None:
    _capture_of(start, record)
    start.move("began to capture graphs", "capturing")


def _capture_bar(start: Start, record: Record) -> None:
    if not (start.engine.name == "vllm" and (bar := bar_in(record))):
        return
    # stderr, which has the bars, may reach the file after stdout.
    done = start.workers.of(record, start.engine).captures
    is_late = done and not done[-1].is_open and not done[-1].is_trial
    show_bar(start, done[-1] if is_late else _capture_of(start, record), bar)


def _captured(start: Start, record: Record) -> None:
    worker = start.workers.of(record, start.engine)
    if record.is_rejoined and worker.captures:
        worker.captures[-1].is_open = True
    capture, seconds = _capture_of(start, record), number_in("in N secs", record.message)
    worker.end("capture", start.now, seconds)
    capture.took = number_in("took N GiB", record.message)
    start.move("finished capturing graphs", "capturing")
    start.backdate("capturing", seconds or 0)
    if not capture.is_trial:
        _warmed_up(start, record)


def _no_capture(start: Start, record: Record) -> None:
    # It is skipped only in this mode, whatever the settings were before.
    start.mode = "NONE"
    vllm_settings.resolve_mode(start)
    _warmed_up(start, record)


def _warmed_up(start: Start, record: Record) -> None:
    """A node that has only workers logs nothing later."""
    if start.headless and not start.has_engine_core:
        start.move("its workers have warmed up", "ready")


def _initialised(start: Start, record: Record) -> None:
    start.is_initialised = True
    vllm_settings.resolve_mode(start)
    start.move("the engine has warmed up", "ready" if start.headless else "starting")


def _limits(start: Start, record: Record) -> None:
    if tokens := number_in(r"max_num_batched_tokens=N\.\s*$", record.message):
        start.resources.max_batched_tokens = start.resources.max_batched_tokens or int(tokens)


def _runner(start: Start, record: Record) -> None:
    start.engine.model_runner = "V2"


def _scheduling(start: Start, record: Record) -> None:
    start.engine.overlap_scheduling = "enabled" in record.message


def _announces(start: Start, record: Record) -> None:
    read_address(start, record)
    start.move("is starting its HTTP server")


def _fails(start: Start, record: Record) -> None:
    # Any line of an error that quotes a client has a header too, but of another source file.
    if re.search(r"core|executor|async_llm|engine|launcher|utils|client|json", record.source or ""):
        start.fail(record)


def _signalled(start: Start, record: Record) -> None:
    start.stop(is_certain=start.headless)


def _rule(sign: str, action: Action, stages: Stage = Stage.EARLY, **more: Any) -> Rule:
    return Rule(sign, action, "vllm", stages, **more)


RULES = (
    _rule(r"vLLM (?:API )?server version ", _version, Stage.ANY, opens=True),
    # The logo, whose blocks a console may have turned into anything.
    _rule(r"  version \S*(?:\d|dev)", _version, Stage.ANY, opens=True, lead=r"[^a-z]{10,120}"),
    _rule(r"Launching .{1,50}headless", _headless, Stage.ANY, comes_early=True),
    _rule(r"non-default args: |args: Namespace\(", vllm_settings.read_arguments),
    _rule(
        r"Initializing an? (?:V\d )?LLM engine",
        vllm_settings.read_settings,
        Stage.ANY,
        comes_early=True,
    ),
    _rule(
        r"CUDAGraphMode\.\w+ is not|cudagraph_mode(?:=| to | will)|Overriding |Disabling CUDA G",
        vllm_settings.read_mode_change,
        lead=r".*?",
    ),
    _rule(r"Started \d+ API server processes", _api_servers),
    _rule(r"Resolved architecture", moves("read the model's configuration")),
    _rule(r"Chunked prefill is enabled", _limits),
    _rule(r"Asynchronous scheduling is (?:en|dis)abled", _scheduling),
    _rule(r"Using V2 Model Runner", _runner),
    _rule(r"world_size=\d+ rank=|rank \d+ in world size|Using cache directory", _rank),
    _rule(r"Starting to load model|Loading model from scratch", _loads),
    _rule(r"Loading weights took|Time spent downloading", moves("read the weights", "loading")),
    _rule(r"Model loading took|Loading model weights took", _loaded),
    _rule(r"Using [\w. ]{1,50} backend", _backend),
    _rule(r"  attention +\| ", _backend_in_table),
    _rule(
        r"Starting torch\.compile|Dynamo bytecode transform|Compiling a graph for|Cache the graph of"
        r"|Directly load |torch\.compile (?:takes|took)|Initial profiling/warmup run",
        _compiles,
    ),
    _rule(r"Profiling CUDA graph memory", _trial),
    _rule(r"Available KV cache memory", _kv_memory),
    _rule(r"KV cache size: |# (?:GPU|cuda) blocks", _kv_size, lead=r"(?:[\w+ ]+ )?"),
    _rule(r"Capturing (?:cudagraphs for|the model for CUDA)", _captures),
    Rule(r"Capturing [\w -]{0,30}CUDA graph", _capture_bar, None),
    _rule(r"Graph capturing finished", _captured, Stage.ALIVE),  # Ray may pass it on late.
    _rule(r"Skipping (?:encoder and decoder )?CUDA graph capture", _no_capture),
    _rule(r"Kernel JIT monitor activated", _warmed_up),
    _rule(r"init engine \(profile", _initialised),
    _rule(r"Starting vLLM (?:API )?server", _announces),
    _rule(r"API server: HTTP server started|vLLM gRPC server started", listens),
    _rule(r"Avg prompt throughput", lambda *_: None, Stage.UNKNOWN, lead=r"[\w :]*"),
    # Once the server runs, this is also how a worker refuses a call, such as to load an adapter.
    _rule(r"WorkerProc hit an exception", _fails),
    _rule(
        r"EngineCore (?:failed to start|encountered a fatal|hit an exception)|WorkerProc failed"
        r"|(?:Worker|Engine core) proc \S+ died|MPClient: engine core exited unexpectedly"
        r"|AsyncLLM output_handler failed|Engine background task failed|LLMEngine is already dead"
        r"|MQLLMEngine is already dead|AsyncLLMEngine (?:is already dead|has failed)"
        r"|Worker \S+ pid \d+ died|Exception occurred while running API servers",
        _fails,
        Stage.ALIVE,
    ),
    _rule(
        r"API server: shutdown triggered|Shutting down (?:FastAPI|vLLM gRPC)"
        r"|Waiting up to \d+ seconds for processes to exit|Received KeyboardInterrupt, shutting",
        stop,
        Stage.ALIVE,
    ),
    _rule(r"EngineCore: trigger received signal", _signalled, Stage.ALIVE),
    Rule(
        r"(?:vllm(?: serve)?|api_server\.py): error: ",
        fail,
        None,
        Stage.ANY,
        engine="vllm",
        opens=True,
    ),
)
