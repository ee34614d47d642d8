"""The settings that differ, and which of them somebody chose."""

import glob
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from gpuprobe.analysis.setup import Setup
from gpuprobe.record.masking import MASK, is_credential

# Where a server listens does not change what it does.
_IDLE_FLAGS = ("--host", "--port", "--api-key", "--uds")
_LAUNCHERS = {"serve", "sglang.launch_server", "vllm.entrypoints.openai.api_server"}
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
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
    found = [
        *_between("version", _versions(old), _versions(new)),
        *_between("hardware", _hardware(old), _hardware(new)),
        *_between("flag", _flags(old), _flags(new), whole=True),
        *_between("environment", old.environment, new.environment, whole=True),
    ]
    # A log has no command, and a wrapper script hides its flags.
    flags_are_seen = all(_LAUNCHERS & set(setup.command or ()) for setup in (old, new))
    settings = _between("setting", _settings(old), _settings(new), not (flags_are_seen and found))
    resolved = _between("setting", _resolved(old), _resolved(new), chosen=False)
    told = {difference.name for difference in settings}
    settings += [difference for difference in resolved if difference.name not in told]
    arguments = _between("argument", old.arguments, new.arguments, chosen=False)
    arguments = [d for d in arguments if not any(_repeats(d, other) for other in settings)]
    settings = [d for d in settings if not any(d.name == other.name for other in found)]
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
    sections = (_flags(old), _flags(new)), (old.environment, new.environment)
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


def _flag(word: str) -> tuple[str, list[str]]:
    """One setting has one name, whichever value the word itself gives it."""
    name, equals, value = word.partition("=")
    name = name.replace("_", "-")
    if re.fullmatch(r"-O\d", name):
        return "-O", [name[2:]]
    if name.startswith("--no-") and not equals:
        return name.replace("no-", "", 1), ["false"]
    return name, [value] if equals else []


def _flags(setup: Setup) -> dict[str, Any] | None:
    """Each flag with the words after it, or true. The model is among the settings."""
    if not setup.command:
        return None
    words: dict[str, list[str]] = {}
    values: list[str] = []
    for word in setup.command[1:]:
        if _FLAG.fullmatch(word):
            name, values = _flag(word)
            words[name] = values
        else:
            values.append(word)
    flags = {name: " ".join(given) or True for name, given in words.items()}
    model = _known(model=(setup.settings or {}).get("model"))
    unlisted = (*_IDLE_FLAGS, *(("--model", "--model-path") if model else ()))
    if flags.get("-m") in _LAUNCHERS:  # Python's own flag
        del flags["-m"]
    return model | {name: value for name, value in flags.items() if name not in unlisted}
