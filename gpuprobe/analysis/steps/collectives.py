"""Matches collectives across ranks, and splits each into transfer and waiting."""

from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np

from gpuprobe.analysis.steps.launches import Work
from gpuprobe.analysis.steps.peers import (
    Arrivals,
    Attendee,
    Circle,
    Share,
    find_circles,
    sequence_hashes,
)
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import Markers, Process, Trace
from gpuprobe.util.columns import (
    UNKNOWN,
    Bools,
    Ints,
    at,
    find,
    pick,
    rows_from,
    sum_by,
    sum_known_by,
)


class RankCollectives:
    """The operations of one rank's collectives in timed steps: by step, then by their launch."""

    def __init__(
        self, number: int, process: Process, markers: Markers, work: Work, identified: Bools
    ) -> None:
        self.identified = identified
        self.operations = len(work.operations)
        rows = np.flatnonzero((work.collective > 0) & at(identified, work.step_of_operation, False))
        # Operations on several streams interleave, and those of one collective must lie together.
        firsts = work.first_operations(rows)
        launched_at = work.calls.start[work.call_of_operation[firsts]]
        self.rows = rows = rows[np.lexsort((firsts, launched_at, work.step_of_operation[rows]))]
        self.step, self.kind = work.step_of_operation[rows], work.collective[rows]
        self.duration = work.operations.end[rows] - work.operations.start[rows]
        self.group = pick(work.operations.group, rows)
        self.begins = work.begins_collective[rows]
        self.count = sum_by(self.step, len(markers))
        self.first = np.cumsum(self.count) - self.count
        self.attendee = Attendee(number, process, markers, self._arrivals(work))

        self.transfer = np.full(len(rows), UNKNOWN)
        self.came_last = np.zeros(len(rows), bool)  # marked on a collective's first operation
        self.last_rank = np.full(len(rows), UNKNOWN, np.int32)
        #: By set of peers, a number for each step. Steps that share one were matched.
        self.meetings: dict[int, Ints] = {}
        #: The sets of ranks, this one among them, in which each was seen to wait for all.
        self.met: set[frozenset[int]] = set()

    def _arrivals(self, work: Work) -> Arrivals:
        firsts = slice(None) if self.begins.all() else np.flatnonzero(self.begins)

        def over_operations(combine: np.ufunc, values: Ints) -> Ints:
            return values if isinstance(firsts, slice) else combine.reduceat(values, firsts)

        rows = self.rows
        return Arrivals(
            step=self.step[firsts],
            kind=self.kind[firsts],
            start=over_operations(np.minimum, work.operations.start[rows]),
            end=over_operations(np.maximum, work.operations.end[rows]),
            duration=over_operations(np.add, self.duration),
            group=over_operations(np.maximum, self.group),
            communicator=over_operations(
                np.maximum, pick(work.calls.communicator, work.call_of_operation[rows])
            ),
        )

    @cached_property
    def sequence(self) -> Ints:
        return sequence_hashes(self.step, self.kind, self.count)

    def rows_of(self, steps: Ints) -> Ints:
        return rows_from(self.first[steps], self.count[steps])

    def summed(self, values: Ints) -> Ints:
        """For each operation, the sum over its whole collective."""
        whole = np.cumsum(self.begins) - 1
        return sum_known_by(whole, len(self.attendee.arrivals), values)[whole]

    def split(self, arrivals: Ints, transfer: Ints, last_rank: Ints) -> None:
        """A collective's time ends with its transfer, in however many operations that lies."""
        rows = firsts = arrivals
        came_last = last_rank == self.attendee.number
        if not self.begins.all():
            bounds = np.append(np.flatnonzero(self.begins), len(self.rows))
            firsts, ends = bounds[arrivals], bounds[arrivals + 1]
            rows, sizes = rows_from(firsts, ends - firsts), ends - firsts
            so_far = np.cumsum(self.duration)
            afterwards = np.repeat(so_far[ends - 1], sizes) - so_far[rows]
            transfer = (np.repeat(transfer, sizes) - afterwards).clip(0, self.duration[rows])
            last_rank = np.repeat(last_rank, sizes)
        self.transfer[rows], self.last_rank[rows] = transfer, last_rank
        self.came_last[firsts] = came_last

    def steps_that_met(self, other: "RankCollectives", step: int) -> Bools | None:
        """Which of the other rank's steps was matched with this one; None if none was."""
        for circle, meeting in self.meetings.items():
            if meeting[step] != UNKNOWN and circle in other.meetings:
                same: Bools = other.meetings[circle] == meeting[step]
                return same
        return None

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
        matched = sum_by(self.step, len(allreduces), self.begins & (self.transfer != UNKNOWN))
        last = sum_by(self.step, len(allreduces), self.came_last)
        return {
            "collectives_matched": np.where(self.identified, matched, UNKNOWN),
            "collectives_last": np.where(matched > 0, last, UNKNOWN),
            "allreduce_ns": np.where(known, per_step(self.duration), UNKNOWN),
            "allreduce_transfer_ns": np.where(split, per_step(self.transfer), UNKNOWN),
            "allreduce_wait_ns": np.where(split, per_step(self.duration - self.transfer), UNKNOWN),
            "allreduces_last": np.where(split, per_step(self.came_last), UNKNOWN),
        }


