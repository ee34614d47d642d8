"""torch's lock on building an extension. It is a plain file, so it outlives a killed builder."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from gpuprobe.live.sources.processes import COMPILERS, Proc
from gpuprobe.record.running import environment_of


class BuildLock(NamedTuple):
    path: Path  # as the server sees it
    made: float


def abandoned_locks(procs: Iterable[Proc]) -> list[BuildLock]:
    """In the server's own cache, with no compiler of this host at work in their folder."""
    # A process that sets its title overwrites its variables, so the oldest is asked.
    oldest = min(procs, key=lambda proc: proc.started, default=None)
    if oldest is None or (cache := _cache(environment_of(oldest.pid))) is None:
        return []
    root = Path(f"/proc/{oldest.pid}/root")
    locks = []
    with contextlib.suppress(OSError):
        for pattern in "*/lock", "*/*/lock":
            for file in (root / cache.relative_to("/")).glob(pattern):
                locks.append(BuildLock("/" / file.relative_to(root), file.stat().st_mtime))
    building = set(_folders_of_compilers()) if locks else set()
    return sorted(lock for lock in locks if lock.path.parent not in building)


def _cache(variables: dict[str, str]) -> Path | None:
    caches = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME', '~')}/.cache"
    folder = Path(variables.get("TORCH_EXTENSIONS_DIR") or f"{caches}/torch_extensions")
    return folder if folder.is_absolute() else None


def _folders_of_compilers() -> Iterator[Path]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).name() in COMPILERS:
                yield Path(process.cwd())
