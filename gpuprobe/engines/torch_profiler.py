"""Hands CUPTI over when the torch profiler starts, which would otherwise record no kernels.

Every process that imports torch loads this, so the rest is imported only when it is needed.
"""

from __future__ import annotations

import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def hook_profiler(module: ModuleType) -> None:
    # The first call to reach Kineto, which subscribes to CUPTI whatever activities were asked for.
    prepare = module._prepare_profiler

    @functools.wraps(prepare)
    def prepare_profiler(*args: Any, **kwargs: Any) -> Any:
        try:
            _step_aside()
        except Exception as error:
            print(f"gpuprobe: cannot step aside for the torch profiler: {error!r}", file=sys.stderr)
        return prepare(*args, **kwargs)

    vars(module)["_prepare_profiler"] = prepare_profiler


def _step_aside() -> None:
    from .native import recorder

    if native := recorder():
        native.step_aside("the torch profiler")
