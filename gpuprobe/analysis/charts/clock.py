"""The time of day on the charts of a long run, in the zone that the report's text uses."""

import time
from collections.abc import Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.util.columns import UNKNOWN, Ints
from gpuprobe.util.time_of_day import SECOND, iso_time

_LONG_RUN_NS = 60 * SECOND
_QUARTER_HOUR = 900  # No zone changes its offset at any other time.
_DAY = 86_400


class Clock(msgspec.Struct):
    """Its seconds are those of the local calendar, so the viewer's own zone plays no part."""

    origin_s: int
    zone: str

    @classmethod
    def of(cls, ranks: Sequence[Rank]) -> "Clock | None":
        """None if the run is short, or a rank has no time of day."""
        times = [rank.counted.steps["time"] for rank in ranks if rank.step_count]
        if not times or (first := min(int(own.min()) for own in times)) == UNKNOWN:
            return None
        last = max(int(own.max()) for own in times)
        if last - first < _LONG_RUN_NS:
            return None
        offsets = dict.fromkeys(iso_time(moment)[26:] for moment in (first, last))
        return cls(first // SECOND - _DAY, f"UTC{', then '.join(offsets)}")

    def seconds(self, unix_ns: Ints) -> Ints:
        """Since the origin. UNKNOWN stays so."""
        seconds = unix_ns // SECOND
        quarters, place = np.unique(seconds.clip(min=0) // _QUARTER_HOUR, return_inverse=True)
        offsets = [time.localtime(n * _QUARTER_HOUR).tm_gmtoff for n in quarters.tolist()]
        local = seconds + np.array(offsets, np.int64)[place]
        return np.where(unix_ns == UNKNOWN, UNKNOWN, local - self.origin_s)
