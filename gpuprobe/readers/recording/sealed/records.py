"""Arrays of records, as whole words: numpy copies a field at a time, many times more slowly."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuprobe.model.recording_format import SPAN, Records
from gpuprobe.util.columns import Bools, Ints


def words(records: Records) -> NDArray[np.uint64]:
    return records.view(np.uint64).reshape(len(records), records.dtype.itemsize // 8)


def from_words(rows: NDArray[np.uint64], dtype: np.dtype[np.void]) -> Records:
    return np.ascontiguousarray(rows).view(dtype).reshape(len(rows))


def take(records: Records, rows: Ints | Bools) -> Records:
    return from_words(words(records)[rows], records.dtype)


def join(parts: Iterable[Records], dtype: np.dtype[np.void] = SPAN) -> Records:
    return from_words(np.concatenate([words(np.zeros(0, dtype)), *map(words, parts)]), dtype)


def first_of_each(records: Records, field: str) -> Records:
    """In the order of that field."""
    return take(records, np.unique(records[field], return_index=True)[1])


def checksums(records: Records) -> NDArray[np.uint64]:
    """As checksum_of in csrc/frames.h."""
    content: Any = words(records)[:, :-1]
    weights = np.arange(1, 2 * content.shape[1], 2).astype(np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    )
    return (content ^ content >> np.uint64(32)) @ weights + np.uint64(1)


def has_its_checksum(records: Records) -> Bools:
    return checksums(records) == records["checksum"]


def finished_steps(spans: Records) -> Bools:
    return (spans["is_step"] == 1) & (spans["end"] != 0)


def durations(spans: Records) -> Ints:
    return np.where(spans["follows_on"], spans["period"], spans["end"] - spans["start"])
