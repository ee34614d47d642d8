"""Numbers as nsys writes them, and as spreadsheets do in any language."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property


@dataclass(frozen=True)
class Style:
    decimal: str
    thousands: str

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        point, mark = re.escape(self.decimal), re.escape(self.thousands)
        whole = rf"\d{{1,20}}|[1-9]\d{{0,2}}({mark}\d{{2,3}}){{0,6}}{mark}\d{{3}}"
        return re.compile(rf"[-+]?({whole})({point}\d{{0,20}})?([eE][-+]?\d\d?)?", re.ASCII)

    def value(self, cell: str) -> Decimal | None:
        if not self._pattern.fullmatch(cell):
            return None
        return Decimal(cell.replace(self.thousands, "").replace(self.decimal, "."))


#: The first is nsys's own.
STYLES = tuple(Style(*marks) for marks in (".,", ",.", ". ", ", ", ".'", ",'"))


def largest_of(values: Sequence[Decimal]) -> list[Decimal]:
    """Enough of a column to show its rounding.

    A spreadsheet drops trailing zeros, so no one value tells. It also keeps a fixed number of
    digits, as in 1.23457E+11, so the small values do not.
    """
    return sorted(values)[-8:]


def rounding(values: Sequence[Decimal]) -> Decimal:
    """The place of the last digit that any of the values has."""
    return Decimal(10) ** min((int(value.as_tuple().exponent) for value in values), default=0)
