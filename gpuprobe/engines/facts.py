"""model.engine's types, as advice and log rules see them. Each field is explained there."""

from collections.abc import Sequence
from typing import Protocol


class DowngradeFacts(Protocol):
    @property
    def cause(self) -> str: ...

    @property
    def mode(self) -> str | None: ...


class EngineFacts(Protocol):
    name: str | None
    version: str | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    data_parallel: int | None
    enforce_eager: bool | None
    requested_mode: str | None
    effective_mode: str | None
    attention_backend: str | None
    model_runner: str | None
    speculative_method: str | None
    capture_sizes: list[int] | None
    captured_sizes: list[int] | None
    capture_finished: bool | None
    max_requests: int | None
    tokens_per_request: int | None
    full_graph_sizes: list[int] | None
    custom_allreduce: bool | None
    custom_allreduce_off_because: str | None
    capture_option: str | None
    eager_flag: str | None
    piecewise_possible: bool | None
    attention_groups: int | None
    overlap_scheduling: bool | None
    overlap_disabled_by_flag: bool | None

    @property
    def downgrades(self) -> Sequence[DowngradeFacts] | None: ...
