"""What an engine says of itself, whether to the hooks or in its log.

Through this module, the analysis and the renderers also reach what is known of each engine.
"""

from enum import IntEnum

import msgspec

from gpuprobe.engines.advice import Advice
from gpuprobe.engines.known import ENGINES as ENGINES
from gpuprobe.engines.known import engine_of_labels as engine_of_labels
from gpuprobe.engines.known import engine_of_process as engine_of_process
from gpuprobe.engines.known import traits_of
from gpuprobe.engines.labels import DraftRange as DraftRange
from gpuprobe.engines.sharding import Sharding as Sharding
from gpuprobe.engines.traits import Traits as Traits


class Phase(msgspec.Struct):
    name: str
    start_ns: int
    duration_ns: int | None = None


class Downgrade(msgspec.Struct, frozen=True):
    """Why an engine changed its graph mode. engines/downgrades.py reads one from a log line."""

    cause: str
    subject: str | None = None  # the backend, connector or platform
    mode: str | None = None  # that it led to: "PIECEWISE", or by phase "decode=disabled"
    message: str | None = None  # in the engine's words


class Engine(msgspec.Struct):
    """What the engine says of itself. None of it is proof."""

    name: str | None = None
    version: str | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    data_parallel: int | None = None
    enforce_eager: bool | None = None
    requested_mode: str | None = None
    effective_mode: str | None = None
    attention_backend: str | None = None
    model_runner: str | None = None
    speculative_method: str | None = None
    capture_sizes: list[int] | None = None
    captured_sizes: list[int] | None = None
    capture_finished: bool | None = None
    max_requests: int | None = None  # that the scheduler admits to one step
    tokens_per_request: int | None = None  # in a decode step: one, and its draft tokens
    full_graph_sizes: list[int] | None = None  # those of `captured_sizes` that hold a whole pass
    downgrades: list[Downgrade] | None = None
    custom_allreduce: bool | None = None  # whether its own allreduce is enabled on the TP group
    custom_allreduce_max_bytes: int | None = None  # above which that hands a message to NCCL
    # "flag", "topology", "p2p", "world-size" or "nodes"
    custom_allreduce_off_because: str | None = None
    # These decide how advice is spelled.
    capture_option: str | None = None  # the setting that governs the sizes of decode graphs
    eager_flag: str | None = None  # the one that was given, where there are several
    piecewise_possible: bool | None = None
    attention_groups: int | None = None  # into which data-parallel attention divides a TP group
    overlap_scheduling: bool | None = None
    overlap_disabled_by_flag: bool | None = None
    ready_ns: int | None = None  # when its own warm-up request had been answered

    @property
    def traits(self) -> Traits:
        return traits_of(self.name)

    @property
    def advice(self) -> Advice:
        return self.traits.advice(self)

    @property
    def has_several_groups(self) -> bool:
        return max(self.pipeline_parallel or 1, self.data_parallel or 1) > 1

    @property
    def has_draft_model(self) -> bool:
        return not (self.speculative_method or "ngram").startswith(("ngram", "suffix"))

    @property
    def request(self) -> str | None:
        """The flag that turns graphs off may overrule the mode, which is then only a default."""
        is_overruled = self.enforce_eager and self.traits.eager_flag_stops_compiling
        return (self.advice.eager_flag() or "").strip("`") if is_overruled else self.requested_mode

    def fill_from(self, other: "Engine") -> None:
        for name in self.__struct_fields__:
            if getattr(self, name) is None:
                setattr(self, name, getattr(other, name))
        # The replicas of a dense model may each take themselves for the only one.
        self.data_parallel = max(self.data_parallel or 0, other.data_parallel or 0) or None
        # The front end and the workers each see some of them.
        if self.downgrades and other.downgrades:
            self.downgrades = list(dict.fromkeys(self.downgrades + other.downgrades))
        # Capture has finished only when it has on every rank.
        if other.capture_finished is False:
            self.capture_finished = False


class Graphs(IntEnum):
    """What a graph mode gives a kind of step. More is better."""

    OFF = 0
    PIECEWISE = 1
    FULL = 2


def decode_graphs(mode: str) -> Graphs:
    """A mode is one word, as "FULL_AND_PIECEWISE", or by phase, as "decode=full,prefill=…"."""
    return _graphs_by_phase(mode)[0]


def has_no_graphs(mode: str | None) -> bool:
    """False where the mode is not known."""
    return mode is not None and max(_graphs_by_phase(mode)) == Graphs.OFF


def _graphs_by_phase(mode: str) -> list[Graphs]:
    def graphs(word: str) -> Graphs:
        if word in ("none", "disabled"):
            return Graphs.OFF
        return Graphs.FULL if word.startswith("full") else Graphs.PIECEWISE

    return [graphs(part.rpartition("=")[2].lower()) for part in mode.split(",")]
