"""Times and spans as journalctl's users type them, and as we print them. All are in nanoseconds."""

import re
import time
from datetime import date, datetime, timedelta, timezone
from fractions import Fraction
from functools import lru_cache

from gpuprobe.util.errors import GpuprobeError

SECOND = 10**9
_DAY = 86_400 * SECOND
_MOST = 2**62  # Sums of two times must fit numpy's integers.
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_UNITS = {
    name: size
    for names, size in {
        "us usec µs μs": 1000,
        "ms msec": 10**6,
        "s sec secs second seconds": SECOND,
        "m min mins minute minutes": 60 * SECOND,
        "h hr hrs hour hours": 3600 * SECOND,
        "d day days": _DAY,
        "w week weeks": 7 * _DAY,
        "M month months": 2_629_800 * SECOND,
        "y year years": 31_557_600 * SECOND,
    }.items()
    for name in names.split()
}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
_SPAN_PART = re.compile(rf"({_NUMBER})\s*([^\W\d]+)\s*")
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_CALENDAR = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\s+)?"
    r"(?P<day>(?:\d\d)?\d\d-\d\d?-\d\d?|yesterday|today|tomorrow)?"
    r"(?:(?:^|t|\s+)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?)?"
    r"\s*(?P<zone>z|utc|gmt|(?P<sign>[+-])(?P<hours>\d\d)(?::?(?P<minutes>[0-5]\d))?)?",
    re.ASCII,
)


def parse_span(option: str, given: str | timedelta) -> int:
    if isinstance(given, timedelta):
        span: int | None = given // timedelta(microseconds=1) * 1000
    else:
        span = _span(given.strip()) if isinstance(given, str) else None
    if span is None or span <= 0:
        raise GpuprobeError(
            f"{option} {given}: give a duration above zero with its unit, such as 90s, 5m, 1h30m "
            'or "2 days"'
        )
    return min(span, _MOST)


def parse_time(option: str, given: str | datetime, now: int | None = None) -> int:
    """Unix time. One that names no zone is local."""
    try:
        if isinstance(given, datetime):
            moment: int | None = _unix(given)
        elif isinstance(given, str):
            moment = _moment(given.strip(), time.time_ns() if now is None else now)
        else:
            moment = None
    except (ValueError, OverflowError, OSError) as error:
        raise GpuprobeError(
            f'{option} {given}: no such time ({error}); write it as "2026-12-31 06:30"'
        ) from error
    if moment is None:
        is_span = isinstance(given, str) and _span(given.strip())
        forms = '"2026-12-31 06:30", 06:30:15, today, "10 min ago" or @1798698600'
        remedy = f'write "{given} ago", or use --last' if is_span else f"write it as {forms}"
        raise GpuprobeError(f"{option} {given}: not a time; {remedy}")
    return max(1, min(moment, _MOST))


def _span(text: str) -> int | None:
    parts = _SPAN_PART.findall(text)
    # M is a month and m a minute. Longer names may be in either case.
    sizes = [_UNITS.get(unit) or _UNITS.get(unit.lower()) for _, unit in parts]
    if not parts or _SPAN_PART.sub("", text) or not all(sizes):
        return None
    return int(sum(Fraction(n) * (size or 0) for (n, _), size in zip(parts, sizes, strict=True)))


def _moment(text: str, now: int) -> int | None:
    if text.lower() == "now":
        return now
    if re.fullmatch(f"@{_NUMBER}", text):
        return int(Fraction(text[1:]) * SECOND)
    for pattern, sign in ((r"-(.+)", -1), (r"(.+)\sago", -1), (r"\+(.+)", 1), (r"(.+)\sleft", 1)):
        if (match := re.fullmatch(pattern, text)) and (span := _span(match[1].strip())) is not None:
            return now + sign * span
    return _on_the_calendar(text.lower(), now)


def _on_the_calendar(text: str, now: int) -> int | None:
    match = _CALENDAR.fullmatch(text)
    if not match or not (match["day"] or match["hour"]):
        return None
    offset = timedelta(hours=int(match["hours"] or 0), minutes=int(match["minutes"] or 0))
    zone = timezone(-offset if match["sign"] == "-" else offset) if match["zone"] else None
    if (word := match["day"] or "today") in _DAYS_FROM_TODAY:
        today = datetime.fromtimestamp(now // SECOND, zone).date()
        day = today + timedelta(days=_DAYS_FROM_TODAY[word])
    else:
        year, month, number = map(int, word.split("-"))
        day = date(year + 2000 * (year < 100), month, number)
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    whole = datetime(day.year, day.month, day.day, hour, minute, second, tzinfo=zone)
    return _unix(whole) + int((match["fraction"] or "").ljust(9, "0"))


def _unix(moment: datetime) -> int:
    # pandas's Timestamp is a datetime whose astimezone needs a zone.
    plain = datetime.combine(moment.date(), moment.timetz())
    return (plain.astimezone() - _EPOCH) // timedelta(microseconds=1) * 1000


@lru_cache(maxsize=256)
def _local_second(second: int) -> tuple[str, str]:
    """Its date and time, and its offset. Rows come in order, so most share one."""
    text = (_EPOCH + timedelta(seconds=second)).astimezone().isoformat()
    return text[:19], text[19:]


def iso_time(unix_ns: int) -> str:
    """Rounded down, so that as --since it takes in the moment that it stands for."""
    second, rest = divmod(unix_ns, SECOND)
    clock, offset = _local_second(second)
    return f"{clock}.{rest // 1000:06d}{offset}"


def clock_text(iso: str, decimals: int = 0, dated: bool = False) -> str:
    """From `iso_time`, as "06:30:15" or "2026-12-31 06:30:15.250"."""
    return iso[0 if dated else 11 : 20 + decimals if decimals else 19].replace("T", " ")


def time_text(unix_ns: int) -> str:
    """With as many decimals as it has."""
    return clock_text(iso_time(unix_ns), 6, dated=True).rstrip("0").rstrip(".")


def period_text(first: str, last: str) -> str:
    """From two `iso_time`s, as "2026-12-31 06:30:15 to 06:45:00 +01:00"."""
    length = datetime.fromisoformat(last) - datetime.fromisoformat(first)
    decimals = 3 if length < timedelta(seconds=10) else 0
    own_offset = f" {first[26:]}" if first[26:] != last[26:] else ""
    begin = clock_text(first, decimals, dated=True) + own_offset
    return f"{begin} to {clock_text(last, decimals, dated=first[:10] != last[:10])} {last[26:]}"


def span_text(ns: int) -> str:
    """As it may be typed: "1h30m"."""
    parts = []
    for unit in ("d", "h", "m"):
        count, ns = divmod(ns, _UNITS[unit])
        parts += [f"{count}{unit}"] if count else []
    seconds = f"{ns / SECOND:.6f}".rstrip("0").rstrip(".")
    return "".join(parts) + (f"{seconds}s" if ns or not parts else "")
