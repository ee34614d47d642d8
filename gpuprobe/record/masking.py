"""Hides keys and tokens in what a run folder keeps.

It takes time in proportion to the text: no pattern may scan far, fail, and be tried again nearby.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

MASK = "***"

_WORD = "(?:key|token|secret|password|passwd|credentials?)"
_API_KEYS = "(?:(?<=api)|(?<=api[-_]))keys"
_SECRET_NAME = re.compile(rf"(\S*[-_]|api)?{_WORD}|\S*api[-_]?keys", re.IGNORECASE)
_KEY_WITH_A_DASH = re.compile(r"-\w[\w-]{7,}")
# Names of a model's own tokens, and figures such as "time per output token".
_HARMLESS = "".join(
    f"(?<!{word}[-_ ])"
    for word in (
        "bos",
        "eos",
        "pad",
        "unk",
        "sep",
        "cls",
        "mask",
        "per",
        "first",
        "output",
        "cache",
    )
)
# SGLang counts tokens in every line of its log: "#token: 44, #new-token: 7".
_HARMLESS += r"(?!token: \d{1,9}\b[,\s])(?!token: \d{1,9}$)"
# A list that is not closed reaches to the end of its line.
_VALUE = r"""(?:\[[^\]\r\n]*\]?|\\?"[^"\n]*"|'[^'\n]*'|[^\s,;&"')\]}]+)"""
_AFTER_ITS_NAME = re.compile(
    rf"""(?=[ktspc])(?={_WORD}){_HARMLESS}((?:{_WORD}|{_API_KEYS})"""
    r"""\\?["']?[ \t]{0,8}[=:][ \t]{0,8})"""
    rf"(?!(?:none|null|true|false)\b){_VALUE}",
    re.IGNORECASE,
)
_AFTER_ITS_FLAG = re.compile(
    rf"""(--(?!-)(?:(?:[a-z_]|-(?!-)){{0,40}}[-_])?(?:api)?(?:{_WORD}|{_API_KEYS})"""
    r"""(?:["'], |(?:[ \t]|\\\n)+))"""
    rf"""(?!["']?-|\\\n){_VALUE}""",
    re.IGNORECASE,
)
_BY_ITS_LOOK = re.compile(
    r"(Bearer |uthorization[:=] ?Basic |[?&]sig=|[?&-][Ss]ignature=)[\w.~+/=%-]{8,}"
    r"|(://[^\s/:@]{0,200}:|https?://(?=[^\s/:@]{16,200}@))[^\s/@]{1,200}(?=@)"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|nvapi-[\w-]{20,}|AKIA[A-Z0-9]{16}\b)"
)
# Most text has none of these, and a plain search is many times as fast as a pattern.
_SIGNS_OF_A_NAME = ("key", "token", "secret", "passw", "credential")
_SIGNS_OF_A_LOOK = ("Bearer ", "Basic ", "sig=", "ignature=", "://", "hf_", "sk-", "nvapi-", "AKIA")
# A shorter value, such as "1", would blot out ordinary text.
_SHORTEST_RECOGNISABLE = 6


def _secret_arguments(command: Sequence[str]) -> dict[int, str]:
    """By position: the part of the argument that is secret, which is its end."""
    found = {}
    hiding = False
    for position, argument in enumerate(command):
        name, equals, value = argument.partition("=")
        is_secret = bool(_SECRET_NAME.fullmatch(name))
        # A random key may begin with a dash, and no flag with one dash is that long.
        if argument.startswith("-") and not (hiding and _KEY_WITH_A_DASH.fullmatch(argument)):
            # Up to the next flag, since --api-key takes several values.
            hiding = is_secret and not equals
        elif hiding:
            found[position] = argument
        if is_secret and equals:
            found.setdefault(position, value)
    return found


def _shell_commands(script: str) -> Iterator[list[str]]:
    for command in re.split(r"[\n;&|<>]", script.replace("\\\n", " ")):
        try:
            yield shlex.split(command)
        except ValueError:
            yield command.split()


def find_secrets(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Values to hide wherever they turn up, whatever stands before them."""
    values = [*_secret_arguments(command).values()]
    values += (value for name, value in environment.items() if _SECRET_NAME.fullmatch(name))
    # Inside one argument, as in: sh -c "vllm serve --api-key VALUE".
    for words in (words for argument in command for words in _shell_commands(argument)):
        values += _secret_arguments(words).values()
    for pattern in (_AFTER_ITS_NAME, _AFTER_ITS_FLAG):
        for match in (match for argument in command for match in pattern.finditer(argument)):
            values.append(match[0][len(match[1]) :].strip("\\\"'[]"))
    lines = {line for value in values for line in value.splitlines()}
    return sorted((s for s in lines if len(s) >= _SHORTEST_RECOGNISABLE), key=len, reverse=True)


def mask_text(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    folded = text.casefold()
    if any(sign in folded for sign in _SIGNS_OF_A_NAME):
        text = _AFTER_ITS_FLAG.sub(rf"\1{MASK}", _AFTER_ITS_NAME.sub(rf"\1{MASK}", text))
    if any(sign in text for sign in _SIGNS_OF_A_LOOK):
        text = _BY_ITS_LOOK.sub(rf"\1\2{MASK}", text)
    return text


def mask_command(command: Sequence[str], secrets: Sequence[str] = ()) -> list[str]:
    hidden = _secret_arguments(command)
    return [
        argument.removesuffix(hidden[position]) + MASK
        if position in hidden
        else mask_text(argument, secrets)
        for position, argument in enumerate(command)
    ]
