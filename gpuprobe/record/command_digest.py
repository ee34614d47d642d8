"""Tells whether two starts had one command. The stored commands cannot, as they are masked."""

import hashlib
import os
from collections.abc import Iterator, Sequence

from gpuprobe.flags import IDLE_FLAGS, split_command
from gpuprobe.record.masking import is_credential


def command_digest(command: Sequence[str], under_nsys: bool) -> str:
    """Of 16 bits, so that it says next to nothing of a masked value. A clash only judges more."""
    program, flags = split_command(list(_settings(command)))
    flags.sort(key=lambda named: named[0])  # Only the order of a repeated flag matters.
    words = [*program, *(f"{name}={flag.value}" for name, flag in flags), "nsys" * under_nsys]
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:4]


def _settings(command: Sequence[str]) -> Iterator[str]:
    idle = ""  # the flag whose value comes next
    for word in command:
        name, equals, _ = word.replace("_", "-").partition("=")
        if name in IDLE_FLAGS or ((equals or name.startswith("--")) and is_credential(name)):
            idle = "" if equals else name
        elif idle and not word.startswith("-"):
            idle = idle if idle == "--api-key" else ""  # It takes several.
        else:
            idle = ""
            yield word
