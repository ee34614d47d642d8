"""Matches collectives across ranks, and splits each into transfer and waiting."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.engine import Engine
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import Markers, Process
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at, find, max_by, rows_from, sum_by


class RankCollectives:
    """The collectives of one rank's timed steps: by step, then in the order of their launch."""

    def __init__(self, process: Process, markers: Markers, work: Work, identified: Bools) -> None:
        self.process = process
        self.number = markers.number
        self.identified = identified
        self.operations = len(work.operations)
        rows = np.flatnonzero((work.collective > 0) & at(identified, work.step_of_operation, False))
        launched_at = work.calls.start[work.call_of_operation[rows]]
        self.rows = rows = rows[np.lexsort((launched_at, work.step_of_operation[rows]))]
        self.step, self.kind = work.step_of_operation[rows], work.collective[rows]
        start, end = work.operations.start[rows], work.operations.end[rows]
        self.duration = end - start
        self.communicator = work.calls.communicator[work.call_of_operation[rows]]

        steps = len(markers)
        self.count = sum_by(self.step, steps)
        self.first = np.cumsum(self.count) - self.count
        self.active = np.flatnonzero(self.count)
        self.span_start = -max_by(self.step, steps, -start, np.iinfo(np.int64).min + 1)
        self.span_end = max_by(self.step, steps, end, np.iinfo(np.int64).min)
        self.sequence = self._sequence_hashes(steps)

        self.transfer = np.full(len(rows), UNKNOWN)
        self.came_last = np.zeros(len(rows), bool)
        #: Steps were matched with each other if their ranks' `leader` and their `meeting` agree.
        self.leader: Process | None = None
        self.meeting = np.full(steps, UNKNOWN)

    def _sequence_hashes(self, steps: int) -> Ints:
        position = np.arange(len(self.rows)) - self.first[self.step]
        weights = np.random.default_rng(0).integers(1, 2**62, int(self.count.max(initial=0)))
        hashes = np.zeros(steps, np.int64)
        np.add.at(hashes, self.step, weights[position] * self.kind)
        return hashes

    def rows_of(self, steps: Ints) -> Ints:
        return rows_from(self.first[steps], self.count[steps])

    def transfer_of_operations(self) -> Ints:
        transfer = np.full(self.operations, UNKNOWN)
        transfer[self.rows] = self.transfer
        return transfer

    def columns(self, allreduces: Ints) -> dict[str, Ints]:
        is_allreduce = self.kind == Collective.ALLREDUCE

        def per_step(values: Ints | Bools) -> Ints:
            return sum_by(self.step[is_allreduce], len(allreduces), values[is_allreduce])

        known = self.identified & (allreduces != UNKNOWN)
        split = known & (per_step(self.transfer == UNKNOWN) == 0)
        matched = sum_by(self.step, len(allreduces), self.transfer != UNKNOWN)
        last = sum_by(self.step, len(allreduces), self.came_last)
        return {
            "collectives_matched": np.where(self.identified, matched, UNKNOWN),
            "collectives_last": np.where(matched > 0, last, UNKNOWN),
            "allreduce_ns": np.where(known, per_step(self.duration), UNKNOWN),
            "allreduce_transfer_ns": np.where(split, per_step(self.transfer), UNKNOWN),
            "allreduce_wait_ns": np.where(split, per_step(self.duration - self.transfer), UNKNOWN),
            "allreduces_last": np.where(split, per_step(self.came_last), UNKNOWN),
        }


def split_collectives(
    ranks: Sequence[RankCollectives], ranks_missing: bool, engine: Engine
) -> bool:
    """Fills in `transfer` and `came_last`. Returns whether it split within guessed groups."""
    guessed = any(rank.process.group is None for rank in ranks)
    if guessed:
        # An absent rank may be the one that all wait for, and its delay would pass for transfer.
        groups = [] if ranks_missing else _groups_by_sequence(ranks)
    else:
        ids = {rank.process.group for rank in ranks}
        groups = [[rank for rank in ranks if rank.process.group == group] for group in ids]
        groups = [group for group in groups if engine.tensor_parallel in (None, len(group))]
    for group in groups:
        if len(group) > 1:
            _split_group(group, _kinds_within_group(engine))
    return guessed and any((rank.transfer != UNKNOWN).any() for rank in ranks)


