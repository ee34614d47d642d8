"""A summary for each kind of step. Ranks are never added together."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.layers import Labels
from gpuprobe.analysis.roofline import Basis, label_bases, summarise_models
from gpuprobe.analysis.roofline.result import Model
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.budget import BUDGET_COLUMNS
from gpuprobe.analysis.steps.folded import percentiles
from gpuprobe.analysis.summary.communication import Communication, summarise_communication
from gpuprobe.analysis.summary.compute import Compute, summarise_compute
from gpuprobe.analysis.summary.headlines import HEADLINES, NEED_CALLS, NEED_KERNELS
from gpuprobe.model.engine import Engine
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.recording_format import MEASURES
from gpuprobe.model.step_fields import Evidence, Named, StepKind, StepPath
from gpuprobe.model.trace import Histogram
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at, constant, is_constant, pick, sum_by

_KIND_ORDER = ("decode", "mixed", "prefill", "unknown", "dummy", "empty")
_KNOWN_WITHOUT_TIMING = (
    *("requests", "tokens", "padded_tokens", "graph_launches", "kernel_launches"),
    *("collectives", "collectives_in_graph", "period_ns", "duration_ns"),
    *("target_graph_launches", "target_kernel_launches"),
    *("draft_graph_launches", "draft_kernel_launches"),
)
_PERCENTILES = (50, 10, 90, 99)
_STEPS_FOR_P99 = 100
_TYPICAL_BATCH_TOLERANCE = 0.25
_FEWEST_WARM_STEPS = 3


class Spread(msgspec.Struct):
    """Each percentile is taken over a rank's steps, and then the median over ranks."""

    median: float
    p10: float
    p90: float
    p99: float | None
    lowest_rank: float  # the range of the ranks' medians
    highest_rank: float


class Headline(msgspec.Struct):
    ns: Spread | None
    share: float | None  # of the sum of the headlines' medians
    lower_bound: bool
    why_unknown: str | None = None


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


def spread(per_rank: Sequence[NDArray[Any]]) -> Spread | None:
    """Of single steps."""
    return spread_of([Histogram(values, constant(1, len(values))) for values in per_rank])


def spread_of(per_rank: Sequence[Histogram]) -> Spread | None:
    rows, sizes = [], []
    for values, counts in per_rank:
        if (known := values != UNKNOWN).any():
            sizes.append(int(counts.sum(where=known)))
            rows.append(
                np.percentile(values[known], _PERCENTILES).tolist()
                if is_constant(counts)
                else percentiles(Histogram(values[known], counts[known]), _PERCENTILES)
            )
    if not rows:
        return None
    median, p10, p90, p99 = np.median(rows, axis=0).tolist()
    medians = [float(row[0]) for row in rows]
    enough = min(sizes) >= _STEPS_FOR_P99
    return Spread(median, p10, p90, p99 if enough else None, min(medians), max(medians))


