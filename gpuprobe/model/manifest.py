"""The run folder: what is in it, and the manifest that says how it was made."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path

import msgspec

from gpuprobe._version import __version__
from gpuprobe.model.topology import Topology
from gpuprobe.util.masking import find_secrets, mask_command, mask_settings

SCHEMA = 1
MANIFEST = "manifest.json"
PROCESSES = "processes"
OUTPUT = "output.log"
RESULT = "accept.json"  # what `gpuprobe accept` adds to the folder
GPU_SAMPLES = "gpu-samples.jsonl"
NSYS_REPORT, NSYS_EXPORT, NSYS_LOG = "nsys/capture.nsys-rep", "nsys/capture.sqlite", "nsys/nsys.log"
# A variable of a server that runs unrecorded. It names the folder that had no room.
UNRECORDED = "GPUPROBE_UNRECORDED_RUN"

_KEPT_VARIABLES = re.compile(r"NCCL_\w+|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER")


class EarlierStart(msgspec.Struct):
    start: int
    command: list[str]
    host: str
    started: str
    ended: str | None  # null, as is the exit code, if `record` was killed
    exit_code: int | None
    command_digest: str | None = None
    # The TIME in the name of each of its recordings is above the first, and at most the second.
    earlier_recordings_until_ns: int | None = None
    recordings_until_ns: int | None = None


class Manifest(msgspec.Struct, kw_only=True):
    """It describes the latest start."""

    schema: int = SCHEMA
    gpuprobe: str = __version__
    command: list[str]
    timing: str
    step: str | None
    nsys: bool = False
    host: str
    environment: dict[str, str]
    started: str
    ended: str | None = None
    exit_code: int | None = None
    topology: Topology | None = None  # A helper adds it, a moment after the start.
    start: int = 1  # counts the starts in this folder
    earlier_starts: list[EarlierStart] = []  # the first and the most recent, oldest first
    # The TIME in the name of the earlier starts' newest recording.
    earlier_recordings_until_ns: int | None = None
    command_digest: str | None = None  # tells two commands apart, though they are masked alike

    def start_of(self, created_ns: int) -> EarlierStart | None:
        for start in self.earlier_starts:
            after, until = start.earlier_recordings_until_ns, start.recordings_until_ns
            if (after or 0) < created_ns <= (until or 0):
                return start
        return None

    def without_digests(self) -> "Manifest":
        """For a report, where they would help to guess a masked value."""
        replace = msgspec.structs.replace
        starts = [replace(start, command_digest=None) for start in self.earlier_starts]
        return replace(self, command_digest=None, earlier_starts=starts)

    def is_of_an_earlier_start(self, created_ns: int | None) -> bool:
        """Of a recording, by the time in its name."""
        return 0 < (created_ns or 0) <= (self.earlier_recordings_until_ns or 0)


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def _as_utf8(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")


def kept_variables(environment: Mapping[str, str], secrets: Sequence[str]) -> dict[str, str]:
    kept = {name: value for name, value in environment.items() if _KEPT_VARIABLES.fullmatch(name)}
    return {_as_utf8(k): _as_utf8(v) for k, v in mask_settings(kept, secrets).items()}


def describe_run(command: Sequence[str], timing: str, step: str | None) -> Manifest:
    secrets = find_secrets(command, os.environ)
    return Manifest(
        command=[_as_utf8(argument) for argument in mask_command(command, secrets)],
        timing=timing,
        step=step,
        host=platform.node(),
        environment=kept_variables(os.environ, secrets),
        started=now(),
    )


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"


def read_manifest(folder: Path) -> Manifest | None:
    """None if it is damaged. An older release masked less, so it is masked again."""
    try:
        manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    manifest.command = list(_masked_again(*manifest.command))
    for start in manifest.earlier_starts:
        start.command = list(_masked_again(*start.command))
    manifest.environment = mask_settings(manifest.environment)
    return manifest


@lru_cache(maxsize=64)
def _masked_again(*command: str) -> list[str]:
    """`status` reads the manifest at every look, and it may list a thousand starts."""
    return mask_command(command, find_secrets(command, {}))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    draft = folder / f".{MANIFEST}-{os.urandom(8).hex()}"
    try:
        with draft.open("xb") as file:
            file.write(encode_manifest(manifest))
        draft.replace(folder / MANIFEST)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those of a writer that was killed."""
    for draft in folder.glob(f".{MANIFEST}-*"):
        draft.unlink(missing_ok=True)


def create_run_folder(folder: Path, manifest: Manifest) -> None:
    (folder / PROCESSES).mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)  # It may have been there, and open to others.
    write_manifest(folder, manifest)