def split_collectives(ranks: Sequence[RankCollectives], ranks_missing: bool, trace: Trace) -> bool:
    """Fills in what matching tells. Returns whether it split within guessed groups."""
    by_number = {rank.attendee.number: rank for rank in ranks}
    circles = find_circles([rank.attendee for rank in ranks], ranks_missing, trace)
    guessed = False
    for key, circle in enumerate(circles):
        if len(circle.shares) > 1:
            members = [by_number[share.rank.number] for share in circle.shares]
            guessed |= _split_circle(key, circle, members) and circle.is_guessed
    return guessed


def _split_circle(key: int, circle: Circle, members: Sequence[RankCollectives]) -> bool:
    """Returns whether it split any."""
    shares, leader = circle.shares, circle.shares[0]
    steps = _matched_steps(circle)
    for rank, own in zip(members, steps, strict=True):
        rank.meetings[key] = np.full(len(rank.count), UNKNOWN)
        rank.meetings[key][own] = steps[0]
    rows = [share.rows_of(own) for share, own in zip(shares, steps, strict=True)]
    kind, communicator = leader.arrivals.kind[rows[0]], leader.arrivals.communicator[rows[0]]
    meets = np.isin(kind, list(circle.kinds))
    for share, own in zip(shares, rows, strict=True):
        # Replicas agree on their batch size by an allreduce, each rank with its like elsewhere.
        meets &= share.arrivals.communicator[own] == communicator
    rows = [own[meets] for own in rows]
    durations = np.array([s.arrivals.duration[own] for s, own in zip(shares, rows, strict=True)])
    shortest, numbers = durations.min(axis=0), [share.rank.number for share in shares]
    alone = (durations == shortest).sum(axis=0) == 1
    last_rank = np.where(alone, np.array(numbers)[durations.argmin(axis=0)], UNKNOWN)
    # The root of a broadcast waits for nobody.
    met = {frozenset(numbers)} if (kind[meets] != Collective.OTHER).any() else set()
    for rank, share, own in zip(members, shares, rows, strict=True):
        rank.split(share.rows[own], shortest, last_rank)
        rank.met |= met
    return bool(meets.any())


def _matched_steps(circle: Circle) -> list[Ints]:
    """For each rank, its side of the steps in which all of them ran the same collectives."""
    shares, leader = circle.shares, circle.shares[0]
    by_number = [_share_numbers(leader, share) for share in shares]
    partners = [_partner_steps(leader, *pair) for pair in zip(shares, by_number, strict=True)]
    agree = (
        (partner != UNKNOWN)
        & (at(share.count, partner) == leader.count[leader.active])
        & (at(share.sequence, partner) == leader.sequence[leader.active])
        for share, partner in zip(shares, partners, strict=True)
    )
    matched = reduce(np.logical_and, agree)
    steps = [partner[matched] for partner in partners]
    if circle.is_doubtful or (circle.is_recorded and not all(by_number)):
        in_time = _ran_together(circle, steps)
        steps = [own[in_time] for own in steps]
    return steps


def _ran_together(circle: Circle, steps: Sequence[Ints]) -> Bools:
    """Whether most collectives of each step ran at one time on all the ranks that share a clock.

    Steps overlap without being the same if a replica's idle pass has no label of its own.
    """
    leader, own = circle.shares[0], steps[0]
    start, end = (
        times[leader.rows_of(own)] for times in (leader.arrivals.start, leader.arrivals.end)
    )
    for share, theirs in zip(circle.shares[1:], steps[1:], strict=True):
        if share.rank.process.host == leader.rank.process.host:
            rows = share.rows_of(theirs)
            start = np.maximum(start, share.arrivals.start[rows])
            end = np.minimum(end, share.arrivals.end[rows])
    count = leader.count[own]
    # The GPUs' clocks differ a little. In a recorded group it is enough to rule out a neighbour.
    spacing = (leader.span_end[own] - leader.span_start[own]) // count
    slack = np.repeat(spacing // 2, count) * circle.is_recorded
    step = np.repeat(np.arange(len(own)), count)
    return 2 * sum_by(step, len(own), start < end + slack) > count


def _share_numbers(one: Share, other: Share) -> bool:
    """Each replica and each stage counts its own steps."""
    return one.rank.process.group == other.rank.process.group and all(
        (share.rank.markers.number != UNKNOWN).all() for share in (one, other)
    )


def _partner_steps(leader: Share, other: Share, by_number: bool) -> Ints:
    """For each of the leader's steps with collectives, the other rank's same step or UNKNOWN."""
    mine, theirs = leader.active, other.active
    if leader is other:
        return mine
    if by_number:
        return find(other.rank.markers.number, leader.rank.markers.number[mine])
    if leader.rank.process.host != other.rank.process.host or not len(theirs):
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
