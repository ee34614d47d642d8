"""What a run folder's recordings show of each rank at this moment."""

import msgspec

from gpuprobe.analysis.summary.headlines import Headline
from gpuprobe.model.engine import Engine, Phase

# In seconds. A quantile may be off by the width of its bucket, which is at most 25% up to 1 s.
_IN_A_DECADE = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7.5, 8.5)
STEP_TIME_BOUNDS = (
    *(f"{decade * factor:g}" for decade in (0.001, 0.01, 0.1) for factor in _IN_A_DECADE),
    *("1.0", "1.5", "2.5", "5.0", "10.0", "30.0"),
)


class StepTimes(msgspec.Struct):
    """How long the steps of one kind have taken, since the process began."""

    steps: int
    total_ns: int
    at_most: dict[str, int]  # steps, by each of STEP_TIME_BOUNDS


class RecentDecode(msgspec.Struct):
    """The decode steps of the last ten seconds, and at least the latest hundred."""

    steps: int
    requests: float | None  # the median
    p50_ns: float
    p99_ns: float | None


class Breakdown(msgspec.Struct):
    """Medians over the decode steps of the last timing window."""

    timed_ns: int  # when the last of them ended
    steps: int
    requests: float | None
    wall_ns: float
    headlines: dict[str, Headline]


class RankSnapshot(msgspec.Struct):
    """One rank of the latest start. What is not known is null.

    Times are on the wall clock as it is set at this poll.
    """

    rank: int | None
    pid: int
    host: str | None
    group: int | None  # ranks that share collectives
    created_ns: int
    phases: list[Phase]  # of start-up; one that is open has no duration
    graphs_captured: int | None  # in the unit of `graphs_planned`
    graphs_planned: int | None
    # It rises with each step, launch, capture or phase. Two polls with one value saw nothing move.
    moves: int
    last_move: str | None  # in a few words
    last_move_ns: int | None
    steps_begun: int  # empty ones too; the ranks of a group count alike
    step_open_since_ns: int | None
    last_step_ns: int | None  # when the last step that had work ended
    last_step_requests: int | None  # 0 if the last step was empty or a dummy
    # Finished steps, by kind and then by path. `declared_steps` is the engine's word for them.
    steps: dict[str, dict[str, int]]
    declared_steps: dict[str, dict[str, int]]
    # In those steps. Null too while nothing shows that the program marks steps.
    graph_launches: int | None
    kernel_launches: int | None
    # Of the ten seconds before this poll, and of the latest decode steps.
    steps_per_second: float | None
    replayed_share: float | None
    allreduce_ns_per_step: float | None  # in the decode steps of the last timing window
    ends_early: bool  # its file is damaged or cannot be written, so its silence means nothing
    rank_is_given: bool = True  # by the engine or the program; else it is by host and pid
    watched: bool = False  # launches are being counted
    # Since the process began, in steps or not.
    all_graph_launches: int | None = None
    all_kernel_launches: int | None = None
    allreduce_timed_ns: int | None = None  # when the last of those timed steps ended
    polled_ns: int = 0
    recent_decode: RecentDecode | None = None
    breakdown: Breakdown | None = None
    step_times: dict[str, StepTimes] = {}  # by kind


class RunSnapshot(msgspec.Struct):
    engine: Engine
    world_size: int | None
    synthetic: bool
    pids: list[int]  # of all of the latest start's recorded processes, its front end included
    ranks: list[RankSnapshot]
    caveats: list[str]
    clock_settings: list[tuple[float, float]] = []  # that its ranks have known, for Stamps
