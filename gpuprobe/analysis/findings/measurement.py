"""Limits of the measurement itself. Only tracing costs the server anything."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from gpuprobe.analysis import caveats
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_per_step
from gpuprobe.analysis.findings.finding import Cost, Finding
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.util.columns import any_by
from gpuprobe.util.words import counted, percent, ranks_text

_LARGE_OVERHEAD = 0.1
_MANY_LOST_STEPS = 0.1  # of those that should have been timed
_NO_COST = Cost("")


def _only(ranks: list[int]) -> int | None:
    return ranks[0] if len(ranks) == 1 else None


def tracing_overhead(case: Case) -> Iterator[Finding]:
    found = case.distortion
    if not (found.ratio and found.inside_ns and found.outside_ns):
        return
    if found.ratio - 1 < _LARGE_OVERHEAD:
        return
    traced = Selection(case.analysis.ranks, lambda rank: rank.steps["traced"] == 1)
    extra = found.inside_ns - found.outside_ns
    yield Finding(
        id="tracing-overhead",
        severity="warning",
        rank=_only([rank.number for rank, _ in traced.parts]),
        message=(
            f"Steps take {percent(found.ratio - 1)} longer inside timing windows"
            f"{', or while warming up' * bool(found.includes_first_window)}, so the breakdown "
            "overstates some of its shares, most likely launches."
        ),
        evidence={
            "ranks": [rank.number for rank, _ in traced.parts],
            "steps": found.inside_steps,
            "outside_steps": found.outside_steps,
            "ratio": found.ratio,
        },
        advice="For real speed, use the step period, or a run with `gpuprobe record --timing off`.",
        cost=cost_per_step(case, extra, traced.size, "in those windows only", is_bound=False),
    )


def missing_ranks(case: Case) -> Iterator[Finding]:
    analysis = case.analysis
    lack = caveats.missing_ranks_text(analysis)
    if not lack and not analysis.lacks_processes:
        return
    yield Finding(
        id="missing-ranks",
        severity="warning",
        rank=_only(analysis.missing_ranks),
        message=(
            f"{lack or 'The recording of a process is missing.'} An absent rank may run eager, or "
            "be the straggler."
        ),
        evidence={
            "ranks": [rank.number for rank in analysis.all_ranks],
            "missing_ranks": analysis.missing_ranks or None,
            "world_size": analysis.trace.world_size,
        },
        advice=(
            "Give the run folder of every node, each made by `gpuprobe record`."
            if any(rank.process.recording for rank in analysis.all_ranks)
            else "Give the trace of every rank, or their folder."
        ),
        cost=_NO_COST,
    )


def graph_level_trace(case: Case) -> Iterator[Finding]:
    hidden = {
        r.number: int(r.work.opaque.sum()) for r in case.analysis.ranks if r.work.opaque.any()
    }
    if not hidden:
        return
    kind = case.kinds.get(case.main_kind or "")
    opaque = kind.budget["graph_opaque_ns"].median if kind and kind.budget else None
    yield Finding(
        id="graph-level-trace",
        severity="warning",
        rank=_only(list(hidden)),
        message=caveats.GRAPH_LEVEL,
        evidence={
            "ranks": list(hidden),
            "graph_launches": max(hidden.values()),
            "hidden_ns_per_step": opaque,
        },
        advice=caveats.NODE_LEVEL_ADVICE,
        cost=_NO_COST,
    )


def lost_records(case: Case) -> Iterator[Finding]:
    ranks = [rank for rank in case.analysis.ranks if _has_lost(rank)]
    if not ranks:
        return
    discarded = sum(map(_discarded, ranks), Counter[str]())
    cut_short = [rank.number for rank in ranks if rank.process.ends_early]
    untimed, timed = max(map(_untimed_and_timed, ranks))
    sentences = [
        f"The input ends early on {ranks_text(cut_short)}." if cut_short else "",
        caveats.lost_launches_text(case.analysis),
    ]
    if discarded and not any(sentences):
        sentences = [f"The recorder discarded {counted(discarded.total(), 'record')}."]
    is_grave = cut_short or untimed > _MANY_LOST_STEPS * (untimed + timed) or not timed
    yield Finding(
        id="lost-records",
        severity="warning" if is_grave else "info",
        rank=_only([rank.number for rank in ranks]),
        message=" ".join(filter(None, sentences)),
        evidence={
            "ranks": [rank.number for rank in ranks],
            "steps": untimed,
            "launches": max(int(rank.work.lost.sum()) for rank in ranks),
            "discarded": dict(discarded),
            "ends_early": cut_short,
        },
        advice=_advice_on_loss(discarded, ranks),
        cost=_NO_COST,
    )


def _discarded(rank: Rank) -> Counter[str]:
    recording = rank.process.recording
    counts = +Counter(recording.discarded if recording else {})
    del counts["outside_window"]  # Those were never wanted.
    return counts


def _has_lost(rank: Rank) -> bool:
    return bool(rank.process.ends_early or _discarded(rank) or rank.work.lost.any())


def _untimed_and_timed(rank: Rank) -> tuple[int, int]:
    lost = any_by(rank.work.step_of_call, len(rank.markers), rank.work.lost)[rank.places]
    return int(lost.sum()), int(np.count_nonzero(rank.bounds.timed[rank.places]))


def _advice_on_loss(discarded: Counter[str], ranks: list[Rank]) -> str:
    if discarded["file_full"] or discarded["timing_not_stored"]:
        return "Record again with more free disk, or a larger `--max-size`."
    if any(rank.process.recording for rank in ranks):
        return "Record again with `--timing sampled`, and let the server idle before you stop it."
    if not any(len(rank.work.operations) for rank in ranks):
        return "The input has no GPU rows at all: give a trace or an export that has them."
    return "Trace fewer steps, and let the profiler finish before the program ends."
