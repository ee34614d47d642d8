"""Totals alone: from the summaries of `nsys stats`, or from rows whose times are of no use."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from gpuprobe.model.kernels.collectives import Part, pattern_of
from gpuprobe.model.trace import CallKind, Calls, Counts, Process, Trace
from gpuprobe.readers.common.api_calls import BEGIN_CAPTURE, END_CAPTURE, role_of
from gpuprobe.readers.nsys_csv.headers import Kind
from gpuprobe.readers.nsys_csv.tables import Table
from gpuprobe.util.columns import Ints
from gpuprobe.util.words import counted

_ONE_RANK = "They add up all processes and GPUs, and are shown as one rank."


def kernel_name(cell: str) -> str:
    """Without the range that the :nvtx-name option puts before it."""
    name = cell.rpartition("/")[2]
    return name if name.count("(") == name.count(")") else cell


def from_rows(calls: Iterable[Calls] | None, kernels: Mapping[str, int], cause: str) -> Trace:
    counts = _of_kernels(kernels)
    if calls is not None:
        kinds = Counter(kind for own in calls for kind in own.kind.tolist())
        counts.graph_launches = kinds[CallKind.GRAPH]
        counts.kernel_launches = kinds[CallKind.KERNEL]
        counts.captured_launches = kinds[CallKind.CAPTURED]
    caveat = (
        f"{cause}, so there are only totals. {_ONE_RANK} For steps and times, give the file as "
        "`nsys stats` writes it in nanoseconds."
    )
    return _trace(counts, [caveat])


def from_summaries(tables: Mapping[Kind, Table]) -> Trace:
    caveats = [
        f"Summaries hold only totals, which prove nothing of any step. {_ONE_RANK} Give the "
        "report, or its cuda_gpu_trace and cuda_api_trace."
    ]
    kernels: Counter[str] = Counter()
    for kind in (Kind.KERNEL_SUM, Kind.MIXED_SUM, Kind.LAUNCHED_KERNEL_SUM):
        if kind in tables and not kernels:
            table, rows = tables[kind], _rows_of(tables[kind], "CUDA_KERNEL")
            for name, count in _counted_names(table, rows):
                kernels[kernel_name(name)] += count
            if kernels and "totaltime" in table.columns:
                time = sum(table.columns["totaltime"][rows].tolist())
                caveats.append(
                    f"The kernels' durations sum to {time / 1e6:,.3f} ms. That is not busy time: "
                    "kernels overlap, and graphs traced as a whole are left out."
                )
    counts = _of_kernels(kernels)
    if with_calls := tables.get(Kind.API_SUM) or tables.get(Kind.MIXED_SUM):
        caveats += _count_launches(counts, with_calls)
    return _trace(counts, caveats)


def size_of(summary: Table) -> int:
    """The same for all the summaries of one kind that one capture can have."""
    return sum(count for _, count in _counted_names(summary, _rows_of(summary, "CUDA_KERNEL")))


def _trace(counts: Counts, caveats: list[str]) -> Trace:
    process = Process(pid=None, watched=counts.graph_launches is not None, counts=counts)
    return Trace([process], caveats=caveats)


def _of_kernels(kernels: Mapping[str, int]) -> Counts:
    # With no order to go by, only the kernel that ends a collective can be counted.
    parts = [(pattern_of(name).part, n) for name, n in kernels.items()]
    may_be_halves = any(part in (Part.DISPATCH, Part.COMBINE) for part, _ in parts)
    collectives = None if may_be_halves else sum(n for part, n in parts if part == Part.MAIN)
    return Counts(kernels=sum(kernels.values()), collectives=collectives) if kernels else Counts()


def _rows_of(table: Table, category: str) -> Ints:
    if "category" not in table.columns:
        return np.arange(len(table))
    wanted = np.array([text == category for text in table.texts["category"]])
    return np.flatnonzero(wanted[table.columns["category"]])


def _counted_names(table: Table, rows: Ints) -> list[tuple[str, int]]:
    counts = next(table.columns[n] for n in ("calls", "instances", "count") if n in table.columns)
    names = [table.texts["name"][name] for name in table.columns["name"][rows]]
    return list(zip(names, counts[rows].tolist(), strict=True))


def _count_launches(counts: Counts, table: Table) -> list[str]:
    """Returns the caveats."""
    rows = _counted_names(table, _rows_of(table, "CUDA_API"))
    if not rows:
        return []
    calls: Counter[int] = Counter()
    # Older releases list a call twice, with and without its version.
    for name, count in {(re.sub(r"_v\d{4,}$", "", name), count) for name, count in rows}:
        calls[role_of(name)] += count
    counts.graph_launches, launches = calls[CallKind.GRAPH], calls[CallKind.KERNEL]
    if not (calls[BEGIN_CAPTURE] or calls[END_CAPTURE]):
        counts.kernel_launches, counts.captured_launches = launches, 0
        return ["A summary counts the calls that failed too."]
    return [
        f"There were {counted(counts.graph_launches, 'graph launch')} and "
        f"{counted(launches, 'call')} to launch a kernel. The summary does not say which failed, "
        "or which were captured into graphs and ran nothing."
    ]
