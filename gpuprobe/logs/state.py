"""What a server's log says of its latest start. It is the engine's word, and never proof."""

import msgspec

from gpuprobe.phases import ServerPhase
from gpuprobe.trace import Engine, Phase


class Failure(msgspec.Struct):
    message: str  # the line that gives the cause
    phase: ServerPhase  # in which it happened
    # For a failed capture: out_of_memory, unsupported_operation or backend, where the log shows it.
    cause: str | None = None
    rank: int | None = None
    lines: list[str] = []  # around it


class Capture(msgspec.Struct):
    """Times count from the start's first line. Memory is in GiB, which SGLang prints as GB."""

    name: str | None = None  # SGLang's, such as "target prefill"
    start_ns: int | None = None
    end_ns: int | None = None
    finished: bool = False
    trial: bool = False  # made to measure memory, and thrown away
    free_before_gib: float | None = None
    free_after_gib: float | None = None
    took_gib: float | None = None


class RankLog(msgspec.Struct):
    rank: int
    phase: ServerPhase  # `unknown` where the engine logs a stage only on other ranks
    pid: int | None = None
    graphs_captured: int | None = None
    graphs_planned: int | None = None  # it rises as further progress bars begin
    captures: list[Capture] = []
    phases: list[Phase] = []  # counted from the start's first line


class Resources(msgspec.Struct):
    max_model_length: int | None = None
    max_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    # On the rank that has least, and on the one that has most.
    kv_cache_gib: float | None = None
    weights_gib: float | None = None


class LogState(msgspec.Struct):
    """Times are seconds on the log's own clock, whose zone and year may not be known."""

    is_server_log: bool = False  # some line was vLLM's or SGLang's
    engine: Engine = msgspec.field(default_factory=Engine)
    phase: ServerPhase = "unknown"  # never `stalled`: a log alone cannot show that
    phase_began: float | None = None
    last_line_time: float | None = None
    was_ready: bool = False  # it announced that it takes requests
    address: tuple[str, int] | None = None  # that it says it listens on
    # It rises with each line that shows progress, and not with health checks or "still waiting".
    moves: int = 0
    last_move: str | None = None  # in a few words
    last_move_time: float | None = None
    # SGLang logs nothing when it falls idle, so its count is no sign that work is still open.
    running_requests: int | None = None
    pids: list[int] = []  # that its lines name, the front end's first
    ranks: list[RankLog] = []
    failure: Failure | None = None
    starts: int = 0
    caveats: list[str] = []
    headless: bool = False  # a further node of a server: when ready, it takes no requests itself
    resources: Resources = msgspec.field(default_factory=Resources)
    # The start-up phases that the server went through, counted from the start's first line.
    timeline: list[Phase] = []
    ready_after_ns: int | None = None
    # The lines that print its arguments, as they are: logs/configuration.py reads and masks them.
    setting_lines: list[str] = []
    nccl_version: str | None = None
    # The fields of `engine` that a trace took from it, though it may be another run's.
    doubtful_facts: list[str] = []
