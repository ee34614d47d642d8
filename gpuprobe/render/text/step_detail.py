"""One step in depth: its rows, what one rank launched and waited for, and every collective."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpuprobe.analysis.listing import Listing
from gpuprobe.analysis.step_detail import Gap, KernelGroup, RankDetail, StepDetail
from gpuprobe.analysis.step_detail.collectives import CollectiveDetail, CollectiveGroup
from gpuprobe.render.text.compute import category_title
from gpuprobe.render.text.steps import render_steps
from gpuprobe.render.text.terminal import (
    NOT_KNOWN,
    WIDTH,
    fitted_table,
    microseconds,
    paragraphs,
    plain,
    shorten,
    table,
    table_with_names,
    wrap,
)
from gpuprobe.render.text.verdict import caveat_lines
from gpuprobe.util.words import counted, ranks_text, some_of

_MOST_NAMES = 12
_LONGEST_GROUP = 12
_MATRIX_TITLE = (
    "Time of each collective on each rank (r0, r1, ...), in µs. Waiting is that time minus the "
    "transfer."
)
_PAIRINGS = {
    "collectives": "its collectives",
    "step_number": "the engine's step number",
    "time": "overlap in time",
}
_CALLS = {"kernel": "kernel launch", "graph": "graph launch", "memory": "copy or set"}
_UNNAMED = {"kernel": NOT_KNOWN, "memory": "a copy or set", "opaque_graph": "a graph"}


def render_step_detail(
    listing: Listing, detail: StepDetail, rows: Iterable[dict[str, Any]]
) -> Iterator[str]:
    shown = next(rank for rank in detail.ranks if rank.rank == detail.rank)
    yield paragraphs(
        "".join(render_steps(listing, rows)).splitlines() + _pairing(detail),
        *_launched(shown),
        _gaps(shown),
        *(block for group in detail.collective_groups for block in _collectives(group)),
        _collectives_not_listed(detail),
        caveat_lines(listing.caveats),
    )


def _count(value: int | None) -> str:
    return NOT_KNOWN if value is None else f"{value:,}"


def _pairing(detail: StepDetail) -> list[str]:
    if len(detail.ranks) == 1 and not detail.ranks_without_it:
        return []
    sentences = [f"This is step {detail.index} of rank {detail.rank}."]
    for pairing, words in _PAIRINGS.items():
        if paired := [rank.rank for rank in detail.ranks if rank.paired_by == pairing]:
            sentences.append(f"It is matched to a step of {ranks_text(paired)} by {words}.")
    if moved := [f"{r.index} on rank {r.rank}" for r in detail.ranks if r.index != detail.index]:
        sentences.append(f"THE SAME STEP HAS ANOTHER INDEX: {some_of(moved, 8)}.")
    if detail.ranks_without_it:
        sentences.append(f"No step of {ranks_text(detail.ranks_without_it)} is known to match it.")
    sentences.append("Use --rank to see another rank's graphs, kernels and gaps.")
    return wrap(" ".join(sentences), rest="")


def _launched(rank: RankDetail) -> list[list[str]]:
    if rank.graphs is None or rank.graph_kernels is None or rank.loose_kernels is None:
        return [["Graphs and kernels: not known, since launches were not being watched."]]
    where = f"on rank {rank.rank}"
    loose = _kernels(f"Kernels outside graphs {where}", rank.loose_kernels)
    if unrecorded := rank.loose_launches_without_records:
        launches = counted(unrecorded, "kernel launch")
        loose = loose or [f"Kernels outside graphs {where}"]
        loose.append(f"  {launches} with no GPU record: names and times are not known.")
    return [
        _graphs(rank),
        _kernels(f"Kernels in graphs {where}", rank.graph_kernels),
        loose or [f"Kernels outside graphs {where}: none."],
    ]


def _graphs(rank: RankDetail) -> list[str]:
    title = f"Graphs on rank {rank.rank}"
    if rank.calls_are_implied:
        title += ", judging by operations that share a correlation id"
    if not rank.graphs:
        return [f"{title}: none."]
    rows = [["  #", "launches", "kernels", "collectives", "at µs", "span µs", "kernel µs"]]
    rows += (
        [
            f"  {graph.position}",
            *map(_count, (graph.launches, graph.kernels, graph.collectives)),
            *map(microseconds, (graph.start_ns, graph.span_ns, graph.kernel_ns)),
        ]
        for graph in rank.graphs
    )
    return [title, *table(rows, left=())]


def _kernels(title: str, groups: Sequence[KernelGroup]) -> list[str]:
    if not groups:
        return []
    rows = [["  µs", "count", "category", "name"]]
    rows += (
        [
            f"  {microseconds(group.ns)}",
            _count(group.count),
            category_title(group.category or NOT_KNOWN),
            group.short_name or NOT_KNOWN,
        ]
        for group in groups[:_MOST_NAMES]
    )
    lines = [title, *table_with_names(rows, left=(2,))]
    if rest := groups[_MOST_NAMES:]:
        lines.append(f"  And {counted(len(rest), 'smaller kernel')}, listed by --format json.")
    return lines


def _gaps(rank: RankDetail) -> list[str]:
    title = f"Idle gaps on rank {rank.rank}"
    if rank.largest_gaps is None or rank.gaps is None:
        return [f"{title}: not known, since the step is not timed."]
    if not rank.largest_gaps:
        return [f"{title}: none."]
    rows = [["  µs", "at µs", "budget column", "ended by", "which ran"]]
    rows += map(_gap_row, rank.largest_gaps)
    return [
        f"{title}: {microseconds(rank.idle_ns)} µs in {counted(rank.gaps, 'gap')}. The largest:",
        *table_with_names(rows, left=(2, 3)),
    ]


def _gap_row(gap: Gap) -> list[str]:
    return [
        f"  {microseconds(gap.duration_ns)}",
        microseconds(gap.start_ns),
        "+".join(column.removesuffix("_ns") for column in gap.columns),
        _CALLS.get(gap.call.kind, gap.call.kind) if gap.call else "no call seen",
        gap.short_name or _UNNAMED[gap.operation],
    ]


def _collectives(group: CollectiveGroup) -> list[list[str]]:
    numbers = [total.rank for total in group.ranks]
    count = sum(collective.begins for collective in group.collectives)
    title = f"{counted(count, 'collective')} on {ranks_text(numbers)}"
    rows = [["  rank", "µs", "transfer", "waiting", "unsplit", "came last"]]
    rows += (
        [
            str(total.rank),
            *map(microseconds, (total.duration_ns, total.transfer_ns, total.wait_ns)),
            microseconds(total.unsplit_ns),
            _count(total.came_last),
        ]
        for total in group.ranks
    )
    blocks = [[title, *table(rows, left=())]]
    first = 0
    while first < len(numbers):
        stop = min(first + WIDTH // 5, len(numbers))
        while max(map(len, lines := _matrix(group, first, stop))) > WIDTH and stop > first + 1:
            stop -= 1
        blocks.append([_MATRIX_TITLE, *lines])
        first = stop
    return blocks


def _kind(collective: CollectiveDetail) -> str:
    if not collective.begins:
        return "  continued"
    traits = (shorten(plain(collective.group or ""), _LONGEST_GROUP), "fused" * collective.fused)
    return collective.kind + f" ({', '.join(filter(None, traits))})" * any(traits)


def _matrix(group: CollectiveGroup, first: int, stop: int) -> list[str]:
    head = ["  #", "kind", "bytes", "transfer", "max wait", "last"]
    rows = [[*head, *(f"r{total.rank}" for total in group.ranks[first:stop])]]
    rows += (
        [
            f"  {collective.position}",
            _kind(collective),
            _count(collective.bytes),
            *map(microseconds, (collective.transfer_ns, collective.longest_wait_ns)),
            NOT_KNOWN if collective.last_rank is None else f"r{collective.last_rank}",
            *(microseconds(on_rank.duration_ns) for on_rank in collective.ranks[first:stop]),
        ]
        for collective in group.collectives
    )
    return fitted_table(rows, left=(1,))


def _collectives_not_listed(detail: StepDetail) -> list[str]:
    if unseen := detail.ranks_with_unseen_collectives:
        return wrap(
            f"Collectives on {ranks_text(unseen)} cannot be listed, because some kernels of the "
            "step have no GPU record or no name."
        )
    none = "none recognised" if detail.may_hide_communication else "none"
    return [] if detail.collective_groups else [f"Collectives: {none}."]
