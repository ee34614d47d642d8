"""Opens every input: unpacks gzip and zstd, and turns text into UTF-8.

Text is UTF-8 unless a byte-order mark says UTF-16, as Windows PowerShell's `>` writes.
"""

import gzip
import re
import zlib
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from io import BufferedReader
from pathlib import Path

import webencodings

from gpuprobe.util.errors import InputError
from gpuprobe.util.progress import stage

BLOCK_BYTES = 1 << 19  # What is decoded from a block should still fit in the processor's cache.
MAX_PLAIN_BYTES = 256 << 30
# Real traces shrink 5 to 50 times. A small file may shrink by any amount.
MAX_EXPANSION = 500
EXPANSION_IS_FREE_UP_TO = 256 << 20
# How far a file is searched for its first line or event of use. A job may print much before that.
SEARCHED_BYTES = 64 << 20

_MOST_DOCUMENT_BYTES = 1 << 30
# The end of a line of one byte to a character. Read as UTF-16, it would pass for Chinese.
_LINE_OF_UTF8 = re.compile(rb"\n(?<=[\t\r\x1b -~]{32}\n)(?!\0)")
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


def text_decoder(errors: str = "replace") -> webencodings.IncrementalDecoder:
    """For text that comes in pieces. `errors` is as in `bytes.decode`."""
    return webencodings.IncrementalDecoder(webencodings.UTF8, errors)


def as_utf8(decoder: webencodings.IncrementalDecoder, block: bytes, path: Path) -> bytes:
    text: str = decoder.decode(block)
    if decoder.encoding not in (None, webencodings.UTF8) and _LINE_OF_UTF8.search(block):
        remedy = "give each part as a file of its own, or write all of it as UTF-8"
        raise InputError(path, "it begins in UTF-16 and goes on in UTF-8", remedy)
    return text.encode()


class Content:
    """Iterating gives the plain bytes in blocks of about BLOCK_BYTES, and shows the progress.

    A pipe can be read only once. `stream` is one that is open already.
    """

    def __init__(self, path: Path, stream: BufferedReader | None = None) -> None:
        self.path, self._stream = path, stream
        #: Set once the blocks have run out: the compressed stream ended early.
        self.is_cut_off = False

    @cached_property
    def compression(self) -> str | None:
        with self.path.open("rb") as raw:
            return compression_of(raw.read(4))

    def __iter__(self) -> Iterator[bytes]:
        return self._blocks(BLOCK_BYTES, looks_ahead=True)

    def utf8(
        self, errors: str = "replace", size: int = BLOCK_BYTES, is_search: bool = False
    ) -> Iterator[bytes]:
        """Its text, in blocks. A search stops early, so what lies further on is not checked."""
        decoder, follows_ascii = text_decoder(errors), False
        for block in self._blocks(size, looks_ahead=not is_search):
            # Nearly all of a trace is ASCII, which would come back as it went in.
            yield block if follows_ascii and block.isascii() else as_utf8(decoder, block, self.path)
            follows_ascii = decoder.encoding is webencodings.UTF8 and block[-1:].isascii()
        yield decoder.decode(b"", final=True).encode()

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

    def _blocks(self, size: int, looks_ahead: bool = False) -> Generator[bytes, None, None]:
        with self._stream or self.path.open("rb") as raw:
            self.compression = compression_of(raw.peek(4))
            total = self.path.stat().st_size if raw.seekable() and not self._stream else 0
            with stage(f"Reading {self.path.name}", total) as advance:
                consumed = produced = 0
                for block in _gathered(self._pieces(raw, size), size):
                    produced += len(block)
                    position = raw.tell() if total else produced
                    advance(position - consumed)
                    consumed = position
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
        data = b""
        while data or raw.peek(1):
            frame = decompressor.decompressobj()
            while not frame.eof:
                if not (data := data or raw.read(_ZSTD_INPUT_BYTES)):
                    raise EOFError
                try:
                    plain, data = frame.decompress(data), b""
                except zstandard.ZstdError as error:
                    raise self._damaged() from error
                yield from (plain[at : at + size] for at in range(0, len(plain), size))
            data = frame.unused_data

    def refuse_if_cut_off(self) -> None:
        if self.is_cut_off:
            cause = f"the {self.compression} file is truncated"
            raise InputError(self.path, cause, "copy it again")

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
    content.refuse_if_cut_off()


def read_text(path: Path, errors: str = "replace", most_bytes: int = _MOST_DOCUMENT_BYTES) -> str:
    """The whole of a file or a pipe, for the forms that are of no use when cut off."""
    content, text = Content(path), bytearray()
    try:
        for block in content.utf8(errors):
            text += block
            if len(text) > most_bytes:
                cause = f"it holds over {most_bytes >> 20:,} MiB, far more than such a file does"
                raise InputError(path, cause, "check that it is the right file")
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        line = text.count(b"\n") + error.object.count(b"\n", 0, error.start) + 1
        raise InputError(path, f"line {line}: it is not UTF-8", "save it as UTF-8") from error
    content.refuse_if_cut_off()
    return text.decode()


def unreadable(path: Path, error: OSError) -> InputError:
    cause = (error.strerror or "it cannot be read").lower()
    return InputError(Path(error.filename or path), cause, "check the path")
