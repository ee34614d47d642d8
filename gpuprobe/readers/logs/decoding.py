"""From a file's bytes to blocks of whole lines in UTF-8, in bounded memory."""

import codecs
import zlib
from collections.abc import Iterable, Iterator

import re2  # type: ignore[import-untyped]

from gpuprobe.readers.logs.wrappers import Unwrapper
from gpuprobe.util.words import counted

BLOCK_BYTES = 1 << 22
LONGEST_LINE = 1 << 18  # The engines' settings, their longest lines of use, take a tenth of it.
# Escapes, or journald's arrays of numbers, make a wrapped line up to six times as long.
_LONGEST_WRAPPED_LINE = 8 * LONGEST_LINE
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_INPUT_BYTES = 1 << 18
_SAMPLE_BYTES = 64
# A shell may write a header in UTF-16, to which the server adds UTF-8.
_TELLING_BYTES = 16
_END_OF_UTF16 = re2.compile(rb"\n\x00?[\t-\r\x1b -~]{%d}" % _TELLING_BYTES)


class _Gzip:
    """Unpacks any number of members, and passes on what is not one."""

    def __init__(self) -> None:
        self.member: zlib._Decompress | None = None
        self.is_damaged = False
        self._is_plain = False
        self._held = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        at, data, self._held = 0, self._held + data, b""
        while at < len(data) and not self.is_damaged:
            if self.member:
                given = data[at : at + _GZIP_INPUT_BYTES]
                yield from self._unpack(self.member, given)
                at += len(given) - len(self.member.unused_data)
                self.member = None if self.member.eof else self.member
            elif self._is_plain or not _GZIP_MAGIC.startswith(data[at : at + 2]):
                self._is_plain = True
                yield data[at : at + BLOCK_BYTES]
                at += BLOCK_BYTES
            elif at + 1 == len(data):
                self._held = data[at:]
                return
            else:
                self.member = zlib.decompressobj(zlib.MAX_WBITS | 16)

    def _unpack(self, member: "zlib._Decompress", data: bytes) -> Iterator[bytes]:
        before, given, produced = member.copy(), data, 0
        try:
            while not member.eof and (plain := member.decompress(data, BLOCK_BYTES)):
                yield plain
                data, produced = member.unconsumed_tail, produced + len(plain)
        except zlib.error:
            self.is_damaged = True
            yield from _up_to_damage(before, given, produced)


def _up_to_damage(member: "zlib._Decompress", data: bytes, seen: int) -> Iterator[bytes]:
    """zlib drops all the output of the call that fails, so this goes again a byte at a time."""
    pieces = []
    try:
        for at in range(len(data)):
            plain = member.decompress(data[at : at + 1])
            pieces.append(plain[seen:])
            seen = max(seen - len(plain), 0)
    except zlib.error:
        yield b"".join(pieces)


class _Utf8:
    def __init__(self) -> None:
        self._sample: bytes | None = b""
        self._utf16: codecs.IncrementalDecoder | None = None
        self._held = b""

    def feed(self, data: bytes, is_last: bool = False) -> bytes:
        if self._sample is not None:
            data = self._sample = self._sample + data
            if len(data) < _SAMPLE_BYTES and not is_last:
                return b""
            self._sample = None
            if encoding := _utf16_of(data[:_SAMPLE_BYTES]):
                self._utf16 = codecs.getincrementaldecoder(encoding)("ignore")
            data = data.removeprefix(codecs.BOM_UTF8)
        if utf16 := self._utf16:
            data = self._held + data
            if found := _END_OF_UTF16.search(data):
                self._utf16, end = None, found.end() - _TELLING_BYTES
                return utf16.decode(data[:end]).encode() + b"\n" + self.feed(data[end:])
            end = len(data) if is_last else max(len(data) - _TELLING_BYTES - 1, 0)
            self._held = data[end:]
            return utf16.decode(memoryview(data)[:end]).encode()
        # A file that was truncated under its writer begins with a hole.
        return data.translate(None, b"\0") if b"\0" in data else data


def _utf16_of(sample: bytes) -> str | None:
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if abs(even - odd) <= len(sample) // 4:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


class _Lines:
    """Holds back a line until it ends. Of one that is too long, only the beginning is kept."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._held = bytearray()

    def feed(self, data: bytes) -> bytes:
        end = data.rfind(b"\n") + 1
        if end == len(data) and not self._held:
            return data
        lines = b""
        if len(data) - end + (0 if end else len(self._held)) > self._longest:
            # A progress bar may go on for ever with no newline.
            end = data.rfind(b"\r", end) + 1 or end
            if not end and (held := self._held.rfind(b"\r") + 1):
                lines, self._held = bytes(self._held[:held]), self._held[held:]
        if end:
            lines, self._held = b"".join((self._held, memoryview(data)[:end])), bytearray()
        self._held += data[end : end + self._longest - len(self._held)]
        return lines

    def rest(self) -> bytes:
        held, self._held = bytes(self._held), bytearray()
        return held and held + b"\n"


class Decoder:
    def __init__(self) -> None:
        self._gzip, self._utf8, self._unwrapper = _Gzip(), _Utf8(), Unwrapper(LONGEST_LINE)
        self._wrapped, self._lines = _Lines(_LONGEST_WRAPPED_LINE), _Lines(LONGEST_LINE)
        self.unpacked = self.text_bytes = 0  # so far; a hole in a file is no text

    def feed(self, data: bytes) -> Iterator[bytes]:
        for plain in self._gzip.feed(data):
            text = self._utf8.feed(plain)
            self.unpacked += len(plain)
            self.text_bytes += len(text)
            yield from self._lines_of([self._wrapped.feed(text)])

    @property
    def is_cut_off(self) -> bool:
        return self._gzip.member is not None

    def finish(self) -> Iterator[bytes]:
        last = self._wrapped.feed(self._utf8.feed(b"", is_last=True))
        yield from self._lines_of([last, self._wrapped.rest()])
        yield self._lines.feed(self._unwrapper.rest().replace(b"\r", b"\n")) + self._lines.rest()

    def _lines_of(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in filter(None, blocks):
            text = self._unwrapper.feed(block)
            if b"\xa0" in text:  # A log that was copied from a web page has no-break spaces.
                text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")
            # Each state of a progress bar becomes a line. Empty lines mean nothing.
            yield self._lines.feed(text.replace(b"\r", b"\n"))

    @property
    def has_lost_lines(self) -> bool:
        return self._unwrapper.lost_lines > 0

    def caveats(self) -> list[str]:
        found = []
        if lost := self._unwrapper.lost_lines:
            found.append(
                f"journalctl left out {counted(lost, 'line')}, which may hold the engine's "
                "settings, a restart or a failure. Export the log again with "
                "`journalctl --all -o json`."
            )
        if self._gzip.is_damaged:
            found.append("The gzip file is damaged, so the log's end may be missing.")
        elif self.is_cut_off:
            found.append("The gzip file is cut off, so the log's end is missing.")
        return found
