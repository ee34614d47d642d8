"""The NCCL variables that a run's workers had, from the best source that the input has."""

from collections.abc import Mapping

from gpuprobe.analysis.setup import describe_setup
from gpuprobe.analysis.steps import Analysis
from gpuprobe.model.engine import Engine
from gpuprobe.model.nccl_settings import RunSettings, Source, is_a_setting, is_nccl_variable


def settings_of_run(analysis: Analysis, engine: Engine) -> RunSettings:
    trace, setup = analysis.trace, describe_setup(analysis)
    workers = [_of_nccl(c.environment) for c in trace.configurations if c.environment is not None]
    if workers:
        names = {name for own in workers for name in own if is_a_setting(name)}
        uneven = [name for name in sorted(names) if len({own.get(name) for own in workers}) > 1]
        return RunSettings("workers", _of_nccl(setup.environment or {}), differ_by_rank=uneven)
    command = setup.command or []
    given = _of_nccl(trace.manifests[0].environment) if trace.manifests else {}
    # As in `env NCCL_PROTO=LL vllm serve`.
    given |= _of_nccl(dict(word.split("=", 1) for word in command if "=" in word))
    switches = {word[2:].replace("-", "_"): True for word in command if word.startswith("--")}
    own = engine.traits.nccl_variables(given, switches | (setup.arguments or {}))
    source: Source = "launcher" if trace.manifests else "engine" if own else "unknown"
    return RunSettings(source, _of_nccl(given | own), set_by_engine=sorted(own))


def _of_nccl(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(environment.items()) if is_nccl_variable(name)}
