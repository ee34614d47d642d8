"""What every reader produces. Times are integer nanoseconds, and rows are in any order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import msgspec

from gpuprobe.model.command_digest import Command
from gpuprobe.model.engine import Engine, Phase, engine_of_labels
from gpuprobe.model.gpu_readings import GpuReadings
from gpuprobe.model.log_state import LogState
from gpuprobe.model.manifest import Manifest
from gpuprobe.model.weights import Peak, Weights
from gpuprobe.util.columns import Bools, Columns, Ints


class CallKind(IntEnum):
    """These numbers are part of the recording format."""

    KERNEL = 0
    GRAPH = 1
    MEMORY = 2
    CAPTURED = 3  # A launch during stream capture, which runs nothing.


class OperationKind(IntEnum):
    KERNEL = 0
    MEMORY = 1
    OPAQUE_GRAPH = 2  # A whole replay, whose kernels the source hides.


@dataclass(frozen=True)
class Calls(Columns):
    """Successful calls that put work on the GPU. One row may stand for `count` of them."""

    start: Ints
    end: Ints
    kind: Ints
    correlation: Ints
    count: Ints
    # What the row's launches hold, where that is known without GPU records.
    kernels: Ints
    largest_launch: Ints  # in kernels
    collectives: Ints
    allreduces: Ints
    allreduce_bytes: Ints
    draft: Ints  # 1 if made for a draft model
    communicator: Ints  # of a collective; the same on all of its ranks

    @property
    def is_launch(self) -> Bools:
        return self.kind <= CallKind.GRAPH


@dataclass(frozen=True)
class Operations(Columns):
    """Work that ran on the GPU."""

    start: Ints
    end: Ints
    kind: Ints
    stream: Ints
    correlation: Ints
    name: Ints  # index into Process.names
    message_bytes: Ints  # of a collective
    # Where the source tells without a name: the engine's call that launched it, or its arguments.
    collective: Ints  # a Collective; of a copy too, if it passes data to another rank
    collective_call: Ints  # a number that neighbouring operations of one such call share
    group: Ints  # index into Process.groups
    # Only where the hooks' marks or the trace's own module ranges tell.
    layer: Ints  # its number in the whole model
    operator: Ints
    output_width: Ints  # of a matrix product, where the trace has its operator's shapes


@dataclass(frozen=True)
class Ranges(Columns):
    """Named host ranges, any of which may turn out to mark steps."""

    start: Ints
    end: Ints
    closed: Ints  # 0 if the source ended first; `end` then means nothing
    name: Ints
    # As for Markers.
    drafted: Ints
    traced: Ints
    traced_for: Ints
    index: Ints
    period: Ints
    follows_on: Ints


@dataclass(frozen=True)
class Markers(Columns):
    """Steps on the host. Each owns the calls that begin from `start` until before `end`."""

    start: Ints
    end: Ints
    closed: Ints
    kind: Ints
    number: Ints  # the same on all ranks of a group
    requests: Ints
    tokens: Ints
    padded_tokens: Ints
    context_tokens: Ints  # over all its requests, with the step's own tokens
    declared_path: Ints
    reason: Ints  # index into Process.names
    request_waiting: Ints  # 1 if one waited ever since the previous step
    drafted: Ints  # 1 if a draft model's part of it was marked
    traced: Ints  # 1 inside one of the recorder's timing windows, 0 outside
    traced_for: Ints
    # Known where the source may be read in part, so that neighbouring rows cannot tell.
    index: Ints
    period: Ints
    follows_on: Ints  # 1 if a request waited all through its period


class Group(msgspec.Struct, frozen=True):
    """Ranks that meet at a collective."""

    name: str | None  # "tp", "ep", "attention_tp", "dp" or "pp", or else the engine's own word
    ranks: tuple[int, ...]  # as Process.rank numbers them
    # NCCL's id, where the source has that and no ranks. Its members are the processes that name it.
    communicator: int | None = None


class Graph(msgspec.Struct):
    id: int
    nodes: int | None
    kernels: int | None
    collectives: int | None
    allreduces: int | None
    allreduce_bytes: int | None
    capture_ns: int | None
    replays: int
    # What the engine captured it for, where the hooks saw that.
    tokens: int | None = None
    draft: bool | None = None
    piecewise: bool | None = None  # it is one piece of a forward pass
    instantiated_ns: int | None = None
    discarded: bool = False  # a trial to measure memory, or destroyed before the last step began


class Pause(msgspec.Struct):
    """Something other than serving that held the process up, at start-up or later."""

    kind: Literal["capture", "torch-compile", "triton-compile", "garbage-collection"]
    start_ns: int
    duration_ns: int
    name: str | None = None  # of what was compiled


class Configuration(msgspec.Struct):
    """What one process or file says of the setup. analysis/setup.py joins them."""

    rank: int | None = None
    versions: dict[str, str] = {}
    settings: dict[str, Any] = {}
    arguments: dict[str, Any] | None = None
    environment: dict[str, str] | None = None
    kv_capacity_tokens: int | None = None


class Recording(msgspec.Struct):
    """What only gpuprobe's own recorder knows of a process."""

    timing: str
    cupti_version: int | None
    captures: int | None
    failed_captures: int | None
    nccl_allreduce_calls: int | None  # null if no range of NCCL's arrived
    nccl_allreduce_bytes: int | None
    discarded: dict[str, int]
    graphs: list[Graph]
    # That no graph's `replays` holds. Steps are stored at once, and those counts every 2 s.
    unattributed_replays: int | None = None
    steps: int = 0  # that it has finished
    # Earlier steps are counted, and only a few of them are kept. Null while none has been dropped.
    single_steps_from_index: int | None = None
    single_steps_from: str | None = None


