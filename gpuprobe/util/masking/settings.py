"""A named value is kept if it is known to be harmless, and masked otherwise."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .names import Holds, holds, is_credential
from .text import MASK, mask_text

# Is told the name and the text of whatever is masked.
Witness = Callable[[str, str], None]

_DEEPEST = 12
_LONGEST_TEXT = 4096
_SWITCH = re.compile(
    r"|true|false|on|off|yes|no|y|n|none|null|auto|all|default|(?:en|dis)abled?|-?inf|nan", re.I
)
# With a unit or a list's punctuation: 32k, 0.9, 1e-6, 0,1, 0-3, 8000:8000, 2.27.5-1, 0x1f.
_NUMBERS = re.compile(
    r"(?:[-+.,:;|\[\] ]|\d+(?!\d)(?:e(?=[-+]?\d)|(?:[kmgt]i?b?|b|[mnu]?s|h|%)(?![a-z\d]))?)+"
    r"|0x[0-9a-f]{1,4}",
    re.I,
)
_MOST_DIGITS = 6
_WORD = re.compile(
    r"[A-Za-z\d]{1,5}|\d{1,8}"
    r"|(?:[a-z]{1,15}|[A-Z]{1,15}|(?:[A-Z]{1,5}[a-z]{2,12}){1,6}[A-Z]{0,4})(?:\d{1,4}[a-zA-Z]?)?"
)
_CHOICE = re.compile(r"[^@?&#%${}\\]+")
_FORMAT_OF_NUMBERS = re.compile(r"\d?(?:[a-z]{1,5}\d{1,2}){1,3}[a-z]{0,5}")  # as w4afp8, e4m3fnuz
_PLACE = re.compile(r"""[^\s?#&;{}<>\\]+|(?:~|\.{0,2})/[^\n?#&;{}<>"'\\]*""")
_URL = re.compile(r"((?:[\w.-]+=)?[a-z][a-z0-9+]*://)(.*@)?([^/?#]*)([^?#]*)(.*)", re.I | re.S)
# What engines/arguments.py writes for an object, and for a long value.
_STAND_IN = re.compile(r"<[A-Za-z_]+\d{0,2}[A-Za-z_]*>|[\d,]+ characters, SHA-256 [0-9a-f]{16}")


def is_wordlike(text: str) -> bool:
    """As names are, and random keys are not."""
    return all(map(_WORD.fullmatch, re.findall(r"[A-Za-z\d]+", text)))


def random_parts(text: str) -> list[str]:
    parts = re.findall(r"[A-Za-z\d]{10,}", text)
    return [
        part for part in parts if not (is_wordlike(part) or re.fullmatch("[a-z]+|[A-Z]+", part))
    ]


def _is_harmless_number(text: str, kind: Holds) -> bool:
    if not _NUMBERS.fullmatch(text):
        return False
    if kind is not Holds.UNKNOWN:
        return True
    # A long number may be a key, unless it is round. So may 1234-5678-9012.
    return not re.search(r"\d{3}-\d{3,}-\d", text) and all(
        len(digits) <= _MOST_DIGITS or int(digits) % 1000 == 0 or int(digits) % 1024 == 0
        for digits in re.findall(r"(?<![.\d])\d+", text)
    )


def _is_choice(text: str) -> bool:
    words = re.findall(r"[A-Za-z\d]+", text)
    is_plain = text.isascii() and bool(_CHOICE.fullmatch(text)) and "://" not in text
    return is_plain and all(
        _WORD.fullmatch(word) or _FORMAT_OF_NUMBERS.fullmatch(word) for word in words
    )


def _place(text: str) -> str:
    if url := _URL.fullmatch(text):
        scheme, user, host, path, query = url.groups()
        if not (_PLACE.fullmatch(host + path) or host + path == ""):
            return MASK
        if scheme.lower().endswith(("http://", "https://")):  # A hook's path is its key.
            path = "/".join(part if is_wordlike(part) else MASK for part in path.split("/"))
        if user and re.search("[?#]", user):  # The @ is in a password or in the query.
            return f"{scheme}{MASK}"
        return f"{scheme}{f'{MASK}@' if user else ''}{host}{path}{query and query[0] + MASK}"
    has_password = ":" in text.rpartition("@")[0] and "@sha256:" not in text
    is_title = re.fullmatch(r"[\w ,.()*-]+", text) and is_wordlike(text)
    return text if is_title or (_PLACE.fullmatch(text) and not has_password) else MASK


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("the value that is overruled would go unseen")
    return fields


class Masker:
    def __init__(self, secrets: Sequence[str] = (), witness: Witness | None = None) -> None:
        self.secrets = secrets
        self._witness = witness

    def hide(self, name: str, value: Any) -> str:
        waiting = [value] if self._witness else []
        while self._witness and waiting:
            item = waiting.pop()
            if isinstance(item, (dict, list)):
                waiting += item.values() if isinstance(item, dict) else item
            elif item is not None and not isinstance(item, bool):
                self._witness(name, str(item))
        return MASK

    def value(self, name: str, value: Any, depth: int = _DEEPEST) -> Any:
        if value is None or isinstance(value, bool) or value in ("", [], {}):
            return value
        kind = holds(name)
        if kind is Holds.CREDENTIAL or not depth:
            return self.hide(name, value)
        if isinstance(value, dict):
            return self.fields(value, f"{name}.", depth - 1)
        if isinstance(value, list):
            # What follows a flag or a header's name may be a key, whatever it looks like.
            if any(
                isinstance(item, str) and holds(item) is Holds.CREDENTIAL for item in value[:-1]
            ):
                return self.hide(name, value)
            return [self.value(name, item, depth - 1) for item in value]
        if isinstance(value, str):
            return self._text(name, kind, value, depth)
        return value if _is_harmless_number(str(value), kind) else self.hide(name, value)

    def fields(self, fields: Mapping[str, Any], prefix: str, depth: int) -> dict[str, Any]:
        found = {}
        for name, value in fields.items():
            parts = name.split(".")
            # The names within a credential may be secret too, as where keys are mapped to users.
            last = next((n for n, part in enumerate(parts[:-1]) if is_credential(part)), None)
            if last is not None:
                self.hide(prefix + name, value)
                found[".".join(parts[: last + 1])] = MASK
            else:
                # And so may a name that looks random, under any other.
                if keys := random_parts(name):
                    self.hide(prefix, keys)
                shown = mask_text(name, [*self.secrets, *keys])
                found[shown] = self.value(prefix + name, value, depth)
        return found

    def _text(self, name: str, kind: Holds, text: str, depth: int) -> str:
        if text.lstrip().startswith(("{", "[")):
            try:
                given = json.loads(text, object_pairs_hook=_unique)
            except (ValueError, RecursionError):
                pass
            else:
                masked = self.value(name, given, depth - 1)
                if masked == MASK:
                    return MASK
                return text if masked == given else json.dumps(masked)
        if len(text) > _LONGEST_TEXT:
            return self.hide(name, text)
        if _SWITCH.fullmatch(text) or _STAND_IN.fullmatch(text):
            return text
        if _is_harmless_number(text, kind) or (kind is Holds.CHOICE and _is_choice(text)):
            kept = text
        else:
            kept = _place(text) if kind is Holds.PLACE else MASK
        if kept != text:
            self.hide(name, text)
        return mask_text(kept, self.secrets)


def mask_setting(name: str, value: Any, secrets: Sequence[str] = ()) -> Any:
    """`value` is whatever JSON can hold."""
    return Masker(secrets).value(name, value)


def mask_settings(settings: Mapping[str, Any], secrets: Sequence[str] = ()) -> dict[str, Any]:
    """An environment, or an engine's arguments."""
    return Masker(secrets).fields(settings, "", _DEEPEST)
