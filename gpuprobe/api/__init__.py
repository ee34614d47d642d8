"""The Python API. docs/python.md describes it."""

import operator
import os
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import msgspec

from gpuprobe.analysis.report import Report, build_report
from gpuprobe.hardware.allreduce.floor_file import read_floor
from gpuprobe.loading import Given, Input
from gpuprobe.model.floor import Floor
from gpuprobe.model.selection import Choice, Indexes, checked_kinds, checked_target
from gpuprobe.render.text.report import render_report
from gpuprobe.util.errors import GpuprobeError

if TYPE_CHECKING:
    import pandas as pd

AnyPath = str | os.PathLike[str]


class Profile:
    """What `load` returns. Each part is built when it is first used."""

    def __init__(
        self, source: Input, target: float | None = None, floor: Floor | None = None
    ) -> None:
        self._input, self._target, self._floor = source, target, floor
        self._analysis = source.summary

    @cached_property
    def steps(self) -> "pd.DataFrame":
        """A row for each step and rank, with the fields of `gpuprobe steps`."""
        from gpuprobe.api.frames import steps_frame

        return steps_frame(self._input.singles)

    @cached_property
    def kernels(self) -> "pd.DataFrame":
        """A row for each kernel that has a GPU record, collectives included."""
        from gpuprobe.api.frames import kernels_frame

        return kernels_frame(self._input.singles)

    @cached_property
    def collectives(self) -> "pd.DataFrame":
        """A row for each collective kernel on each rank, split into transfer and waiting."""
        from gpuprobe.api.frames import collectives_frame

        return collectives_frame(self._input.singles)

    @cached_property
    def report(self) -> Report:
        """Its attributes have the names of the JSON's fields."""
        return build_report(self._analysis, self._target, self._floor)

    def report_dict(self) -> dict[str, Any]:
        """As `gpuprobe report --format json` gives it."""
        return msgspec.to_builtins(self.report)

    def report_text(self, whole: bool = False) -> str:
        """As `gpuprobe report` prints it, and with `whole` as `--all` does."""
        return render_report(self.report, whole)

    def report_html(self) -> str:
        """As `gpuprobe report --format html` gives it."""
        from gpuprobe.analysis.charts import build_charts
        from gpuprobe.render.html import render_html

        return render_html(self.report, build_charts(self._analysis))

    def report_perfetto(self) -> bytes:
        """As `gpuprobe report --format perfetto` gives it."""
        from gpuprobe.render.perfetto import render_perfetto

        return b"".join(render_perfetto(self._input.singles))

    def __repr__(self) -> str:
        ranks = self._analysis.ranks
        rows = sum(rank.step_count for rank in ranks)
        return f"<gpuprobe.Profile ranks={len(ranks)} step_rows={rows}>"


def load(
    path: AnyPath | Iterable[AnyPath],
    *,
    step: str | None = None,
    rank: int | Iterable[int] | None = None,
    kind: str | Iterable[str] | None = None,
    index: int | range | slice | None = None,
    last: str | timedelta | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    target: float | None = None,
    floor: AnyPath | None = None,
    model: AnyPath | None = None,
    bandwidth: str | float | None = None,
    tp: int | None = None,
    pp: int | None = None,
) -> Profile:
    """Reads and analyses one capture of one run, from any input that the commands take.

    `step` is a regular expression for the ranges that mark steps. `rank`, `kind`, `index`,
    `last`, `since` and `until` choose a part. The others are as for `report`, and `bandwidth` may
    also be a number of bytes a second. Bad input, and a choice that matches nothing, raise
    GpuprobeError.
    """
    paths = [Path(item) for item in _listed("path", path)]
    choice = Choice(
        ranks=() if rank is None else tuple(map(operator.index, _listed("rank", rank))),
        kinds=() if kind is None else checked_kinds(_listed("kind", kind)),
        indexes=None if index is None else _indexes(index),
    ).in_time(last, since, until)
    target = checked_target(target)
    measured = None if floor is None else read_floor(Path(floor))
    given = Given.read(None if model is None else Path(model), bandwidth, tp, pp)
    profile = Profile(Input(paths, step, choice, given), target, measured)
    if model is not None:
        _ = profile.report  # A model that does not fit is refused now, and not at first use.
    return profile


def _listed(name: str, given: Any) -> list[Any]:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    if not (items := [given] if is_one else list(given)):
        raise GpuprobeError(f"`{name}` is empty; give at least one")
    return items


def _indexes(index: int | range | slice) -> Indexes:
    if not isinstance(index, range | slice | SupportsIndex):
        raise GpuprobeError(f"index={index!r}: give a step's number, a range or a slice")
    span = index if isinstance(index, range | slice) else range(index, index + 1)
    first, stop = span.start or 0, span.stop
    if first < 0 or span.step not in (None, 1) or (stop is not None and stop <= first):
        raise GpuprobeError(
            f"index={index!r}: give a step from 0, or consecutive steps, such as range(100, 200) "
            "or slice(100, None)"
        )
    return Indexes(operator.index(first), None if stop is None else operator.index(stop) - 1)
