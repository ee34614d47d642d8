"""The settings that differ, and which of them somebody chose."""

import glob
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from gpuprobe.analysis.setup import Setup
from gpuprobe.model.flags import CONSEQUENCES, LAUNCHERS, Flag, flags_of
from gpuprobe.util.masking import MASK, is_credential

_CHOSEN_OF_ENGINE = (
    *("tensor_parallel", "pipeline_parallel", "data_parallel", "enforce_eager"),
    *("requested_mode", "speculative_method"),
)
_RESOLVED_BY_ENGINE = (
    *("effective_mode", "attention_backend", "model_runner", "captured_sizes"),
    *("full_graph_sizes", "max_requests", "tokens_per_request", "overlap_scheduling"),
)


class Difference(msgspec.Struct):
    section: str  # version, hardware, flag, environment, setting or argument
    name: str
    old: Any  # null is unset. What either run does not show is never listed.
    new: Any
    chosen: bool  # as against following from what was chosen


def list_differences(old: Setup, new: Setup) -> list[Difference]:
    """What was chosen comes first."""
    flags = _of_flags(old, new)
    found = [
        *_between("version", _versions(old), _versions(new)),
        *_between("hardware", _hardware(old), _hardware(new)),
        *flags.values(),
        *_between("environment", old.environment, new.environment, whole=True),
    ]
    # A log has no command, and a wrapper script hides its flags.
    flags_are_seen = all(LAUNCHERS & set(setup.command or ()) for setup in (old, new))
    settings = _between("setting", _settings(old), _settings(new), not (flags_are_seen and found))
    for cause in [*flags, *(setting.name for setting in settings)]:
        for setting in settings:
            setting.chosen &= setting.name not in CONSEQUENCES.get(cause.partition(".")[0], ())
    resolved = _between("setting", _resolved(old), _resolved(new), chosen=False)
    told = {difference.name for difference in settings}
    settings += [difference for difference in resolved if difference.name not in told]
    arguments = _between("argument", old.arguments, new.arguments, chosen=False)
    arguments = [d for d in arguments if not any(_repeats(d, other) for other in settings)]
    named = {*flags, *(difference.name for difference in found)}
    settings = [setting for setting in settings if setting.name not in named]
    return sorted([*found, *settings, *arguments], key=lambda difference: not difference.chosen)


def _repeats(argument: Difference, setting: Difference) -> bool:
    """As `cache_config.enable_prefix_caching` does `prefix_caching`."""
    is_plain = isinstance(argument.old, bool | None) and isinstance(argument.new, bool | None)
    same_thing = not is_plain or argument.name.endswith(setting.name)
    return same_thing and (argument.old, argument.new) == (setting.old, setting.new)


def _between(
    section: str,
    old: Mapping[str, Any] | None,
    new: Mapping[str, Any] | None,
    chosen: bool = True,
    whole: bool = False,
) -> list[Difference]:
    """In a `whole` section a name that is left out was not set; elsewhere it is not known."""
    if old is None or new is None:
        return []
    names = [name for name in {**old, **new} if whole or (name in old and name in new)]
    return [
        Difference(section, name, old.get(name), new.get(name), chosen)
        for name in names
        if old.get(name) != new.get(name) and not _is_hidden(old.get(name), new.get(name))
    ]


def _is_hidden(old: Any, new: Any) -> bool:
    """Both are set, and they agree in all that is not masked."""
    if old is None or new is None or MASK not in f"{old}{new}":
        return False
    old, new = (str(value).replace(" ", "") for value in (old, new))  # Masking respaces JSON.
    return any(
        fnmatchcase(value, "*".join(map(glob.escape, pattern.split(MASK))))
        for value, pattern in ((old, new), (new, old))
    )


def list_masked(old: Setup, new: Setup) -> list[str]:
    """The chosen settings that cannot be compared. A credential changes no figure."""
    was, now = (flags_of(setup.command or ()) for setup in (old, new))
    flags = [{was[n].spelling: own[n].value for n in was if n in now} for own in (was, now)]
    sections = tuple(flags), (old.environment, new.environment)
    return [
        name
        for before, after in sections
        for name, value in (before or {}).items()
        if _is_hidden(value, (after or {}).get(name)) and not is_credential(name)
    ]


def _known(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _versions(setup: Setup) -> dict[str, Any]:
    return _known(engine=setup.engine.name) | (setup.versions or {})


def _hardware(setup: Setup) -> dict[str, Any]:
    """The number of GPUs follows from the parallel sizes."""
    return _known(gpus=", ".join(sorted(set(setup.gpus or ()))) or None)


def _settings(setup: Setup) -> dict[str, Any]:
    of_engine = _known(**{name: getattr(setup.engine, name) for name in _CHOSEN_OF_ENGINE})
    return of_engine | (setup.settings or {})


def _resolved(setup: Setup) -> dict[str, Any]:
    of_engine = {name: getattr(setup.engine, name) for name in _RESOLVED_BY_ENGINE}
    return _known(**of_engine, kv_capacity_tokens=setup.kv_capacity_tokens)


def _of_flags(old: Setup, new: Setup) -> dict[str, Difference]:
    """By the setting's name. The model is one of them, though it may be given with no flag."""
    if not (old.command and new.command):
        return {}
    before, after = flags_of(old.command), flags_of(new.command)
    for flags, setup in (before, old), (after, new):
        if (model := (setup.settings or {}).get("model")) is not None:
            flags["model"] = Flag("model", model)
    was, now = ({name: flag.value for name, flag in own.items()} for own in (before, after))
    return {
        difference.name: msgspec.structs.replace(
            difference, name=(before | after)[difference.name].spelling
        )
        for difference in _between("flag", was, now, whole=True)
    }
