"""Finds one rank's step on the others, where it may have another index."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.collectives import RankCollectives
from gpuprobe.util.columns import LATEST, UNKNOWN, Bools, Ints

Pairing = Literal["collectives", "step_number", "time"]


@dataclass(frozen=True)
class SameStep:
    analysis: Analysis  # each of its ranks has this one step
    reference: Rank  # the rank that the index was taken on
    paired_by: dict[int, Pairing]
    ranks_without_it: list[int]
    collectives: dict[int, RankCollectives]  # of all ranks, chosen or not


def same_step_on_each_rank(analysis: Analysis) -> SameStep:
    """The step is the first that was chosen, on the lowest rank that has one."""
    reference = next(rank for rank in analysis.ranks if len(rank.places))
    place = int(reference.places[0])
    collectives = analysis.match_collectives()
    whole = {rank.number: rank for rank in analysis.all_ranks}
    ranks, paired_by, without = [], {}, []
    for rank in (whole[chosen.number] for chosen in analysis.ranks):
        if rank.number == reference.number:
            ranks.append(reference := rank.take(rank.places == place))
            continue
        pairing, row = matching_row(reference, place, rank, collectives)
        if row is not None:
            ranks.append(rank.take(np.arange(len(rank.places)) == row))
            paired_by[rank.number] = pairing
        else:
            without.append(rank.number)
    return SameStep(replace(analysis, ranks=ranks), reference, paired_by, without, collectives)


def matching_row(
    reference: Rank, place: int, other: Rank, collectives: Mapping[int, RankCollectives]
) -> tuple[Pairing, int | None]:
    pairing, found = _pair(reference, place, other, collectives)
    rows = np.flatnonzero(found[other.places])
    return pairing, int(rows[0]) if len(rows) == 1 else None


def _pair(
    reference: Rank, place: int, other: Rank, collectives: Mapping[int, RankCollectives]
) -> tuple[Pairing, Bools]:
    """By the best evidence there is: which of the other rank's steps it is."""
    mine, theirs = collectives[reference.number], collectives[other.number]
    if (met := mine.steps_that_met(theirs, place)) is not None:
        return "collectives", met
    none = np.zeros(len(other.markers), bool)
    # At any one time, another stage or replica is at work on another batch.
    if reference.process.group != other.process.group or not len(none):
        return "time", none
    number = reference.markers.number[place]
    if number != UNKNOWN and (other.markers.number != UNKNOWN).all():
        return "step_number", other.markers.number == number
    if reference.process.host != other.process.host:
        return "time", none
    begins, ends = _spans(reference)
    begin, end = _spans(other)
    overlap = np.minimum(end, ends[place]) - np.maximum(begin, begins[place])
    best = overlap.argmax()
    # Each must be the other's best match, or a long step would pair with many short ones.
    mutual = (np.minimum(ends, end[best]) - np.maximum(begins, begin[best])).argmax() == place
    return "time", (np.arange(len(overlap)) == best) & (overlap > 0) & mutual


def _spans(rank: Rank) -> tuple[Ints, Ints]:
    """On the GPU for timed steps, and on the host for the others."""
    markers, bounds = rank.markers, rank.bounds
    last_call = rank.work.calls.end.max(initial=0)
    closes = np.where(markers.end < LATEST, markers.end, np.maximum(last_call, markers.start + 1))
    return (
        np.where(bounds.timed, bounds.begin, markers.start),
        np.where(bounds.timed, bounds.end, closes),
    )
