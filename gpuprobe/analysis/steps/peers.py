"""Which ranks meet at which collectives: by their recorded groups, or else by safe rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuprobe.model.engine import Sharding
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import Group, Markers, Process, Trace
from gpuprobe.util.columns import (
    EARLIEST,
    UNKNOWN,
    Bools,
    Columns,
    Ints,
    at,
    max_by,
    rows_from,
    sum_by,
)

_EVERY_KIND = frozenset(Collective) - {Collective.SENDRECV}


@dataclass(frozen=True)
class Arrivals(Columns):
    """A rank's collectives, by step and then by launch. One of several operations is one row."""

    step: Ints
    kind: Ints
    start: Ints
    end: Ints
    duration: Ints  # of its operations, without the time between them
    group: Ints  # index into Process.groups
    communicator: Ints


class Attendee(NamedTuple):
    number: int
    process: Process
    markers: Markers
    arrivals: Arrivals


class Share:
    """Those of a rank's collectives that it has with one set of peers."""

    def __init__(self, rank: Attendee, chosen: Bools) -> None:
        self.rank, self.rows = rank, np.flatnonzero(chosen)
        self.arrivals = own = rank.arrivals.take(chosen)
        steps = len(rank.markers)
        self.count = sum_by(own.step, steps)
        self.first = np.cumsum(self.count) - self.count
        self.active = np.flatnonzero(self.count)
        self.span_start = -max_by(own.step, steps, -own.start, EARLIEST)
        self.span_end = max_by(own.step, steps, own.end, EARLIEST)
        self.sequence = sequence_hashes(own.step, own.kind, self.count)

    def rows_of(self, steps: Ints) -> Ints:
        return rows_from(self.first[steps], self.count[steps])


class Circle(NamedTuple):
    """Ranks that meet, each with the collectives at which it does."""

    shares: list[Share]
    kinds: frozenset[Collective] = _EVERY_KIND  # that may be split
    is_recorded: bool = False  # the input names the group of each of its collectives
    is_guessed: bool = False  # neither the input nor the engine lists its ranks
    is_doubtful: bool = False  # other groups would run the same sequence, so times must agree


def sequence_hashes(step: Ints, kind: Ints, count: Ints) -> Ints:
    """For each step, a number that stands for its kinds in their order."""
    position = np.arange(len(step)) - (np.cumsum(count) - count)[step]
    weights = np.random.default_rng(0).integers(1, 2**62, int(count.max(initial=0)))
    hashes = np.zeros(len(count), np.int64)
    np.add.at(hashes, step, weights[position] * kind)
    return hashes


def find_circles(ranks: Sequence[Attendee], ranks_missing: bool, trace: Trace) -> Iterator[Circle]:
    """A collective is in one of them at most."""
    recorded = _recorded_groups(ranks, ranks_missing)
    members: dict[Group, list[Share]] = defaultdict(list)
    exchanges, others = [], []
    for rank, groups in zip(ranks, recorded, strict=True):
        kind, has_group = rank.arrivals.kind, np.zeros(len(rank.arrivals), bool)
        for group, chosen in groups.items():
            has_group |= chosen
            # A send or a receive involves two of the group, and the others have no match for it.
            members[group].append(Share(rank, chosen & (kind != Collective.SENDRECV)))
        exchanges.append(~has_group & (kind == Collective.ALL_TO_ALL))
        others.append(Share(rank, ~has_group & ~exchanges[-1]))

    known = []
    for group, shares in members.items():
        if any(len(share.rows) for share in shares):
            known.append({share.rank.number for share in shares})
            # All may be waiting for an absent rank, whose delay would pass for transfer.
            if not group.ranks or len(shares) == len(group.ranks):
                is_guessed = not group.ranks and trace.world_size is None
                yield Circle(shares, is_recorded=True, is_guessed=is_guessed)

    is_guessed = any(rank.process.group is None for rank in ranks)
    if is_guessed and ranks_missing:
        return
    has_exchanges = any((rank.arrivals.kind == Collective.ALL_TO_ALL).any() for rank in ranks)
    if any(map(np.any, exchanges)) and not ranks_missing and _experts_span(len(ranks), trace):
        world = [Share(rank, chosen) for rank, chosen in zip(ranks, exchanges, strict=True)]
        yield Circle(world, is_guessed=is_guessed, is_doubtful=True)
    for shares in _by_sequence(others) if is_guessed else _by_engine(others):
        numbers = {share.rank.number for share in shares}
        holds_smaller = is_guessed and any(len(own) > 1 and own < numbers for own in known)
        if trace.engine.tensor_parallel in (None, len(shares)) and not holds_smaller:
            # Experts that exchange tokens mostly span several tensor-parallel groups.
            is_doubtful = is_guessed and has_exchanges and len(shares) > 2
            yield Circle(shares, _kinds_within_group(trace), False, is_guessed, is_doubtful)


