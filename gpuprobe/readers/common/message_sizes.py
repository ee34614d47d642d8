"""A collective's size is stated on the host, by a range around its kernel's launch."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.util.columns import (
    EARLIEST,
    UNKNOWN,
    Columns,
    Ints,
    at,
    distinct,
    previous,
    starts_of_runs,
    sum_by,
)


@dataclass(frozen=True)
class Messages(Columns):
    thread: Ints
    start: Ints
    end: Ints
    kind: Ints  # a Collective
    size: Ints  # in bytes


@dataclass(frozen=True)
class Origins(Columns):
    """When each kernel was launched, or for a replayed one, captured."""

    thread: Ints
    time: Ints
    kind: Ints


def sizes_of(origins: Origins, messages: Messages) -> Ints:
    sizes = np.full(len(origins), UNKNOWN)
    for thread in distinct(messages.thread):
        rows = np.flatnonzero(origins.thread == thread)
        sizes[rows] = _on_one_thread(origins.take(rows), messages.take(messages.thread == thread))
    return sizes


def _on_one_thread(origins: Origins, messages: Messages) -> Ints:
    # An engine's operator calls a library's, and both describe the same tensor.
    messages = messages.sorted_by(messages.start, -messages.end)
    outer = messages.take(messages.end > previous(np.maximum.accumulate(messages.end), EARLIEST))
    message = np.searchsorted(outer.start, origins.time, side="right") - 1
    inside = origins.time <= at(outer.end, message, EARLIEST)
    message[~inside | (at(outer.kind, message) != origins.kind)] = UNKNOWN

    # Nothing says how a message that took several kernels was shared out among them.
    by_time = np.argsort(origins.time, kind="stable")
    launches = sum_by(message[by_time[starts_of_runs(origins.time[by_time])]], len(outer))
    return at(np.where(launches == 1, outer.size, UNKNOWN), message)
