"""The values of a command line and an environment that are to be masked in any text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from .commands import masked_words
from .names import Holds, holds
from .settings import Masker, is_wordlike, random_parts
from .text import ANY_KEY, MASK, credentials_in, only_after

# A shorter value, such as "1", would blot out ordinary text.
_SHORTEST_RECOGNISABLE = 6
_LONGEST_PLACED = 200
_ENGINE_VARIABLE = re.compile(r"(?:NCCL|VLLM|SGLANG)_")
# Their values look random, and reports need them.
_LABEL = re.compile(
    r"host|node|pod|name|model|commit|sha|revision|version|tag|image|uuid|device|gpu|(?:\b|_)id\b",
    re.IGNORECASE,
)
# The readers take these without naming them, or they are how another secret is known.
_MORE_WORDS = """
    default target verify safetensors flashinfer flashmla triton cutlass trtllm inductor bfloat16
    float16 float32 marlin deepep deepgemm mooncake native pytorch instruct localhost nvidia
    password passwd secret bearer authorization credential cookie api_key api-key apikey
"""
# As AUTH_SERVICE_HOST, which Kubernetes sets for a service of that name.
_ABOUT_A_KEY = re.compile(r"[-_](?:host|port|addr|proto|name|mode|type|ttl)$", re.IGNORECASE)
_OF_A_FILE = re.compile(r"(?:path|file|dir|sock)$", re.IGNORECASE)


@cache
def _words_of_logs() -> str:
    """Whatever our readers look for in a log stands in their source, however they change."""
    package = Path(__file__).parents[2]
    files = [
        *package.glob("**/logs/*.py"),
        *package.glob("*/*/nccl_*.py"),
        package / "model/log_state.py",
    ]
    sources = "".join(file.read_text("utf-8") for file in files)
    return re.sub(r'(?m)^ *(?:#.*|""".*)$', "", sources).lower() + _MORE_WORDS


def _is_ordinary(value: str) -> bool:
    if len(value) < _SHORTEST_RECOGNISABLE:
        return True
    return is_wordlike(value) and not value.isdigit() and value.lower() in _words_of_logs()


def _spellings(value: str) -> set[str]:
    """As JSON, Python and a URL write it."""
    encoded = quote(value, safe="", errors="replace")
    return {value, json.dumps(value)[1:-1], repr(value)[1:-1], encoded}


def _of_a_key(value: str) -> Iterator[str]:
    lines = [line.strip() for line in value.splitlines()]
    if re.fullmatch(r"[^\s,]+(?:,[^\s,]+)+", value):  # several keys
        lines += value.split(",")
    for line in lines:
        if not _is_ordinary(line):
            yield from _spellings(line)
        elif line.strip("*"):
            yield only_after(ANY_KEY, line)


def _of_a_setting(name: str, value: str, shown: str) -> Iterator[str]:
    """`shown` is what has been found harmless. Most of what is not, is no secret either."""
    for credential in set(credentials_in(value)):
        yield from _of_a_key(credential)
        yield from _of_a_key(unquote(credential))
    is_key = not name.startswith(" ") and holds(name) is Holds.CREDENTIAL
    is_one_word = re.fullmatch(r"[^\s*$]{1,200}", value) and "://" not in value
    if _is_setting(name) and is_one_word:  # However short or ordinary it is.
        yield only_after(name, value)
    if is_key and not _ABOUT_A_KEY.search(name):
        if not (_OF_A_FILE.search(name) and value.startswith("/")):
            yield from _of_a_key(value)
    elif len(value) >= _SHORTEST_RECOGNISABLE and value not in shown:
        is_path = re.match(r"/.*/.*/", value) or (re.match(r"[/.~]", value) and is_wordlike(value))
        if re.search(r"^\{|://|\n", value):
            if _is_setting(name):
                yield from (part for part in random_parts(value) if part not in shown)
        elif not is_path or re.search(r"\+|=$", value):  # Base64 may begin with a slash.
            yield from _of_an_unknown(name, value)


def _is_setting(name: str) -> bool:
    return name.startswith("-") or bool(_ENGINE_VARIABLE.match(name))


def _of_an_unknown(name: str, value: str) -> Iterator[str]:
    """A wrapper's arguments and variables often hold the model, which a log must still show.

    The name of a word with no flag is a space and the word before it.
    """
    is_operand = name.startswith(" ")
    is_label = not is_operand and bool(_LABEL.search(name))
    is_setting = _is_setting(name)
    has_a_rare_word = not all(map(_is_ordinary, re.findall(r"[A-Za-z\d]+", value)))
    may_be_a_key = not is_wordlike(value) or (is_setting and has_a_rare_word and "/" not in value)
    if may_be_a_key and not (is_label or value.isdigit() or " " in value):
        yield from _spellings(value)
    elif (is_setting or not is_label) and len(value) < _LONGEST_PLACED:
        label = re.split(r"[./]" if is_setting else "/", name)[-1].strip(" -")
        if label and not _is_ordinary(value):
            yield only_after(label, value)


def _secrets(masked: Iterable[tuple[str, str]], shown: object) -> list[str]:
    text = str(shown)
    found = {secret for name, value in set(masked) for secret in _of_a_setting(name, value, text)}
    return sorted(found - {MASK}, key=lambda secret: (-len(secret), secret))


def find_secrets(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """For `mask_text`, longest first."""
    masked: list[tuple[str, str]] = []
    masker = Masker(witness=lambda name, value: masked.append((name, value)))
    shown = masked_words(command, masker)
    for name, value in environment.items():
        masker.value(name, value)
    return _secrets(masked, shown)


def secrets_in_text(text: str) -> list[str]:
    """A key that a log has named may turn up in it again, with no name."""
    return _secrets((("key", credential) for credential in credentials_in(text)), "")


def secrets_in_settings(settings: Mapping[str, Any]) -> list[str]:
    """The value of a secret argument may turn up in another, such as a URL."""
    masked: list[tuple[str, str]] = []
    masker = Masker(witness=lambda name, value: masked.append((name, value)))
    for name, value in settings.items():
        if holds(name) is Holds.CREDENTIAL:
            masker.value(name, value)
    return _secrets(masked, "")
