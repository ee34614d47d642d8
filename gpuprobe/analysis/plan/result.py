"""The fields are the JSON names. All but the present step are estimates."""

import msgspec


class PlannedChange(msgspec.Struct):
    id: str
    change: str  # an imperative sentence
    saves_ns: float  # once all those above it are made
    step_ns: float  # after it and all those above it
    tokens_per_second: float  # likewise, for each request
    assumes: str  # whole sentences


class Plan(msgspec.Struct):
    target: float
    step_ns: float | None
    tokens_per_second: float | None
    changes: list[PlannedChange]
    reachable_tokens_per_second: float | None
    reaches_target: bool | None
    message: str
