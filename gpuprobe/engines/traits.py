"""All that gpuprobe knows of an engine, apart from its hooks. These defaults are for any other."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from .advice import Advice
from .labels import DraftRange, StepLabel
from .sharding import Sharding

if TYPE_CHECKING:
    from .logs.dialect import Dialect


class Traits:
    name = ""  # as in JSON, and as the hooks give it
    title = "The engine"
    advice: type[Advice] = Advice

    # Its command line.
    launchers: tuple[str, ...] = ()  # the words of a command that starts a server
    front_end = ""  # a pattern of such a command, after its program's folder or `python -m`
    # Each setting, under our name, and its flags. A flag that has our name needs no row.
    flags: ClassVar[Mapping[str, str]] = {}
    consequences: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # settings that move with a flag
    eager_flag_stops_compiling = False  # and overrules the graph mode
    eager_flag_warning: str | None = None  # for a comparison in which only one side is eager
    mixed_steps_flag: str | None = None  # if it mixes prefill with decode only when asked to
    spawn_setting: str | None = None  # keeps it from forking workers, which nsys can miss
    key_variable: str | None = None  # from which it takes its API key

    # A running server.
    default_port: int | None = None
    other_ports: tuple[int, ...] = ()  # that its front end holds, and takes no requests on
    listens_only_when_ready = False  # or it listens first, and then warms itself up
    every_rank_logs = False  # or many lines come from one rank, and others' silence means nothing
    captures_before_compiling_ends = False  # on trial, to measure memory
    ends_requests_with_an_empty_step = False
    scheduler_title: str | None = None  # how the name of such a process begins
    replicas_count_alone = False  # each replica of a dense model takes itself for the only one
    catch_all_reason: str | None = None  # the hooks' reason where no rule explains an eager step

    labels_are_imitated = False  # patches for profiling make other engines write them too

    # How it holds a model.
    partition_variable: str | None = None  # lists the layers of each pipeline stage
    spares_last_stage = True  # when the layers do not divide evenly
    vocabulary_multiple = 1  # to which it pads the embedding and lm_head
    state_dtype: str | None = None  # of linear attention, if not the model's

    def sharding(
        self, tensor_parallel: int, data_parallel: int, groups: int, arguments: Mapping[str, Any]
    ) -> Sharding:
        """`groups` are those of data-parallel attention."""
        return Sharding.even(tensor_parallel)

    # Its own allreduce.
    pcie_allreduce_variable: str | None = None

    def custom_allreduce(
        self, gpus: int, by_links: bool | None, pair_lacks_p2p: bool, uses_uuids: bool
    ) -> tuple[bool | None, str] | None:
        """Whether it is on and why, where that is not simply what the links allow."""
        return None

    def nccl_variables(
        self, given: Mapping[str, str], arguments: Mapping[str, Any]
    ) -> dict[str, str]:
        """Those that it sets for its workers when started with `given`, where no hook saw them."""
        return {}

    @property
    def dialect(self) -> "Dialect | None":
        """Imported when asked for, since most traces have no log."""
        return None

    def read_label(self, name: str) -> StepLabel | None:
        return None

    def read_draft_range(self, name: str) -> DraftRange | None:
        return None

    def label_caveat(self, name: str) -> str | None:
        return None
