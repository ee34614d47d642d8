"""The document that `status` and `wait` print. Its fields are the JSON names."""

import msgspec

from gpuprobe.live.recording.snapshot import RankSnapshot
from gpuprobe.model.log_state import Failure
from gpuprobe.model.phases import ServerPhase

EXIT_CODES: dict[ServerPhase, int] = {"failed": 1, "unknown": 3, "stalled": 4}
UNSEEN_STEPS = "unseen-steps"  # the id of a cause


class RankStatus(msgspec.Struct):
    rank: int | None
    phase: ServerPhase
    recorded: RankSnapshot | None
    pid: int | None = None  # as the rank knows it
    process: str | None = None  # running, stopped, zombie or gone
    graphs_captured: int | None = None
    graphs_planned: int | None = None
    last_move: str | None = None
    last_move_seconds: float | None = None  # ago
    comparable: bool = False  # with the others, so that it would be seen to lag


class Usage(msgspec.Struct):
    """Of the server's processes together. Rates are null until they have been seen twice."""

    processes: int
    memory_bytes: int
    compilers: list[str]
    cpu_cores: float | None = None
    read_bytes_per_second: float | None = None
    written_bytes_per_second: float | None = None
    memory_growth_bytes_per_second: float | None = None


class GpuLoad(msgspec.Struct):
    gpu: int  # NVML's index
    utilisation_percent: int | None
    power_share: float | None  # of its limit
    memory_used_bytes: int | None
    spinning: bool  # busy at low power, in all of its latest samples


class Cause(msgspec.Struct):
    id: str  # docs/status.md lists them
    message: str


class Status(msgspec.Struct):
    """What is not known is null."""

    schema: int
    synthetic: bool
    phase: ServerPhase
    ranks: list[RankStatus]
    summary: str = ""
    phase_seconds: float | None = None
    engine: str | None = None
    engine_version: str | None = None
    sources: list[str] = []  # of log, recording, processes, systemd and gpus
    alive: bool | None = None
    takes_requests: bool | None = None  # `wait` passes on true alone
    restart_expected: bool = False  # systemd will start it again
    exit_code: int | None = None
    last_move: str | None = None
    last_move_seconds: float | None = None  # ago
    lagging_ranks: list[int] = []
    causes: list[Cause] = []
    failure: Failure | None = None
    usage: Usage | None = None
    gpus: list[GpuLoad] = []
    caveats: list[str] = []
