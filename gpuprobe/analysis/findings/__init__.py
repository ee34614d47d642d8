"""Small rules over the analysed steps. docs/findings.md lists them."""

from collections.abc import Callable, Iterator, Sequence

from gpuprobe.analysis.findings import (
    capture_limit,
    declared,
    hardware,
    logged_decode,
    measurement,
    mode,
    nccl_fallback,
    padding,
    pauses,
    replay,
    shares,
    straggler,
    unseen_steps,
    unused_graphs,
)
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Finding, with_effects

Rule = Callable[[Case], Iterator[Finding]]

# Whether graphs are replayed, and why not. Causes come first, which decides between equal costs.
_GRAPH_RULES: tuple[Rule, ...] = (
    unseen_steps.unseen_steps,
    mode.mode_downgraded,
    capture_limit.batch_above_capture,
    unused_graphs.graphs_never_replayed,
    declared.declared_mismatch,
    replay.graphs_lost,
    replay.eager_decode,
    logged_decode.logged_eager_decode,
    replay.piecewise_decode,
)
_TIME_RULES: tuple[Rule, ...] = (
    padding.padding_waste,
    pauses.late_compile,
    hardware.slow_link,
    hardware.throttled,
    straggler.straggler_rank,
    shares.comm_bound,
    nccl_fallback.nccl_fallback,
    shares.launch_bound,
    shares.host_bound,
)
_MEASUREMENT_RULES: tuple[Rule, ...] = (
    measurement.tracing_overhead,
    measurement.missing_ranks,
    measurement.graph_level_trace,
    measurement.lost_records,
)


def list_findings(case: Case, estimates: Sequence[Finding] = ()) -> list[Finding]:
    """In the order in which to act: warnings, remarks, estimates, and the measurement's limits."""
    limits = [finding for rule in _MEASUREMENT_RULES for finding in rule(case)]
    return [*_ranked(case, (*_GRAPH_RULES, *_TIME_RULES)), *estimates, *limits]


def list_graph_findings(case: Case) -> list[Finding]:
    return _ranked(case, _GRAPH_RULES)


def _ranked(case: Case, rules: Sequence[Rule]) -> list[Finding]:
    found = [finding for rule in rules for finding in rule(case)]
    by_id = {finding.id: finding for finding in reversed(found)}
    # A rule names the cause that it sees, and that cause's own rule may have stayed quiet.
    for finding in found:
        cause = by_id.get(finding.explained_by or "")
        if cause and cause.explained_by:
            cause = by_id[cause.explained_by]
        # Shown under a remark, a warning would be overlooked.
        hides = cause and (cause.severity, finding.severity) == ("info", "warning")
        finding.explained_by = cause.id if cause and not hides else None
    # A cause is as urgent as the worst of what it brings about.
    worst = {id(finding): _urgency(finding) for finding in found}
    for cause, effects in with_effects(found):
        worst[id(cause)] = max(map(_urgency, (cause, *effects)))
    return sorted(found, key=lambda finding: worst[id(finding)], reverse=True)


def _urgency(finding: Finding) -> tuple[bool, float]:
    warns, cost = finding.severity == "warning", finding.cost.total_ns
    # A fault whose cost is not known may well be the largest.
    return warns, cost if cost is not None else float("inf") if warns else 0
