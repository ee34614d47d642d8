"""What the hooks say of a process, as a sequence of JSON objects. Later values win."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from gpuprobe.trace import Engine, Phase

_Rank = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


class Facts(msgspec.Struct):
    rank: _Rank | None = None
    world_size: _Rank | None = None
    group: _Rank | None = None
    cupti_version: int | None = None
    synthetic: bool = False
    engine: Engine = msgspec.field(default_factory=Engine)
    phase: Phase | None = None
    phases: list[Phase] = []


def merge_facts(documents: Iterable[str]) -> tuple[Facts, bool]:
    """Also whether all of them could be read."""
    merged: dict[str, Any] = {}
    engine: dict[str, Any] = {}
    phases: dict[tuple[str, int], Phase] = {}
    whole = True
    for document in documents:
        try:
            phase = msgspec.json.decode(document, type=Facts).phase
            given = msgspec.json.decode(document, type=dict[str, Any])
        except msgspec.MsgspecError:
            whole = False
            continue
        engine |= given.get("engine", {})
        merged |= given
        # A phase is written when it begins and again when it ends.
        if phase:
            phases[phase.name, phase.start_ns] = phase
    facts = msgspec.convert(merged | {"engine": engine}, Facts)
    facts.phases = list(phases.values())
    return facts, whole
