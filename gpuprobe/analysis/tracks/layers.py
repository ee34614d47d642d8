"""The track of a rank's layers, each with its operators nested in it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.layers import Labels
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.tracks.track import Argument, Details, Flags, Lanes, Track, Words
from gpuprobe.analysis.tracks.work import WorkTracks, model_names
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import UNKNOWN, Bools, Columns, Ints, order_by, previous, starts_of_runs


@dataclass(frozen=True)
class _Spans(Columns):
    """Each reaches from the start of its first kernel to the end of its last."""

    first: Ints  # the row of that operation, whose labels are the span's
    start: Ints
    end: Ints


def layers(rank: Rank, tracks: WorkTracks) -> Iterator[Track]:
    labels = tracks.labels
    if labels is None or not len(runs := _runs(rank, tracks, labels)):
        return
    whole, owner = _whole_layers(runs, rank.work.step_of_operation, labels)
    is_named = labels.operator[runs.first] != Operator.UNASSIGNED
    operators, owner = runs.take(is_named), owner[is_named]
    owner[~_fits(operators, owner, whole)] = UNKNOWN

    # The layers come first, and then the operators. One that has no owner stands by itself.
    spans = _Spans.concatenate([whole, operators])
    holder = np.arange(len(spans))
    inner = np.concatenate((np.zeros(len(whole), bool), owner != UNKNOWN))
    holder[inner] = owner[owner != UNKNOWN]
    order = np.argsort(spans.first[holder] * 2 + (holder >= len(whole)), kind="stable")

    def details(rows: Ints) -> Details:
        first, is_layer = spans.first[rows], rows < len(whole)
        layer, is_draft = labels.layer[first].astype(np.int64), labels.is_draft[first]
        layer[(layer != UNKNOWN) & ~is_draft] += labels.first_layer
        # The track's name says so once for all, if even the layers are inferred.
        is_inferred = ~is_layer & ~labels.is_marked[first] & (labels.source != "inferred")
        what = np.where(is_layer, layer + len(Operator), labels.operator[first])
        # A nested operator has these from its layer.
        outer = ~inner[rows]
        arguments: dict[str, Argument] = {
            "step": np.where(outer, tracks.index(rank.work.step_of_operation[first]), UNKNOWN),
            "layer": np.where(outer, layer, UNKNOWN),
            "draft": Flags(np.where(outer & is_draft, 1, UNKNOWN)),
        }
        category = Words(is_layer.astype(np.int8), ("operator", "layer").__getitem__)
        return Details(model_names(what, is_draft, is_inferred), category, arguments)

    yield Track(
        "Inferred layers" if labels.source == "inferred" else "Layers",
        "Each slice runs from the start of its first kernel to the end of its last. An operator "
        "that overlaps another, on a second stream, is drawn below its layer.",
        "slices",
        order,
        spans.start[order],
        spans.end[order],
        details,
        inner[order],
    )


def _runs(rank: Rank, tracks: WorkTracks, labels: Labels) -> _Spans:
    """Of kernels that follow each other with the same labels, where those say anything."""
    operations, steps = rank.work.operations, rank.work.step_of_operation
    begins = starts_of_runs(steps)
    for column in (labels.layer, labels.operator, labels.is_draft, labels.is_marked):
        begins |= starts_of_runs(column)
    firsts = np.flatnonzero(begins)
    says = (labels.layer[firsts] != UNKNOWN) | (labels.operator[firsts] != Operator.UNASSIGNED)
    start = operations.start[firsts]
    runs = _Spans(firsts, start, np.maximum(np.maximum.reduceat(operations.end, firsts), start))
    return runs.take(tracks.shown(says, steps[firsts]))


def _whole_layers(runs: _Spans, steps: Ints, labels: Labels) -> tuple[_Spans, Ints]:
    """Each time that a layer ran, and which of those holds each run."""
    rows = np.flatnonzero(labels.layer[runs.first] != UNKNOWN)
    first, owner = runs.first[rows], np.full(len(runs), UNKNOWN)
    if not len(rows):
        return runs.take(rows), owner
    layer, is_draft = labels.layer[first], labels.is_draft[first]
    # A draft model runs several times a step. Its head ends a pass, as does a return to an early
    # layer. On two streams a layer may still run after the next has begun.
    passes = np.zeros(len(rows), np.int64)
    if is_draft.any():
        heads = np.cumsum(labels.operator[runs.first] == Operator.LM_HEAD)[rows[is_draft]]
        passes[is_draft] = heads + np.cumsum(layer[is_draft] < previous(layer[is_draft], 0) - 1)
    keys = (steps[first], passes, is_draft.astype(np.int8), layer)
    pieces = np.flatnonzero(_any_changes(keys))
    order = order_by(*(key[pieces] for key in keys))
    order = np.arange(len(pieces)) if order is None else order
    is_new = _any_changes(tuple(key[pieces[order]] for key in keys))
    layer_of_piece = np.empty(len(pieces), np.int64)
    layer_of_piece[order] = np.cumsum(is_new) - 1
    owner[rows] = np.repeat(layer_of_piece, np.diff(pieces, append=len(rows)))
    ends = np.maximum.reduceat(runs.end[rows], pieces)[order]
    earliest = rows[pieces[order[is_new]]]
    end = np.maximum.reduceat(ends, np.flatnonzero(is_new))
    return _Spans(runs.first[earliest], runs.start[earliest], end), owner


def _any_changes(columns: tuple[Ints, ...]) -> Bools:
    return np.logical_or.reduce([starts_of_runs(column) for column in columns])


def _fits(operators: _Spans, owner: Ints, whole: _Spans) -> Bools:
    """Whether each can be nested in its layer: the slices there may not overlap."""
    rows, fits = np.flatnonzero(owner != UNKNOWN), np.zeros(len(owner), bool)
    if len(rows):
        rows = rows[np.argsort(owner[rows], kind="stable")]
        # With the layers laid end to end, only operators of the same layer can overlap.
        shift = (np.cumsum(whole.end - whole.start) - whole.end)[owner[rows]]
        fits[rows] = Lanes().place(operators.start[rows] + shift, operators.end[rows] + shift) == 0
    return fits
