"""The Python API. docs/python.md describes it."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from gpuprobe.analysis import report as analysis
from gpuprobe.api.arguments import AnyPath, choice_of, listed, path_of
from gpuprobe.hardware.allreduce.floor_file import read_floor
from gpuprobe.loading import Given, Input
from gpuprobe.model.floor import Floor
from gpuprobe.model.selection import checked_target
from gpuprobe.render.report_markdown import render_report_markdown
from gpuprobe.render.summary import Summary, summary_of_report
from gpuprobe.render.text.report import render_report

if TYPE_CHECKING:
    import pandas as pd


class Report(analysis.Report):
    """Its attributes have the names of the JSON's fields, and it displays as a summary."""

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> Summary:
        more = "Its attributes are the JSON's fields, such as verdict, findings, kinds and caveats."
        return summary_of_report("gpuprobe.Report", self, more)


class Profile:
    """What `load` returns. Each part is built when it is first used."""

    def __init__(
        self, source: Input, target: float | None = None, floor: Floor | None = None
    ) -> None:
        self._input, self._target, self._floor = source, target, floor
        self._analysis = source.summary

    @cached_property
    def steps(self) -> "pd.DataFrame":
        """A row for each step and rank, with the fields of `gpuprobe steps` and the headlines."""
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
        built = analysis.build_report(self._analysis, self._target, self._floor)
        return Report(**msgspec.structs.asdict(built))

    def report_dict(self) -> dict[str, Any]:
        """As `gpuprobe report --format json` gives it."""
        return msgspec.to_builtins(self.report)

    def report_text(self, whole: bool = False) -> str:
        """As `gpuprobe report` prints it, and with `whole` as `--all` does."""
        return render_report(self.report, whole)

    def report_markdown(self, whole: bool = False) -> str:
        """As `gpuprobe report --format markdown` gives it, and with `whole` as `--all` does."""
        return render_report_markdown(self.report, whole)

    def report_html(self) -> str:
        """As `gpuprobe report --format html` gives it."""
        from gpuprobe.analysis.charts import build_charts
        from gpuprobe.render.html import render_html

        return render_html(self.report, build_charts(self._analysis, self.report))

    def report_perfetto(self) -> bytes:
        """As `gpuprobe report --format perfetto` gives it."""
        from gpuprobe.render.perfetto import render_perfetto

        return b"".join(render_perfetto(self._input.singles))

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> Summary:
        more = "Frames: steps, kernels, collectives. More: report, print(profile.report_text())."
        return summary_of_report("gpuprobe.Profile", self.report, more)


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
    paths = [path_of("path", item) for item in listed("path", path)]
    choice = choice_of(rank, kind, index).in_time(last, since, until)
    target = checked_target(target)
    measured = None if floor is None else read_floor(path_of("floor", floor))
    given = Given.read(None if model is None else path_of("model", model), bandwidth, tp, pp)
    profile = Profile(Input(paths, step, choice, given), target, measured)
    if model is not None:
        _ = profile.report  # A model that does not fit is refused now, and not at first use.
    return profile
