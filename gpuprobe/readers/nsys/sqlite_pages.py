"""Whole columns of a plain SQLite table, decoded on all cores by csrc/reader/sqlite_pages.cpp."""

import ctypes
import os
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from gpuprobe.util.columns import Ints
from gpuprobe.util.errors import GpuprobeError

LIBRARY = Path(__file__).with_name("libsqlite_pages.so")
HEADER_BYTES = 100

_LEAVES_AT_ONCE = 1024
_MOST_THREADS = 8
_NumberOf = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


class Wanted(NamedTuple):
    if_null: int
    # For a column of text or blobs: gives a value's number.
    number_of: Callable[[bytes], int] | None = None


class _File(ctypes.Structure):
    _fields_ = (
        ("descriptor", ctypes.c_int32),
        ("page_bytes", ctypes.c_uint32),
        ("usable_bytes", ctypes.c_uint32),
        ("pages", ctypes.c_uint32),
    )


class _Field(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p), ("if_null", ctypes.c_int64), ("number_of", _NumberOf))


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise GpuprobeError(f"{error}; install gpuprobe again with pip, which builds it") from error
    library.gpuprobe_list_leaves.restype = ctypes.c_char_p
    library.gpuprobe_decode_leaves.restype = ctypes.c_char_p
    return library


def _check(cause: bytes | None) -> None:
    if cause:
        raise sqlite3.DatabaseError(cause.decode())


class Pages:
    def __init__(self, file: BinaryIO, advance: Callable[[float], None]) -> None:
        """`advance` is told of the bytes that have been decoded."""
        self._advance = advance
        header = os.pread(file.fileno(), HEADER_BYTES, 0).ljust(HEADER_BYTES, b"\0")
        stated = int.from_bytes(header[16:18], "big")
        page_bytes = 65536 if stated == 1 else max(stated, 512)
        size = os.fstat(file.fileno()).st_size
        self._file = _File(file.fileno(), page_bytes, page_bytes - header[20], size // page_bytes)
        self.is_truncated = self._file.pages < max(1, int.from_bytes(header[28:32], "big"))

    def read(self, root: int, wanted: Mapping[int, Wanted]) -> list[Ints]:
        """`wanted` is keyed by the columns' positions in the table."""
        file, count = ctypes.byref(self._file), ctypes.c_uint32()
        leaves, rows = np.empty((2, self._file.pages), np.uint32)
        _check(
            _library().gpuprobe_list_leaves(
                file, ctypes.c_uint32(root), leaves.ctypes, rows.ctypes, ctypes.byref(count)
            )
        )
        first_row = np.append(0, np.cumsum(rows[: count.value], dtype=np.int64))
        columns = [np.empty(first_row[-1], np.int64) for _ in wanted]
        fields = (_Field * (max(wanted) + 1))()
        for column, (position, want) in zip(columns, wanted.items(), strict=True):
            fields[position] = _Field(column.ctypes.data, want.if_null, _callback(want.number_of))

        def decode(first: int) -> int:
            length = min(_LEAVES_AT_ONCE, count.value - first)
            part = leaves[first:].ctypes, rows[first:].ctypes, length
            row = ctypes.c_int64(first_row[first])
            _check(_library().gpuprobe_decode_leaves(file, *part, fields, len(fields), row))
            return length * self._file.page_bytes

        # One thread numbers texts, so that the numbers are the same in every run.
        has_text = any(want.number_of for want in wanted.values())
        threads = 1 if has_text else min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            for decoded in pool.map(decode, range(0, count.value, _LEAVES_AT_ONCE)):
                self._advance(decoded)
        return columns


def _callback(number_of: Callable[[bytes], int] | None) -> object:
    if number_of is None:
        return _NumberOf()
    return _NumberOf(lambda text, size: number_of(ctypes.string_at(text, size)))
