"""What a benchmark says an allreduce takes, whichever benchmark it was."""

from typing import Literal

import msgspec

Mode = Literal["graph", "eager"]


class Point(msgspec.Struct):
    ranks: int
    bytes: int
    mode: Mode
    ns: float
    tokens: int | None = None  # where the size came from a model's
    host_bound: bool | None = None
    setting: str | None = None  # a sweep's best variables; null for the default


class Floor(msgspec.Struct):
    source: Literal["gpuprobe", "nccl-tests"]
    points: list[Point]
    hosts: list[str]
    notes: list[str]
    environment: dict[str, str] | None = None
    synthetic: bool = False
    swept: bool = False  # and with little enough noise to rule the other settings out
    best_variables: dict[str, str | None] = {}  # of the points with a setting; null unsets one


def bus_bandwidth(size: float, ns: float, ranks: int) -> float:
    """In GB/s, as nccl-tests defines it for an allreduce."""
    return size / ns * 2 * (ranks - 1) / ranks
