"""The phases that each rank went through."""

from collections.abc import Sequence
from statistics import median

import msgspec

from gpuprobe.analysis.steps import Rank

_MOST_PHASES = 24
_MOST_SPANS = 2_000


class Span(msgspec.Struct):
    rank: int
    start_ns: int  # since the first phase on its host, since hosts' clocks differ
    duration_ns: int | None  # null if it never ended


class PhaseRow(msgspec.Struct):
    name: str
    spans: list[Span]
    # Of each rank's time in it, where that ended.
    median_ns: float | None
    longest_ns: int | None
    longest_rank: int | None
    unfinished_ranks: list[int]


class Startup(msgspec.Struct):
    phases: list[PhaseRow]  # in order of their start
    spans_left_out: int


def startup(ranks: Sequence[Rank]) -> Startup | None:
    phases = [(rank, phase) for rank in ranks for phase in rank.process.phases]
    if not phases:
        return None
    phases.sort(key=lambda pair: pair[1].start_ns)
    origins = {rank.process.host: phase.start_ns for rank, phase in reversed(phases)}
    by_name: dict[str, list[Span]] = {}
    for rank, phase in phases:
        start = phase.start_ns - origins[rank.process.host]
        by_name.setdefault(phase.name, []).append(Span(rank.number, start, phase.duration_ns))
    kept = sorted(by_name.items(), key=lambda item: item[1][0].start_ns)[:_MOST_PHASES]
    rows = [_row(name, spans, _MOST_SPANS // len(kept)) for name, spans in kept]
    return Startup(rows, len(phases) - sum(len(row.spans) for row in rows))


def _row(name: str, spans: list[Span], most: int) -> PhaseRow:
    unfinished = {span.rank for span in spans if span.duration_ns is None}
    totals: dict[int, int] = {}
    for span in spans:
        if span.duration_ns is not None and span.rank not in unfinished:
            totals[span.rank] = totals.get(span.rank, 0) + span.duration_ns
    return PhaseRow(
        name=name,
        spans=spans[:most],
        median_ns=median(totals.values()) if totals else None,
        longest_ns=max(totals.values(), default=None),
        longest_rank=max(totals, key=totals.__getitem__, default=None),
        unfinished_ranks=sorted(unfinished),
    )
