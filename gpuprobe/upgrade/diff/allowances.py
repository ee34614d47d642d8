"""`--allow`: a fallback that somebody accepts, with where it happens and what it costs."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from gpuprobe.upgrade.diff.noise import Change
from gpuprobe.upgrade.diff.paths import PATHS, Fallback, Path
from gpuprobe.upgrade.diff.sides import Pair
from gpuprobe.upgrade.results.result import KIND_OF_ROW
from gpuprobe.util.errors import GpuprobeError

_ROWS = tuple(dict.fromkeys((*KIND_OF_ROW, "decode", "prefill", "unknown")))


class Allow(NamedTuple):
    row: str  # a workload, or a kind of step
    path: Path

    @classmethod
    def parse(cls, text: str) -> "Allow":
        row, _, given = text.lower().partition("=")
        path = next((path for path in PATHS[:-1] if path == given), None)
        if row not in _ROWS or path is None:
            raise GpuprobeError(
                f"--allow {text}: write ROW=PATH, with ROW one of {', '.join(_ROWS)} and PATH the "
                f"worst path to accept: {', '.join(reversed(PATHS[:-1]))}"
            )
        return cls(row, path)

    def covers(self, pair: Pair) -> bool:
        return self.row in (pair.name, pair.kind)

    def __str__(self) -> str:
        return f"{self.row}={self.path}"


class Allowance(msgspec.Struct):
    allow: str
    scope: Fallback
    step_cost_ns: Change | None  # of a step at the batches in scope
    tpot_cost_ms: Change | None  # over the whole workload


def most_lenient(allows: Sequence[Allow], pair: Pair) -> Allow | None:
    covering = (allow for allow in allows if allow.covers(pair))
    return min(covering, key=lambda allow: PATHS.index(allow.path), default=None)
