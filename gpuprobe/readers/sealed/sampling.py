"""Which single steps and timing windows stand for a choice that is too long to be read whole."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from gpuprobe.columns import Bools, overlap
from gpuprobe.readers.sealed import records
from gpuprobe.readers.sealed.folding import Sums, slowest_of_each_kind
from gpuprobe.readers.sealed.kept_steps import KeptSteps
from gpuprobe.readers.sealed.side_files import WindowFile
from gpuprobe.record import format as layout
from gpuprobe.record.format import Records
from gpuprobe.trace import Pause
from gpuprobe.vocabulary import StepKind, StepPath, WindowCause

# Up to this many steps of a rank are all read.
MOST_SINGLE_STEPS = 20_000
MOST_WINDOW_FILES = 12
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


def sample_windows(windows: Sequence[WindowFile]) -> set[int]:
    """Their working steps. Give those of a whole group, so that its ranks read the same ones."""
    causes = {window.working_step: window.cause for window in windows}
    steps = sorted(causes)
    changes = [place for place, step in enumerate(steps) if causes[step] == WindowCause.CHANGE]
    places = {
        *np.linspace(0, len(steps) - 1, _SPREAD_WINDOWS, endpoint=False, dtype=int).tolist(),
        *range(len(steps) - _LATEST_WINDOWS, len(steps)),
        *(place - before for place in changes[-_LATEST_CHANGES:] for before in (0, 1)),
    }
    return {steps[place] for place in places if 0 <= place < len(steps)}


def find_slowest(
    kept: KeptSteps, sums: Sums, steps: range, count: int, kinds: Sequence[str]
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
        wanted = [StepKind[kind.upper()] for kind in kinds] or list(StepKind)
        slow = slowest["kind"][records.durations(slowest) > least(found)]
        if np.bincount(slow, minlength=len(StepKind))[wanted].max() < layout.SLOWEST_OF_EACH_KIND:
            continue
        part = overlap(one.steps, steps)
        is_unsure |= bool(kept.gaps(part))
        for spans in kept.parts(part, at_least=least(found)):
            found = best(records.join([found, spans]))
    return found, is_unsure


def _are_wanted(spans: Records, steps: range, kinds: Sequence[str]) -> Bools:
    wanted = records.finished_steps(spans) & (spans["kind"] != StepKind.EMPTY)
    wanted &= (spans["number"] >= steps.start) & (spans["number"] < steps.stop)
    if kinds:
        wanted &= np.isin(spans["kind"], [StepKind[kind.upper()] for kind in kinds])
    return wanted & (spans["path"] != StepPath.EMPTY)
