"""The fields are the JSON names. All but the present step are estimates."""

import msgspec


class PlannedChange(msgspec.Struct):
    id: str
    change: str  # an imperative sentence
    saves_ns: float  # once all those above it are made
    step_ns: float  # after it and all those above it; with speculation, for each accepted token
    tokens_per_second: float  # likewise, for each request
    assumes: str  # whole sentences
    advice: str | None = None  # how to make it, in whole sentences
    operators: list[str] = []  # whose time it changes
    floor_ns: float | None = None  # after it, as `step_ns` is
    weight_bits: int | None = None
    tensor_parallel: int | None = None
    accepted_tokens: float | None = None  # that speculation would need in each step


class LeftOut(msgspec.Struct):
    """A change that could not be weighed, or that is ruled out."""

    id: str
    why: str  # whole sentences, with what would bring it in


class Plan(msgspec.Struct):
    target: float
    step_ns: float | None
    tokens_per_second: float | None
    changes: list[PlannedChange]
    reachable_tokens_per_second: float | None  # with no draft token accepted
    reaches_target: bool | None  # null too if it depends on accepted drafts
    message: str
    beyond_floor: str | None = None  # sentences on where the time above the floor goes
    notes: list[str] = []
    left_out: list[LeftOut] = []
