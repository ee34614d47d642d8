"""The run folder: what is in it, and the manifest that says how it was made."""

import os
import platform
import re
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from gpuprobe import __version__
from gpuprobe.errors import InputError

MANIFEST = "manifest.json"
PROCESSES = "processes"
OUTPUT = "output.log"

_SECRET = "(?:key|token|secret|password)"
_SECRET_NAME = re.compile(rf"(\S*[-_])?{_SECRET}", re.IGNORECASE)
# Inside one argument, as in: sh -c "vllm serve --api-key VALUE".
_SECRET_IN_SCRIPT = re.compile(
    rf"""(-{_SECRET} +|[-_]{_SECRET}=)("[^"]*"|'[^']*'|\S+)""", re.IGNORECASE
)
_MASK = "***"
_KEPT_VARIABLES = re.compile(r"NCCL_\w+|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER")


class Manifest(msgspec.Struct, kw_only=True):
    schema: int = 1
    gpuprobe: str = __version__
    command: list[str]
    timing: str
    step: str | None
    host: str
    environment: dict[str, str]
    started: str
    ended: str | None = None
    exit_code: int | None = None


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def _as_utf8(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")


def mask_secrets(command: Sequence[str]) -> list[str]:
    masked = []
    hiding = False
    for argument in command:
        name, equals, _ = argument.partition("=")
        is_secret = bool(_SECRET_NAME.fullmatch(name))
        if argument.startswith("-"):
            # Up to the next flag, since --api-key takes several values.
            hiding = is_secret and not equals
        elif hiding:
            argument, equals = _MASK, ""
        if is_secret and equals:
            argument = f"{name}={_MASK}"
        masked.append(_SECRET_IN_SCRIPT.sub(rf"\1{_MASK}", argument))
    return masked


def describe_run(command: Sequence[str], timing: str, step: str | None) -> Manifest:
    return Manifest(
        command=[_as_utf8(argument) for argument in mask_secrets(command)],
        timing=timing,
        step=step,
        host=platform.node(),
        environment={k: _as_utf8(v) for k, v in os.environ.items() if _KEPT_VARIABLES.fullmatch(k)},
        started=now(),
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    draft = folder / f".{MANIFEST}"
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    draft.replace(folder / MANIFEST)


def create_run_folder(folder: Path, manifest: Manifest) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        # Of two recorders given one empty folder, only one gets past this.
        (folder / PROCESSES).mkdir(mode=0o700)
        write_manifest(folder, manifest)
    except FileExistsError:
        raise InputError(
            folder, "it exists, and a run is never overwritten", "choose a new name with -o"
        ) from None
    except OSError as error:
        raise InputError(
            folder, f"cannot write there ({error.strerror})", "choose another folder with -o"
        ) from error


def empty_unused_run_folder(folder: Path) -> None:
    """After a command that never started, so that the same -o works on the next try."""
    (folder / MANIFEST).unlink()
    (folder / OUTPUT).unlink(missing_ok=True)
    (folder / PROCESSES).rmdir()
