"""Captured graphs: how often each size was replayed, and how much of it was padding."""

from collections.abc import Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.model.step_fields import REPLAYED_PATHS, StepPath
from gpuprobe.model.trace import Graph
from gpuprobe.util.columns import UNKNOWN, sum_by

_MOST_ROWS = 120


class SizeUse(msgspec.Struct):
    tokens: int
    steps: int  # that were padded to it, and replayed
    mean_tokens: float | None  # before padding
    padding: float | None  # as a share of `tokens`


class GraphGroup(msgspec.Struct):
    """The graphs of one model and size or, where that is not known, of one kernel count."""

    tokens: int | None
    draft: bool | None
    graphs: int
    never_replayed: int
    replays: int  # of them all
    most_kernels: int | None
    capture_ns: int | None


class Graphs(msgspec.Struct):
    """On one rank: that with the most graphs, and then the most steps."""

    rank: int
    sizes: list[SizeUse]
    sizes_left_out: int  # the least used
    padding: float | None  # of all replayed tokens
    steps_without_size: int  # replayed, or perhaps so
    graphs: int
    never_replayed: int
    groups: list[GraphGroup]
    groups_left_out: int


def captured_graphs(ranks: Sequence[Rank], captured_sizes: Sequence[int]) -> Graphs | None:
    """Those of `captured_sizes` that no step was padded to are shown as unused."""
    if not ranks:
        return None
    rank = max(ranks, key=lambda rank: (len(_graphs_of(rank)), rank.step_count)).counted
    path, tokens, padded = (rank.steps[name] for name in ("path", "tokens", "padded_tokens"))
    replayed = np.isin(path, REPLAYED_PATHS)
    sized = replayed & (padded > 0) & (tokens != UNKNOWN)
    unsized = rank.count(replayed & ~sized | (path == StepPath.UNKNOWN))
    tokens, padded = np.minimum(tokens[sized], padded[sized]), padded[sized]
    count = rank.steps["count"][sized]

    # A size is known to be unused only if every replayed step has one.
    unused = captured_sizes if len(path) and not unsized else []
    values = np.union1d(padded, np.array(unused, np.int64))
    place = np.searchsorted(values, padded)
    steps, real = sum_by(place, len(values), count), sum_by(place, len(values), tokens * count)
    kept = np.sort(np.argsort(-steps, kind="stable")[:_MOST_ROWS])
    sizes = list(map(_size_use, values[kept].tolist(), steps[kept].tolist(), real[kept].tolist()))

    graphs = _graphs_of(rank)
    groups = sorted(_groups(graphs), key=lambda group: -group.replays)
    if not (sizes or groups):
        return None
    return Graphs(
        rank=rank.number,
        sizes=sizes,
        sizes_left_out=len(values) - len(sizes),
        padding=1 - int(tokens @ count) / int(padded @ count) if len(padded) else None,
        steps_without_size=unsized,
        graphs=len(graphs),
        never_replayed=sum(not graph.replays for graph in graphs),
        groups=sorted(
            groups[:_MOST_ROWS], key=lambda g: (bool(g.draft), not g.tokens, g.tokens or 0)
        ),
        groups_left_out=max(len(groups) - _MOST_ROWS, 0),
    )


def _graphs_of(rank: Rank) -> list[Graph]:
    recording = rank.process.recording
    return [graph for graph in recording.graphs if not graph.discarded] if recording else []


def _size_use(size: int, steps: int, tokens: int) -> SizeUse:
    if not steps:
        return SizeUse(size, 0, None, None)
    return SizeUse(size, steps, tokens / steps, 1 - tokens / steps / size)


def _groups(graphs: Sequence[Graph]) -> list[GraphGroup]:
    alike: dict[tuple[int | None, ...], list[Graph]] = {}
    for graph in graphs:
        key = (graph.draft, graph.tokens, graph.kernels if graph.tokens is None else None)
        alike.setdefault(key, []).append(graph)
    return list(map(_group, alike.values()))


def _group(graphs: Sequence[Graph]) -> GraphGroup:
    captures = [graph.capture_ns for graph in graphs if graph.capture_ns is not None]
    return GraphGroup(
        tokens=graphs[0].tokens,
        draft=graphs[0].draft,
        graphs=len(graphs),
        never_replayed=sum(not graph.replays for graph in graphs),
        replays=sum(graph.replays for graph in graphs),
        most_kernels=max((g.kernels for g in graphs if g.kernels is not None), default=None),
        capture_ns=sum(captures) if len(captures) == len(graphs) else None,
    )
