"""`gpuprobe.diff`, and what it returns."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import msgspec

from gpuprobe.api import Profile
from gpuprobe.api.arguments import AnyPath, choice_of, listed, path_of
from gpuprobe.render.comparison_markdown import render_markdown
from gpuprobe.render.summary import summary_of_comparison
from gpuprobe.render.text.comparison import render_comparison
from gpuprobe.upgrade.diff import document
from gpuprobe.upgrade.diff.request import Request, Source

if TYPE_CHECKING:
    import pandas as pd


class Comparison(document.Comparison):
    """Its attributes have the names of the JSON's fields, and it displays as a summary."""

    @property
    def changes(self) -> "pd.DataFrame":
        """A row for each step time, headline and latency that was compared."""
        from gpuprobe.api.change_frame import changes_frame

        return changes_frame(self)

    def report_dict(self) -> dict[str, Any]:
        """As `gpuprobe diff --format json` gives it."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])

    def report_text(self, whole: bool = False) -> str:
        """As `gpuprobe diff` prints it, and with `whole` as `--all` does."""
        return render_comparison(self, whole)

    def report_markdown(self, whole: bool = False) -> str:
        """As `gpuprobe diff --format markdown` gives it."""
        return render_markdown(self, whole)

    def report_html(self) -> str:
        """As `gpuprobe diff --format html` gives it."""
        from gpuprobe.render.html.comparison import render_comparison_html

        return render_comparison_html(self)

    def __repr__(self) -> str:
        return summary_of_comparison(self).text()

    def _repr_html_(self) -> str:
        return summary_of_comparison(self).html()


def diff(
    old: AnyPath | Profile,
    new: AnyPath | Profile,
    *,
    max_regression: str | float = "5%",
    allow: str | Iterable[str] = (),
    step: str | None = None,
    rank: int | Iterable[int] | None = None,
    kind: str | Iterable[str] | None = None,
    index: int | range | slice | None = None,
    last: str | timedelta | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    old_since: str | datetime | None = None,
    old_until: str | datetime | None = None,
    new_since: str | datetime | None = None,
    new_until: str | datetime | None = None,
) -> Comparison:
    """Compares two runs, as `gpuprobe diff` does. Each is a path or a loaded Profile.

    The keywords are the command's options, and a number for `max_regression` is in percent. A
    regression is a `verdict` of "failed". Only bad input raises GpuprobeError.
    """
    allows = [str(one) for one in listed("allow", allow)] if allow else []
    choice = choice_of(rank, kind, index).in_time(last, since, until)
    times = (old_since, old_until), (new_since, new_until)
    request = Request.checked(str(max_regression), allows, step, choice, *times)
    compared = request.compare(_source("old", old), _source("new", new))
    return Comparison(**msgspec.structs.asdict(compared))


def _source(name: str, given: AnyPath | Profile) -> Source:
    if isinstance(given, Profile):
        return given._input
    return path_of(name, given, "one path, or a Profile from `gpuprobe.load`")
