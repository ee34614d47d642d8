"""From pieces of a log in UTF-8 to blocks of whole lines, in bounded memory."""

from gpuprobe.readers.logs.wrappers import Unwrapper
from gpuprobe.util.words import counted

LONGEST_LINE = 1 << 18  # The engines' settings, their longest lines of use, take a tenth of it.
# Escapes, or journald's arrays of numbers, make a wrapped line up to six times as long.
_LONGEST_WRAPPED_LINE = 8 * LONGEST_LINE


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
        self._unwrapper = Unwrapper(LONGEST_LINE)
        self._wrapped, self._lines = _Lines(_LONGEST_WRAPPED_LINE), _Lines(LONGEST_LINE)

    def feed(self, data: bytes) -> bytes:
        # A file that was truncated under its writer, as by logrotate, begins with a hole.
        text = data.translate(None, b"\0") if b"\0" in data else data
        return self._lines_of(self._wrapped.feed(text))

    def finish(self) -> bytes:
        last = self._lines_of(self._wrapped.rest())
        last += self._lines.feed(self._unwrapper.rest().replace(b"\r", b"\n"))
        return last + self._lines.rest()

    def _lines_of(self, block: bytes) -> bytes:
        text = block and self._unwrapper.feed(block)
        if b"\xa0" in text:  # A log that was copied from a web page has no-break spaces.
            text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")
        # Each state of a progress bar becomes a line. Empty lines mean nothing.
        return self._lines.feed(text.replace(b"\r", b"\n"))

    @property
    def has_lost_lines(self) -> bool:
        return self._unwrapper.lost_lines > 0

    def caveats(self) -> list[str]:
        if not (lost := self._unwrapper.lost_lines):
            return []
        return [
            f"journalctl left out {counted(lost, 'line')}, which may hold the engine's settings, "
            "a restart or a failure. Export the log again with `journalctl --all -o json`."
        ]
