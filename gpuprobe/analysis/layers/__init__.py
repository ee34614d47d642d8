"""Gives each kernel a layer and an operator. What the evidence does not settle is unassigned.

A step becomes a string of roles (roles.py). Attention and its like anchor the layers (mixers.py),
the norms divide what lies between them (gaps.py), the layers are counted (passes.py), and each
kernel gets its labels (reading.py).
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Kernels
from gpuprobe.analysis.layers.like_steps import LikeSteps, find_like_steps
from gpuprobe.analysis.layers.marks import apply_marks, known_marks, roles_with_marks
from gpuprobe.analysis.layers.reading import Reading, read_step
from gpuprobe.analysis.steps import Rank
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at

_MOST_LAYERS = 2**15 - 1


@dataclass(frozen=True)
class Labels:
    """A column for each of `rank.work.operations`."""

    layer: Ints  # from 0 on this rank; UNKNOWN outside layers
    operator: Ints  # an Operator; UNASSIGNED for copies and collectives too
    is_marked: Bools  # a mark or a module's range names its operator, which is then not inferred
    is_draft: Bools  # it is a draft model's, whose layers are numbered apart
    layers: Ints  # of the target model, for each step as `work` numbers them; 0 if none were found
    passes: Ints  # through those layers, likewise
    source: Literal["recorded", "inferred"]  # of the layers
    first_layer: int = 0  # the whole model's number of layer 0, where marks or weights tell it


@dataclass
class _Step:
    reading: Reading
    is_marked: Bools
    first_layer: int | None  # if marks number its layers


def label_kernels(rank: Rank, rows: Bools | None = None) -> Labels | None:
    """Of these rows of `rank.steps`, or of all. None if none of them has layers."""
    like = find_like_steps(rank, rank.places if rows is None else rank.places[rows])
    if like is None:
        return None
    steps = [_read(rank, like, example) for example in like.examples]
    if not any(0 < step.reading.layers <= _MOST_LAYERS for step in steps):
        return None
    firsts = [step.first_layer for step in steps if step.first_layer is not None]
    first_layer = min(firsts, default=0)
    _number_alike(steps, like, first_layer)
    readings = [step.reading for step in steps]
    if (weights := rank.process.weights) and weights.layers:
        first_layer = weights.layers[0].index
    layers, passes = np.zeros((2, len(rank.markers)), np.int32)
    counts = np.array([(reading.layers, reading.passes) for reading in readings])
    layers[like.steps], passes[like.steps] = counts[like.example_of_step].T
    operator = like.spread([reading.operator for reading in readings], 0)
    is_marked = like.spread([step.is_marked for step in steps], 0)
    # An all-to-all shows where the experts are, and is no part of their time.
    operator[rank.work.members.rows] = is_marked[rank.work.members.rows] = 0
    return Labels(
        layer=like.spread([reading.layer.astype(np.int16) for reading in readings], UNKNOWN),
        operator=operator,
        is_marked=is_marked,
        is_draft=like.spread([reading.is_draft for reading in readings], 0),
        layers=layers,
        passes=passes,
        source="recorded" if firsts and rank.process.was_recorded else "inferred",
        first_layer=first_layer,
    )


def _read(rank: Rank, like: LikeSteps, rows: Ints) -> _Step:
    """`rows` are the operations of one step, in order of start."""
    work, operations = rank.work, rank.work.operations
    roles = like.roles[rows]
    is_exchange = r.is_among(roles, r.EXCHANGES)
    is_kernel = roles != ord(r.COPY)
    marks = known_marks(operations.operator[rows]) * (is_kernel & ~is_exchange)
    roles = roles_with_marks(roles, marks, operations.output_width[rows])
    is_draft = at(work.calls.draft, work.call_of_operation[rows]) == 1
    streams = np.unique(operations.stream[rows], return_inverse=True)[1].clip(max=255)
    durations = operations.end[rows] - operations.start[rows]

    reading = Reading.blank(len(rows))
    for of_draft in (True, False) if is_draft.any() else (False,):
        own = is_kernel & (is_draft == of_draft)
        kernels = Kernels(_letters(roles[own]), _letters(streams[own]))
        found = read_step(kernels, durations[own])
        reading.layer[own], reading.operator[own] = found.layer, found.operator
        reading.is_draft[own] = found.is_draft | of_draft
        reading.layers, reading.has_head = found.layers, found.has_head
        reading.passes = found.passes
    layer = np.where(is_kernel, operations.layer[rows], UNKNOWN)
    layer[(layer < 0) | (layer >= _MOST_LAYERS)] = UNKNOWN
    is_marked = apply_marks(reading, roles, layer, marks)
    first_layer = None
    if (layer[~reading.is_draft] != UNKNOWN).any():
        first_layer = int(reading.layer[~reading.is_draft & (reading.layer != UNKNOWN)].min())
    return _Step(reading, is_marked, first_layer)


def _letters(codes: Ints) -> str:
    return codes.astype(np.uint8).tobytes().decode("latin-1")


def _number_alike(steps: list[_Step], like: LikeSteps, first_layer: int) -> None:
    """A step with other layers than most has lost some, and only its start or marks say which."""
    votes: Counter[tuple[int, bool]] = Counter()
    for step, count in zip(steps, np.bincount(like.example_of_step).tolist(), strict=True):
        if step.reading.layers:
            votes[step.reading.layers, step.reading.has_head] += count
    usual, has_head = max(votes, key=lambda shape: (votes[shape], shape))
    for step in steps:
        reading = step.reading
        numbered = ~reading.is_draft & (reading.layer != UNKNOWN)
        ends_early = reading.layers < usual and has_head and not reading.has_head
        if step.first_layer is not None:
            reading.layer[numbered] -= first_layer
        elif reading.layers != usual and not ends_early:
            reading.layer[numbered] = UNKNOWN
