"""A file's content, whether or not it is compressed."""

import gzip
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from io import BufferedReader
from pathlib import Path

from gpuprobe.util.errors import InputError
from gpuprobe.util.progress import stage

BLOCK_BYTES = 1 << 19  # What is decoded from a block should still fit in the processor's cache.
MAX_PLAIN_BYTES = 256 << 30
# Real traces shrink 5 to 50 times. A small file may shrink by any amount.
MAX_EXPANSION = 500
EXPANSION_IS_FREE_UP_TO = 256 << 20
# How far a file is searched for its first line or event of use. A job may print much before that.
SEARCHED_BYTES = 64 << 20

_GZIP_INPUT_BYTES = 1 << 14  # It may hold a thousand times as much.
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_FRAME = b"\x2a\x4d\x18"  # after one more byte; pzstd begins with one
# The decoder returns all that its input holds, which may be 32,768 times as much.
_ZSTD_INPUT_BYTES = 2048
_ZSTD_LARGEST_WINDOW = 1 << 31  # zstd --long=31


def compression_of(head: bytes) -> str | None:
    if head.startswith(_GZIP_MAGIC):
        return "gzip"
    is_skippable = head[1:4] == _ZSTD_SKIPPABLE_FRAME and head[0] >> 4 == 5
    return "zstd" if head.startswith(_ZSTD_MAGIC) or is_skippable else None


class Content:
    """Iterating gives the plain bytes in blocks of about BLOCK_BYTES, and shows the progress."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Set once the blocks have run out: the compressed stream ended early.
        self.is_cut_off = False
        with path.open("rb") as raw:
            self.compression = compression_of(raw.read(4))

    def __iter__(self) -> Iterator[bytes]:
        return self._blocks(BLOCK_BYTES, looks_ahead=True)

    def head(self, size: int) -> bytes:
        """At most the first `size` plain bytes."""
        with closing(self._blocks(size)) as blocks:
            return next(blocks, b"")[:size]

    def may_hold(self, sign: bytes) -> bool:
        """False only for a file that goes on past SEARCHED_BYTES without it."""
        searched, end = 0, b""
        with closing(self._blocks(BLOCK_BYTES)) as blocks:
            for block in blocks:
                if sign in end + block:
                    return True
                searched, end = searched + len(block), block[-len(sign) :]
                if searched > SEARCHED_BYTES:
                    return False
        return True

    def log_blocks(self, unpacked: Callable[[], int], size: int = BLOCK_BYTES) -> Iterator[bytes]:
        """For the logs' decoder, which unpacks gzip itself to keep what comes before any damage.

        `unpacked` gives how much that has come to.
        """
        if self.compression == "zstd":
            yield from self._blocks(size)
            return
        size, total = _GZIP_INPUT_BYTES if self.compression else size, self.path.stat().st_size
        with self.path.open("rb") as raw, stage(f"Reading {self.path.name}", total) as advance:
            while block := raw.read(size):
                advance(len(block))
                yield block
                if self.compression:
                    self._check_limits(raw.tell(), unpacked())

    def _blocks(self, size: int, looks_ahead: bool = False) -> Generator[bytes, None, None]:
        description, total = f"Reading {self.path.name}", self.path.stat().st_size
        with self.path.open("rb") as raw, stage(description, total) as advance:
            consumed = produced = 0
            for block in _gathered(self._pieces(raw, size), size):
                advance(raw.tell() - consumed)
                consumed, produced = raw.tell(), produced + len(block)
                if self.compression:
                    self._check_limits(consumed, produced)
                    if looks_ahead and produced > MAX_EXPANSION * consumed:
                        # Parsing a bomb up to the limit takes far longer than unpacking it.
                        deque(Content(self.path)._blocks(size), maxlen=0)
                        looks_ahead = False
                yield block

    def _pieces(self, raw: BufferedReader, size: int) -> Iterator[bytes]:
        self.is_cut_off = False
        try:
            if self.compression == "zstd":
                yield from self._zstd_pieces(raw, size)
            elif self.compression == "gzip":
                with gzip.open(raw) as file:
                    yield from iter(lambda: file.read1(size), b"")
            else:
                yield from iter(lambda: raw.read(size), b"")
        except EOFError:
            self.is_cut_off = True
        except (zlib.error, gzip.BadGzipFile) as error:
            raise self._damaged() from error

    def _zstd_pieces(self, raw: BufferedReader, size: int) -> Iterator[bytes]:
        """Frame by frame, since the library's stream reader takes a cut for the end."""
        import zstandard

        decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_LARGEST_WINDOW)
        while raw.peek(1):
            frame = decompressor.decompressobj()
            while not frame.eof:
                if not (data := raw.read(_ZSTD_INPUT_BYTES)):
                    raise EOFError
                try:
                    plain = frame.decompress(data)
                except zstandard.ZstdError as error:
                    raise self._damaged() from error
                yield from (plain[at : at + size] for at in range(0, len(plain), size))
            raw.seek(-len(frame.unused_data), 1)

    def _damaged(self) -> InputError:
        return InputError(self.path, f"the {self.compression} file is damaged", "copy it again")

    def _check_limits(self, consumed: int, produced: int) -> None:
        if produced > MAX_PLAIN_BYTES:
            limit = f"{MAX_PLAIN_BYTES >> 30} GiB"
        elif produced > max(EXPANSION_IS_FREE_UP_TO, MAX_EXPANSION * consumed):
            limit = f"{MAX_EXPANSION} times its size"
        else:
            return
        raise InputError(
            self.path,
            f"it expands to over {limit}, far more than a trace or a log does",
            "if you trust it, decompress it yourself",
        )


def _gathered(pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
    held: list[bytes] = []
    length = 0
    for piece in pieces:
        held.append(piece)
        length += len(piece)
        if length >= size:
            yield b"".join(held)
            held, length = [], 0
    if length:
        yield b"".join(held)


def decompress(content: Content, target: Path) -> None:
    """For the forms that are of no use when cut off."""
    with target.open("wb") as file:
        for block in content:
            try:
                file.write(block)
                file.flush()
            except OSError as error:
                raise InputError(
                    content.path,
                    f"cannot decompress it into {target.parent} ({error.strerror})",
                    "set GPUPROBE_CACHE to a folder with more room",
                ) from error
    if content.is_cut_off:
        cause = f"the {content.compression} file is truncated"
        raise InputError(content.path, cause, "copy it again")
