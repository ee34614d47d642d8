"""What a finding costs: measured, bounded, or plainly not known."""

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.evidence import stands_alone
from gpuprobe.analysis.findings.finding import Cost
from gpuprobe.analysis.findings.gains import gain_without
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.headlines import HEADLINES
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import UNKNOWN, Bools, Ints
from gpuprobe.util.words import duration

_FEWEST_STEPS = 3
_MOST_OF = 0.9
_SIMILAR_BATCH = 1.25
_NEAREST_STEPS = 200
_NEARBY_IN_A_SAMPLE = 1000
_MOST_BATCH_SIZES = 64


def unknown_cost(why: str) -> Cost:
    return Cost(f"Its cost is not known: {why}.")


def cost_per_step(case: Case, ns: float, steps: int, how: str, is_bound: bool) -> Cost:
    """`how` ends the sentence, as in "against steps of the same batch"."""
    amount = f"{'up to ' if is_bound else ''}{duration(ns)} a step"
    return cost_in_all(case, ns * steps, steps, f"That costs {amount}, {how}.", is_bound)


def estimated_cost(case: Case, ns: float, steps: int, how: str) -> Cost:
    """It rests on a model of the step, and is neither measured nor a bound."""
    description = f"That costs an estimated {duration(ns)} a step, {how}."
    cost = cost_in_all(case, ns * steps, steps, description, is_bound=False)
    cost.kind = "estimate"
    return cost


def cost_in_all(case: Case, ns: float, steps: int, description: str, is_bound: bool) -> Cost:
    return Cost(
        description=description,
        kind="upper_bound" if is_bound else "measured",
        ns_per_step=ns / steps if steps else None,
        steps=steps,
        total_ns=ns,
        share=min(ns / case.serving_ns, 1) if case.serving_ns else None,
    )


def cost_of_share(case: Case, headline: str, how: str, part: float = 1) -> Cost:
    """A bound: that `part` of a headline, in the kind of step that the report breaks down."""
    label, case = case.main_kind or "", case.with_peers
    kind = case.steps_by_kind.get(label)
    shares = case.kinds[label].headlines if kind else None
    if kind is None or shares is None:
        return unknown_cost("no step was timed")
    if (time := shares[headline].ns) is None or shares[headline].lower_bound:
        return unknown_cost("the input hides that part of a step")
    gain = gain_without(kind.basis, HEADLINES[headline])
    if part == 1 and gain < _MOST_OF * time.median:
        how = "since the rest is spent waiting for a straggler"
    return cost_per_step(case, part * gain, kind.steps_like_basis, how, is_bound=True)


def cost_of_lost_replay(case: Case, steps: Selection) -> Cost:
    """Of steps that were not fully replayed."""
    if not steps.parts:
        return unknown_cost("no step has run that way yet")
    rank, lost = sorted(steps.parts, key=lambda part: part[0].count(part[1]))[
        (len(steps.parts) - 1) // 2
    ]
    batches = _Batches(rank, lost)
    bounds = {}
    # A step that follows another rank also waits for that rank's larger batch.
    if steps.reasons().get("data-parallel", 0) < 0.5:
        like = "replayed steps of the same batch size"
        if (extra := batches.extra_at_same_batch()) is None:
            bounds["compared with the largest batch that was replayed"] = (
                batches.extra_over_smaller_batch()
            )
        elif extra > 0:
            return cost_per_step(case, extra, steps.size, f"compared with {like}", is_bound=False)
        else:
            return cost_in_all(case, 0, steps.size, f"They were no slower than {like}.", False)
    timed = steps.where(lambda rank: (rank.steps["wall_ns"] != UNKNOWN) & (rank.steps["edge"] == 0))
    if usual := steps.spread("requests"):
        # A larger batch keeps the GPU busier, so its idle time bounds nothing.
        timed = timed.where(lambda rank: rank.steps["requests"] <= _SIMILAR_BATCH * usual.median)
    if timed.parts:
        idle = gain_without(timed, (*HEADLINES["launches"], *HEADLINES["gpu_gaps"]))
        bounds["in which the GPU idles between launches"] = idle
    known = [(ns, how) for how, ns in bounds.items() if ns is not None]
    if not known:
        return unknown_cost("no comparable step was timed or replayed")
    ns, how = min(known)
    return cost_per_step(case, ns, steps.size, how, is_bound=True)


class _Batches:
    """One rank's steps that lost their graph, beside those of their kind that had a better one."""

    def __init__(self, rank: Rank, lost: Bools) -> None:
        kind, path, self.tokens = (rank.steps[name] for name in ("kind", "path", "tokens"))
        self.times = rank.steps["step_ns"]
        better = (path == StepPath.FULL) | (path == StepPath.GRAPH)
        if not better.any():
            better = path == StepPath.PIECEWISE
        # Timing slows a step, so steps inside windows are set aside if there are others.
        traced = rank.steps["traced"] == 1
        usable = (self.times != UNKNOWN) & (self.tokens != UNKNOWN) & (kind == kind[lost][0])
        usable &= (traced == bool(traced[lost].all())) & (rank.steps["edge"] == 0)
        usable &= rank.is_single & ~stands_alone(rank)
        self.lost = np.flatnonzero(lost & usable)
        self.replayed = np.flatnonzero(better & ~lost & usable)
        if rank.process.folded and len(self.lost) and len(self.replayed):
            # The nearest steps of a sample may be days away.
            index, sides = rank.steps["index"], (self.lost, self.replayed)
            self.lost, self.replayed = (
                own[_distances(index[own], index[other]) <= _NEARBY_IN_A_SAMPLE]
                for own, other in (sides, sides[::-1])
            )

    def extra_at_same_batch(self) -> float | None:
        sizes, counts = np.unique(self.tokens[self.lost], return_counts=True)
        extras, weights = [], []
        for place in np.argsort(-counts)[:_MOST_BATCH_SIZES]:
            lost, replayed = (
                rows[self.tokens[rows] == sizes[place]] for rows in (self.lost, self.replayed)
            )
            if min(len(lost), len(replayed)) >= _FEWEST_STEPS:
                extras.append(self._time(lost, near=replayed) - self._time(replayed, near=lost))
                weights.append(len(lost))
        if 2 * sum(weights) <= len(self.lost):
            return None
        return float(np.average(extras, weights=weights))

    def extra_over_smaller_batch(self) -> float | None:
        """It also holds what the larger batch would cost anyway."""
        if len(self.lost) < _FEWEST_STEPS:
            return None
        smaller = self.replayed[self.tokens[self.replayed] <= self.tokens[self.lost].min()]
        largest = smaller[self.tokens[smaller] == self.tokens[smaller].max(initial=0)]
        if len(largest) < _FEWEST_STEPS:
            return None
        extra = float(self.times[self.lost].mean()) - self._time(largest, near=self.lost)
        return extra if extra > 0 else None

    def _time(self, rows: Ints, near: Ints) -> float:
        """Contexts grow and the load drifts, so only the nearest steps are compared."""
        nearest = np.argsort(_distances(rows, near))[:_NEAREST_STEPS]
        return float(np.median(self.times[rows[nearest]]))


def _distances(places: Ints, others: Ints) -> Ints:
    after = np.searchsorted(others, places)
    return abs(others[np.stack((after - 1, after)).clip(0, len(others) - 1)] - places).min(axis=0)
