"""The collectives of one step, side by side on its ranks."""

from collections.abc import Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.layers.roles import includes_compute
from gpuprobe.analysis.step_detail.same_step import SameStep
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.collectives import RankCollectives
from gpuprobe.analysis.steps.identities import message_bytes
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.kernels.names import demangled
from gpuprobe.model.trace import CallKind, Group
from gpuprobe.util.columns import UNKNOWN, Ints


class OnRank(msgspec.Struct):
    rank: int
    duration_ns: int
    wait_ns: int | None
    bytes: int | None


class CollectiveDetail(msgspec.Struct):
    position: int  # in the step, in the order of launch
    kind: str
    backend: str | None
    name: str
    in_graph: bool
    bytes: int | None  # null unless the ranks that know it agree
    transfer_ns: int | None
    longest_wait_ns: int | None
    last_rank: int | None  # it need not be among those chosen
    ranks: list[OnRank]
    # Where the input records them.
    group: str | None
    group_ranks: list[int] | None
    begins: bool  # false for the later kernels of a collective that has several
    fused: bool


class RankTotal(msgspec.Struct):
    rank: int
    duration_ns: int
    # Of those that were split; null if none was.
    transfer_ns: int | None
    wait_ns: int | None
    came_last: int | None
    unsplit_ns: int


class CollectiveGroup(msgspec.Struct):
    """Ranks that ran the same sequence of collectives, in the same groups."""

    ranks: list[RankTotal]
    collectives: list[CollectiveDetail]


def known(values: Ints) -> list[int | None]:
    return [None if value == UNKNOWN else value for value in values.tolist()]


def describe_collectives(same: SameStep) -> list[CollectiveGroup]:
    groups: dict[tuple[object, ...], list[Rank]] = {}
    for rank in same.analysis.ranks:
        found, place = same.collectives[rank.number], rank.places[0]
        if found.count[place]:
            key = (
                *((peers, meeting[place]) for peers, meeting in found.meetings.items()),
                *_groups_of(rank, found.group[found.rows_of(rank.places)]),
                rank.process.group,
                found.sequence[place],
            )
            groups.setdefault(key, []).append(rank)
    return [_describe_group(ranks, same.collectives) for ranks in groups.values()]


def _groups_of(rank: Rank, indexes: Ints) -> list[Group | None]:
    return [None if index is None else rank.process.groups[index] for index in known(indexes)]


def _describe_group(ranks: Sequence[Rank], matched: dict[int, RankCollectives]) -> CollectiveGroup:
    totals, columns = [], []
    for rank in ranks:
        found = matched[rank.number]
        rows = found.rows_of(rank.places)
        duration, transfer = found.duration[rows], found.transfer[rows]
        split = transfer != UNKNOWN
        wait = np.where(split, duration - transfer, UNKNOWN)
        sizes = message_bytes(rank.work, found.rows[rows])
        cells = zip(duration.tolist(), known(wait), known(sizes), strict=True)
        columns.append([OnRank(rank.number, *cell) for cell in cells])
        transfer_ns, wait_ns, came_last = (
            int(values[split].sum()) if split.any() else None
            for values in (transfer, wait, found.came_last[rows])
        )
        whole, unsplit = int(duration.sum()), int(duration[~split].sum())
        totals.append(RankTotal(rank.number, whole, transfer_ns, wait_ns, came_last, unsplit))

    first, found = ranks[0], matched[ranks[0].number]
    rows, work = found.rows_of(first.places), first.work
    transfers, last_ranks = known(found.transfer[rows]), known(found.last_rank[rows])
    groups = _groups_of(first, found.group[rows])
    details = []
    for position, operation in enumerate(found.rows[rows].tolist()):
        name = first.process.names[work.operations.name[operation]]
        group = groups[position]
        on_ranks = [column[position] for column in columns]
        agreed = {cell.bytes for cell in on_ranks} - {None}
        waits = [cell.wait_ns for cell in on_ranks if cell.wait_ns is not None]
        details.append(
            CollectiveDetail(
                position=position,
                kind=Collective(work.collective[operation]).name.lower(),
                backend=work.backend(operation, first.process.names),
                name=demangled(name),
                in_graph=bool(work.calls.kind[work.call_of_operation[operation]] == CallKind.GRAPH),
                bytes=agreed.pop() if len(agreed) == 1 else None,
                transfer_ns=transfers[position],
                longest_wait_ns=max(waits, default=None),
                last_rank=last_ranks[position],
                ranks=on_ranks,
                group=group.name if group else None,
                group_ranks=list(group.ranks) if group and group.ranks else None,
                begins=bool(work.begins_collective[operation]),
                fused=includes_compute(name),
            )
        )
    return CollectiveGroup(totals, details)
