"""One step in depth. Its fields are the JSON names, and `start_ns` counts from its beginning."""

import msgspec
import numpy as np

from gpuprobe.analysis.step_detail.collectives import CollectiveGroup, describe_collectives, known
from gpuprobe.analysis.step_detail.same_step import Pairing, SameStep
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.budget import Gaps, idle_gaps
from gpuprobe.model.kernels.categories import COLLECTIVE, category_of
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.util.columns import UNKNOWN, Ints

_LARGEST_GAPS = 10


class GraphLaunch(msgspec.Struct):
    position: int
    launches: int  # above 1 where a recording only counted them; the counts are then sums
    kernels: int | None
    collectives: int | None
    allreduce_bytes: int | None
    start_ns: int | None
    span_ns: int | None  # from its first operation's start to its last one's end
    kernel_ns: int | None


class KernelGroup(msgspec.Struct):
    name: str | None
    short_name: str | None
    category: str | None
    count: int
    ns: int


class Call(msgspec.Struct):
    kind: str
    correlation: int
    start_ns: int
    duration_ns: int


class Gap(msgspec.Struct):
    start_ns: int
    duration_ns: int
    columns: dict[str, int]  # of the budget, the largest first
    call: Call | None
    operation: str  # the one that ended it: kernel, memory or opaque_graph
    name: str | None
    short_name: str | None


class RankDetail(msgspec.Struct):
    rank: int
    index: int
    paired_by: Pairing | None  # null on the rank that the index was taken on
    begin_ns: int  # on the input's clock
    calls_are_implied: bool  # operations that share a correlation id were taken for a graph
    # These four are null if launches were not being watched.
    graphs: list[GraphLaunch] | None = None
    graph_kernels: list[KernelGroup] | None = None
    loose_kernels: list[KernelGroup] | None = None
    loose_launches_without_records: int | None = None
    # These three are null unless the step is timed.
    idle_ns: int | None = None
    gaps: int | None = None
    largest_gaps: list[Gap] | None = None


class StepDetail(msgspec.Struct):
    rank: int  # that the index was taken on
    index: int
    ranks: list[RankDetail]
    ranks_without_it: list[int]
    collective_groups: list[CollectiveGroup]
    ranks_with_unseen_collectives: list[int]  # they may have run some, and none is listed
    may_hide_communication: bool = False  # within compute


def describe_step(same: SameStep) -> StepDetail:
    ranks = same.analysis.ranks
    return StepDetail(
        rank=same.reference.number,
        index=int(same.reference.steps["index"][0]),
        ranks=[_describe_rank(rank, same.paired_by.get(rank.number)) for rank in ranks],
        ranks_without_it=same.ranks_without_it,
        collective_groups=describe_collectives(same),
        ranks_with_unseen_collectives=[
            rank.number
            for rank in ranks
            if rank.steps["collectives"][0] != 0 and not rank.identified[rank.places[0]]
        ],
        may_hide_communication=any(rank.steps["maybe_comm_ns"][0] > 0 for rank in ranks),
    )


def _describe_rank(rank: Rank, paired_by: Pairing | None) -> RankDetail:
    work, place = rank.work, int(rank.places[0])
    timed = rank.bounds.timed[place]
    begin = int((rank.bounds.begin if timed else rank.markers.start)[place])
    index = int(rank.steps["index"][0])
    detail = RankDetail(rank.number, index, paired_by, begin, work.calls_are_implied)
    if rank.steps["kernel_launches"][0] != UNKNOWN or work.calls_are_implied:
        calls = np.flatnonzero(work.step_of_call == place)
        calls = calls[np.argsort(work.calls.start[calls], kind="stable")]
        kind = work.calls.kind[calls]
        operations = np.flatnonzero(work.step_of_operation == place)
        kernels = operations[work.operations.kind[operations] == OperationKind.KERNEL]
        in_graph = work.calls.kind[work.call_of_operation[kernels]] == CallKind.GRAPH
        unrecorded = calls[(kind == CallKind.KERNEL) & ~work.recorded[calls]]
        detail.graphs = _graphs(rank, calls[kind == CallKind.GRAPH], operations, begin)
        detail.graph_kernels = _by_name(rank, kernels[in_graph])
        detail.loose_kernels = _by_name(rank, kernels[~in_graph])
        detail.loose_launches_without_records = int(work.calls.count[unrecorded].sum())
    if timed:
        detail.idle_ns, detail.gaps, detail.largest_gaps = _gaps(rank, place, begin)
    return detail


