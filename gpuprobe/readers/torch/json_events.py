"""Streams the events of a Chrome trace through msgspec, a block at a time.

A block is cut where one event seems to end and the next to begin. If that place is really inside
an event or a string, the block is not valid JSON, so a wrong cut is never accepted.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import msgspec

#: For what comes before the events, for any one event, and for what comes after them.
MOST_PART_BYTES = 64 << 20

_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[')
_REOPENED = b'{"traceEvents":'
_BETWEEN_EVENTS = re.compile(rb'\}\s*(?=,\s*\{\s*")')
_NOT_FINITE = re.compile(rb'": *-?(?:inf|nan|Infinity|NaN)(?= *[,}])')
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_MOST_TRIES, _MOST_OBJECTS_IN_AN_EVENT = 64, 4096

Event = TypeVar("Event")


class NoEventsError(Exception):
    def __init__(self, start: bytes) -> None:
        self.start = start


class DamagedError(Exception):
    pass


class _InvalidError(DamagedError):
    """Not JSON, which may only mean that it was cut in the wrong place."""


class EventStream(Generic[Event]):
    """Iterating gives lists of events. Then `fields` has the document's others, undecoded."""

    def __init__(self, blocks: Iterable[bytes], event_type: type[Event]) -> None:
        self._blocks = iter(blocks)
        self._events = msgspec.json.Decoder(list[event_type], strict=False)  # type: ignore[valid-type]
        self._fields = msgspec.json.Decoder(dict[str, msgspec.Raw])
        self.fields: dict[str, msgspec.Raw] = {}
        self.is_cut_off = False

    def __iter__(self) -> Iterator[list[Event]]:
        # The events that are still to be decoded, after a bracket.
        pending, enough = bytearray(b"[" + self._past_the_opening()), 0
        for block in chain([b""], self._blocks):
            pending += block
            if len(pending) < enough:
                continue
            events, pending = self._whole_events(pending)
            yield events
            # Doubling keeps the tries at a long event, or at damage, from taking quadratic time.
            enough = 0 if events else min(2 * len(pending), MOST_PART_BYTES)
            if len(pending) >= MOST_PART_BYTES:
                self._last_events(bytes(pending))
                raise DamagedError(f"one part of it is over {MOST_PART_BYTES >> 20} MiB")
        yield self._last_events(bytes(pending))

    def _past_the_opening(self) -> bytes:
        start, searched = bytearray(), 0
        for block in self._blocks:
            start += block
            for match in islice(_OPENING.finditer(start, searched), _MOST_TRIES):
                searched = match.end()
                try:
                    self.fields = _decode(self._fields, bytes(start[:searched]) + b"]}")
                except _InvalidError:
                    continue  # The key of an inner object.
                return bytes(start[searched:])
            searched = max(searched, len(start) - 4096)
            if len(start) > MOST_PART_BYTES:
                break
        raise NoEventsError(bytes(start))

    def _whole_events(self, pending: bytearray) -> tuple[list[Event], bytearray]:
        """And the rest. In place, as copying the blocks costs a third as much as decoding them."""
        cuts = (
            _BETWEEN_EVENTS.match(pending, end)
            for end in islice(_closing_braces(pending), _MOST_OBJECTS_IN_AN_EVENT)
        )
        if not (cut := next(filter(None, cuts), None)):
            return [], pending
        rest = pending[cut.end() + 1 :]
        pending[cut.end() :] = b"]"
        try:
            return _decode(self._events, pending), bytearray(b"[") + rest
        except _InvalidError:
            return [], pending[:-1] + b"," + rest

    def _last_events(self, data: bytes) -> list[Event]:
        try:
            rest = _decode(self._fields, _REOPENED + data)
        except _InvalidError:
            if not self._ends_early(data):
                raise
            self.is_cut_off = True
            return self._events_before_the_cut(data)
        self.fields |= rest
        return _decode(self._events, bytes(rest["traceEvents"]))

    def _ends_early(self, data: bytes) -> bool:
        """Half a number, or the zeros that a crash leaves, would be taken for damage."""
        last_punctuation = max(map(data.rfind, b",[]{}"))
        try:
            _decode(self._fields, _REOPENED + data[: last_punctuation + 1])
        except _InvalidError as error:
            return "truncated" in str(error)
        return False

    def _events_before_the_cut(self, data: bytes) -> list[Event]:
        for end in islice(_closing_braces(data), _MOST_TRIES):
            try:
                return _decode(self._events, data[: end + 1] + b"]")
            except _InvalidError:
                continue
        return []


def _closing_braces(data: bytes | bytearray) -> Iterator[int]:
    """From the last."""
    position = len(data)
    while (position := data.rfind(b"}", 0, position)) >= 0:
        yield position


def _decode(decoder: msgspec.json.Decoder[Any], data: bytes | bytearray) -> Any:
    try:
        try:
            return decoder.decode(data)
        except msgspec.DecodeError:
            return decoder.decode(_repaired(bytes(data)))
    except RecursionError as error:
        raise DamagedError("it is nested too deeply") from error
    except msgspec.ValidationError as error:
        raise DamagedError(re.sub(r"\$\[\d+\]\.?", "", str(error))) from error
    except msgspec.DecodeError as error:
        # The position is within a block, and would mislead.
        raise _InvalidError(re.sub(r" \(byte \d+\)", "", str(error))) from error


def _repaired(data: bytes) -> bytes:
    """The profiler copies names byte for byte, and prints a rate over no time as inf or nan."""
    return _NOT_FINITE.sub(b'": null', data.translate(_CONTROLS_TO_SPACES))
