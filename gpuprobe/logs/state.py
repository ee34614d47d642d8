"""What a server's log says of its latest start. It is the engine's word, and never proof."""

import msgspec

from gpuprobe.phases import ServerPhase
from gpuprobe.trace import Engine


class Failure(msgspec.Struct):
    message: str  # the line that gives the cause
    phase: ServerPhase  # in which it happened
    # For a failed capture: out_of_memory, unsupported_operation or backend, where the log shows it.
    cause: str | None = None
    rank: int | None = None
    lines: list[str] = []  # around it


class RankLog(msgspec.Struct):
    rank: int
    phase: ServerPhase
    pid: int | None = None
    graphs_captured: int | None = None
    graphs_planned: int | None = None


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
    running_requests: int | None = None
    pids: list[int] = []  # that its lines name, the front end's first
    ranks: list[RankLog] = []
    failure: Failure | None = None
    starts: int = 0
    caveats: list[str] = []
