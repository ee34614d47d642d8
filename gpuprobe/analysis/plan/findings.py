"""The largest estimated gains that no other finding covers, for a report with no plan."""

import math
from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.ceilings import why_no_ceilings
from gpuprobe.analysis.findings.costs import estimated_cost
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.plan.levers import kernels, parallelism
from gpuprobe.analysis.plan.levers.lever import Option
from gpuprobe.analysis.plan.ranking import rank_options
from gpuprobe.analysis.plan.run import Run
from gpuprobe.util.words import percent, some_of

# Shares of the step. Most healthy runs could store fewer bytes, so that must gain much more.
_FASTER_KERNELS, _ANOTHER_SETUP = 0.05, 0.25
_MOST_FINDINGS = 2


def estimated_gains(case: Case) -> list[Finding]:
    """Each is weighed alone, as other findings are."""
    if why_no_ceilings(case := case.with_peers) or not case.kinds[case.main_kind or ""].model:
        return []
    run = Run(case)
    if kernels.why_no_bandwidth(run):
        return []
    found = [*_slow_operators(run), *_wide_weights(run), *_better_tp_size(run)]
    return sorted(found, key=lambda finding: -(finding.cost.total_ns or 0))[:_MOST_FINDINGS]


def _slow_operators(run: Run) -> Iterator[Finding]:
    chosen = rank_options(run, math.inf, [kernels.operator_bandwidth])
    if not (chosen and _gain(run, chosen[-1]) >= _FASTER_KERNELS):
        return
    best = kernels.best_operator(run.step)
    assert best
    costs = [run.step.operators[option.operators[0]].measured for option in chosen]
    shares = {cost.name: cost.most_share_of_peak or 0 for cost in costs}
    listed = some_of([f"{name} {percent(share)}" for name, share in shares.items()])
    yield _finding(
        run,
        chosen[-1],
        id="slow-operators",
        message=(
            f"{best.name} reads at {percent(best.share_of_peak or 0)} of peak bandwidth, and "
            f"others at less: {listed}."
        ),
        how="if they could do as well",
        shares_of_peak=shares,
        best_operator=best.name,
        best_share_of_peak=best.share_of_peak,
    )


def _wide_weights(run: Run) -> Iterator[Finding]:
    for option in rank_options(run, math.inf, [kernels.fewer_weight_bytes]):
        if _gain(run, option) >= _ANOTHER_SETUP:
            wide = [run.step.operators[name] for name in option.operators]
            share = run.step.exposure * sum(one.ns for one in wide) / run.step.ns
            bits = round(min(one.bits or 0 for one in wide))
            yield _finding(
                run,
                option,
                id="wide-weights",
                message=f"Kernels that read {bits}-bit weights take {percent(share)} of a step.",
                how=f"against {option.weight_bits} bits at the same share of peak",
                operators=list(option.operators),
                weight_bits=option.weight_bits,
            )


def _better_tp_size(run: Run) -> Iterator[Finding]:
    for option in rank_options(run, math.inf, [parallelism.tensor_parallel]):
        if _gain(run, option) >= _ANOTHER_SETUP:
            yield _finding(
                run,
                option,
                id="better-tp-size",
                message=(
                    f"TP={option.tensor_parallel} may be faster than TP={run.step.ranks}, on these "
                    f"assumptions: {option.assumes}"
                ),
                how=f"against TP={option.tensor_parallel}",
                tensor_parallel=option.tensor_parallel,
            )


def _gain(run: Run, option: Option) -> float:
    return 1 - option.after.ns / run.step.ns


def _finding(
    run: Run, option: Option, id: str, message: str, how: str, **evidence: object
) -> Finding:
    steps = run.case.steps_by_kind[run.case.main_kind or ""].steps_like_basis
    ranks = [rank.number for rank, _ in run.timed.parts]
    return Finding(
        id=id,
        severity="info",
        rank=ranks[0] if len(ranks) == 1 else None,
        message=message,
        evidence={"ranks": ranks, "steps": run.timed.size, **evidence},
        advice=option.advice or option.change,
        cost=estimated_cost(run.case, run.step.ns - option.after.ns, steps, how),
    )