class Counts(msgspec.Struct):
    """All that a source without usable times knows. They span its processes and GPUs."""

    graph_launches: int | None = None
    kernel_launches: int | None = None
    captured_launches: int | None = None
    kernels: int | None = None
    collectives: int | None = None


class Histogram(NamedTuple):
    values: Ints  # ascending
    counts: Ints


@dataclass
class Folded:
    """The chosen steps of a recording that were not read singly."""

    steps: list[range]  # the indexes of each slice of time
    histograms: dict[tuple[int, str], Histogram]  # of all their steps, by kind and field
    is_sample: bool  # more could have been read
    widened_to: tuple[int, int] | None  # in Unix time, if they reach beyond the choice
    unchosen_steps: int  # at most so many of them
    may_lack_slowest: bool
    # A row for each set of like steps in a slice, without those that were read singly.
    columns: dict[str, Ints] = field(default_factory=dict)


@dataclass
class Process:
    """One process on one GPU: a rank, if it did any work."""

    pid: int | None
    host: str | None = None
    device: int | None = None
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    peak: Peak | None = None
    weights: Weights | None = None
    rank: int | None = None
    group: int | None = (
        None  # its tensor-parallel group, for collectives with no group of their own
    )
    groups: list[Group] = field(default_factory=list)
    # From this time on its time line, add this to get Unix time. They ascend, and the first also
    # holds for all earlier times. None if the source has no wall clock.
    wall_clock: list[tuple[int, int]] | None = None
    watched: bool = True  # whether launches were being watched
    watched_until: int | None = None
    # When a later capture of the same process began. Nothing was watched just before then.
    resumed_at: list[int] = field(default_factory=list)
    ends_early: bool = False  # the process went on, and its later steps were lost
    alive_at: int | None = None  # its last sign of life, which an idle one gives twice a second
    exited: bool = False  # by itself, as against being killed or still running
    run_has_ended: bool = False  # so its file was read no earlier than its peers' last steps
    was_restarted_at: int | None = None  # when it took a dead rank's place among living peers
    names: list[str] = field(default_factory=list)
    calls: Calls = field(default_factory=Calls.of)
    operations: Operations = field(default_factory=Operations.of)
    ranges: Ranges = field(default_factory=Ranges.of)
    ranges_are_steps: bool = False  # they were chosen when recording
    hook_steps: Markers = field(default_factory=Markers.of)
    phases: list[Phase] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    pauses_left_out: bool = False  # there were so many that shorter ones were no longer recorded
    recording: Recording | None = None
    may_hide_graphs: bool = False  # whole replays may have left neither a call nor a GPU record
    counts: Counts | None = None  # in place of calls and operations
    steps_are_unnumbered: bool = False  # their numbers do not pair them with other ranks'
    # For a recording that is read in part.
    source: object = None  # from which the rest can be read
    end_ns: int | None = None  # of its last step or launch
    folded: Folded | None = None
    all_launches: Counts | None = None
    lost_steps: int = 0  # of those that were chosen; nothing is known of them

    @property
    def used_gpu(self) -> bool:
        return bool(len(self.calls) or len(self.operations) or self.counts)

    @property
    def was_recorded(self) -> bool:
        """Whether gpuprobe was inside it, even if nsys saw its launches."""
        return self.recording is not None or len(self.hook_steps) > 0


