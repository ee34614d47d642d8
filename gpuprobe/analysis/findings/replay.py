"""Decode steps that are not fully replayed, throughout or from some step on."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.causes import NEARLY_ALL, Cause, find_cause
from gpuprobe.analysis.findings.costs import cost_of_lost_replay
from gpuprobe.analysis.findings.evidence import (
    Affected,
    path_of,
    ran_eager,
    replayed,
    stands_alone,
)
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.findings.idle_replica import eager_while_idle
from gpuprobe.analysis.lapses import IN_A_ROW, IN_A_ROW_OF_ANY_KIND
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import UNKNOWN, Bools, starts_of_runs
from gpuprobe.util.words import counted


def eager_decode(case: Case) -> Iterator[Finding]:
    steps = case.decode.where(ran_eager)
    if steps.parts:
        yield _eager(case, steps)
    if not steps.parts or _follows_peer(steps):
        yield from eager_while_idle(case)


def _follows_peer(steps: Selection) -> bool:
    return steps.reasons().get("data-parallel", 0) >= NEARLY_ALL


def _eager(case: Case, steps: Selection) -> Finding:
    partly = steps.mostly(lambda rank: rank.steps["path"] == StepPath.PARTIAL)
    finding = _not_full(case, "eager-decode", steps, "ran mostly eager" if partly else "ran eager")
    if losses := _losses(case):
        after_loss = steps.where(lambda rank: _after(rank, losses))
        if after_loss.size >= NEARLY_ALL * steps.size:
            finding.explained_by = "graphs-lost"
    return finding


def piecewise_decode(case: Case) -> Iterator[Finding]:
    steps = case.decode.where(lambda rank: path_of(rank) == StepPath.PIECEWISE)
    # Where the engine chose one graph, the others are an unmarked draft's or a sampler's.
    steps = steps.where(lambda rank: rank.steps["declared_path"] != StepPath.FULL)
    # Piecewise is normal for a mixed batch, which a step of unknown kind may be.
    if steps.parts and (not case.kinds_are_unknown or steps.size * 2 > case.decode.size):
        yield _not_full(case, "piecewise-decode", steps, "replayed graphs only in pieces")


def _not_full(case: Case, name: str, steps: Selection, deed: str) -> Finding:
    affected, cause = Affected(case, steps), find_cause(case, steps)
    graphs, kernels = (
        steps.spread_by(partial(Rank.target_launches, kind=kind)) for kind in ("graph", "kernel")
    )
    text = f"{affected.counted} {deed}"
    text += f", from step {affected.first_step:,}" * (affected.count < affected.of)
    if graphs and kernels:
        both = f"{counted(graphs.median, 'graph launch')} and " if graphs.median else ""
        text += f", at {both}{counted(kernels.median, 'kernel launch')} each"
    may_be_prefills = case.kinds_are_unknown and affected.count * 2 <= affected.of
    return Finding(
        id=name,
        severity="info" if may_be_prefills or _follows_peer(steps) else affected.severity,
        rank=affected.rank,
        message=affected.sentence(_with_cause(text, cause))
        + " Their kind is not known, so they may be prefills." * may_be_prefills,
        evidence=affected.evidence(
            paths=steps.shares("path", StepPath),
            reasons=steps.reasons(),
            graph_launches=graphs and graphs.median,
            kernel_launches=kernels and kernels.median,
            enforce_eager=case.engine.enforce_eager,
        ),
        advice=cause.advice,
        cost=cost_of_lost_replay(case, steps),
        explained_by=cause.finding,
    )


def _with_cause(text: str, cause: Cause) -> str:
    return f"{text}: {cause.text}." if cause.text else f"{text}."


class _Loss(NamedTuple):
    """Rows of one rank's steps."""

    rank: Rank
    last_replayed: int
    first_lost: int
    back: int | None  # where replay first held again
    times: int
    lasts: bool  # until the input ends


