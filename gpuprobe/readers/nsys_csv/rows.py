"""The rows under one header. Samples show how numbers are written, and pandas reads them all."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from gpuprobe.readers.nsys_csv.columns import CUT, CUT_REMEDY
from gpuprobe.readers.nsys_csv.headers import (
    NANOSECONDS_IN,
    TEXT_COLUMNS,
    TIME_COLUMNS,
    WRITE_AGAIN,
    Header,
    split,
)
from gpuprobe.readers.nsys_csv.numbers import STYLES, Style, largest_of, rounding
from gpuprobe.util.columns import UNKNOWN, Ints
from gpuprobe.util.errors import InputError

_SAMPLE_BYTES = 1 << 13
_MAY_BE_EMPTY = ("corrid", "ctx", "strm", "result")
_LARGEST = 2**61
# Other ways to write a space or an apostrophe between thousands.
_MARKS = {b"\xc2\xa0": b" ", b"\xe2\x80\xaf": b" ", b"\xe2\x80\x99": b"'"}

_Row = tuple[int, dict[str, str]]  # a line's number, and its cells that hold numbers


class Rows:
    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header = path, header
        self.texts: dict[str, dict[str, int]] = {n: {} for n in TEXT_COLUMNS if n in header.places}
        self._numeric = [name for name in header.places if name not in TEXT_COLUMNS]
        self._scales = {name: self._scale(name) for name in self._numeric}
        self._safe_digits = {n: len(str(_LARGEST // s)) - 1 for n, s in self._scales.items()}
        self._styles = list(STYLES)
        # For each column of times. Its cells with an exponent were rounded by another hand.
        self._largest: dict[tuple[str, bool], list[Decimal]] = defaultdict(list)
        self._parts: dict[str, list[Ints]] = {name: [] for name in header.places}

    def _scale(self, name: str) -> int:
        if name not in TIME_COLUMNS:
            return 1
        if scale := NANOSECONDS_IN.get(self.header.units[name]):
            return scale
        cause = f'the column "{self._title(name)}" names no unit of time that gpuprobe knows'
        raise InputError(self.path, cause, WRITE_AGAIN)

    def _title(self, name: str) -> str:
        return self.header.titles[self.header.places[name]]

    def columns(self) -> dict[str, Ints]:
        """Times in nanoseconds, and texts as indexes into `texts`."""
        none = np.empty(0, np.int64)
        return {name: np.concatenate([none, *parts]) for name, parts in self._parts.items()}

    def add(self, data: bytes, first_line: int) -> None:
        """`data` is whole lines."""
        if not data.isascii():
            for mark, plain in _MARKS.items():
                data = data.replace(mark, plain)
        for rows in (self._sample, self._rows):
            # Where pandas finds what the sample did not, a look at every row names the cell.
            checked = list(rows(data, first_line))
            if not checked:
                continue
            style = self._choose_style(checked)
            is_grouped = any(style.thousands in c for _, row in checked for c in row.values())
            with suppress(ValueError, TypeError, OverflowError):
                for name, column in self._parse(data, style, is_grouped).items():
                    self._parts[name].append(column)
                self._keep_largest(checked, style)
                return
        if checked:
            cause = f"the CSV is damaged at or after line {first_line:,}"
            raise InputError(self.path, cause, WRITE_AGAIN)

    def _sample(self, data: bytes, first_line: int) -> Iterator[_Row]:
        head_end = data.find(b"\n", _SAMPLE_BYTES) + 1 or len(data)
        tail_start = max(head_end, data.rfind(b"\n", 0, -_SAMPLE_BYTES) + 1)
        yield from self._rows(data[:head_end], first_line)
        yield from self._rows(data[tail_start:], first_line + data.count(b"\n", 0, tail_start))

    def _rows(self, data: bytes, first_line: int) -> Iterator[_Row]:
        header = self.header
        for number, line in enumerate(data.decode().split("\n"), first_line):
            if not line.strip(f' "{header.delimiter}'):
                continue
            cells = split(line, header.delimiter)
            if len(cells) <= max(header.places.values()) or any(cells[len(header.titles) :]):
                cause = f"line {number:,} does not have the header's {len(header.titles)} cells"
                raise InputError(self.path, cause, WRITE_AGAIN)
            for name in self.texts:
                if not cells[header.places[name]]:
                    raise self._bad_cell(number, name, "", "is empty")
            yield number, {name: cells[header.places[name]] for name in self._numeric}

    def _fits(self, style: Style, name: str, cell: str) -> bool:
        if not cell:
            return name in _MAY_BE_EMPTY
        value = style.value(cell)
        if value is None or abs(value) * self._scales[name] >= _LARGEST:
            return False
        if name in TIME_COLUMNS:
            return self._scales[name] > 1 or value == int(value)
        # An id or a count is of no use once it has been rounded, as in 1.2E+07.
        return value == int(value) and value >= 0 and rounding([value]) <= 1

    def _choose_style(self, rows: Sequence[_Row]) -> Style:
        telling = [
            (number, name, cell)
            for number, cells in rows
            for name, cell in cells.items()
            if not (cell.isascii() and cell.isdecimal() and len(cell) <= self._safe_digits[name])
        ]
        for number, name, cell in telling:
            self._styles = [style for style in self._styles if self._fits(style, name, cell)]
            if not self._styles:
                problem = "is not a number like those of the other rows, or has lost digits"
                raise self._bad_cell(number, name, cell, problem)
        style = self._styles[0]
        if style == STYLES[0] and self.header.delimiter == ",":
            return style
        for number, name, cell in telling:
            if len({other.value(cell) for other in self._styles}) > 1:
                problem = "may have a decimal mark or a thousands separator"
                raise self._bad_cell(number, name, cell, problem)
        # nsys gives such a time decimals, which a spreadsheet in another language takes for groups.
        scaled = [cell for cell in telling if self._scales[cell[1]] > 1]
        if not any(style.decimal in cell for _, _, cell in scaled):
            for number, name, cell in scaled:
                if "." in cell:
                    problem = "may be a decimal that a spreadsheet took for thousands"
                    raise self._bad_cell(number, name, cell, problem)
        return style

    def _bad_cell(self, line: int, name: str, cell: str, problem: str) -> InputError:
        where = f'line {line:,}: "{cell[:40]}" under {self._title(name)}'
        if cell.endswith(CUT):
            return InputError(self.path, f"{where} was cut to fit its column", CUT_REMEDY)
        return InputError(self.path, f"{where} {problem}", WRITE_AGAIN)

    def _parse(self, data: bytes, style: Style, is_grouped: bool) -> dict[str, Ints]:
        places = self.header.places
        frame = pd.read_csv(
            io.BytesIO(data),
            sep=self.header.delimiter,
            header=None,
            usecols=list(places.values()),
            dtype={places[name]: "category" for name in self.texts},
            decimal=style.decimal,
            thousands=style.thousands if is_grouped else None,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        ).dropna(how="all")
        columns = {name: self._numbers(name, frame[places[name]]) for name in self._numeric}
        for name, known in self.texts.items():
            cells = frame[places[name]].cat
            ids = [known.setdefault(str(text).strip(), len(known)) for text in cells.categories]
            if (cells.codes < 0).any():
                raise ValueError(name)
            columns[name] = np.array(ids, np.int64)[cells.codes]
        return columns

    def _numbers(self, name: str, cells: "pd.Series[float]") -> Ints:
        values, scale = cells.to_numpy(), self._scales[name]
        if values.dtype.kind not in "if" and len(values):
            raise ValueError(name)
        if name in _MAY_BE_EMPTY and values.dtype.kind == "f":
            values = np.where(np.isnan(values), UNKNOWN, values)
        if not (np.abs(values.astype(float)) < _LARGEST // scale).all():
            raise ValueError(name)
        if values.dtype.kind != "f":
            return values.astype(np.int64) * scale
        nearest = np.rint(values * scale)
        if scale == 1 and (np.abs(nearest - values) > 0.01).any():
            raise ValueError(name)
        return nearest.astype(np.int64)

    def _keep_largest(self, sample: Sequence[_Row], style: Style) -> None:
        for _, cells in sample:
            for name in cells.keys() & {"start", "duration"}:
                if (value := style.value(cells[name])) is not None:
                    self._largest[name, "e" in cells[name].lower()].append(value)
        for key, values in self._largest.items():
            self._largest[key] = largest_of(values)

    @property
    def rounding_ns(self) -> int:
        """How finely the times are given."""
        steps = (rounding(some) * self._scales[name] for (name, _), some in self._largest.items())
        return max([1, *map(int, steps)])
