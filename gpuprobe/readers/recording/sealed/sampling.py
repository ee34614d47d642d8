"""Which single steps and timing windows stand for a choice that is too long to be read whole."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from gpuprobe.model import recording_format as layout
from gpuprobe.model.recording_format import Records
from gpuprobe.model.step_fields import StepKind, StepPath, WindowCause
from gpuprobe.model.trace import Pause
from gpuprobe.readers.recording.sealed import records
from gpuprobe.readers.recording.sealed.folding import Sums, slowest_of_each_kind
from gpuprobe.readers.recording.sealed.kept_steps import KeptSteps
from gpuprobe.readers.recording.sealed.side_files import WindowFile
from gpuprobe.util.columns import Bools, overlap

# Up to this many steps of a rank are all read.
MOST_SINGLE_STEPS = 20_000
_LONG_WINDOW_FILES = 2
_LATEST_STEPS = 2048
_SPREAD_STRETCHES, _STRETCH_STEPS = 4, 512
_FIRST_EXCERPTS, _LATEST_EXCERPTS = 6, 10
_SPREAD_WINDOWS, _LATEST_WINDOWS, _LATEST_CHANGES = 4, 3, 2

T = TypeVar("T")


def sample_steps(kept: KeptSteps, steps: range) -> Iterator[Records]:
    """The latest, a few stretches spread over the rest, and those around changes."""
    there = overlap(steps, range(kept.first[0] if kept.first else 0, steps.stop))
    for first in np.linspace(there.start, there.stop, _SPREAD_STRETCHES, endpoint=False, dtype=int):
        yield kept.read(overlap(there, range(first, first + _STRETCH_STEPS)))
    yield kept.read(overlap(there, range(steps.stop - _LATEST_STEPS, steps.stop)))
    excerpts = [frame for frame in kept.file.excerpts if frame.overlaps(steps)]
    later = excerpts[_FIRST_EXCERPTS:]
    yield kept.excerpts([*excerpts[:_FIRST_EXCERPTS], *later[-_LATEST_EXCERPTS:]], steps)


def sample_slowest(sums: Sums, pauses: Sequence[Pause]) -> Iterator[Records]:
    """Each slice's slowest of each kind, and those that a pause held up."""
    began = np.sort(np.array([pause.start_ns for pause in pauses], np.int64))
    for spans in sums.slowest:
        yield slowest_of_each_kind(spans, 1)
    spans = records.join(sums.slowest)
    bounds = spans["start"], spans["start"] + records.durations(spans)
    yield records.take(spans, np.searchsorted(began, bounds[0]) < np.searchsorted(began, bounds[1]))


def sample_windows(windows: Sequence[WindowFile]) -> list[range]:
    """As working steps. Take those of one rank for its whole group, so that all read the same."""
    last = len(windows) - 1
    changes = [place for place, file in enumerate(windows) if file.cause == WindowCause.CHANGE]
    places = {
        *np.linspace(0, last, _SPREAD_WINDOWS, endpoint=False, dtype=int).tolist(),
        *range(last + 1 - _LATEST_WINDOWS, last + 1),
        *(place - before for place in changes[-_LATEST_CHANGES:] for before in (0, 1)),
    }
    chosen = [steps for place, steps in enumerate(_working_steps(windows)) if place in places]
    # A file of a long window is large.
    long = [steps for steps in chosen if len(steps) > 1]
    return [steps for steps in chosen if steps not in long[:-_LONG_WINDOW_FILES]]


def windows_in(windows: Sequence[WindowFile], chosen: Sequence[range]) -> list[WindowFile]:
    return [
        file
        for file, steps in zip(windows, _working_steps(windows), strict=True)
        if any(overlap(steps, some) for some in chosen)
    ]


def _working_steps(windows: Sequence[WindowFile]) -> Iterator[range]:
    """Ranks begin a window at one step, and go on to its next file each at its own."""
    for place, file in enumerate(windows):
        own = [
            other.working_step
            for other in windows[max(place - 1, 0) : place + 2]
            if other.window == file.window
        ]
        goes_on = own[-1] > file.working_step
        # The last file of a long window is taken to be as long as the one before it.
        end = own[-1] if goes_on else 2 * file.working_step - own[0] + 1
        yield range(file.working_step, end)


def find_slowest(
    kept: KeptSteps, sums: Sums, steps: range, count: int, kinds: list[StepKind]
) -> tuple[Records, bool]:
    """Also whether a slower one may be among the steps that are gone."""

    def best(spans: Records) -> Records:
        spans = records.first_of_each(spans, "serial")
        spans = records.take(spans, _are_wanted(spans, steps, kinds))
        return records.take(spans, np.argsort(-records.durations(spans), kind="stable")[:count])

    def least(found: Records) -> int:
        return int(records.durations(found)[-1]) if len(found) == count else 0

    found, is_unsure = best(records.join(sums.slowest)), False
    for one, slowest in zip(sums.slices, sums.slowest, strict=True):
        # A slice has kept all that matters of a kind unless each one that it kept is that slow.
        slow = slowest["kind"][records.durations(slowest) > least(found)]
        if np.bincount(slow, minlength=len(StepKind))[kinds].max() < layout.SLOWEST_OF_EACH_KIND:
            continue
        part = overlap(one.steps, steps)
        is_unsure |= bool(kept.gaps(part))
        for spans in kept.parts(part, at_least=least(found)):
            found = best(records.join([found, spans]))
    return found, is_unsure


def _are_wanted(spans: Records, steps: range, kinds: list[StepKind]) -> Bools:
    wanted = records.finished_steps(spans) & (spans["kind"] != StepKind.EMPTY)
    wanted &= (spans["number"] >= steps.start) & (spans["number"] < steps.stop)
    wanted &= np.isin(spans["kind"], kinds)
    return wanted & (spans["path"] != StepPath.EMPTY)
