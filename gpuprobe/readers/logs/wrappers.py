"""Takes lines out of JSON entries, and joins those that a container runtime has split."""

import re
from contextlib import suppress

import msgspec


class _Entry(msgspec.Struct, gc=False):
    # Docker's json-file. A line of over 16 KiB takes several entries.
    log: str | None = None
    stream: str = ""
    # journald gives the bytes as numbers if any cannot be printed, as in colours and bars.
    # Without --all, it gives null for a line of 4 KiB or more.
    MESSAGE: str | list[int] | msgspec.UnsetType | None = msgspec.UNSET
    # vLLM's own JSON format.
    message: str | None = None
    levelname: str | None = None
    asctime: str = ""
    processName: str = ""
    process: int = 0


_ENTRIES = msgspec.json.Decoder(_Entry)
_JSON_LINES = re.compile(rb"\n(\{[^\n]*(?:\n\{[^\n]*)*)")
_CRI_TIME = rb"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)"
_CRI_LINE = re.compile(_CRI_TIME + rb" (std(?:out|err)) ([FP]) ?([^\n]*)\n")
_CRI_TAG = re.compile(rb" std(?:out|err) [FP]")
_CRI_PARTIAL = re.compile(rb"P (?<= std(?:out|err) P )")  # The rarest letter is sought first.
_CRI_SAMPLE_BYTES = 1 << 15
_BLOB = re.compile(rb"blob data\]")  # journalctl's text has it for a line that it will not print.


class Unwrapper:
    """Prefixes that leave a line whole stay on it: only the few lines of use are parsed."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._partial: dict[bytes, bytes] = {}  # by stream
        self.lost_lines = 0  # that journalctl left out

    def feed(self, lines: bytes) -> bytes:
        self.lost_lines += len(_BLOB.findall(lines))
        if b"\x1e" in lines:  # `journalctl -o json-seq` begins each entry with it.
            lines = lines.replace(b"\x1e", b"")
        # A search for one byte is many times as fast as one for two.
        if b"{" in lines and (lines.startswith(b"{") or b"\n{" in lines):
            return self._without_json(lines)
        return self._joined(lines)

    def rest(self) -> bytes:
        partial, self._partial = self._partial, {}
        return b"".join(line + b"\n" for line in partial.values())

    def _join(self, stream: bytes, piece: bytes, is_last: bool) -> bytes:
        held = self._partial.pop(stream, b"")
        if is_last:
            return held + piece
        self._partial[stream] = held + piece[: self._longest - len(held)]
        return b""

    def _joined(self, lines: bytes) -> bytes:
        # Every line of such a file has the tag, so its beginning tells whether to search.
        if not (self._partial or _CRI_TAG.search(lines, 0, _CRI_SAMPLE_BYTES)):
            return lines
        pieces: list[bytes] = []
        at = scanned = 0
        while scanned < len(lines):
            if not self._partial:
                if not (found := _CRI_PARTIAL.search(lines, scanned)):
                    break
                scanned = lines.rfind(b"\n", 0, found.start()) + 1
            if line := _CRI_LINE.match(lines, scanned):
                stream, tag, text = line.groups()
                text = text + b"\n" if tag == b"F" else text
                pieces += lines[at:scanned], self._join(stream, text, tag == b"F")
                at = scanned = line.end()
            else:
                scanned = lines.find(b"\n", scanned) + 1 or len(lines)
        return b"".join([*pieces, lines[at:]]) if at else lines

    def _without_json(self, lines: bytes) -> bytes:
        with suppress(ValueError, RecursionError):
            return self._text_of(_ENTRIES.decode_lines(lines))
        # Plain text and JSON alternate in these parts, each of which lacks its last newline.
        parts = _JSON_LINES.split(b"\n" + lines)
        return b"".join(
            self._text_of(_entries_of(part)) if index % 2 else part and self._plain(part)
            for index, part in enumerate(parts)
        )

    def _plain(self, part: bytes) -> bytes:
        return self._joined(part.strip(b"\n") + b"\n") if part != b"\n" else b""

    def _text_of(self, entries: list[_Entry]) -> bytes:
        whole = [entry.log for entry in entries if entry.log and entry.log[-1] == "\n"]
        if len(whole) == len(entries) and not self._partial:
            return "".join(whole).encode()
        messages = [entry.MESSAGE for entry in entries if isinstance(entry.MESSAGE, (str, list))]
        if len(messages) == len(entries):
            with suppress(ValueError):
                lines = [m.encode() if isinstance(m, str) else bytearray(m) for m in messages]
                return b"\n".join([*lines, b""])
        return b"".join(map(self._line_of, entries))

    def _line_of(self, entry: _Entry) -> bytes:
        if entry.log is not None:
            return self._join(entry.stream.encode(), entry.log.encode(), entry.log.endswith("\n"))
        if isinstance(entry.MESSAGE, str):
            return entry.MESSAGE.encode() + b"\n"
        self.lost_lines += entry.MESSAGE is None
        if isinstance(entry.MESSAGE, list):
            with suppress(ValueError):
                return bytes(entry.MESSAGE) + b"\n"
        if entry.message is None or entry.levelname is None:
            return b""
        stamp = re.sub(r"^\d{4}-", "", entry.asctime)
        head = f"({entry.processName} pid={entry.process}) {entry.levelname} {stamp} [json:0] "
        return "".join(f"{head}{line}\n" for line in entry.message.splitlines()).encode()


def _entries_of(lines: bytes) -> list[_Entry]:
    lines = lines.decode(errors="ignore").encode()
    with suppress(ValueError, RecursionError):
        return _ENTRIES.decode_lines(lines)
    entries = []
    for line in lines.split(b"\n"):
        # An entry that was cut short still holds the beginning of its line.
        for ending in (b"", b'\\n"}'):
            try:
                entries.append(_ENTRIES.decode(line.rstrip() + ending))
                break
            except (ValueError, RecursionError):
                continue
    return entries
