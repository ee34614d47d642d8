"""What a server's log says of its latest start. It is the engine's word, and never proof."""

import msgspec

from gpuprobe.engines.logs.start import Resources as Resources
from gpuprobe.engines.logs.start import WaitKind as WaitKind
from gpuprobe.model.engine import Engine, Phase
from gpuprobe.model.phases import ServerPhase


class Failure(msgspec.Struct):
    message: str  # the line that gives the cause
    phase: ServerPhase  # in which it happened
    # Where the log shows it: build or build_killed, or for a failed capture out_of_memory,
    # unsupported_operation or backend.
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


class Wait(msgspec.Struct):
    """Lines of one kind that say that the server waits, with no sign since that it is over."""

    kind: WaitKind
    since: float | None
    last: float | None = None
    count: int = 0
    progress: int = 0  # the server's, at the last of them
    despite_progress: bool = False  # some part of the server went on between them
    path: str | None = None  # of a health check


class Requests(msgspec.Struct):
    """What the statistics and the access lines of a running server say."""

    unfinished: int = 0  # running or queued by the last statistics, and not answered since
    queued: int = 0  # of those
    # Since it was ready: successful requests for the model, of which only vLLM's first is counted,
    # and SGLang's lines of prefills.
    answers: int = 0
    prefills: int = 0
    tokens_time: float | None = None  # of the last line that counted any
    is_still: bool = False  # a later one counted none
    # SGLang's lines of decode batches: those that replayed, and the eager ones by their requests.
    replayed_decodes: int = 0
    eager_decodes: dict[int, int] = {}
    is_still_eager: bool = False


class LogState(msgspec.Struct):
    """Times are seconds on the log's own clock, whose zone and year may not be known."""

    is_server_log: bool = False  # some line was vLLM's or SGLang's
    engine: Engine = msgspec.field(default_factory=Engine)
    phase: ServerPhase = "unknown"  # never `stalled`: a log alone cannot show that
    phase_began: float | None = None
    first_line_time: float | None = None  # if the start's beginning is there
    last_line_time: float | None = None
    ends_unstamped: bool = False  # lines with no time, such as vLLM's access lines, come after that
    ends_in_answer: bool = False
    was_ready: bool = False  # it announced that it takes requests
    address: tuple[str, int] | None = None  # that it says it listens on
    # It rises with each line that shows progress, and not with health checks or "still waiting".
    moves: int = 0
    last_move: str | None = None  # in a few words
    last_move_time: float | None = None
    # SGLang logs nothing when it falls idle, so its count is no sign that work is still open.
    running_requests: int | None = None
    requests: Requests = msgspec.field(default_factory=Requests)
    waits: list[Wait] = []
    # What its last progress began: joining its `peers`, setting up `nccl`, or a JIT build.
    joining: str | None = None
    building: str | None = None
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
