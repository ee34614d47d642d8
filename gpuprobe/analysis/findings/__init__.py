"""Small rules over the analysed steps. docs/findings.md lists them."""

from collections.abc import Callable, Iterable, Iterator

from gpuprobe.analysis.findings import declared, hardware, mode, pauses, unused_graphs
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Finding

Rule = Callable[[Case], Iterator[Finding]]

# Whether graphs are replayed, and why not. `verify` gives only these.
GRAPH_RULES: tuple[Rule, ...] = (
    mode.mode_downgraded,
    unused_graphs.graphs_never_replayed,
    declared.declared_mismatch,
)
ALL_RULES: tuple[Rule, ...] = (
    *GRAPH_RULES,
    pauses.late_compile,
    hardware.slow_link,
    hardware.throttled,
)


def list_findings(case: Case, rules: Iterable[Rule] = ALL_RULES) -> list[Finding]:
    """The costliest first."""
    found = [finding for rule in rules for finding in rule(case)]
    return sorted(found, key=lambda finding: -(finding.cost.share or 0))
