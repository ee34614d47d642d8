"""The NCCL variables that a run's workers had, and how they differ from a benchmark's."""

from collections.abc import Mapping

import msgspec

from gpuprobe.analysis.setup import describe_setup
from gpuprobe.analysis.steps import Analysis
from gpuprobe.model.engine import Engine
from gpuprobe.model.floor import Floor
from gpuprobe.model.nccl_settings import RunSettings, Source, is_a_setting, is_nccl_variable
from gpuprobe.util.words import some_of


class Difference(msgspec.Struct):
    name: str
    run: str | None  # null is unset
    benchmark: str | None


def settings_of_run(analysis: Analysis, engine: Engine) -> RunSettings:
    """From the best source that the input has."""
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


def compare_settings(
    run: RunSettings, floor: Floor, has_best: bool
) -> tuple[list[Difference] | None, list[str]]:
    """How a run's differ from a benchmark's, if both show theirs, and notes that say so."""
    ours = {name: value for name, value in run.variables.items() if is_a_setting(name)}
    the_run = "the run" if run.source == "workers" else "the run, it is assumed"
    if floor.environment is None:
        own = some_of([f"{name}={value}" for name, value in ours.items()], 8)
        unseen = (
            f"The benchmark does not show its NCCL settings. It needs those of {the_run}: {own}."
        )
        return None, [unseen] if ours else []
    theirs = floor.environment | (floor.best_variables if has_best else {})
    if run.source == "unknown":
        own = some_of([f"{k}={v}" for k, v in sorted(theirs.items()) if is_a_setting(k)], 8)
        unseen = f"The run's NCCL settings are not known. The benchmark had {own}."
        return None, [unseen] if own else []
    differences = [
        Difference(name, ours.get(name), theirs.get(name))
        for name in sorted(ours | theirs if run.is_whole else ours)
        if is_a_setting(name) and ours.get(name) != theirs.get(name)
    ]
    if not differences:
        return [], []
    each = [
        f"{one.name} ({one.run or 'unset'} in {the_run}; {one.benchmark or 'unset'} in the "
        "benchmark)"
        for one in differences
    ]
    return differences, [
        f"This may not be the run's floor, since the run and the benchmark differ in "
        f"{some_of(each)}. Benchmark it with `gpuprobe allreduce --from INPUT`."
    ]


def _of_nccl(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(environment.items()) if is_nccl_variable(name)}
