"""The run folder of `gpuprobe env`. No launcher owns it, so it has no command and no end."""

import errno
import os
import uuid
from contextlib import suppress
from pathlib import Path

from gpuprobe.model.manifest import (
    MANIFEST,
    PROCESSES,
    Manifest,
    describe_run,
    encode_manifest,
    read_manifest,
)
from gpuprobe.record.environment import Options
from gpuprobe.util.errors import InputError, UnwritableFolderError

_NEW_NAME = "choose a new name with -o"
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


def create_or_join(folder: Path, options: Options) -> None:
    """Any number of callers may do this at once, from several hosts."""
    wanted = describe_run([], options.timing, options.step)
    wanted.environment = {}  # Ours says nothing about the service's.
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        occupied = any(not name.startswith(f".{MANIFEST}-") for name in os.listdir(folder))
        if not occupied:
            folder.chmod(0o700)  # It may have been there, and open to others.
            _publish_unless_there(folder, wanted)
        _check_joinable(folder, wanted)
        (folder / PROCESSES).mkdir(mode=0o700, exist_ok=True)
    except FileExistsError:
        raise InputError(folder, "a file with that name exists", _NEW_NAME) from None
    except OSError as error:
        raise UnwritableFolderError(folder, error) from error


def _publish_unless_there(folder: Path, manifest: Manifest) -> None:
    draft = folder / f".{MANIFEST}-{uuid.uuid4().hex}"
    try:
        draft.write_bytes(encode_manifest(manifest))
        # A link appears whole and never replaces a file, on NFS too.
        with suppress(FileExistsError):
            os.link(draft, folder / MANIFEST)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        draft.replace(folder / MANIFEST)
    finally:
        draft.unlink(missing_ok=True)


def _check_joinable(folder: Path, wanted: Manifest) -> None:
    found = read_manifest(folder) if (folder / MANIFEST).exists() else None
    if found is None or found.command:
        raise InputError(folder, "it exists, and `gpuprobe env` did not make it", _NEW_NAME)
    if (found.timing, found.step) != (wanted.timing, wanted.step):
        given = f"--timing {found.timing}" + (f" --step {found.step}" if found.step else "")
        raise InputError(
            folder, f"it was made with {given}", f"give the same options, or {_NEW_NAME}"
        )
