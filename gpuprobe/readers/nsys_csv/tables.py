"""Finds the tables in the output of `nsys stats`, among its banners and a spreadsheet's notes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuprobe.readers.nsys_csv.columns import ROW, Columns, header_as_csv, whole_name
from gpuprobe.readers.nsys_csv.headers import (
    BANNER,
    WRITE_AGAIN,
    Kind,
    is_a_header,
    parse_header,
    split,
)
from gpuprobe.readers.nsys_csv.rows import Rows
from gpuprobe.util.columns import Ints
from gpuprobe.util.errors import ForeignFileError, InputError
from gpuprobe.util.files import SEARCHED_BYTES, Content

MAX_LINE_BYTES = 16 << 20

_CHUNK_BYTES = 8 << 20
# nsys begins each row with a number, so only the other lines need a look.
_OTHER_LINE = re.compile(rb'\n(?!"?\d)(?![ ",;\t|]*\n)([^\n]+)')
_MOST_NOTES_FIRST = 100_000  # lines that are no rows, before the first row of use
_SPREADSHEET_ROWS = 1 << 20
_CUDA_CALL = re.compile(r"_*(cuda|cu)[A-Z]")
_HOW_TO_WRITE = "run `nsys stats --format csv -r cuda_gpu_trace,cuda_api_trace`, or give the report"


@dataclass(frozen=True)
class Table:
    path: Path
    family: Path  # the same for files whose names say that they are of one capture
    kind: Kind
    columns: dict[str, Ints]
    texts: dict[str, list[str]]  # what the numbers in a column of text stand for
    rounding_ns: int
    is_cut_off: bool

    def __len__(self) -> int:
        return len(self.columns["name"])


def read_tables(path: Path, family: Path) -> list[Table]:
    content, scanner = Content(path), _Scanner(path)
    searched = 0
    for chunk, is_unfinished in _chunks(content):
        if content.compression and searched > SEARCHED_BYTES and not scanner.found:
            raise _no_table(path, f" in its first {SEARCHED_BYTES >> 20} MiB")
        searched += len(chunk)
        if is_unfinished and (content.is_cut_off or scanner.is_part_of_a_row(chunk)):
            scanner.is_cut_off = True
        else:
            scanner.scan(chunk)
    is_cut_off = scanner.is_cut_off or content.is_cut_off or scanner.lines == _SPREADSHEET_ROWS
    tables = [
        Table(
            path,
            family,
            rows.header.kind,
            rows.columns(),
            _texts(rows),
            rows.rounding_ns,
            is_cut_off,
        )
        for rows in scanner.found
    ]
    if useful := list(filter(_is_of_cuda, tables)):
        return useful
    if scanner.skipped:
        cause = f"nsys wrote no rows ({scanner.skipped})"
        raise ForeignFileError(path, cause, "give the report that it was made from")
    if tables:
        raise ForeignFileError(path, "the CSV has no rows of CUDA calls or kernels", _HOW_TO_WRITE)
    raise _no_table(path)


def _no_table(path: Path, where: str = "") -> ForeignFileError:
    return ForeignFileError(path, f"it holds no CSV of CUDA calls or kernels{where}", _HOW_TO_WRITE)


def _texts(rows: Rows) -> dict[str, list[str]]:
    texts = {name: list(known) for name, known in rows.texts.items()}
    of_calls = rows.header.kind in (Kind.API_TRACE, Kind.API_SUM)
    texts["name"] = [
        whole_name(name, rows.path, of_calls or bool(_CUDA_CALL.match(name)))
        for name in texts["name"]
    ]
    return texts


def _is_of_cuda(table: Table) -> bool:
    """The summaries of other libraries' calls have the same columns."""
    if table.kind == Kind.API_SUM:
        return any(map(_CUDA_CALL.match, table.texts["name"]))
    return len(table) > 0


def _chunks(content: Content) -> Iterator[tuple[bytes, bool]]:
    """Whole lines, each ending in a line feed, and whether that one had to be added."""
    held = bytearray()
    has_line_feeds = False
    for block in content.utf8():
        has_line_feeds = has_line_feeds or b"\n" in block
        held += block.replace(b"\r", b"" if has_line_feeds else b"\n")
        if len(held) >= _CHUNK_BYTES:
            end = held.rfind(b"\n") + 1
            if len(held) - end > MAX_LINE_BYTES:
                cause = f"a line is over {MAX_LINE_BYTES >> 20} MiB long"
                raise InputError(content.path, cause, WRITE_AGAIN)
            yield bytes(held[:end]), False
            del held[:end]
    end = held.rfind(b"\n") + 1
    yield bytes(held[:end]), False
    if held[end:].strip():
        yield bytes(held[end:]) + b"\n", True


class _Scanner:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.found: list[Rows] = []
        self.skipped = ""  # nsys's reason for writing no table
        self.lines = 0
        self.is_cut_off = False
        self._open: Rows | None = None
        self._columns: Columns | None = None  # if the latest table is laid out for a terminal
        self._notes = 0

    def is_part_of_a_row(self, line: bytes) -> bool:
        if self._open and self._columns:
            return self._columns.is_part_of_a_row(line.decode().rstrip("\n"))
        if self._open is None or _OTHER_LINE.match(b"\n" + line):
            return False
        header = self._open.header
        cells = split(line.decode().rstrip("\n"), header.delimiter)
        return len(cells) < len(header.titles) or not cells[header.places["name"]]

    def scan(self, chunk: bytes) -> None:
        done = 0
        for match in _OTHER_LINE.finditer(b"\n" + chunk):
            line = match[1].decode().lstrip("\ufeff")
            if self._columns and ROW.match(line):
                continue
            as_csv = header_as_csv(line)
            ends_table = bool(as_csv or BANNER.match(line)) or is_a_header(line)
            if ends_table or not (self._columns or self._is_a_row(line)):
                self._take(chunk[done : match.start()])
                self.lines += 1
                done = match.end()
                self._count_note()
            if ends_table:
                self._begin(as_csv or line)
                self._columns = Columns(line) if as_csv else None
        self._take(chunk[done:])

    def _count_note(self) -> None:
        self._notes += 1
        if self._notes == _MOST_NOTES_FIRST and not any(rows.texts["name"] for rows in self.found):
            raise _no_table(self.path, f" in its first {_MOST_NOTES_FIRST:,} lines")

    def _is_a_row(self, line: str) -> bool:
        """As opposed to a note, which fills one cell."""
        if self._open is None:
            return False
        header = self._open.header
        cells = split(line, header.delimiter)
        return sum(map(bool, cells)) > min(2, len(header.places) - 1) or (
            len(cells) >= len(header.titles) and any(cells[1:])
        )

    def _take(self, data: bytes) -> None:
        if self._open and data:
            self._open.add(self._columns.as_csv(data) if self._columns else data, self.lines + 1)
        self.lines += data.count(b"\n")

    def _begin(self, line: str) -> None:
        if line.startswith("SKIPPED: "):
            self.skipped = self.skipped or line.removeprefix("SKIPPED: ").strip(" .")[-200:]
        header = parse_header(line, self.path)
        self._open = Rows(self.path, header) if header else None
        if self._open:
            self.found.append(self._open)
