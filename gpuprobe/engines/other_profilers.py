"""Hands CUPTI over when a profiler starts in this process, which would otherwise fail or be blind.

Every process that imports torch loads this, so the rest is imported only when it is needed.
"""

from __future__ import annotations

import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def hook_torch(module: ModuleType) -> None:
    # The first call to reach Kineto, which subscribes to CUPTI whatever activities were asked for.
    _step_aside_before(module, "_prepare_profiler", "the torch profiler")


def hook_proton(module: ModuleType) -> None:
    _step_aside_before(module.libproton, "start", "Triton's Proton")


def _step_aside_before(module: ModuleType, name: str, profiler: str) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> Any:
        try:
            from .native import recorder

            if native := recorder():
                native.step_aside(profiler)
        except Exception as error:
            print(f"gpuprobe: cannot step aside for {profiler}: {error!r}", file=sys.stderr)
        return original(*args, **kwargs)

    setattr(module, name, start)