def _loss_of(rank: Rank, decode: Bools, in_a_row: int) -> _Loss | None:
    eager = ran_eager(rank)
    rows = np.flatnonzero(decode & (eager | replayed(rank)) & rank.is_single & ~stands_alone(rank))
    firsts = np.flatnonzero(starts_of_runs(eager[rows]) | starts_of_runs(rank.stretch[rows]))
    lengths, is_eager = np.diff(firsts, append=len(rows)), eager[rows[firsts]]
    states = np.flatnonzero(lengths >= np.where(is_eager, in_a_row, IN_A_ROW))
    changes = states[starts_of_runs(is_eager[states])]
    # Eager steps before the first replay are warm-up, or another finding.
    changes = changes[1:] if len(changes) and is_eager[changes[0]] else changes
    if len(changes) < 2:
        return None
    first = firsts[changes[1]]
    back = int(rows[firsts[changes[2]]]) if len(changes) > 2 else None
    lasts = bool(is_eager[changes[-1]] and is_eager[-1])
    return _Loss(rank, int(rows[first - 1]), int(rows[first]), back, len(changes) // 2, lasts)


def steps_in_a_state(case: Case) -> int:
    return IN_A_ROW_OF_ANY_KIND if case.kinds_are_unknown else IN_A_ROW


def _losses(case: Case) -> dict[int, _Loss]:
    in_a_row = steps_in_a_state(case)
    found = (_loss_of(rank, mask, in_a_row) for rank, mask in case.decode.parts)
    return {loss.rank.number: loss for loss in found if loss}


def _after(rank: Rank, losses: dict[int, _Loss], later: int = 0) -> Bools:
    rows = np.arange(len(rank.places))
    return rows >= (losses[rank.number].first_lost + later if rank.number in losses else len(rows))


def graphs_lost(case: Case) -> Iterator[Finding]:
    losses = _losses(case)
    if not losses:
        return
    steps = case.decode.where(lambda rank: ran_eager(rank) & _after(rank, losses))
    at_first = steps.where(lambda rank: ~_after(rank, losses, IN_A_ROW) & rank.is_single)
    affected, cause = Affected(case, steps), find_cause(case, at_first)
    loss = min(losses.values(), key=lambda loss: loss.rank.steps["index"][loss.first_lost])
    index, requests = loss.rank.steps["index"], loss.rank.steps["requests"]
    back = None if loss.back is None else int(index[loss.back])
    before, after = (
        None if requests[row] == UNKNOWN else int(requests[row])
        for row in (loss.last_replayed, loss.first_lost)
    )
    text = f"replay stopped at step {affected.first_step:,}{affected.where}"
    if before and after:
        moved = f"went from {before:,} to" if before != after else "stayed at"
        text += f", where the batch {moved} {counted(after, 'request')}"
    yield Finding(
        id="graphs-lost",
        severity="info" if _follows_peer(steps) else "warning" if loss.lasts else affected.severity,
        rank=affected.rank,
        message=f"{affected.sentence(_with_cause(text, cause))} {_sequel(loss, back, affected)}",
        evidence=affected.evidence(
            requests_before=before,
            requests_after=after,
            came_back=back is not None,
            back_at_step=back,
            times_lost=loss.times,
            lost_at_end=loss.lasts,
            reasons=steps.reasons(),
        ),
        advice=cause.advice,
        cost=cost_of_lost_replay(case, steps),
        explained_by=cause.finding if cause.finding == find_cause(case, steps).finding else None,
    )


def _sequel(loss: _Loss, back: int | None, affected: Affected) -> str:
    eager = counted(affected.count, affected.case.noun)
    if back is None:
        return f"Replay did not resume{'' if loss.lasts else ' for long'}: {eager} ran eager."
    bound = "at least " * bool(loss.rank.process.folded)
    again = f", and stopped {bound}{counted(loss.times - 1, 'more time')}" * (loss.times > 1)
    return f"Replay resumed at step {back:,}{again}: {eager} ran eager."
