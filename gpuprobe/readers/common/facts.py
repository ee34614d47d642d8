"""What the hooks say of a process, as a sequence of JSON objects. Later values win."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import numpy as np

from gpuprobe.model.engine import Downgrade, Engine, Phase
from gpuprobe.model.trace import Configuration, Group, Pause
from gpuprobe.model.weights import Weights
from gpuprobe.util.columns import UNKNOWN, Ints

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


class CaptureSpan(msgspec.Struct):
    """What the graphs captured in this time were for. A span within another says more."""

    start_ns: int
    duration_ns: int
    tokens: int | None = None
    draft: bool | None = None
    piecewise: bool | None = None
    discarded: bool | None = None


class Facts(msgspec.Struct):
    rank: _Count | None = None
    world_size: _Count | None = None
    group: _Count | None = None
    groups: list[Group] = []
    cupti_version: int | None = None
    synthetic: bool = False
    engine: Engine = msgspec.field(default_factory=Engine)
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    versions: dict[str, str] = {}
    settings: dict[str, Any] = {}
    arguments: dict[str, Any] | None = None
    environment: dict[str, str] | None = None
    kv_capacity_tokens: int | None = None
    weights: Weights | None = None
    pauses_left_out: bool = False
    # Turns of the engine's capture loops for the target model, without trials.
    graphs_planned: _Count | None = None
    graphs_captured: _Count | None = None
    # Each document may add one of these, which are gathered in the lists below and in `engine`.
    phase: Phase | None = None
    pause: Pause | None = None
    capture: CaptureSpan | None = None
    downgrade: Downgrade | None = None
    phases: list[Phase] = []
    pauses: list[Pause] = []
    captures: list[CaptureSpan] = []

    @property
    def configuration(self) -> Configuration:
        return Configuration(*(getattr(self, name) for name in Configuration.__struct_fields__))


def known_context(given: Ints, tokens: Ints) -> Ints:
    """A step with no tokens has no context, whether or not the hooks said so."""
    return np.where(given > 0, given, np.where(tokens == 0, 0, UNKNOWN))


def merge_facts(documents: Iterable[str]) -> tuple[Facts, bool]:
    """Also whether all of them could be read."""
    merged: dict[str, Any] = {}
    engine: dict[str, Any] = {}
    parts: list[Facts] = []
    whole = True
    for document in documents:
        try:
            part = msgspec.json.decode(document, type=Facts)
            given = msgspec.json.decode(document, type=dict[str, Any])
        except msgspec.MsgspecError:
            whole = False
            continue
        engine |= given.get("engine", {})
        merged |= given
        parts.append(part)
    facts = msgspec.convert(merged | {"engine": engine}, Facts)
    # A phase is written when it begins and again when it ends.
    phases = {(part.phase.name, part.phase.start_ns): part.phase for part in parts if part.phase}
    facts.phases = list(phases.values())
    facts.pauses = [part.pause for part in parts if part.pause]
    facts.captures = [part.capture for part in parts if part.capture]
    if downgrades := dict.fromkeys(part.downgrade for part in parts if part.downgrade):
        facts.engine.downgrades = list(downgrades)
    return facts, whole