class Selection:
    """Some of the steps of each rank. A row may stand for many, so count them with this."""

    def __init__(self, ranks: Sequence[Rank], choose: Callable[[Rank], Bools]) -> None:
        masks = ((rank.counted, choose(rank.counted)) for rank in ranks)
        self.parts = [(rank, mask) for rank, mask in masks if mask.any()]

    def where(self, choose: Callable[[Rank], Bools]) -> "Selection":
        masks = {rank.number: mask for rank, mask in self.parts}
        return Selection([rank for rank, _ in self.parts], lambda r: masks[r.number] & choose(r))

    def mostly(self, choose: Callable[[Rank], Bools]) -> bool:
        return 2 * self.where(choose).size >= self.size

    def column(self, name: str) -> list[Ints]:
        return [rank.steps[name][mask] for rank, mask in self.parts]

    def spread(self, name: str) -> Spread | None:
        return self.spread_by(lambda rank: rank.steps[name])

    def spread_by(self, values: Callable[[Rank], NDArray[Any]]) -> Spread | None:
        return spread_of([_histogram(rank, mask, values(rank)) for rank, mask in self.parts])

    def spread_of_ratio(self, name: str, per: str) -> Spread | None:
        def ratio(rank: Rank) -> NDArray[np.float64]:
            a, b = rank.steps[name], rank.steps[per]
            return np.where((a != UNKNOWN) & (b > 0), a / b.clip(min=1), UNKNOWN)

        return self.spread_by(ratio)

    @property
    def counts(self) -> list[int]:
        return [rank.count(mask) for rank, mask in self.parts]

    @property
    def size(self) -> int:
        """On the median rank."""
        sizes = sorted(self.counts)
        return sizes[(len(sizes) - 1) // 2] if sizes else 0

    def _shares(self, name: str, label: Callable[[Rank, int], str | None]) -> dict[str, float]:
        counts: Counter[str | None] = Counter()
        for rank, mask in self.parts:
            values, times = tally(*_histogram(rank, mask, rank.steps[name]))
            for value, count in zip(values.tolist(), times.tolist(), strict=True):
                counts[label(rank, value)] += count
        return {key: count / counts.total() for key, count in counts.most_common() if key}

    def shares(self, name: str, words: type[Named], skip: Named | None = None) -> dict[str, float]:
        """Most frequent first."""
        return self._shares(name, lambda _, value: None if value == skip else words(value).label)

    def draft_paths(self) -> dict[str, float]:
        """Of the steps that have a draft part."""
        drafted = self.where(lambda rank: rank.steps["draft_path"] != UNKNOWN)
        return drafted.shares("draft_path", StepPath)

    def backends(self, kind: Collective | None = None) -> list[str]:
        """Of the collectives that ran, or of one kind of them."""
        backends = set()
        for rank, mask in self.parts:
            chosen = np.zeros(len(rank.finished), bool)
            chosen[rank.places[mask & rank.is_single]] = True
            work = rank.work
            rows = np.flatnonzero(work.collective == int(kind) if kind else work.collective > 0)
            rows = rows[at(chosen, work.step_of_operation[rows], False)]
            rows = work.main_operations(rows)
            for row in rows[np.unique(work.operations.name[rows], return_index=True)[1]].tolist():
                backends.add(work.backend(row, rank.process.names) or "unknown")
        return sorted(backends)

    def reasons(self) -> dict[str, float]:
        return self._shares(
            "reason", lambda rank, value: None if value == UNKNOWN else rank.process.names[value]
        )


def _histogram(rank: Rank, rows: Bools, values: NDArray[Any]) -> Histogram:
    return Histogram(values[rows], pick(rank.steps["count"], np.flatnonzero(rows)))


def tally(values: Ints, counts: Ints) -> Histogram:
    """Each value once."""
    if is_constant(counts):
        return Histogram(*np.unique(values, return_counts=True))
    distinct, places = np.unique(values, return_inverse=True)
    return Histogram(distinct, sum_by(places, len(distinct), counts))


class KindSteps(NamedTuple):
    every: Selection
    inner: Selection  # the timed steps that are not at an edge
    edges: Selection
    basis: Selection  # those that times rest on
    atypical: bool

    @property
    def steps_like_basis(self) -> int:
        """How many steps the timed ones stand for."""
        return (self.basis if self.atypical else self.every).size

    @property
    def cold_steps_left_out(self) -> int:
        return 0 if self.basis.where(_is_cold).size else self.inner.where(_is_cold).size

    @classmethod
    def of(cls, ranks: Sequence[Rank], kind: StepKind) -> "KindSteps":
        every = Selection(ranks, lambda rank: rank.steps["kind"] == kind)
        timed = every.where(lambda rank: rank.steps["wall_ns"] != UNKNOWN)
        inner = timed.where(lambda rank: rank.steps["edge"] == 0)
        edges = timed.where(lambda rank: rank.steps["edge"] == 1)
        # Timing windows are a sample, and the first may hold a smoke test and not the real load.
        is_typical = _typical_of(every)
        is_sample = inner.size + edges.size < every.size
        basis = (
            (_basis_of_sample(inner, is_typical) if is_sample else inner) if inner.size else edges
        )
        atypical = bool(is_sample and basis.size and not basis.mostly(is_typical))
        return cls(every, inner, edges, basis, atypical)


def _is_cold(rank: Rank) -> Bools:
    return rank.steps["cold"] == 1


def _basis_of_sample(timed: Selection, is_typical: Callable[[Rank], Bools]) -> Selection:
    """Typical steps are preferred, and then warm ones."""

    def typical_of(steps: Selection) -> Selection:
        typical = steps.where(is_typical)
        return typical if typical.size and not steps.mostly(is_typical) else steps

    basis, warm = typical_of(timed), typical_of(timed.where(lambda rank: ~_is_cold(rank)))
    is_enough = warm.size >= _FEWEST_WARM_STEPS and len(warm.parts) >= len(basis.parts)
    return warm if is_enough and warm.mostly(is_typical) >= basis.mostly(is_typical) else basis


def kind_steps(ranks: Sequence[Rank]) -> dict[str, KindSteps]:
    """Of the kinds that have steps."""
    kinds = {label: KindSteps.of(ranks, StepKind[label.upper()]) for label in _KIND_ORDER}
    return {label: kind for label, kind in kinds.items() if kind.every.size}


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
    return every.where(_has_commonest_path(every)).spread(name)


def _of_whole_kind(rank: Rank, rows: Bools, name: str) -> Histogram:
    """A folded row has one value for steps that may differ, and its slice knows them better."""
    values, folded = rank.steps[name], rank.process.folded
    of_folded = values[rows & ~rank.is_single]
    if not (folded and len(of_folded)) or ("tokens" in name and UNKNOWN not in of_folded):
        return _histogram(rank, rows, values)
    borders = np.sort([border for steps in folded.steps for border in (steps.start, steps.stop)])
    in_no_slice = np.searchsorted(borders, rank.steps["index"], "right") % 2 == 0
    parts = [_histogram(rank, rows & in_no_slice, values)]
    parts += filter(None, [folded.histograms.get((int(rank.steps["kind"][rows][0]), name))])
    return Histogram(*map(np.concatenate, zip(*parts, strict=True)))


def _has_commonest_path(every: Selection) -> Callable[[Rank], Bools]:
    commonest = StepPath[next(iter(every.shares("path", StepPath)), "unknown").upper()]
    return lambda rank: (rank.steps["path"] == commonest) | (commonest == StepPath.UNKNOWN)


def _typical_of(every: Selection) -> Callable[[Rank], Bools]:
    """Selects the steps that have the commonest path, and about the median batch."""
    has_path, batch = _has_commonest_path(every), every.spread("requests")

    def is_typical(rank: Rank) -> Bools:
        same_path = has_path(rank)
        if batch is None:
            return same_path
        tolerance = max(1, _TYPICAL_BATCH_TOLERANCE * batch.median)
        return same_path & (abs(rank.steps["requests"] - batch.median) <= tolerance)

    return is_typical


def headlines_of(basis: Selection) -> dict[str, Headline]:
    spreads = {
        name: spread(
            [np.sum(parts, axis=0) for parts in zip(*map(basis.column, columns), strict=True)]
        )
        for name, columns in HEADLINES.items()
    }
    whole = sum(part.median for part in spreads.values() if part)
    hidden, lacks_calls = (
        any((values == UNKNOWN).any() for values in basis.column(name))
        for name in ("collectives", "kernel_launches")
    )
    at_edge = basis.mostly(lambda rank: rank.steps["edge"] == 1)
    doubt = why_communication_is_in_doubt(basis)
    headlines = {}
    for name, part in spreads.items():
        lower_bound = hidden and name in NEED_KERNELS
        if lacks_calls and name in NEED_CALLS:
            headlines[name] = Headline(None, None, False, "the input has no calls")
        elif name == "host" and at_edge and not (part and part.median):
            headlines[name] = Headline(None, None, False, "no step before it")
        elif part is None or (lower_bound and not part.median):
            headlines[name] = Headline(None, None, lower_bound, "hidden inside graphs")
        elif name == "communication" and doubt and not part.median:
            headlines[name] = Headline(None, None, True, doubt)
        else:
            lower_bound |= name == "communication" and doubt is not None
            headlines[name] = Headline(part, part.median / whole if whole else None, lower_bound)
    return headlines


def why_communication_is_in_doubt(basis: Selection) -> str | None:
    """Why some of it may count as compute. A few such steps do not move a median."""
    doubtful = basis.where(lambda rank: rank.steps["maybe_comm_ns"] > 0)
    if not doubtful.size or 2 * doubtful.size < basis.size:
        return None
    if doubtful.mostly(lambda rank: (rank.steps["collectives"] == 0) & bool(rank.has_peers)):
        return "no collective was recognised"
    is_fused = any(rank.work.is_fused.any() for rank, _ in doubtful.parts)
    return "fused with compute" if is_fused else "a kernel was not recognised"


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
