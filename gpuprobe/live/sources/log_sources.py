"""Where a log's bytes come from. No read waits for a writer."""

import contextlib
import os
import select
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from gpuprobe.live.sources.pipes import FOLLOWERS, Feeder, feeder_of, leave
from gpuprobe.model.manifest import MANIFEST, OUTPUT, read_manifest
from gpuprobe.readers.logs import ServerLog, server_log
from gpuprobe.readers.logs.resuming import read_latest_start
from gpuprobe.record.bookmark import REMEMBERED_BYTES, Bookmark, bytes_before, read_bookmark
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import Content, compression_of

_PIECE_BYTES = 1 << 20
# A pipe that gives more than this in one turn is still replaying the past.
_TRICKLE_BYTES = 256 << 10
_PIPE_PAUSE_SECONDS = 0.05
_TAIL_BEGINS_SECONDS = 1

# None stands for the start of another file. A ServerLog replaces all that came before it.
Piece = bytes | ServerLog | None


class LogSource:
    path = Path("-")
    behind = False  # there is more to read, so what has been read may be out of date
    ended = False  # nothing more can come
    is_open_stream = False
    written: float | None = None  # when its last bytes were, on the wall clock
    problem: str | None = None
    bytes_passed = 0  # that the last ServerLog which it gave stands for

    def pieces(self, until: float) -> Iterator[Piece]:
        """What is new, until that monotonic time."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class LogStream(LogSource):
    """A pipe."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.is_open_stream = True
        self._past_is_read = False

    def pieces(self, until: float) -> Iterator[bytes | None]:
        total = 0
        while not self.ended and select.select([self._descriptor], [], [], _PIPE_PAUSE_SECONDS)[0]:
            try:
                data = os.read(self._descriptor, _PIECE_BYTES)
            except BlockingIOError:
                break
            self.ended, self.is_open_stream = not data, bool(data)
            total += len(data)
            if data and self._past_is_read:
                self.written = time.time()
            yield data
            if time.monotonic() > until:
                break
        self.behind = total > _TRICKLE_BYTES and not self.ended
        self._past_is_read |= total > 0 and not self.behind

    def close(self) -> None:
        os.close(self._descriptor)