@dataclass(frozen=True)
class LogInput:
    name: str  # of its file
    state: LogState
    is_alone: bool  # there is no trace beside it
    has_doubtful_draft: bool = False  # it alone tells of a draft model, and may be another run's


@dataclass(frozen=True)
class PastStart:
    """An earlier start in a run folder. It is read only for a verdict, or if a time chooses it."""

    number: int | None  # if `record` counted it
    began_ns: int
    read: "Callable[[], Trace]"
    # Its own, and that of the start that is reported. None if not known.
    command: Command | None = None
    reported_command: Command | None = None

    @property
    def has_another_command(self) -> bool:
        own, reported = self.command, self.reported_command
        return bool(own and reported and own.differs_from(reported))


@dataclass
class Trace:
    processes: list[Process] = field(default_factory=list)
    world_size: int | None = None
    engine: Engine = field(default_factory=Engine)
    synthetic: bool = False
    # Signs of the world size, or 0: by the command that nsys started, and by NCCL's ranges.
    ranks_started: int = 0
    largest_communicator: int = 0
    lacks_processes: bool = False  # some were started, and nothing of them can be read
    caveats: list[str] = field(default_factory=list)
    # Likely reasons why the source saw no CUDA activity, if it saw none.
    silence: list[str] = field(default_factory=list)
    start_up: str | None = None  # how far it has come, if it is alive and has finished no step
    manifests: list[Manifest] = field(default_factory=list)
    gpus: list[GpuReadings] = field(default_factory=list)
    configurations: list[Configuration] = field(default_factory=list)
    log: LogInput | None = None  # It is added once the traces have been merged.
    # In Unix time: by a run folder's own log the model has run since then; its last step with work.
    worked_after: float | None = None
    last_step_time: float | None = None
    past_starts: list[PastStart] = field(default_factory=list)

    def labelled_engine(self) -> str | None:
        """The engine whose step labels it has."""
        return engine_of_labels({name for process in self.processes for name in process.names})

    @property
    def has_draft_model(self) -> bool:
        return self.engine.has_draft_model and not (self.log and self.log.has_doubtful_draft)

    def absorb(self, other: "Trace") -> None:
        self.processes += other.processes
        self.manifests += other.manifests
        self.gpus += other.gpus
        self.past_starts += other.past_starts
        self.configurations += other.configurations
        self.world_size = max(self.world_size or 0, other.world_size or 0) or None
        self.ranks_started = max(self.ranks_started, other.ranks_started)
        self.largest_communicator = max(self.largest_communicator, other.largest_communicator)
        self.engine.fill_from(other.engine)
        self.synthetic |= other.synthetic
        self.lacks_processes |= other.lacks_processes
        self.start_up = self.start_up or other.start_up
        if other.worked_after is not None:
            self.worked_after = max(self.worked_after or 0, other.worked_after)
        self.last_step_time = max(self.last_step_time or 0, other.last_step_time or 0) or None
        self.caveats = list(dict.fromkeys(self.caveats + other.caveats))
        self.silence = list(dict.fromkeys(self.silence + other.silence))
