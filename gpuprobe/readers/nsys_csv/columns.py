"""The columns and boxes that `nsys stats` prints for a terminal, as lines of CSV."""

import re
from pathlib import Path

from gpuprobe.util.errors import InputError

CUT = "\N{HORIZONTAL ELLIPSIS}"  # nsys ends what does not fit its column with it.
CUT_REMEDY = "run `nsys stats --format csv`, which cuts nothing, or give the report"
#: A row begins with a number.
ROW = re.compile(rf"[\s|]*-?\d[\d.,' \xa0\u202f]*?{CUT}?(?:\s\s|\t| \|)")

_GAP = re.compile(r" \| |\s{2,}")
_UNIT = re.compile(r"\((?:[nuµm]?s|[num]?sec|%|[KMG]i?B)\)$")
_RULE = re.compile(r"[\s+-]*--[\s+-]*")
_FEWEST_COLUMNS = 3
_CALL = re.compile(rf"(_*(?:cuda|cu)(?=[A-Z{CUT}]))(\w*?)(?:_[a-z\d_]*)?{CUT}")
# The calls that count, by the shortest beginning that no other call has.
_CALLS_BY_BEGINNING = {
    "GraphL": "GraphLaunch",
    "LaunchK": "LaunchKernel",
    "LaunchC": "LaunchCooperativeKernel",
    "Memc": "Memcpy",
    "Mems": "Memset",
    "StreamBeginC": "StreamBeginCapture",
    "StreamBeginR": "StreamBeginRecapture",
    "StreamEnd": "StreamEndCapture",
}
_SHORTEST_TELLING_KERNEL = 64


def _cells(line: str) -> list[str]:
    return [cell for part in _GAP.split(line.strip().strip("|")) if (cell := part.strip("| "))]


def _as_csv(cells: list[str]) -> str:
    return '"' + '","'.join(cell.replace('"', '""') for cell in cells) + '"'


def header_as_csv(line: str) -> str | None:
    """None unless it is the header of columns or boxes."""
    if ")" not in line or any(mark in line for mark in ",;\t"):
        return None
    titles = _cells(line)
    is_header = len(titles) >= _FEWEST_COLUMNS and not ROW.match(line)
    return _as_csv(titles) if is_header and any(map(_UNIT.search, titles)) else None


class Columns:
    """Under one header. Cells may be empty, so the rule below it says where each lies."""

    def __init__(self, header: str) -> None:
        self._count = len(_cells(header))
        self._places: list[slice] = []
        self._gaps: list[int] = []
        self._is_over = self._is_padded = False

    def as_csv(self, data: bytes) -> bytes:
        """Line for line. Those that are not rows become empty."""
        return "\n".join(map(self._line, data.decode().split("\n"))).encode()

    def is_part_of_a_row(self, line: str) -> bool:
        """For a last line with no end."""
        if self._is_over or not re.match(r"[\s|]*\d", line):
            return False
        if self._is_padded:
            return len(line) < self._places[-1].stop
        cells = self._split(line)
        return len(cells) < self._count or not cells[-1]

    def _line(self, line: str) -> str:
        if self._is_over:
            return ""
        if _RULE.fullmatch(line):
            self._is_over = bool(self._places)  # the end of a box, or another table's rule
            self._places = [slice(*dashes.span()) for dashes in re.finditer("-+", line)]
            self._gaps = [place.stop for place in self._places[:-1]]
            return ""
        if not ROW.match(line) and 2 * len(_cells(line)) <= max(self._count, _FEWEST_COLUMNS):
            return ""
        self._is_padded = bool(self._places) and len(line) >= self._places[-1].stop
        return _as_csv(self._split(line))

    def _split(self, line: str) -> list[str]:
        is_aligned = not "".join(line[at : at + 1] for at in self._gaps).strip(" |")
        if len(self._places) != self._count or not is_aligned:
            return _cells(line)  # Pasting has moved it, and an empty cell will be missed.
        cells = [line[place].strip() for place in self._places[:-1]]
        return [*cells, line[self._places[-1].start :].strip().removesuffix("|").strip()]


def whole_name(name: str, path: Path, is_call: bool) -> str:
    """As much of a name that nsys cut as says what it is, or an error."""
    name = re.sub(r"(?:\.\.\.|\ufffd|â€¦)$", CUT, name)
    if not name.endswith(CUT):
        return name
    if not is_call:
        if len(name) >= _SHORTEST_TELLING_KERNEL or name.startswith("[CUDA mem"):
            return name
    elif call := _CALL.fullmatch(name):
        prefix, stem = call.groups()
        for beginning, whole in _CALLS_BY_BEGINNING.items():
            if stem.startswith(beginning):
                return prefix + max(stem, whole, key=len)
        if not any(beginning.startswith(stem) for beginning in _CALLS_BY_BEGINNING):
            return name
    elif len(name) > len("cuda"):
        return name
    raise InputError(path, f'nsys cut the name "{name}" too short to tell what it is', CUT_REMEDY)
