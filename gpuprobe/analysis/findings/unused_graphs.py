"""Graphs that were captured for batches that came, and never launched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_of_lost_replay, unknown_cost
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.engine import Engine
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import Graph
from gpuprobe.util.columns import LATEST, UNKNOWN, Bools, Ints
from gpuprobe.util.words import counted, ranks_text, some_of

# Any other reason explains why a step used no graph.
_NO_EXCUSE = ("graph-matches", "piecewise-mode")
_WITHOUT_GRAPHS = (StepPath.EAGER, StepPath.PARTIAL)


@dataclass(frozen=True)
class Unused:
    """On one rank."""

    steps: Bools  # that one of `graphs` would have served
    graphs: list[Graph]


def graphs_never_replayed(case: Case) -> Iterator[Finding]:
    for model, find in ("target", unused_by_target), ("draft", _unused_by_draft):
        found = {rank.number: find(rank.counted, case.engine) for rank in case.analysis.ranks}
        if any(unused.steps.any() for unused in found.values()):
            yield _finding(case, model, found)


def _served_with(rank: Rank) -> list[Graph]:
    """The graphs that stood ready from the first step on."""
    if rank.process.recording is None or not len(rank.markers):
        return []
    first_step = rank.markers.start[0]
    graphs = rank.process.recording.graphs
    return [g for g in graphs if not g.discarded and (g.instantiated_ns or 0) <= first_step]


def _unexcused(rank: Rank, engine: Engine) -> Bools:
    allowed = (*_NO_EXCUSE, *filter(None, [engine.traits.catch_all_reason]))
    ids = [i for i, reason in rank.words()["reason"].items() if reason in allowed]
    real = np.isin(rank.steps["kind"], (StepKind.DECODE, StepKind.MIXED, StepKind.PREFILL))
    return real & (rank.steps["tokens"] > 0) & np.isin(rank.steps["reason"], [UNKNOWN, *ids])


def unused_by_target(rank: Rank, engine: Engine) -> Unused:
    graphs = [graph for graph in _served_with(rank) if not graph.draft]
    path, declared = rank.steps["path"], rank.steps["declared_path"]
    if not graphs:
        return Unused(np.zeros(len(path), bool), [])
    tokens = np.maximum(rank.steps["tokens"], rank.steps["padded_tokens"])
    unexcused, decodes = _unexcused(rank, engine), rank.steps["kind"] == StepKind.DECODE
    chose_graph = np.isin(declared, (StepPath.FULL, StepPath.PIECEWISE))
    # Another batch may have no graph of its kind, so only the engine's choice shows that it has.
    graphless = unexcused & np.isin(path, _WITHOUT_GRAPHS) & (decodes | chose_graph)

    sized = [graph for graph in graphs if graph.tokens is not None]
    if not sized:
        covered = chose_graph | (tokens <= max(engine.captured_sizes or [0]))
        never = not any(graph.replays for graph in graphs)
        return Unused(graphless & covered & never, graphs)
    whole = [graph for graph in sized if not graph.piecewise]
    pieces = [graph for graph in sized if graph.piecewise]
    in_pieces = unexcused & decodes & (path == StepPath.PIECEWISE)
    wants_whole = (decodes & bool(whole)) | (declared == StepPath.FULL)
    parts = (
        _never_launched(whole, tokens, (graphless | in_pieces) & wants_whole),
        _never_launched(pieces, tokens, graphless & (declared != StepPath.FULL)),
    )
    return Unused(parts[0].steps | parts[1].steps, parts[0].graphs + parts[1].graphs)


def _never_launched(graphs: Sequence[Graph], tokens: Ints, steps: Bools) -> Unused:
    """A step needs the smallest size that holds it, in any of that size's variants."""
    sizes = np.array([*sorted({graph.tokens or 0 for graph in graphs}), LATEST])
    needed = sizes[np.searchsorted(sizes, tokens)]
    launched = [graph.tokens or 0 for graph in graphs if graph.replays]
    steps = steps & ~np.isin(needed, [*launched, LATEST])
    missed = set(np.unique(needed[steps]).tolist())
    return Unused(steps, [graph for graph in graphs if graph.tokens in missed])


def _unused_by_draft(rank: Rank, engine: Engine) -> Unused:
    """A draft pads its batches in its own ways, so only graphs of which none ran are evidence."""
    graphs = [graph for graph in _served_with(rank) if graph.draft]
    if not graphs or any(graph.replays for graph in graphs):
        return Unused(np.zeros(len(rank.places), bool), [])
    sizes = [graph.tokens for graph in graphs if graph.tokens] or engine.captured_sizes or [0]
    # No pass of a draft has more tokens than the target then verifies.
    covered = (rank.steps["kind"] == StepKind.DECODE) & (rank.steps["tokens"] <= max(sizes))
    graphless = np.isin(rank.steps["draft_path"], _WITHOUT_GRAPHS)
    return Unused(_unexcused(rank, engine) & covered & graphless, graphs)


def _finding(case: Case, model: str, found: dict[int, Unused]) -> Finding:
    steps = Selection(case.analysis.ranks, lambda rank: found[rank.number].steps)
    ranks = [rank.number for rank, _ in steps.parts]
    graphs = found[ranks[0]].graphs
    sizes = sorted({graph.tokens for graph in graphs if graph.tokens is not None})
    first, first_rank = steps.first()

    whose = " of the draft model" if model == "draft" else ""
    held = f" for {some_of([f'{size:,}' for size in sizes])} tokens" if sizes else ""
    were, them = ("was", "it") if len(graphs) == 1 else ("were", "them")
    return Finding(
        id="graphs-never-replayed",
        severity="warning",
        rank=ranks[0] if len(ranks) == 1 else None,
        message=(
            f"On {ranks_text(ranks)}, {counted(len(graphs), 'graph')}{whose}{held} {were} "
            f"captured but never launched, although {counted(steps.size, 'step')} from step "
            f"{first:,} on could have used {them}."
        ),
        evidence={
            "model": model,
            "ranks": ranks,
            "steps": steps.size,
            "first_step": first,
            "first_rank": first_rank,
            "graphs": len(graphs),
            "sizes": sizes or None,
        },
        advice=_advice(case),
        cost=(
            cost_of_lost_replay(case, steps)
            if model == "target"
            else unknown_cost("no step replayed the draft's graphs, so there is no baseline")
        ),
    )


def _advice(case: Case) -> str:
    name = case.engine.traits.title.replace("The", "the")
    version = f" than {case.engine.version}" if case.engine.version else ""
    return (
        f"No recorded setting explains it: compare one run on another version of {name}{version}."
    )