def _graphs(rank: Rank, calls: Ints, operations: Ints, begin: int) -> list[GraphLaunch]:
    work, graphs = rank.work, []
    call_of = work.call_of_operation[operations]
    for position, call in enumerate(calls.tolist()):
        columns = (work.kernels, work.collectives, work.calls.allreduce_bytes)
        kernels, collectives, size = known(np.array([column[call] for column in columns]))
        start = span = kernel_ns = None
        if work.recorded[call]:
            ran = work.operations.take(operations[call_of == call])
            start, span = int(ran.start.min()) - begin, int(ran.end.max() - ran.start.min())
            if not work.opaque[call]:
                kernel_ns = int((ran.end - ran.start)[ran.kind == OperationKind.KERNEL].sum())
        launches = int(work.calls.count[call])
        graphs.append(
            GraphLaunch(position, launches, kernels, collectives, size, start, span, kernel_ns)
        )
    return graphs


def _name_of(rank: Rank, name: int) -> str:
    return "" if name == UNKNOWN else rank.process.names[name]


def _by_name(rank: Rank, kernels: Ints) -> list[KernelGroup]:
    ran = rank.work.operations.take(kernels)
    groups: dict[tuple[str, bool], KernelGroup] = {}
    columns = ran.name, ran.end - ran.start, rank.work.collective[kernels] > 0
    for number, duration, communicates in zip(*(c.tolist() for c in columns), strict=True):
        name = _name_of(rank, number)
        if (key := (name, communicates)) not in groups:
            category = COLLECTIVE if communicates else category_of(name) if name else None
            groups[key] = KernelGroup(
                demangled(name) or None, short_name(name) or None, category, 0, 0
            )
        groups[key].count += 1
        groups[key].ns += duration
    return sorted(groups.values(), key=lambda group: -group.ns)


def _gaps(rank: Rank, place: int, begin: int) -> tuple[int, int, list[Gap]]:
    work, every = rank.work, idle_gaps(rank.markers, rank.work, rank.bounds)
    own = (block.take((block.step == place) & (block.end > block.start)) for block in every)
    gaps = Gaps.concatenate([Gaps.of(), *own])
    lengths = gaps.end - gaps.start
    largest = []
    for row in np.argsort(-lengths, kind="stable")[:_LARGEST_GAPS].tolist():
        operation = gaps.next_operation[row]
        parts = {column: int(part[row]) for column, part in gaps.parts.items() if part[row]}
        name = _name_of(rank, work.operations.name[operation])
        largest.append(
            Gap(
                start_ns=int(gaps.start[row]) - begin,
                duration_ns=int(gaps.end[row] - gaps.start[row]),
                columns=dict(sorted(parts.items(), key=lambda part: -part[1])),
                call=_call(rank, work.call_of_operation[operation], begin),
                operation=OperationKind(work.operations.kind[operation]).name.lower(),
                name=demangled(name) or None,
                short_name=short_name(name) or None,
            )
        )
    return int(lengths.sum()), len(gaps), largest


def _call(rank: Rank, row: int, begin: int) -> Call | None:
    if row == UNKNOWN or rank.work.calls_are_implied:
        return None
    calls = rank.work.calls
    start, end = int(calls.start[row]), int(calls.end[row])
    kind = CallKind(calls.kind[row]).name.lower()
    return Call(kind, int(calls.correlation[row]), start - begin, end - start)