class PipedLog(LogStream):
    """A pipe that the user gave us."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self.feeder = feeder_of(descriptor)
        self._opened = time.monotonic()
        self._has_spoken = False

    def pieces(self, until: float) -> Iterator[bytes | None]:
        has_spoken = self._has_spoken
        for piece in super().pieces(until):
            if not self._has_spoken and (kind := compression_of(piece or b"")):
                cause = f"the pipe carries {kind} data"
                raise InputError(
                    self.path, cause, f"give the file, or pipe it through `{kind} -dc`"
                )
            self._has_spoken = True
            yield piece
        if self._has_spoken and not has_spoken:
            self._look_again()
        elif self.feeder is Feeder.TAIL and not self._has_spoken:
            # Its file was empty, so there is no backlog.
            self._past_is_read |= time.monotonic() > self._opened + _TAIL_BEGINS_SECONDS

    def _look_again(self) -> None:
        if not self.ended and self.feeder not in (Feeder.ENGINE, *FOLLOWERS):
            self.feeder = feeder_of(self._descriptor)

    def close(self) -> None:
        self._look_again()
        if not self.ended and (self._has_spoken or self.feeder is not Feeder.UNKNOWN):
            leave(self._descriptor, self.feeder)
        super().close()


class LogFile(LogSource):
    """Follows a name, as `tail -F` does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._offset = 0
        self._tail = b""

    def pieces(self, until: float) -> Iterator[Piece]:
        try:
            if self._descriptor is not None:
                yield from self._read(self._descriptor, until)
            if not self.behind and (descriptor := self._successor()) is not None:
                if self._descriptor is not None:
                    self.close()
                    yield None
                self._descriptor, self._offset, self._tail = descriptor, 0, b""
                yield from self._read(descriptor, until)
        except OSError as error:
            raise unreadable(self.path, error) from error

    def _successor(self) -> int | None:
        try:
            named = os.stat(self.path)
            if not stat.S_ISREG(named.st_mode):
                return None
            # While the new file is empty, the server may still be writing to the old one.
            if self._descriptor is not None and (
                os.path.samestat(named, os.fstat(self._descriptor)) or not named.st_size
            ):
                return None
            return os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            if self._descriptor is None and not isinstance(error, FileNotFoundError):
                raise
            return None

    def _read(self, descriptor: int, until: float) -> Iterator[bytes | None]:
        # The size cannot tell: a truncated file may have grown past its old end already.
        if os.pread(descriptor, len(self._tail), self._offset - len(self._tail)) != self._tail:
            self._offset, self._tail = 0, b""
            yield None
        self.behind = False
        while not self.behind and (data := os.pread(descriptor, _PIECE_BYTES, self._offset)):
            self._offset += len(data)
            self._tail = (self._tail + data[-REMEMBERED_BYTES:])[-REMEMBERED_BYTES:]
            yield data
            self.behind = len(data) == _PIECE_BYTES and time.monotonic() > until
        self.written = os.fstat(descriptor).st_mtime

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class CompressedLog(LogFile):
    """It cannot be followed, so it is read again whenever it has changed."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._content = Content(path)
        self._blocks: Iterator[bytes] = iter(())

    def pieces(self, until: float) -> Iterator[Piece]:
        try:
            if not self.behind and (written := self.path.stat().st_mtime) != self.written:
                self.written, self._blocks = written, iter(self._content)
                yield ServerLog()
            for block in self._blocks:
                yield block
                if time.monotonic() > until:
                    self.behind = True
                    return
        except FileNotFoundError:
            pass  # It has been rotated away, and what was read of it stands.
        except OSError as error:
            raise unreadable(self.path, error) from error
        self.behind, self.problem = False, server_log.cut_off_caveat(self._content)


class SavedOutput(LogFile):
    """The latest start in a run folder's log, at a cost that does not grow with the log."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / OUTPUT)
        self._start = 1
        self._basis: tuple[int, Bookmark | None] | None = None  # of what has been read

    def pieces(self, until: float) -> Iterator[Piece]:
        with contextlib.suppress(OSError):
            manifest = read_manifest(self.path.parent)
            self._start = manifest.start if manifest else self._start
        try:
            is_there = self.path.is_file()
            with open(self.path if is_there else os.devnull, "rb") as file:
                yield from self._find_place(file.fileno())
                if is_there:
                    yield from self._read(file.fileno(), until)
        except FileNotFoundError:
            return
        except OSError as error:
            raise unreadable(self.path, error) from error

    def _find_place(self, descriptor: int) -> Iterator[Piece]:
        bookmark = read_bookmark(self.path)
        if self._basis != (self._start, bookmark) and (bookmark or not self._has_this_start):
            self._basis = self._start, bookmark
            log, self._offset, self.problem = read_latest_start(descriptor, self._start, bookmark)
            self.bytes_passed = self._offset
            yield log
        elif bookmark and bytes_before(descriptor, self._offset) != self._tail:
            # It has been cut, and the next bookmark will say what we have missed.
            self._offset = os.fstat(descriptor).st_size
        else:
            return
        self._tail = bytes_before(descriptor, self._offset)

    @property
    def _has_this_start(self) -> bool:
        return self._basis is not None and self._basis[0] == self._start


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(path, f"cannot read it ({error.strerror})", "run as the server's user")


def source_of(path: Path) -> LogSource:
    """`-` is stdin."""
    is_stdin = str(path) == "-"
    try:
        mode = (os.fstat(0) if is_stdin else os.stat(path)).st_mode
        if stat.S_ISREG(mode) and path.name == OUTPUT and path.with_name(MANIFEST).is_file():
            return SavedOutput(path.parent)
        if stat.S_ISREG(mode):
            return _file(Path("/proc/self/fd/0") if is_stdin else path)
        if is_stdin and not os.isatty(0):
            return PipedLog(os.dup(0))
        if stat.S_ISFIFO(mode):
            return PipedLog(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        raise unreadable(path, error) from error
    raise InputError(
        path, "it is not a file or a pipe", "give a server's log, or pipe one into `-`"
    )


def _file(path: Path) -> LogFile:
    if not Content(path).compression:
        return LogFile(path)
    if not server_log.recognises(path):  # Else all of a large trace would be unpacked first.
        raise InputError(path, "it has no line from vLLM or SGLang", "give a server's log")
    return CompressedLog(path)
