"""Counts the chosen steps that are not read singly, so that every step is counted once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gpuprobe.model import recording_format as layout
from gpuprobe.model.recording_format import Records
from gpuprobe.model.step_fields import StepPath
from gpuprobe.model.trace import Histogram
from gpuprobe.readers.recording.calls import known_contents
from gpuprobe.readers.recording.sealed import records
from gpuprobe.readers.recording.sealed.kept_steps import KeptSteps
from gpuprobe.readers.recording.sealed.slices import Slice
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, find, overlap, starts_of_runs, uncovered

_SUMS = ("steps", "steps_with_time", "time")


@dataclass
class Sums:
    slices: list[Slice] = field(default_factory=list)
    slowest: list[Records] = field(default_factory=list)  # spans, of each slice
    lost_steps: int = 0
    unchosen_steps: int = 0


def sum_up(kept: KeptSteps, chosen: range, singles: Ints) -> Sums:
    """`singles` are the ascending indexes of the steps that are read anyway."""
    sums, frames = Sums(), kept.file.slices

    def is_read(steps: range) -> bool:
        first, end = np.searchsorted(singles, (steps.start, steps.stop))
        return bool(end - first == len(steps))

    for frame in frames:
        whole = range(frame.first_step, frame.end_step)
        if is_read(part := overlap(whole, chosen)) or not part:
            continue
        if part != whole and not kept.gaps(part):
            _sum_up_singles(kept, part, sums)
            continue
        sums.unchosen_steps += len(whole) - len(part)
        sums.slices.append(stored := Slice.stored_in(frame))
        sums.slowest.append(kept.slowest_in(frame))
        sums.lost_steps += len(whole) - int(stored.cells["steps"].sum())
    for part in uncovered(chosen, [(frame.first_step, frame.end_step) for frame in frames]):
        if not is_read(part):
            sums.lost_steps += len(part) - _sum_up_singles(kept, part, sums)
    return sums


def _sum_up_singles(kept: KeptSteps, steps: range, sums: Sums) -> int:
    count = 0
    for spans in kept.parts(steps):
        if len(spans := records.take(spans, records.finished_steps(spans))):
            sums.slices.append(Slice.of(spans))
            sums.slowest.append(slowest_of_each_kind(spans, layout.SLOWEST_OF_EACH_KIND))
            count += len(spans)
    return count


def slowest_of_each_kind(spans: Records, count: int) -> Records:
    order = np.lexsort((-records.durations(spans), spans["kind"]))
    firsts = np.flatnonzero(starts_of_runs(spans["kind"][order]))
    place = np.arange(len(order)) - np.repeat(firsts, np.diff(firsts, append=len(order)))
    return records.take(spans, order[place < count])


def folded_columns(slices: list[Slice], singles: Records, name_ids: Ints) -> dict[str, Ints]:
    """A row for each set of like steps, without the `singles`. Fields are named as a step's."""
    parts = [_without(one, singles) for one in slices]
    cells = records.join(parts, layout.CELL)
    key, launches = cells["key"], cells["launches"]
    watched, drafted = key["path"] != StepPath.UNKNOWN, key["drafted"] == 1
    contents = known_contents(launches["contents"], watched & (launches["sized"] == 1))

    def where(known: Bools, values: Ints) -> Ints:
        return np.where(known, values.astype(np.int64), UNKNOWN)

    def of_slice(name: str) -> Ints:
        return np.repeat([int(one.head[name]) for one in slices], list(map(len, parts)))

    columns = {
        **{name: key[name].astype(np.int8) for name in ("kind", "path", "declared_path")},
        **{name: key[name].copy() for name in ("requests", "padded_tokens")},
        **{name: contents[name] for name in ("collectives", "allreduces", "allreduce_bytes")},
        "index": cells["first_step"],
        "last_index": cells["last_step"],
        "count": cells["steps"],
        "start": of_slice("start"),
        "slice_ns": of_slice("end") - of_slice("start"),
        "tokens": where(cells["least_tokens"] == cells["most_tokens"], cells["most_tokens"]),
        "most_tokens": cells["most_tokens"],
        "draft_path": where(drafted, key["draft_path"]),
        "reason": find(name_ids, key["reason"].astype(np.int64)),
        "request_waiting": key["request_waiting"].astype(np.int8),
        "collectives_in_graph": where(
            contents["collectives"] != UNKNOWN, launches["collectives_in_graphs"]
        ),
        "count_with_time": cells["steps_with_time"],
        "total_ns": cells["time"],
    }
    for kind in "graph", "kernel":
        whole, draft = launches[f"{kind}s"], launches[f"draft_{kind}s"]
        columns[f"{kind}_launches"] = where(watched, whole)
        columns[f"target_{kind}_launches"] = where(watched & drafted, whole - draft)
        columns[f"draft_{kind}_launches"] = where(watched & drafted, draft)
    return {name: np.ascontiguousarray(column) for name, column in columns.items()}


def _without(whole: Slice, singles: Records) -> Records:
    first, end = np.searchsorted(singles["number"], (whole.steps.start, whole.steps.stop))
    if first == end:
        return whole.cells
    own = Slice.of(singles[first:end], bool(whole.head["by_tokens"])).cells
    rows = np.searchsorted(_keys(whole.cells), _keys(own)).clip(max=len(whole.cells) - 1)
    counted = _keys(whole.cells)[rows] == _keys(own)
    cells = records.join([whole.cells], layout.CELL)
    for name in _SUMS:
        cells[name][rows[counted]] -= own[name][counted]
    return records.take(cells, cells["steps"] > 0)


def _keys(cells: Records) -> Records:
    """As bytes, by which cells are ordered."""
    size = layout.CELL_KEY.itemsize
    return np.ascontiguousarray(records.words(cells)[:, : size // 8]).view(f"S{size}").ravel()


def histograms(slices: list[Slice]) -> Iterator[tuple[tuple[int, str], Histogram]]:
    """By kind of step and field."""
    bins = records.join((one.bins for one in slices), layout.BIN)
    series = bins["kind"] * len(layout.MEASURES) + bins["measure"]
    for code in np.flatnonzero(np.bincount(series)).tolist():
        kind, measure = divmod(code, len(layout.MEASURES))
        own = series == code
        values, places = np.unique(bins["value"][own], return_inverse=True)
        counts = np.bincount(places, bins["steps"][own]).astype(np.int64)
        yield (kind, layout.MEASURES[measure]), Histogram(values, counts)