def _kinds_within_group(engine: Engine) -> list[Collective]:
    """The collectives at which a whole tensor-parallel group, and nobody else, meets."""
    if (engine.data_parallel or 1) > 1:
        # Experts gather and scatter across the replicas.
        return [Collective.ALLREDUCE]
    if (engine.pipeline_parallel or 1) > 1:
        # Sampled tokens are broadcast across the stages.
        return [Collective.ALLREDUCE, Collective.ALLGATHER, Collective.REDUCE_SCATTER]
    return [kind for kind in Collective if kind != Collective.SENDRECV]


def _groups_by_sequence(ranks: Sequence[RankCollectives]) -> list[list[RankCollectives]]:
    groups: list[tuple[set[int], list[RankCollectives]]] = []
    for rank in ranks:
        sequences, members = set(rank.sequence[rank.active].tolist()), [rank]
        for group in [group for group in groups if group[0] & sequences]:
            groups.remove(group)
            sequences, members = sequences | group[0], group[1] + members
        groups.append((sequences, members))
    return [members for _, members in groups]


def _split_group(group: Sequence[RankCollectives], kinds: list[Collective]) -> None:
    leader = group[0]
    partners = [_partner_steps(leader, rank) for rank in group]
    agree = (
        (partner != UNKNOWN)
        & (at(rank.count, partner) == leader.count[leader.active])
        & (at(rank.sequence, partner) == leader.sequence[leader.active])
        for rank, partner in zip(group, partners, strict=True)
    )
    matched = reduce(np.logical_and, agree)
    for rank, partner in zip(group, partners, strict=True):
        rank.leader = leader.process
        rank.meeting[partner[matched]] = leader.active[matched]
    rows = [rank.rows_of(partner[matched]) for rank, partner in zip(group, partners, strict=True)]
    meets = np.isin(leader.kind[rows[0]], kinds)
    # Replicas also agree on their batch size by an allreduce, each rank with its like elsewhere.
    for rank, own in zip(group, rows, strict=True):
        meets &= rank.communicator[own] == leader.communicator[rows[0]]
    rows = [own[meets] for own in rows]
    durations = np.array([rank.duration[own] for rank, own in zip(group, rows, strict=True)])
    shortest = durations.min(axis=0)
    is_shortest = durations == shortest
    alone = is_shortest.sum(axis=0) == 1
    for rank, own, last in zip(group, rows, is_shortest & alone, strict=True):
        rank.transfer[own] = shortest
        rank.came_last[own] = last


def _partner_steps(leader: RankCollectives, other: RankCollectives) -> Ints:
    """For each of the leader's steps with collectives, the other rank's same step or UNKNOWN."""
    mine, theirs = leader.active, other.active
    if leader is other:
        return mine
    if (leader.number != UNKNOWN).all() and (other.number != UNKNOWN).all():
        return find(other.number, leader.number[mine])
    if leader.process.host != other.process.host or not len(theirs):
        return np.full(len(mine), UNKNOWN)

    # The ranks leave a collective together, so partners end at nearly the same time.
    theirs = theirs[np.argsort(other.span_end[theirs], kind="stable")]
    after = np.searchsorted(other.span_end[theirs], leader.span_end[mine])
    candidates = theirs[np.stack((after - 1, after)).clip(0, len(theirs) - 1)]
    overlap = np.minimum(other.span_end[candidates], leader.span_end[mine]) - np.maximum(
        other.span_start[candidates], leader.span_start[mine]
    )
    best = candidates[overlap.argmax(axis=0), np.arange(len(mine))]
    partner = np.where(overlap.max(axis=0) > 0, best, UNKNOWN)
    return np.where(at(sum_by(partner, len(other.count)), partner) == 1, partner, UNKNOWN)
