"""The private folder for nsys's exports, and for files that exist only while they are read.

Whatever is in use is locked, so that another gpuprobe's tidying leaves it alone.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

MAX_BYTES = 20 << 30

_SUFFIX = ".export"
_SCRATCH_PREFIX = "gpuprobe-scratch-"
# A scratch folder is locked a moment after it is made.
_ABANDONED_AFTER_SECONDS = 60


def location() -> Path:
    chosen, base = os.environ.get("GPUPROBE_CACHE"), os.environ.get("XDG_CACHE_HOME", "")
    home = base if os.path.isabs(base) else os.path.expanduser("~/.cache")
    return Path(chosen or Path(home, "gpuprobe")).absolute() / "exports"


def _private_folder() -> Path | None:
    """An export holds the traced command's whole environment, so nobody else may read it."""
    folder = location()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid == os.geteuid() and not status.st_mode & 0o077 else None


@contextmanager
def _in_use(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder: in the cache, or else among the temporary files."""
    _tidy()
    try:
        made = tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=_private_folder())
    except OSError:
        made = tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX)
    with made as name, _in_use(Path(name)):
        yield Path(name)


@contextmanager
def entry(key: str) -> Iterator[Path | None]:
    """The file that was kept under `key`, if there is one."""
    with ExitStack() as stack:
        found = None
        if folder := _private_folder():
            with suppress(OSError):
                path = folder / (key + _SUFFIX)
                stack.enter_context(_in_use(path))
                found = path if path.exists() else None
                os.utime(path)
        yield found


def keep(file: Path, key: str) -> None:
    """Moves a finished file from a scratch folder into the cache, if the cache can have it."""
    if folder := _private_folder():
        with suppress(OSError):
            with file.open("rb") as written:
                os.fsync(written.fileno())
            os.utime(file)
            file.replace(folder / (key + _SUFFIX))
        _tidy()


def _tidy() -> None:
    """Removes what killed runs left, and the exports beyond MAX_BYTES that were used longest ago.

    The latest export stays whatever its size: the largest are the slowest to make again.
    """
    folder = _private_folder()
    if folder is None:
        return
    with suppress(OSError):  # Another gpuprobe may be tidying too.
        for path in folder.glob(f"{_SCRATCH_PREFIX}*"):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                _remove_unless_in_use(path)
        exports = {path: path.stat() for path in folder.glob(f"*{_SUFFIX}")}
        total = sum(status.st_size for status in exports.values())
        for path in sorted(exports, key=lambda path: exports[path].st_mtime_ns)[:-1]:
            if total > MAX_BYTES and _remove_unless_in_use(path):
                total -= exports[path].st_size


def _remove_unless_in_use(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            if path.is_dir():  # With no locks, it cannot be told from one in use.
                return False
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return True
    finally:
        os.close(descriptor)
