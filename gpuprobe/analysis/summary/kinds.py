"""A summary for each kind of step. Ranks are never added together."""

from collections.abc import Mapping

import msgspec
import numpy as np

from gpuprobe.analysis.layers import Labels
from gpuprobe.analysis.roofline import Basis, label_bases, summarise_models
from gpuprobe.analysis.roofline.result import Model
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.budget import BUDGET_COLUMNS
from gpuprobe.analysis.summary.communication import Communication, summarise_communication
from gpuprobe.analysis.summary.compute import Compute, summarise_compute
from gpuprobe.analysis.summary.headlines import Headline, headlines_of
from gpuprobe.analysis.summary.selection import (
    KindSteps,
    Selection,
    Spread,
    has_commonest_path,
    histogram_of,
    spread_of,
)
from gpuprobe.model.engine import Engine
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.recording_format import MEASURES
from gpuprobe.model.step_fields import Evidence, StepPath
from gpuprobe.model.trace import Histogram
from gpuprobe.util.columns import UNKNOWN, Bools
from gpuprobe.util.words import counted, duration, shares_text

_KNOWN_WITHOUT_TIMING = (
    *("requests", "tokens", "padded_tokens", "graph_launches", "kernel_launches"),
    *("collectives", "collectives_in_graph", "period_ns", "duration_ns"),
    *("target_graph_launches", "target_kernel_launches"),
    *("draft_graph_launches", "draft_kernel_launches"),
)


class Allreduce(msgspec.Struct):
    per_step: Spread
    backends: list[str]
    bytes_each: Spread | None
    ns_per_step: Spread | None
    ns_each: Spread | None
    transfer_ns_each: Spread | None
    wait_ns_each: Spread | None
    last_rank: int | None
    last_rank_share: float | None


class KindSummary(msgspec.Struct):
    steps: int
    paths: dict[str, float]
    draft_paths: dict[str, float]
    evidence: dict[str, float]
    declared_paths: dict[str, float]
    reasons: dict[str, float]
    requests: Spread | None
    tokens: Spread | None
    padded_tokens: Spread | None
    graph_launches: Spread | None
    kernel_launches: Spread | None
    target_graph_launches: Spread | None
    target_kernel_launches: Spread | None
    draft_graph_launches: Spread | None
    draft_kernel_launches: Spread | None
    collectives: Spread | None
    collectives_in_graph: Spread | None
    period_ns: Spread | None
    duration_ns: Spread | None
    timed_steps: int  # those that the times below rest on
    timed_requests: Spread | None
    timed_steps_are_atypical: bool  # another batch size or path than most steps of the kind
    edge_steps_left_out: int
    cold_steps_left_out: int  # those of a sampled recording's first window
    rests_on_edge_steps: bool
    wall_ns: Spread | None
    budget: dict[str, Spread] | None
    headlines: dict[str, Headline] | None
    allreduce: Allreduce | None
    compute: Compute | None
    model: Model | None
    communication: list[Communication] | None
    communication_ranks: list[int] | None  # over which it is the mean

    def __repr__(self) -> str:
        facts = [f"{counted(self.steps, 'step')} (path: {shares_text(self.paths)})"]
        if self.wall_ns:
            median = f"a median of {duration(self.wall_ns.median)}"
            caveat = ", not typical" * self.timed_steps_are_atypical
            caveat += ", at an edge" * self.rests_on_edge_steps
            facts.append(f"{self.timed_steps:,} timed with {median}{caveat}")
        return f"<KindSummary {', '.join(facts)}>"


def summarise_kinds(kinds: Mapping[str, KindSteps], engine: Engine) -> dict[str, KindSummary]:
    compute = summarise_compute({label: kind.basis.parts for label, kind in kinds.items()})
    summaries = {label: _summarise(kind, compute.get(label)) for label, kind in kinds.items()}
    bases = {
        label: Basis(rank, rows, None if own.rests_on_edge_steps else own.wall_ns.median)
        for label, own in summaries.items()
        for rank, rows in kinds[label].basis.parts
        if own.wall_ns and own.compute and own.compute.rank == rank.number
    }
    labels = label_bases(bases)
    for label, model in summarise_models(bases, labels, engine).items():
        summaries[label].model = model
    for label, own in summaries.items():
        read = {
            n: found for n, found in labels.items() if own.model and n == bases[label].rank.number
        }
        _add_communication(own, kinds[label].basis, read)
    return summaries


