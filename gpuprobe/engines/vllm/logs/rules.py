"""What vLLM's messages mean, from its first engine (V0) on."""

import re
from typing import Any

from ...logs.record import Record
from ...logs.rules import (
    Action,
    Rule,
    fail,
    listens,
    loads,
    moves,
    number_in,
    read_address,
    read_custom_allreduce_off,
    read_nccl_version,
    stop,
)
from ...logs.start import Stage, Start
from ...own_allreduce import CUSTOM_ALLREDUCE_OFF
from . import settings, workers


def _version(start: Start, record: Record) -> None:
    if found := re.search(r"(?:version |\(v)(\d+\.\d+\.\w[\w.+!-]*|dev)", record.message):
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


def _initialised(start: Start, record: Record) -> None:
    start.is_initialised = True
    settings.resolve_mode(start)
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


def _broadcast(start: Start, record: Record) -> None:
    # Before 0.11, workers that were merely idle said so too.
    is_old = re.match(r"0\.(?:[2-9]|10)\.\d+(?:\.post\d)?$", start.engine.version or "")
    if record.level != "DEBUG" and not (is_old and start.is_idle and record.pid):
        seconds = number_in("found in N second", record.message)
        start.wait("broadcast", seconds, repeats_every=seconds)


def _rule(sign: str, action: Action, stages: Stage = Stage.EARLY, **more: Any) -> Rule:
    return Rule(sign, action, "vllm", stages, **more)


RULES = (
    _rule(r"vLLM (?:API )?server version ", _version, Stage.ANY, opens=True),
    # The logo, whose blocks a console may have turned into anything.
    _rule(r"  version \S*(?:\d|dev)", _version, Stage.ANY, opens=True, lead=r"[^a-z]{10,120}"),
    _rule(r"Launching .{1,50}headless", _headless, Stage.ANY, comes_early=True),
    _rule(r"non-default args: |args: Namespace\(", settings.read_arguments),
    _rule(
        r"Initializing an? (?:V\d )?LLM engine",
        settings.read_settings,
        Stage.ANY,
        comes_early=True,
    ),
    _rule(
        r"CUDAGraphMode\.\w+ is not|cudagraph_mode(?:=| to | will)|Overriding |Disabling CUDA G",
        settings.read_mode_change,
        lead=r".*?",
    ),
    _rule(r"Started \d+ API server processes", _api_servers),
    _rule(r"Resolved architecture", moves("read the model's configuration")),
    _rule(r"Chunked prefill is enabled", _limits),
    _rule(r"Asynchronous scheduling is (?:en|dis)abled", _scheduling),
    _rule(r"vLLM is using nccl==", read_nccl_version),
    _rule(CUSTOM_ALLREDUCE_OFF, read_custom_allreduce_off),
    _rule(r"Using V2 Model Runner", _runner),
    _rule(
        r"world_size=\d+ rank=|rank \d+ in world size|Using cache directory",
        workers.names_rank,
    ),
    _rule(r"Starting to load model|Loading model from scratch", loads("began to load the model")),
    _rule(r"Loading weights took|Time spent downloading", moves("read the weights", "loading")),
    _rule(r"Model loading took|Loading model weights took", workers.loaded),
    _rule(r"Using [\w. ]{1,50} backend", workers.chooses_backend),
    _rule(r"  attention +\| ", workers.lists_backend),
    _rule(
        r"Starting torch\.compile|Dynamo bytecode transform|Compiling a graph for"
        r"|Cache the graph of|Directly load |torch\.compile (?:takes|took)|Initial profiling",
        workers.compiles,
    ),
    _rule(r"Profiling CUDA graph memory", workers.measures_graphs),
    _rule(r"Available KV cache memory", workers.measures_memory),
    _rule(r"KV cache size: |# (?:GPU|cuda) blocks", workers.sizes_cache, lead=r"(?:[\w+ ]+ )?"),
    _rule(r"Capturing (?:cudagraphs for|the model for CUDA)", workers.captures),
    Rule(r"Capturing [\w -]{0,30}CUDA graph", workers.shows_capture, None),
    _rule(r"Graph capturing finished", workers.captured, Stage.ALIVE),  # Ray may pass it on late.
    _rule(r"Skipping (?:encoder and decoder )?CUDA graph capture", workers.skips_capture),
    _rule(r"Kernel JIT monitor activated", workers.warmed_up),
    _rule(r"init engine \(profile", _initialised),
    _rule(r"Starting vLLM (?:API )?server", _announces),
    _rule(r"API server: HTTP server started|vLLM gRPC server started", listens),
    _rule(r"Avg prompt throughput", lambda *_: None, Stage.UNKNOWN, lead=r"[\w :]*"),
    # Once the server runs, this is also how a worker refuses a call, such as to load an adapter.
    _rule(r"WorkerProc hit an exception", _fails, is_error=True),
    _rule(
        r"EngineCore (?:failed to start|encountered a fatal|hit an exception)|WorkerProc failed"
        r"|(?:Worker|Engine core) proc \S+ died|MPClient: engine core exited unexpectedly"
        r"|AsyncLLM output_handler failed|Engine background task failed|LLMEngine is already dead"
        r"|MQLLMEngine is already dead|AsyncLLMEngine (?:is already dead|has failed)"
        r"|Worker \S+ pid \d+ died|Exception occurred while running API servers",
        _fails,
        Stage.ALIVE,
        is_error=True,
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
    _rule(r"No available shared memory broadcast block", _broadcast, Stage.ALIVE),
    _rule(
        r"Waiting for (?:\d+ local, \d+ remote core engine proc\(s\) to connect"
        r"|READY message from DP|init message from front)",
        lambda start, _: start.wait("engines"),
    ),
)
