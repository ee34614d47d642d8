"""What a finding costs: measured, bounded, or plainly not known."""

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Cost
from gpuprobe.analysis.gains import gain_without
from gpuprobe.analysis.headlines import HEADLINES
from gpuprobe.analysis.summary import Selection
from gpuprobe.words import duration


def unknown_cost(why: str) -> Cost:
    return Cost(f"Its cost is not known: {why}.")


def cost_per_step(case: Case, ns: float, steps: int, how: str, is_bound: bool) -> Cost:
    """`how` ends the sentence, as in "against steps of the same batch"."""
    amount = f"{'up to ' if is_bound else ''}{duration(ns)} a step"
    return cost_in_all(case, ns * steps, steps, f"That costs {amount}, {how}.", is_bound)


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
    kind = case.steps_by_kind.get(case.main_kind or "")
    shares = case.kinds[case.main_kind].headlines if case.main_kind else None
    if kind is None or shares is None:
        return unknown_cost("no step was timed")
    if shares[headline].ns is None or shares[headline].lower_bound:
        return unknown_cost("the input hides that part of a step")
    gain = gain_without(kind.basis, HEADLINES[headline])
    return cost_per_step(case, part * gain, kind.every.size, how, is_bound=True)


def cost_of_lost_replay(case: Case, steps: Selection) -> Cost:
    """Of steps that were not fully replayed."""
    return unknown_cost("no such step was timed")
