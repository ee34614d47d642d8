"""Tells whether two starts had one command. The stored commands cannot, as they are masked."""

import hmac
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuprobe.model.flags import IDLE_FLAGS, split_command
from gpuprobe.util.masking.names import Holds, holds


class Command(NamedTuple):
    masked: list[str]
    digest: str | None

    def differs_from(self, other: "Command") -> bool:
        """Where the folder has moved between two starts, only what is not masked can tell."""
        if self.digest and other.digest and self.digest[:2] == other.digest[:2]:
            return self.digest != other.digest
        return _canonical(self.masked) != _canonical(other.masked)


def command_digest(command: Sequence[str], under_nsys: bool, folder: Path) -> str:
    """Two digits that name a key, and four of the command under it. A clash only judges more.

    The key is not in a copy of the folder, whose reader therefore cannot check a guess.
    """
    key = str(folder.stat().st_ino).encode()
    with suppress(OSError):
        key += Path("/etc/machine-id").read_bytes()
    text = os.fsencode("\0".join([*_canonical(command), "nsys" * under_nsys]))
    return hmac.digest(key, b"key", "sha256").hex()[:2] + hmac.digest(key, text, "sha256").hex()[:4]


def _canonical(command: Sequence[str]) -> list[str]:
    program, flags = split_command(list(_settings(command)))
    flags.sort(key=lambda named: named[0])  # Only the order of a repeated flag matters.
    return [*program, *(f"{name}={flag.value}" for name, flag in flags)]


def _settings(command: Sequence[str]) -> Iterator[str]:
    idle = ""  # the flag whose value comes next
    for word in " ".join(command).split():  # One word may be a whole script, after `sh -c`.
        name, equals, _ = word.replace("_", "-").partition("=")
        if name in IDLE_FLAGS or (
            (equals or name.startswith("--")) and holds(name) == Holds.CREDENTIAL
        ):
            idle = "" if equals else name
        elif idle and not word.startswith("-"):
            idle = idle if idle == "--api-key" else ""  # It takes several.
        else:
            idle = ""
            yield word
