"""The engines that gpuprobe knows. Where two could fit an input, the first is taken."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from .sglang.traits import Sglang
from .traits import Traits
from .vllm.traits import Vllm

if TYPE_CHECKING:
    from .logs.dialect import Dialect

ENGINES: Mapping[str, Traits] = {traits.name: traits for traits in (Vllm(), Sglang())}
SPAWN_SETTINGS = " and ".join(
    f"for {one.title} {one.spawn_setting}" for one in ENGINES.values() if one.spawn_setting
)
_ANY_OTHER = Traits()
_PROGRAM = r"(?:\S*/)?(?:python[\d.]*(?: -[a-zA-Z]+)*? (?:-m |\S*/)?)?"


def traits_of(name: str | None) -> Traits:
    return ENGINES.get(name or "", _ANY_OTHER)


@cache
def dialects() -> Mapping[str, "Dialect"]:
    return {name: traits.dialect for name, traits in ENGINES.items() if traits.dialect}


def engine_of_labels(names: Collection[str]) -> str | None:
    """By the names in a trace."""
    engines = sorted(ENGINES.values(), key=lambda traits: traits.labels_are_imitated)
    return next((traits.name for traits in engines if any(map(traits.read_label, names))), None)


def front_end_of(command: Sequence[str]) -> str | None:
    """The engine whose server this command starts."""
    words = " ".join(command[:8])
    for name, traits in ENGINES.items():
        if re.match(rf"{_PROGRAM}{traits.front_end}(?: |$)", words):
            return name
    return None


def engine_of_process(title: str, command: Sequence[str]) -> str | None:
    """An engine's other processes name themselves, as in "VLLM::Worker"."""
    prefix, colons, _ = title.lower().partition("::")
    return prefix if colons and prefix in ENGINES else front_end_of(command)