def _add_communication(own: KindSummary, basis: Selection, labels: Mapping[int, Labels]) -> None:
    rows = summarise_communication(basis.parts, labels)
    # An empty list says that there is none, which the headline may have cause to doubt.
    if rows or (rows is not None and own.headlines and own.headlines["communication"].ns):
        own.communication = rows
        own.communication_ranks = [rank.number for rank, _ in basis.parts]


def _summarise(kind: KindSteps, compute: Compute | None) -> KindSummary:
    every, inner, edges, basis, atypical = kind
    return KindSummary(
        steps=every.size,
        paths=every.shares("path", StepPath),
        draft_paths=every.draft_paths(),
        evidence=every.shares("evidence", Evidence, skip=Evidence.NONE),
        declared_paths=every.shares("declared_path", StepPath, skip=StepPath.UNKNOWN),
        reasons=every.reasons(),
        **{name: _spread_of_kind(every, name) for name in _KNOWN_WITHOUT_TIMING},
        timed_steps=basis.size,
        timed_requests=basis.spread("requests"),
        timed_steps_are_atypical=atypical,
        edge_steps_left_out=edges.size if inner.size else 0,
        cold_steps_left_out=kind.cold_steps_left_out,
        rests_on_edge_steps=bool(edges.size and not inner.size),
        wall_ns=basis.spread("wall_ns"),
        budget={name: s for name in BUDGET_COLUMNS if (s := basis.spread(name))} or None,
        headlines=headlines_of(basis) if basis.size else None,
        allreduce=_allreduce(every, basis),
        compute=compute,
        model=None,
        communication=None,
        communication_ranks=None,
    )


def _spread_of_kind(every: Selection, name: str) -> Spread | None:
    """A few eager steps say nothing of the collectives that the others' graphs hide."""
    if name in MEASURES:
        return spread_of([_of_whole_kind(rank, mask, name) for rank, mask in every.parts])
    is_content = name.startswith(("collectives", "allreduces"))
    if not is_content or every.mostly(lambda rank: rank.steps[name] != UNKNOWN):
        return every.spread(name)
    return every.where(has_commonest_path(every)).spread(name)


def _of_whole_kind(rank: Rank, rows: Bools, name: str) -> Histogram:
    """A folded row has one value for steps that may differ, and its slice knows them better."""
    values, folded = rank.steps[name], rank.process.folded
    of_folded = values[rows & ~rank.is_single]
    if not (folded and len(of_folded)) or ("tokens" in name and UNKNOWN not in of_folded):
        return histogram_of(rank, rows, values)
    borders = np.sort([border for steps in folded.steps for border in (steps.start, steps.stop)])
    in_no_slice = np.searchsorted(borders, rank.steps["index"], "right") % 2 == 0
    parts = [histogram_of(rank, rows & in_no_slice, values)]
    parts += filter(None, [folded.histograms.get((int(rank.steps["kind"][rows][0]), name))])
    return Histogram(*map(np.concatenate, zip(*parts, strict=True)))


def _allreduce(every: Selection, basis: Selection) -> Allreduce | None:
    per_step = _spread_of_kind(every, "allreduces")
    if per_step is None:
        return None
    last_shares = {}
    for (rank, _), last, count in zip(
        basis.parts, basis.column("allreduces_last"), basis.column("allreduces"), strict=True
    ):
        if last[last != UNKNOWN].any():
            last_shares[rank.number] = last[last != UNKNOWN].sum() / count[last != UNKNOWN].sum()
    last_rank = max(last_shares, key=last_shares.__getitem__, default=None)
    return Allreduce(
        per_step=per_step,
        backends=basis.backends(Collective.ALLREDUCE),
        bytes_each=(basis if basis.size else every).spread_of_ratio(
            "allreduce_bytes", "allreduces"
        ),
        ns_per_step=basis.spread("allreduce_ns"),
        ns_each=basis.spread_of_ratio("allreduce_ns", "allreduces"),
        transfer_ns_each=basis.spread_of_ratio("allreduce_transfer_ns", "allreduces"),
        wait_ns_each=basis.spread_of_ratio("allreduce_wait_ns", "allreduces"),
        last_rank=last_rank,
        last_rank_share=None if last_rank is None else float(last_shares[last_rank]),
    )
