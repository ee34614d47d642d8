"""Which report of `nsys stats` a line is the header of, and where its columns are."""

import csv
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from gpuprobe.readers.nsys_csv.columns import header_as_csv
from gpuprobe.util.errors import InputError

#: nsys prints it before each report.
BANNER = re.compile(r'"?(Processing|Using|Exporting) \[[^\n]*\.py[^\n]*\]|"?SKIPPED: ')
NANOSECONDS_IN = {
    **dict.fromkeys(("ns", "nsec"), 1),
    **dict.fromkeys(("us", "usec", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"), 10**3),
    **dict.fromkeys(("ms", "msec"), 10**6),
    **dict.fromkeys(("s", "sec"), 10**9),
}
TIME_COLUMNS = ("start", "duration", "totaltime")
TEXT_COLUMNS = ("name", "device", "category")
WRITE_AGAIN = "give the file as `nsys stats --format csv` wrote it"

# The header of every report has a column with a unit.
_UNIT = re.compile(rf"(?i)\(({'|'.join(NANOSECONDS_IN)}|%|[KMG]i?B)\)[ \"']*([,;\t|]|$)")
_TITLE = re.compile(r"(.*?)(?:\((.*)\))?", re.DOTALL)
_SYNONYMS = {
    "numcalls": "calls",
    "operation": "name",
    "kernelname": "name",
}


class Kind(Enum):
    """The columns that each report must have. The first that fits is taken."""

    GPU_TRACE = ("start", "duration", "corrid", "device", "strm", "name")
    API_TRACE = ("start", "duration", "corrid", "pid", "name")
    MIXED_SUM = ("totaltime", "instances", "category", "name")
    API_SUM = ("totaltime", "calls", "name")
    KERNEL_SUM = ("totaltime", "instances", "name")
    LAUNCHED_KERNEL_SUM = ("count", "qcount", "name")


_OPTIONAL = {Kind.GPU_TRACE: ("ctx",), Kind.API_TRACE: ("result",)}
# Summaries of other things than kernels that share their columns.
_NOT_OF_KERNELS = {"source", "style", "range"}


@dataclass(frozen=True)
class Header:
    kind: Kind
    delimiter: str
    titles: list[str]
    places: dict[str, int]  # of the columns that are read
    units: dict[str, str]


def recognises(head: str, path: Path) -> bool:
    """By nsys's banner, or by the header of a report that is read."""
    try:
        return any(
            BANNER.match(line) or (is_a_header(line) and parse_header(line, path))
            for line in head.splitlines()
        )
    except InputError:  # Such a report, with a column missing.
        return True


def has_a_table(head: str, path: Path) -> bool:
    """For a file that is no server's log, since one may end in nsys's columns.

    It may be another of nsys's reports, or just as well what nvidia-smi printed.
    """
    lines = head.splitlines()
    columns = filter(None, map(header_as_csv, lines))
    return any(map(is_a_header, lines)) or any(parse_header(line, path) for line in columns)


def is_a_header(line: str) -> bool:
    """Of any report, whether or not it is read."""
    return _UNIT.search(line) is not None and max(map(line.count, ",;\t|")) >= 2


def parse_header(line: str, path: Path) -> Header | None:
    delimiter = max(",;\t|", key=line.count)
    titles = split(line, delimiter)
    places: dict[str, int] = {}
    units: dict[str, str] = {}
    for place, title in enumerate(titles):
        parts = _TITLE.fullmatch(title.lower())
        assert parts, "the pattern matches any text"
        name = re.sub(r"[\W_]", "", parts[1])
        name = _SYNONYMS.get(name, name)
        places.setdefault(name, place)
        units.setdefault(name, (parts[2] or "").strip())
    for kind in Kind:
        if set(kind.value) <= set(places) and not _NOT_OF_KERNELS & set(places):
            wanted = (*kind.value, *_OPTIONAL.get(kind, ()))
            read = {name: places[name] for name in wanted if name in places}
            return Header(kind, delimiter, titles, read, units)
    if "corrid" in places and {"strm", "grdx", "tpri"} & set(places):
        kind = Kind.API_TRACE if "tpri" in places else Kind.GPU_TRACE
        missing = ", ".join(name.capitalize() for name in kind.value if name not in places)
        raise InputError(path, f"the CSV has no column {missing}", WRITE_AGAIN)
    return None


def split(line: str, delimiter: str) -> list[str]:
    """No cells at all if the line is beyond the csv module, or ends inside quotes."""
    if line.count('"') % 2 and delimiter != "\t":
        return []
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
