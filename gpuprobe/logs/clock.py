"""The times in a log, as seconds on its own clock."""

import calendar
import time
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

_YEAR = 365 * 86_400
_ZONES_APART = 2 * 86_400


@lru_cache(maxsize=256)
def seconds_of(stamp: str, near: float | None) -> float | None:
    """vLLM gives no year. It is the one closest to `near`, or else the last that is not to come."""
    if stamp[4] == "-":
        return _parsed(stamp)
    near = time.time() + _ZONES_APART - _YEAR / 2 if near is None else near
    year = time.gmtime(near).tm_year
    # A 29 February may be up to three years back.
    for years in (range(year - 1, year + 2), range(year - 4, year - 1)):
        if times := [found for other in years if (found := _parsed(f"{other}-{stamp}"))]:
            return min(times, key=lambda found: abs(found - near))
    return None


def _parsed(stamp: str) -> float | None:
    with suppress(ValueError):
        return float(calendar.timegm(datetime.fromisoformat(stamp).timetuple()))
    return None
