"""Gives the benchmark a run's NCCL variables in place of this shell's, and says what that did."""

from collections.abc import Iterator, Mapping

from gpuprobe.hardware.allreduce.result import FromRun, Unused, Variables
from gpuprobe.hardware.allreduce.settings import spelled
from gpuprobe.model.nccl_settings import RunSettings, Source, Unusable, is_a_setting, why_unusable
from gpuprobe.util.words import some_of

_MOST_SHOWN = 16
_TAKEN: dict[Source, str] = {
    "workers": "Taken from the run's workers",
    "launcher": "Assumed from the environment that `record` had, since no worker's was recorded",
}
_WHY: dict[Unusable, str] = {
    "masked": "its value is masked",
    "library": "it loads a library",
    "file": "it names a file",
    "address": "it names an address or a device",
    "diagnostic": "it only informs or diagnoses",
    "unrecognised": "it is not a known setting or value",
}


def adopt(run: RunSettings, shell: Mapping[str, str]) -> FromRun:
    found = FromRun(run.source, differ_by_rank=run.differ_by_rank)
    for name, value in run.variables.items():
        if why := why_unusable(name, value):
            found.unused.append(Unused(name, value, why))
        else:
            found.taken[name] = value
    found.set_by_engine = [name for name in run.set_by_engine if name in found.taken]
    for name, value in sorted(shell.items()):
        if name in found.taken:
            if value != found.taken[name]:
                found.overridden[name] = value
        elif is_a_setting(name):
            # The user's own value stands in for one of the run's that cannot be trusted.
            is_surplus = run.is_whole and name not in run.variables
            (found.dropped if is_surplus else found.kept)[name] = value
    return found


def changes_to_shell(found: FromRun | None) -> Variables:
    return {**dict.fromkeys(found.dropped), **found.taken} if found else {}


def describe(found: FromRun) -> Iterator[str]:
    def listed(lead: str, variables: Mapping[str, str]) -> list[str]:
        each = [spelled({name: value}) for name, value in variables.items()]
        return [f"{lead}: {some_of(each, _MOST_SHOWN)}."] if each else []

    by_engine = {name: found.taken[name] for name in found.set_by_engine}
    given = {name: value for name, value in found.taken.items() if name not in by_engine}
    if lead := _TAKEN.get(found.source):
        yield from listed(lead, given) or [f"{lead}: none."]
    else:
        yield (
            "The run's settings are not known, since the input has no environment. Export those "
            "that the server was given, or record it with `gpuprobe record`."
        )
    yield from listed("Assumed, because the engine sets them itself", by_engine)
    if found.differ_by_rank:
        yield f"The workers differ in {some_of(found.differ_by_rank)}. The lowest rank's are used."
    yield from listed("Overridden in this shell", found.overridden)
    yield from listed("Dropped from this shell", found.dropped)
    yield from listed("Kept from this shell", found.kept)
    if unused := [f"{one.name} ({_WHY[one.why]})" for one in found.unused]:
        yield f"Not taken from the run: {some_of(unused, _MOST_SHOWN)}."
    if lacking := [
        u.name for u in found.unused if is_a_setting(u.name) and u.name not in found.kept
    ]:
        yield f"The run's speed may depend on {some_of(lacking)}. Export a value that you trust."
    if any(one.name.endswith("_NCCL_SO_PATH") for one in found.unused):
        yield "The server was given another NCCL. If you trust it, put it in LD_PRELOAD."
