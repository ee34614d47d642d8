"""Finds the steps of an input that has no markers, from its repeating launch pattern.

1. sequence: each call becomes a symbol, such as its kernel's name.
2. rhythms, levels: some symbols recur with the same calls in between, once in each layer, step or
   request. The slowest such rhythm is the step's, unless a faster one shows that it is.
3. template: a step begins at a gap where the host has waited for the GPU and leaves it idle.
4. cutting: the calls are cut into passes, whatever path each pass took.
5. selection, outside: a pass is a step, a prefill, start-up, or doubtful.

docs/inputs.md lists where this can go wrong.
"""

from collections.abc import Sequence

import numpy as np

from gpuprobe.analysis.steps.inference.cutting import cut_passes
from gpuprobe.analysis.steps.inference.levels import find_level
from gpuprobe.analysis.steps.inference.rhythms import FEWEST_OCCURRENCES, Rhythm, rhythm_of
from gpuprobe.analysis.steps.inference.selection import select_steps
from gpuprobe.analysis.steps.inference.sequence import (
    Alphabet,
    CallSequence,
    is_single_call,
    sequence_of,
)
from gpuprobe.analysis.steps.inference.template import Template, learn_template
from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import CallKind, Markers, Process
from gpuprobe.util.columns import EARLIEST, LATEST, Ints, rows_from, starts_of_runs

# Steps that share no landmark with the commonest are looked for in what those leave over.
_FURTHER_PATTERNS = 2
_COUNT_TOLERANCE = 0.2

# A rank's template, how often its anchor came, and whether it was found with stalls left out.
_Leader = tuple[Template, int, bool]


def infer_markers(processes: Sequence[Process], works: Sequence[Work]) -> list[Markers]:
    """Each rank's markers, in order and not overlapping.

    Work that is no step gets markers too, which are not `closed`. So it is not shown as a step,
    and the next step's time begins only when that work has left the GPU.
    """
    alphabet = Alphabet()
    leaders: list[_Leader] = []
    found = []
    for process, work in zip(processes, works, strict=True):
        markers = Markers.of()
        has_every_call = process.recording is None or process.recording.timing == "full"
        if has_every_call and _has_order(work):
            calls = _after_start_up(sequence_of(process, work, alphabet), work)
            first, stop = _passes(calls, leaders)
            if len(first) >= FEWEST_OCCURRENCES - 1:
                markers = _markers(process, work, calls, first, stop)
        found.append(markers)
    return found


def _has_order(work: Work) -> bool:
    """Whether most launches have a row of their own, and are not just counted."""
    is_launch, single = work.calls.is_launch, is_single_call(work)
    rows = int(np.count_nonzero(is_launch & single))
    return rows >= FEWEST_OCCURRENCES and rows > int(work.calls.count[is_launch & ~single].sum())


def _after_start_up(calls: CallSequence, work: Work) -> CallSequence:
    """An engine serves nothing until it has captured its graphs."""
    captured = work.calls.start[work.calls.kind == CallKind.CAPTURED].astype(np.int64)
    first_replay = calls.start[calls.graphs[0]] if len(calls.graphs) else LATEST
    ready = captured[captured < first_replay].max(initial=EARLIEST)
    return calls.after(int(np.searchsorted(calls.start, ready)))


def _passes(calls: CallSequence, leaders: list[_Leader]) -> tuple[Ints, Ints]:
    nothing = np.zeros(0, np.int64)
    if followed := _follow(calls, leaders):
        cut, rhythm, template = followed
    elif len(calls) and (level := find_level(calls)):
        cut, rhythm = level.calls, level.rhythm
        template = learn_template(cut, rhythm)
        leaders.append((template, len(rhythm.at), cut is calls.without_stalls))
    else:
        return nothing, nothing
    if template.only_copies:
        return nothing, nothing
    first, stop = cut_passes(cut, rhythm.at, template)
    for _ in range(_FURTHER_PATTERNS):
        rows = _left_over(len(calls), first, stop)
        level = find_level(calls.take(rows)) if len(rows) else None
        if level is None:
            break
        other = learn_template(level.calls, level.rhythm)
        # Where GPU rows stop, the same steps go on without their names.
        is_same = np.array_equal(np.sort(other.kinds), np.sort(template.kinds))
        if not (is_same or level.is_like_step(template.gap)) or other.only_copies:
            break
        more_first, more_stop = cut_passes(level.calls, level.rhythm.at, other)
        first = np.sort(np.append(first, rows[more_first]), kind="stable")
        stop = np.sort(np.append(stop, rows[more_stop - 1] + 1), kind="stable")
    return first, stop


def _follow(
    own: CallSequence, leaders: list[_Leader]
) -> tuple[CallSequence, Rhythm, Template] | None:
    """A rank that has another's landmarks is cut between the same graphs and collectives."""
    for template, count, is_without_stalls in leaders:
        calls = own.without_stalls if is_without_stalls else own
        for offset in (template.anchor, *template.landmarks.tolist()):
            symbol = int(template.symbols[offset])
            at = calls.occurrences(symbol)
            as_often = abs(len(at) - count) <= max(1, _COUNT_TOLERANCE * count)
            if as_often and (rhythm := rhythm_of(calls, symbol, at)):
                like_leader = template.shared_calls_from(offset)
                return calls, rhythm, learn_template(calls, rhythm, like_leader)
    return None


def _left_over(length: int, first: Ints, stop: Ints) -> Ints:
    begins = np.append(0, stop)
    sizes = np.append(first, length) - begins
    return rows_from(begins, sizes)


def _markers(process: Process, work: Work, calls: CallSequence, first: Ints, stop: Ints) -> Markers:
    is_step = select_steps(calls, first, stop)
    if not is_step.any():
        return Markers.of()
    # Whatever follows a pass and is not the next one begins a stretch of other work.
    everything = work.calls.start
    after_pass = _at(calls, stop)
    unusable = everything[~is_single_call(work) | (work.calls.kind == CallKind.CAPTURED)]
    if len(unusable):
        unusable = np.append(np.sort(unusable), LATEST)
        next_unusable = unusable[np.searchsorted(unusable, calls.start[stop - 1], side="right")]
        after_pass = np.minimum(after_pass, next_unusable)
    resumed = _at(calls, np.searchsorted(calls.start, process.resumed_at))
    start = np.concatenate(([everything.min()], calls.start[first], after_pass, resumed))
    start.sort(kind="stable")
    start = start[starts_of_runs(start) & (start != LATEST)]
    closed = np.zeros(len(start), bool)
    closed[np.searchsorted(start, calls.start[first[is_step]])] = True
    return Markers.of(
        len(start),
        start=start,
        end=np.append(start[1:], int(everything.max()) + 1),
        closed=closed,
        kind=StepKind.UNKNOWN,
        declared_path=StepPath.UNKNOWN,
    )


def _at(calls: CallSequence, positions: Ints) -> Ints:
    """When those calls began; LATEST past the last."""
    return np.where(positions < len(calls), calls.start.take(positions, mode="clip"), LATEST)
