"""One row of a comparison, and the gate's judgement of it."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from gpuprobe.upgrade.diff import wording
from gpuprobe.upgrade.diff.allowances import Allow, Allowance
from gpuprobe.upgrade.diff.latency import LatencyChange, compare_latency
from gpuprobe.upgrade.diff.matching import Among
from gpuprobe.upgrade.diff.measure import Measure
from gpuprobe.upgrade.diff.noise import Change
from gpuprobe.upgrade.diff.paths import Fallback, PathChange, compare_paths
from gpuprobe.upgrade.diff.sides import Pair, SideRow, worst
from gpuprobe.upgrade.diff.step_time import StepTime, compare_step_time
from gpuprobe.upgrade.results.latency import Latency
from gpuprobe.upgrade.results.result import Load, Outcome
from gpuprobe.upgrade.results.sample import StepSample, StepSummary
from gpuprobe.util.columns import Bools, Ints

# Below this, the steps that can be compared are not the run.
_LEAST_COVERAGE = 0.5


class Cell(msgspec.Struct):
    """What one run shows in a row."""

    status: str | None
    reason: str | None
    load: Load | None
    steps: StepSummary | None
    latency: Latency | None


class Judgement(msgspec.Struct):
    subject: str  # workload, path, draft-path, time, answers, requirement, input or overlap
    verdict: Outcome
    message: str


class Row(msgspec.Struct, kw_only=True):
    name: str
    kind: str | None
    verdict: Outcome = "unknown"
    judgements: list[Judgement] = []
    old: Cell | None
    new: Cell | None
    path: PathChange | None = None
    draft_path: PathChange | None = None
    step_time: StepTime | None = None
    latency: LatencyChange | None = None
    changed: bool | None = None  # in time, measurably; null where no interval could be had
    allowed: Allowance | None = None


class Gate(NamedTuple):
    max_regression: float  # as a share
    allow: Allow | None
    why_steps_differ: str | None  # though their batches are alike

    @property
    def steps_are_alike(self) -> bool:
        return self.why_steps_differ is None


def compare_row(pair: Pair, gate: Gate) -> Row:
    row = Row(name=pair.name, kind=pair.kind, old=_cell(pair.old), new=_cell(pair.new))
    row.judgements = list(_workload(pair))
    if pair.old and pair.new and not row.judgements:
        row.latency = compare_latency(pair.old, pair.new)
        if (old := pair.old.steps) and (new := pair.new.steps):
            row.step_time = compare_step_time(old, new, pair.kind)
            row.judgements += _paths(row, pair, old, new, gate)
        else:
            row.judgements.append(Judgement("path", "unknown", wording.no_steps(pair)))
        measures = _measures(row, pair, gate)
        if any(measure.change.low is not None for measure in measures):
            attributed = bool(gate.steps_are_alike and row.step_time and row.step_time.changed)
            row.changed = attributed or any(measure.change.is_measurable for measure in measures)
        row.judgements.append(_time(row, pair, gate, measures))
    row.verdict = worst([judgement.verdict for judgement in row.judgements])
    return row


def _cell(row: SideRow | None) -> Cell | None:
    if row is None:
        return None
    steps = row.steps.summary if row.steps else None
    return Cell(row.status, row.reason, row.load, steps, row.latency)


def _workload(pair: Pair) -> Iterator[Judgement]:
    """Whatever keeps the row from being compared."""
    for run, row in (("new", pair.new), ("old", pair.old)):
        if row is None and pair.rows:
            yield Judgement("workload", "unknown", f"The {run} run has no such row.")
        elif row and row.status in ("failed", "not-exercised"):
            verdict: Outcome = "failed" if (run, row.status) == ("new", "failed") else "unknown"
            yield Judgement("workload", verdict, wording.not_run(run, row))
    if not pair.rows:
        yield Judgement("workload", "unknown", wording.no_steps(pair))


def _paths(
    row: Row, pair: Pair, old: StepSample, new: StepSample, gate: Gate
) -> Iterator[Judgement]:
    allow = gate.allow
    parts = [("path", old.tallies, new.tallies)]
    if old.draft_tallies and new.draft_tallies:
        parts.append(("draft-path", old.draft_tallies, new.draft_tallies))
    for subject, before, after in parts:
        seen = judged = compare_paths(before, after, pair.kind, pair.had_one_load)
        setattr(row, subject.replace("-", "_"), seen)
        message = wording.path(seen, old, new, subject != "path", pair.had_one_load)
        if allow and seen.outcome in ("worse", "unknown"):
            judged = compare_paths(before, after, pair.kind, pair.had_one_load, allow.path)
        if allow and seen.fallback and not judged.fallback:
            among = _among(seen.fallback, inside=True)
            cost = compare_step_time(old, new, pair.kind, among)
            tpot = row.latency.tpot_ms if row.latency and pair.had_one_load else None
            step = _gated(cost) if gate.steps_are_alike else None
            allowance = Allowance(str(allow), seen.fallback, step, tpot)
            row.allowed = row.allowed or allowance
            message += " " + wording.allowed(allowance)
        elif allow and not seen.fallback and judged.outcome != seen.outcome:
            message += f" It is within --allow {allow}."
        verdicts: dict[str, Outcome] = {"worse": "failed", "unknown": "unknown"}
        yield Judgement(subject, verdicts.get(judged.outcome, "passed"), message)


def _among(fallback: Fallback, inside: bool) -> Among:
    def among(requests: Ints, tokens: Ints) -> Bools:
        if fallback.unit is None:
            return np.full(len(requests), inside)
        return (
            np.isin(requests if fallback.unit == "requests" else tokens, fallback.batches) == inside
        )

    return among


def _share_among(steps: StepSample, among: Among) -> float:
    requests, tokens, counts = np.array([(t.requests, t.tokens, t.steps) for t in steps.tallies]).T
    return float(counts[among(requests, tokens)].sum() / counts.sum())


def _gated(time: StepTime | None) -> Change | None:
    whole = time.whole if time and time.basis != "unlike" else None
    return whole.ns if whole else None


def _measures(row: Row, pair: Pair, gate: Gate) -> list[Measure]:
    """Those that the gate may judge by."""
    measures = []
    if gate.steps_are_alike and (step := _gated(row.step_time)):
        assert row.step_time and row.step_time.whole
        covers = row.step_time.whole.coverage >= _LEAST_COVERAGE
        measures.append(Measure("step time", step, can_pass=covers))
    if row.latency and pair.had_one_load:
        for name, change, can_pass, sign in (
            ("TPOT", row.latency.tpot_ms, True, 1),
            ("TTFT", row.latency.ttft_ms, False, 1),
            ("output throughput", row.latency.output_throughput, False, -1),
        ):
            measures += [Measure(name, change, can_pass, sign)] if change else []
    return [measure for measure in measures if measure.change.old > 0]


def _time(row: Row, pair: Pair, gate: Gate, measures: list[Measure]) -> Judgement:
    """Any measure can fail a row. Passing takes step time or TPOT, which rest on every token."""
    limit = gate.max_regression
    if row.allowed and pair.old and pair.old.steps and pair.new and pair.new.steps:
        outside = _among(row.allowed.scope, inside=False)
        rest = _gated(compare_step_time(pair.old.steps, pair.new.steps, pair.kind, outside))
        name = "step time outside the allowed fallback"
        measures = [Measure(name, rest, True)] if rest and rest.old and gate.steps_are_alike else []
        # A few steps at other batches could seldom be held to the limit, but most of a row must be.
        is_minor = _share_among(pair.new.steps, outside) > _LEAST_COVERAGE
        if not is_minor and not any(measure.exceeds(limit) for measure in measures):
            return Judgement(
                "time", "passed", "The change in time is the cost of the allowed fallback."
            )
        if not measures and gate.steps_are_alike:
            why = "the old run has no steps comparable to those outside the allowed fallback"
            return Judgement("time", "unknown", f"Time cannot be judged: {why}.")
    cause = row.step_time.attribution if row.step_time and gate.steps_are_alike else None
    if failed := [measure for measure in measures if measure.exceeds(limit)]:
        return Judgement("time", "failed", wording.regressed(failed, limit, cause))
    if any(measure.can_pass and measure.stays_within(limit) for measure in measures):
        return Judgement("time", "passed", wording.within(measures, limit, cause))
    why = wording.why_time_is_unknown(measures, limit, row.step_time, pair, gate.why_steps_differ)
    return Judgement("time", "unknown", why)
