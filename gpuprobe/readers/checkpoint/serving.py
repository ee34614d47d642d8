"""How a run held its model: what its settings state, and what has to be assumed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuprobe.engines.sharding import Sharding
from gpuprobe.engines.traits import Traits

_WIDTHS = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2, "bf16": 2}


@dataclass(frozen=True)
class Serving:
    sharding: Sharding = field(default_factory=lambda: Sharding.even(1))
    stages: int = 1
    traits: Traits = field(default_factory=Traits)
    # As in the report's `setup`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def width(self) -> int | None:
        """Of a plain weight, in bytes, if the settings state it."""
        return width_of(self.settings.get("dtype"))

    def layers_of(self, stage: int, layers: int) -> range:
        listed = str(self.environment.get(self.traits.partition_variable or ""))
        sizes = [int(size) for size in re.findall(r"\d{1,6}", listed)]
        if len(sizes) != self.stages or sum(sizes) != layers:
            each, rest = divmod(layers, self.stages)
            end = self.stages - self.traits.spares_last_stage
            sizes = [each + (end - rest <= own < end) for own in range(self.stages)]
        return range(sum(sizes[:stage]), sum(sizes[: stage + 1]))


def width_of(dtype: object) -> int | None:
    """None for `auto`, and for the types that pack values with their scales."""
    name = str(dtype).removeprefix("torch.")
    return 1 if re.match(r"fp8|float8|int8", name) else _WIDTHS.get(name)
