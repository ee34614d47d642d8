"""A command's flags, each under one name however it was spelled, and the settings they govern."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuprobe.engines.known import ENGINES

# Where a server listens, and which key it takes, do not change what it does.
IDLE_FLAGS = ("--host", "--port", "--uds", "--api-key")
LAUNCHERS = {word for traits in ENGINES.values() for word in traits.launchers}
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
_SETTING_OF = {
    flag: name
    for traits in ENGINES.values()
    for name, flags in traits.flags.items()
    for flag in flags.split()
}
# The settings that move when one is changed.
CONSEQUENCES = {
    "enforce_eager": ("compilation", "requested_mode"),
    **{name: moved for one in ENGINES.values() for name, moved in one.consequences.items()},
    "dtype": ("kv_cache_dtype",),
    "model": ("revision", "dtype", "kv_cache_dtype", "quantization", "max_model_len", "vocab_size"),
}


class Flag(NamedTuple):
    spelling: str
    value: str | bool  # the words after it, or true


def split_command(command: Sequence[str]) -> tuple[list[str], list[tuple[str, Flag]]]:
    """The words before its first flag, and each flag with its setting's name."""
    values = program = list(command[:1])
    found = []
    for word in command[1:]:
        if _FLAG.fullmatch(word):
            spelling, values = _split(word)
            found.append((spelling, values))
        else:
            values.append(word)
    return program, [(_setting_of(f), Flag(f, " ".join(given) or True)) for f, given in found]


def flags_of(command: Sequence[str]) -> dict[str, Flag]:
    """By the setting's name, as `compilation_config.mode` for `-cc.mode`."""
    return {
        name: flag
        for name, flag in split_command(command)[1]
        if flag.spelling not in IDLE_FLAGS and not (name == "m" and flag.value in LAUNCHERS)
    }


def _split(word: str) -> tuple[str, list[str]]:
    """One setting has one name, whichever value the word itself gives it."""
    name, equals, value = word.partition("=")
    name = name.replace("_", "-")
    if re.fullmatch(r"-O\d", name):
        return "-O", [name[2:]]
    if name.startswith("--no-") and not equals:
        return name.replace("no-", "", 1), ["false"]
    return name, [value] if equals else []


def _setting_of(spelling: str) -> str:
    flag, dot, field = spelling.partition(".")
    # Both engines take the start of a flag for the whole, where only one begins so.
    longer = {name for known, name in _SETTING_OF.items() if known.startswith(flag)}
    own = longer.pop() if len(longer) == 1 and flag.startswith("--") else flag.lstrip("-")
    return (_SETTING_OF.get(flag, own) + dot + field).replace("-", "_")
