"""From two inputs and the options of `diff` to a comparison, for the command and for Python."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from gpuprobe.loading import Input
from gpuprobe.model.selection import Choice
from gpuprobe.upgrade.diff.allowances import Allow
from gpuprobe.upgrade.diff.document import Comparison, compare
from gpuprobe.upgrade.diff.sides import Side, side_of_analysis, side_of_result
from gpuprobe.upgrade.results.read import read_result
from gpuprobe.upgrade.results.result import Acceptance
from gpuprobe.util.errors import GpuprobeError, InputError, ResultFileError
from gpuprobe.util.short_names import path_text
from gpuprobe.util.words import some_of

Source = Path | Input  # The second has been read already.
SinceAndUntil = tuple[str | datetime | None, str | datetime | None]


class Request(NamedTuple):
    max_regression_percent: float
    allows: list[Allow]
    step: str | None
    choice: Choice  # for both sides
    own_choices: tuple[Choice, Choice]  # that, with each side's own times

    @classmethod
    def checked(
        cls,
        max_regression: str,
        allow: Sequence[str],
        step: str | None,
        choice: Choice,
        old: SinceAndUntil,
        new: SinceAndUntil,
    ) -> "Request":
        limit, allows = _percent(max_regression), [Allow.parse(text) for text in allow]
        own = choice.in_time(None, *old, "--old-"), choice.in_time(None, *new, "--new-")
        return cls(limit, allows, step, choice, own)

    def compare(self, old: Source, new: Source) -> Comparison:
        results = [read_result(one) if isinstance(one, Path) else None for one in (old, new)]
        if all(results) and (self.step or self.choice.ranks or self.choice.indexes):
            raise GpuprobeError(
                "both inputs are saved results, whose steps cannot be filtered; leave out --step, "
                "--rank and --index"
            )
        sides = list(zip((old, new), results, self.own_choices, strict=True))
        for source, result, own in sides:
            if result and (own != self.choice or (all(results) and own.narrows_time)):
                cause = "it is a saved result, whose steps cannot be filtered by time"
                remedy = "leave out the times, or give a run folder"
                raise InputError(_paths(source)[0], cause, remedy)
        before, after = (self._side(*side) for side in sides)
        same_input = _is_one_input(old, new, before, after)
        return compare(before, after, self.max_regression_percent, self.allows, same_input)

    def _side(self, source: Source, result: Acceptance | None, choice: Choice) -> Side:
        path, name = _paths(source)[0], some_of(list(map(path_text, _paths(source))))
        if result is not None:
            side = side_of_result(name, result, choice.kinds)
            if choice.kinds and not side.rows:
                cause = f"it has no workload of {' or '.join(choice.kinds)} steps"
                raise InputError(path, cause, "leave out --kind")
            return side
        try:
            if isinstance(source, Path):
                part, read = choice.times_text, Input([source], self.step, choice)
            else:
                read = source.narrowed(self.step, choice)
                part = f"[{read.choice}]" if any(source.choice) else choice.times_text
            return side_of_analysis(f"{name} {part}" if part else name, read.summary)
        except ResultFileError as error:  # Its own advice is to run this command.
            cause = f"it holds {error.path.name} among other results or folders"
            raise InputError(path, cause, "name one result, or the folder of one") from error
        except InputError:
            raise
        except GpuprobeError as error:  # Say which of the two it is about.
            raise GpuprobeError(f"{path}: {error}") from error


def _paths(source: Source) -> Sequence[Path]:
    return [source] if isinstance(source, Path) else source.paths


def _is_one_input(old: Source, new: Source, before: Side, after: Side) -> bool:
    """Whether they can differ only by the time that was chosen of each."""
    if isinstance(old, Path) and isinstance(new, Path):
        return old.samefile(new)
    places = [{one.resolve()} if isinstance(one, Path) else one.places for one in (old, new)]
    ranks = [set(one.choice.ranks) for one in (old, new) if isinstance(one, Input)]
    if places[0] != places[1] or (len(ranks) == 2 and all(ranks) and not ranks[0] & ranks[1]):
        return False
    # With no time of day, nothing else tells two parts apart, or a file from its replacement.
    return bool(before.covered and after.covered) or replace(before, name=after.name) == after


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise GpuprobeError(f"--max-regression {text}: give a percentage, such as 5%")
    if 0 < value < 1 and not text.endswith("%"):
        raise GpuprobeError(
            f"--max-regression {text} may mean {value:g}% or {100 * value:g}%; add the % sign"
        )
    return value