def _recorded_groups(ranks: Sequence[Attendee], ranks_missing: bool) -> list[dict[Group, Bools]]:
    """For each rank, the collectives of each group whose members can be told."""
    # Separate worlds, such as the replicas of a dense model, give out the same numbers.
    are_numbered = all(rank.process.rank == rank.number for rank in ranks)
    # A communicator's members are those that name it, so all must be there and name theirs.
    all_name_theirs = not ranks_missing and all(
        any(not group.ranks for group in rank.process.groups)
        for rank in ranks
        if len(rank.arrivals)
    )

    def of_rank(rank: Attendee) -> dict[Group, Bools]:
        usable = [
            group
            for group in rank.process.groups
            if (are_numbered and rank.number in group.ranks if group.ranks else all_name_theirs)
        ]
        # A source may list one group twice.
        return {
            group: at(np.array([g == group for g in rank.process.groups]), rank.arrivals.group, 0)
            for group in dict.fromkeys(usable)
        }

    return [of_rank(rank) for rank in ranks]


def _sharding(trace: Trace) -> Sharding:
    engine = trace.engine
    arguments = next((own.arguments for own in trace.configurations if own.arguments), {})
    sizes = engine.tensor_parallel or 1, engine.data_parallel or 1, engine.attention_groups or 1
    return engine.traits.sharding(*sizes, arguments)


def _experts_span(ranks: int, trace: Trace) -> bool:
    """Whether nothing that the engine says speaks against an all-to-all of all these ranks."""
    engine, parts = trace.engine, _sharding(trace)
    if (engine.pipeline_parallel or 1) > 1:
        return False
    if not (engine.name and engine.tensor_parallel):
        return True
    return parts.experts == ranks and {parts.expert_groups, parts.context} <= {1, ranks}


def _kinds_within_group(trace: Trace) -> frozenset[Collective]:
    """The collectives at which a whole tensor-parallel group, and nobody else, meets."""
    engine, parts = trace.engine, _sharding(trace)
    size = engine.tensor_parallel or 1
    attention = size // (engine.attention_groups or 1)
    in_one_expert = parts.experts // parts.expert_groups
    reducing = attention, parts.attention, parts.mlp, parts.expert_groups, in_one_expert
    if any(1 < ranks < size for ranks in reducing):
        # Some allreduces are within a part of the group, and nothing says which.
        return frozenset()
    if (engine.data_parallel or 1) > 1 or 1 < parts.context < size:
        # Experts gather and scatter across the replicas, and attention among a context's ranks.
        return frozenset({Collective.ALLREDUCE})
    if (engine.pipeline_parallel or 1) > 1:
        # Sampled tokens are broadcast across the stages.
        return frozenset({Collective.ALLREDUCE, Collective.ALLGATHER, Collective.REDUCE_SCATTER})
    return _EVERY_KIND


def _by_engine(shares: Sequence[Share]) -> Iterable[list[Share]]:
    groups = defaultdict(list)
    for share in shares:
        groups[share.rank.process.group].append(share)
    return groups.values()


def _by_sequence(shares: Sequence[Share]) -> list[list[Share]]:
    groups: list[tuple[set[int], list[Share]]] = []
    for share in shares:
        sequences, members = set(share.sequence[share.active].tolist()), [share]
        for group in [group for group in groups if group[0] & sequences]:
            groups.remove(group)
            sequences, members = sequences | group[0], group[1] + members
        groups.append((sequences, members))
    return [members for _, members in groups]


def pace_groups(processes: dict[int, Process], met: Iterable[frozenset[int]]) -> dict[int, int]:
    """By rank, a number that it shares with all that it waits for, directly or through others."""
    linked = set(met)
    meeting = frozenset().union(*linked)
    by_engine = defaultdict(set)
    for number, process in processes.items():
        if process.group is not None or number not in meeting:
            by_engine[process.group].add(number)
    lowest = {number: number for number in processes}
    for ranks in (*linked, *by_engine.values()):
        joined = {lowest[number] for number in ranks}
        first = min(joined, default=UNKNOWN)
        lowest = {number: first if own in joined else own for number, own in lowest.items()}
    return lowest
