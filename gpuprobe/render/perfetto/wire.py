"""Protobuf's wire format for many messages at once, one to a row.

The protobuf library makes one message at a time, which takes minutes for millions of kernels.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuprobe.util.columns import Bools, Ints

_VARINT, _FIXED64, _LENGTH_DELIMITED = 0, 1, 2


@dataclass(frozen=True)
class Byte:
    """One place in each row. A scalar stands for all rows."""

    value: NDArray[np.uint8] | int
    present: Bools | bool = True


Encoded = list[Byte]


def _varint(values: Ints | int) -> Encoded:
    if isinstance(values, int):
        return [Byte(byte) for byte in _plain_varint(values)]
    rest = values.astype(np.int64).view(np.uint64)
    encoded: Encoded = []
    present: Bools | bool = True
    while True:
        more = rest > 0x7F
        byte = rest.astype(np.uint8)
        byte |= more.view(np.uint8) << np.uint8(7)
        encoded.append(Byte(byte, present))
        if not more.any():
            return encoded
        rest, present = rest >> np.uint64(7), True if more.all() else more


def _plain_varint(value: int) -> bytes:
    return (
        bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _plain_varint(value >> 7)
    )


def integer(field: int, values: Ints | int) -> Encoded:
    return _varint(field << 3 | _VARINT) + _varint(values)


def fixed64(field: int, values: Ints) -> Encoded:
    places = values.astype("<i8").view(np.uint8).reshape(-1, 8).T
    return _varint(field << 3 | _FIXED64) + [Byte(place) for place in places]


def message(field: int, content: Encoded) -> Encoded:
    length: Ints | int = sum(byte.present is True for byte in content)
    for byte in content:
        if byte.present is not True:
            length = np.add(length, byte.present, dtype=np.int32)
    return _varint(field << 3 | _LENGTH_DELIMITED) + _varint(length) + content


def only(rows: Bools, encoded: Encoded) -> Encoded:
    """Leaves it out of the other rows."""
    if rows.all():
        return encoded
    return [Byte(byte.value, rows & byte.present) for byte in encoded] if rows.any() else []


def to_bytes(encoded: Encoded, rows: int) -> bytes:
    values = np.empty((len(encoded), rows), np.uint8)
    present = np.empty((len(encoded), rows), bool)
    for place, byte in enumerate(encoded):
        values[place], present[place] = byte.value, byte.present
    return values.T.ravel()[present.T.ravel()].tobytes()


def one(fields: Iterable[tuple[int, int | bytes | None]]) -> bytes:
    """A single message, from each field's number and value. None is left out."""
    parts: list[bytes] = []
    for field, value in fields:
        if isinstance(value, bytes):
            parts += _plain_varint(field << 3 | _LENGTH_DELIMITED), _plain_varint(len(value)), value
        elif value is not None:
            parts += _plain_varint(field << 3 | _VARINT), _plain_varint(value)
    return b"".join(parts)
