"""How a server was set up: enough to roll back to it, and to say what differs from another."""

from typing import Any

import msgspec

from gpuprobe.analysis.steps import Analysis
from gpuprobe.trace import Engine


class Setup(msgspec.Struct, kw_only=True):
    """A null section, or a name left out of one, is not known. A null value means unset."""

    engine: Engine = msgspec.field(default_factory=Engine)
    command: list[str] | None = None
    versions: dict[str, str] | None = None  # vllm or sglang, torch, nccl, cuda, driver
    # Under names of our own, with defaults resolved: model, revision, dtype, max_model_len...
    settings: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # the workers' final ones, flat, in the engine's names
    kv_capacity_tokens: int | None = None
    gpus: list[str] | None = None  # the name of each one in use
    environment: dict[str, str] | None = None  # whole: a name left out was not set


def describe_setup(analysis: Analysis) -> Setup:
    return Setup(engine=analysis.trace.engine)
