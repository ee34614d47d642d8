"""Chooses what marks the steps, and gives each process its markers in order."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuprobe.analysis.steps.drafts import find_drafts
from gpuprobe.analysis.steps.labels import LABEL_READERS, Label, LabelReader, any_label
from gpuprobe.model.step_fields import StepPath
from gpuprobe.model.trace import Markers, Process
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Ints, constant, previous
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.words import some_of


def choose_markers(
    processes: Sequence[Process], pattern: re.Pattern[str] | None
) -> tuple[str | None, list[Markers]]:
    """The first source that exists, and its markers for each process."""
    if pattern:
        chosen = [
            _from_ranges(process, lambda name: any_label(name) if pattern.match(name) else None)
            for process in processes
        ]
        # What the recorder noted of its own steps' neighbours does not hold for these.
        chosen = [
            replace(some, **dict.fromkeys(_OF_NEIGHBOURS, constant(UNKNOWN, len(some))))
            for some in chosen
        ]
        if not any(map(len, chosen)):
            raise GpuprobeError(
                f"--step {pattern.pattern} does not match the start of any range's name; "
                + (f"try one of {names}" if (names := range_names(processes)) else _NO_RANGES)
            )
        return "step_option", _numbered_across_hosts(processes, chosen)
    for source, markers in _sources(processes):
        if any(map(len, markers)):
            return source, markers
    return None, [Markers.of() for _ in processes]


_OF_NEIGHBOURS = ("index", "period", "follows_on")
_AS_RECORDED = ("drafted", "traced", "traced_for", *_OF_NEIGHBOURS)
_NO_RANGES = "the input has none (a recording keeps only those that `record --step` chose)"


def _sources(processes: Sequence[Process]) -> Iterator[tuple[str, list[Markers]]]:
    none = Markers.of()
    chosen = [_from_ranges(p, any_label) if p.ranges_are_steps else none for p in processes]
    yield "step_option", _numbered_across_hosts(processes, chosen)
    yield "hooks", [_in_order(p.hook_steps) for p in processes]
    any_used_gpu = any(p.used_gpu for p in processes)
    for source, read in LABEL_READERS.items():
        # Only a worker has an engine's labels, but a front end's profiler counts steps too.
        needs_gpu = source == "profiler_step" and any_used_gpu
        yield (
            source,
            [none if needs_gpu and not p.used_gpu else _from_ranges(p, read) for p in processes],
        )


def _numbered_across_hosts(processes: Sequence[Process], chosen: list[Markers]) -> list[Markers]:
    """Time cannot pair steps on several hosts. The recorder sees a process's ranges from its
    first, so their order can, provided that every rank marked the very same sequence."""
    marking = [(p, markers) for p, markers in zip(processes, chosen, strict=True) if len(markers)]
    if len({p.host for p, _ in marking}) < 2 or not all(p.recording for p, _ in marking):
        return chosen
    names: dict[int, str | None] = {}
    for process, _ in marking:
        ranges = process.ranges
        for index, name in zip(
            indexes_of(ranges.index).tolist(), ranges.name.tolist(), strict=True
        ):
            text = process.names[name] if name >= 0 else None
            if names.setdefault(index, text) != text:
                return chosen
    if len({process.recording.steps for process, _ in marking if process.recording}) > 1:
        return chosen
    return [replace(markers, number=indexes_of(markers.index)) for markers in chosen]


def indexes_of(given: Ints) -> Ints:
    return np.arange(len(given)) if (given == UNKNOWN).any() else given


def range_names(processes: Sequence[Process]) -> str:
    """The most frequent names, without their step numbers."""
    counts: Counter[str] = Counter()
    for process in processes:
        for name, count in zip(*np.unique(process.ranges.name, return_counts=True), strict=True):
            if name >= 0:
                counts[re.split(r"(?<=\D)\d+$", process.names[name])[0][:40]] += int(count)
    return some_of([f'"{name}"' for name, _ in counts.most_common()])


def _in_order(markers: Markers) -> Markers:
    markers = markers.take(np.argsort(markers.start, kind="stable"))
    next_start = np.append(markers.start[1:], LATEST)[: len(markers)]
    end = np.where(markers.closed == 1, np.minimum(markers.end, next_start), next_start)
    return Markers(**vars(markers) | {"end": end})


def _from_ranges(process: Process, read: LabelReader) -> Markers:
    """Also marks the process's calls that the ranges show to be a draft model's."""
    ids, which = np.unique(process.ranges.name, return_inverse=True)
    labels = [read(process.names[i]) if i >= 0 else None for i in ids.tolist()]
    chosen = np.array([label is not None for label in labels], bool)[which]
    ranges = process.ranges
    drafts = find_drafts(process) if chosen.any() else None
    # Where nothing but drafts was chosen, they are the steps.
    if drafts and (chosen & ~drafts.is_part).any():
        ranges, chosen = drafts.join_steps(ranges, chosen)
        process.calls = drafts.mark(process.calls)
    else:
        drafts = None
    ranges, which = ranges.take(chosen), which[chosen]

    # A range inside another is part of that step.
    end = np.where(ranges.closed == 1, ranges.end, ranges.start + 1)
    order = np.lexsort((which, -end, ranges.start))
    outer = order[end[order] > previous(np.maximum.accumulate(end[order]), EARLIEST)]
    ranges = ranges.take(outer)
    table = np.array([label or Label() for label in labels], np.int64).reshape(
        -1, len(Label._fields)
    )
    kind, requests, tokens, context_tokens, owns_until_next = table[which[outer]].T
    markers = _in_order(
        Markers.of(
            len(ranges),
            start=ranges.start,
            end=np.where(owns_until_next, LATEST, ranges.end),
            closed=ranges.closed,
            **{name: getattr(ranges, name) for name in _AS_RECORDED},
            kind=kind,
            requests=requests,
            tokens=tokens,
            context_tokens=context_tokens,
            declared_path=StepPath.UNKNOWN,
        )
    )
    return drafts.note_in(markers) if drafts else markers
