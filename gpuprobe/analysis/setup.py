"""How a server was set up: enough to roll back to it, and to say what differs from another."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from gpuprobe.analysis.steps import Analysis
from gpuprobe.model.engine import Engine
from gpuprobe.model.trace import Process, Trace
from gpuprobe.util.masking import find_secrets, mask_command, mask_settings

_Value = TypeVar("_Value")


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

    def masked(self) -> "Setup":
        """An older release stored more than is known to be harmless."""
        secrets = find_secrets(self.command or (), self.environment or {})
        return msgspec.structs.replace(
            self,
            command=self.command and mask_command(self.command, secrets),
            settings=self.settings and mask_settings(self.settings, secrets),
            arguments=self.arguments and mask_settings(self.arguments, secrets),
            environment=self.environment and mask_settings(self.environment, secrets),
        )


def describe_setup(analysis: Analysis) -> Setup:
    """Two starts of one command line give equal setups."""
    trace = analysis.trace
    engine = msgspec.structs.replace(trace.engine, ready_ns=None)
    # The lowest rank speaks first, whichever started first, and a log last.
    sources = sorted(trace.configurations, key=lambda source: (source.rank is None, source.rank))
    versions = [{engine.name: engine.version}] if engine.name and engine.version else []
    versions += [source.versions for source in sources]
    versions += [{"driver": readings.driver} for readings in trace.gpus if readings.driver]
    environments = [source.environment for source in sources]
    if engine.name is None:
        # The manifest's few variables are no match for all those that an engine's hooks keep.
        environments += [manifest.environment for manifest in trace.manifests]
    names = [gpu_name(rank.process, trace) for rank in analysis.all_ranks]
    return Setup(
        engine=engine,
        command=_first(manifest.command or None for manifest in trace.manifests),
        versions=_joined(versions),
        settings=_joined([source.settings for source in sources]),
        arguments=_first(source.arguments for source in sources),
        kv_capacity_tokens=_first(source.kv_capacity_tokens for source in sources),
        gpus=list(filter(None, names)) if names and all(names) else None,
        environment=_first(environments),
    ).masked()


def _first(values: Iterable[_Value | None]) -> _Value | None:
    return next((value for value in values if value is not None), None)


def _joined(sections: list[dict[str, _Value]]) -> dict[str, _Value] | None:
    joined = {name: value for section in reversed(sections) for name, value in section.items()}
    return dict(sorted(joined.items())) or None


def gpu_name(process: Process, trace: Trace) -> str | None:
    """NVML's numbers need not be CUDA's, so its samples tell only where a host's GPUs are alike."""
    if process.gpu_name or not process.used_gpu:
        return process.gpu_name
    names = {gpu.name for host in trace.gpus if host.host == process.host for gpu in host.gpus}
    return names.pop() if len(names) == 1 else None
