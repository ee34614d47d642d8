"""Decode batches that SGLang's log says ran without a graph."""

from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import unknown_cost
from gpuprobe.analysis.findings.evidence import ran_eager
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.model.engine import Graphs, decode_graphs
from gpuprobe.util.words import counted


def logged_eager_batches(case: Case) -> dict[int, int]:
    """Lines, by their requests. Empty where steps show the same, or the log may be another's."""
    log = case.analysis.trace.log
    if log is None or not log.state.requests.eager_decodes:
        return {}
    if not log.is_alone and (
        log.state.doubtful_facts or any(case.analysis.choice) or case.decode.where(ran_eager).parts
    ):
        return {}
    return log.state.requests.eager_decodes


def logged_finding(
    case: Case, name: str, lines: dict[int, int], cause: str, advice: str, **evidence: int | None
) -> Finding:
    assert case.analysis.trace.log
    said = case.analysis.trace.log.state.requests
    eager, total = sum(lines.values()), sum(said.eager_decodes.values()) + said.replayed_decodes
    last = f" The last one {'ran eager' if said.is_still_eager else 'replayed a graph'}."
    return Finding(
        id=name,
        severity="warning",
        rank=None,
        message=(
            f"According to the engine (not proven), decode ran eager in {eager:,} of the "
            f"{counted(total, 'batch')} that it logged, with `cuda graph: False`{cause}."
            + last
            * (eager < total)
        ),
        evidence={
            "declared_only": True,
            "logged_batches": total,
            "eager_batches": eager,
            "peak_requests": max(lines),
            "eager_at_end": said.is_still_eager,
            **evidence,
        },
        advice=advice,
        cost=unknown_cost("a log has no step times"),
    )


def logged_eager_decode(case: Case) -> Iterator[Finding]:
    """Of those that a graph would have fitted. `batch-above-capture` has the others."""
    engine = case.engine
    fitting = max(engine.advice.decode_sizes, default=0) // (engine.tokens_per_request or 1)
    lines = {n: count for n, count in logged_eager_batches(case).items() if n <= (fitting or n)}
    if not lines:
        return
    cause, advice = "", "Run the server under `gpuprobe record`, which shows why."
    is_off = engine.effective_mode and decode_graphs(engine.effective_mode) == Graphs.OFF
    if engine.enforce_eager:
        cause, advice = f": {engine.advice.eager_flag()} is set", "Remove it."
    elif is_off:
        cause = f": the graph mode is {engine.effective_mode}"
        advice = "Read the engine's log for why it changed the mode that was asked for."
    elif fitting:
        cause = ", though it has graphs of that size"
    finding = logged_finding(case, "eager-decode", lines, cause, advice)
    finding.explained_by = "mode-downgraded" if is_off and not engine.enforce_eager else None
    yield finding
