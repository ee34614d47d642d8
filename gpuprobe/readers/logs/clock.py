"""The times in a log, as seconds on its own clock."""

import calendar
import time
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

_YEAR = 365 * 86_400
_ZONES_APART = 2 * 86_400
_ZONE_STEP, _FARTHEST_ZONE = 900, 14 * 3600
_CLOCKS_APART = 60
_LONGEST_IMPORT = 600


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


def zone_offset(first_line: float, started: float) -> float | None:
    """What the log's clock is ahead of Unix time, if its first line fits the server's start."""
    steps, importing = divmod(first_line - started + _CLOCKS_APART, _ZONE_STEP)
    offset = steps * _ZONE_STEP
    return offset if importing < _LONGEST_IMPORT and abs(offset) <= _FARTHEST_ZONE else None


def least_age(stamp: float, now: float, first_line: float | None, started: float | None) -> float:
    """Of a line, whatever the log's zone. It is 0 if the line's time is not of this clock."""
    offset = zone_offset(first_line, started) if first_line and started else None
    if offset is not None and stamp - offset < now + _CLOCKS_APART:
        return max(now - (stamp - offset), 0)
    age = now - stamp
    if abs(age) <= _FARTHEST_ZONE:
        return max((age + _CLOCKS_APART) % _ZONE_STEP - _CLOCKS_APART, 0)
    is_its_own = started is not None and stamp > started - _FARTHEST_ZONE
    return max(age - _FARTHEST_ZONE, 0) if is_its_own else 0


def _parsed(stamp: str) -> float | None:
    with suppress(ValueError):
        return float(calendar.timegm(datetime.fromisoformat(stamp).timetuple()))
    return None
