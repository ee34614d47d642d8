"""Puts times on the wall clock as it reads now, however it has been stepped since."""

import math
import os
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

# Two readings of one lead differ by far less.
_SMALLEST_STEP_NS = 5_000_000
_CLOCK_GRAIN_SECONDS = 0.05


@cache
def _own_boot() -> bytes:
    """As boot_name in csrc/clock.cpp."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()[:36]
    except OSError:
        return b""
    namespace = "/proc/self/ns/time"
    return b"%s/%d" % (boot, os.stat(namespace).st_ino if os.path.exists(namespace) else 0)


def _wall_clocks_lead() -> int:
    """Over the monotonic one. We may be preempted between readings, so the closest counts."""
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(5)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


def offset_of(header: np.void, last_known: int) -> int:
    """Our wall clock minus a recording's time line. A stopped or dead process notes no step."""
    if header["version"] < 3 or not header["boot"] or header["boot"] != _own_boot():
        return last_known
    offset = _wall_clocks_lead() - int(header["clock_lead"])
    return last_known if abs(offset - last_known) < _SMALLEST_STEP_NS else offset


class Stamps:
    """Times that others read off the wall clock, as a file's or a sample's, in seconds."""

    def __init__(self) -> None:
        self._lead = _wall_clocks_lead()
        self._now = 0.0
        # For each earlier setting of the clock: what it lacks of the present one, and its end.
        self._seen_settings: list[tuple[float, float]] = []
        self._told_settings: list[tuple[float, float]] = []
        self._placed: dict[float, float] = {}
        self._placed_before: dict[float, float] = {}

    def begin_look(self, now: float) -> float:
        """Returns by how much the clock was stepped since the last."""
        lead, step = _wall_clocks_lead(), 0.0
        if abs(lead - self._lead) >= _SMALLEST_STEP_NS:
            step, self._lead = (lead - self._lead) / 1e9, lead
            settings = [*self._seen_settings[-8:], (0, math.inf)]
            self._seen_settings = [(lack + step, end) for lack, end in settings]
        self._placed_before = {stamp: time + step for stamp, time in self._placed.items()}
        self._now, self._placed = now, {}
        return step

    def learn(self, settings: Iterable[tuple[float, float]]) -> None:
        self._told_settings = list(settings)

    def place(self, stamp: float) -> float:
        """Of the moments that it may stand for, the latest. It stays there, and so it ages."""
        if stamp not in self._placed:
            settings = [(0, math.inf), *self._seen_settings, *self._told_settings]
            moments = [
                stamp + lack
                for lack, end in settings
                if stamp + lack <= min(end, time.time()) + _CLOCK_GRAIN_SECONDS
            ]
            found = max(moments, default=min(stamp, self._now))
            self._placed[stamp] = self._placed_before.get(stamp, found)
        return self._placed[stamp]
