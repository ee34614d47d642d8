"""Batches that are too large for any captured graph."""

from collections.abc import Callable, Iterator

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_in_all, cost_of_lost_replay, unknown_cost
from gpuprobe.analysis.findings.evidence import Affected, path_of, ran_eager
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.findings.logged_decode import logged_eager_batches, logged_finding
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import LATEST, Bools
from gpuprobe.util.words import counted

_ID = "batch-above-capture"
# With any other reason, a larger graph would not have been used.
_FOR_SIZE = ("above-capture-size", "no-graph-for-batch")


def above_capture(case: Case) -> Callable[[Rank], Bools]:
    largest = _largest_graph(case) or LATEST

    def is_above(rank: Rank) -> Bools:
        others = [i for i, reason in rank.words()["reason"].items() if reason not in _FOR_SIZE]
        too_large = rank.steps["most_tokens"].astype(np.int64) > largest
        return _fell_back(rank) & too_large & ~np.isin(rank.steps["reason"], others)

    return is_above


def _fell_back(rank: Rank) -> Bools:
    # Piecewise graphs may reach further than full ones.
    return ran_eager(rank) | (path_of(rank) == StepPath.PIECEWISE)


def batch_above_capture(case: Case) -> Iterator[Finding]:
    largest = _largest_graph(case)
    if largest is None or case.engine.capture_finished is False:
        return
    # A step of unknown kind may be a prefill, which is often larger than any graph.
    steps = case.decode.where(above_capture(case))
    if steps.parts and not case.kinds_are_unknown:
        yield _exceeded(case, steps, largest)
    elif lines := _logged_above(case, largest):
        requests = max(lines)
        batch = _batch_text(requests, requests * _width(case))
        cause = f": at its peak, {batch} is above the largest {_graph_noun(case)}, {largest:,}"
        advice = _advice(case, requests * _width(case))
        yield logged_finding(case, _ID, lines, cause, advice, largest_graph_tokens=largest)
    elif not any(case.analysis.choice) and (case.engine.max_requests or 0) * _width(case) > largest:
        yield _may_exceed(case, largest)


def _logged_above(case: Case, largest: int) -> dict[int, int]:
    lines = logged_eager_batches(case).items()
    return {requests: count for requests, count in lines if requests * _width(case) > largest}


def limit_advice(case: Case, steps: Selection) -> str:
    return _advice(case, max(int(tokens.max()) for tokens in steps.column("most_tokens")))


def _largest_graph(case: Case) -> int | None:
    """In tokens."""
    return max(case.engine.advice.decode_sizes, default=None)


def _graph_noun(case: Case) -> str:
    pieces_go_on = max(case.engine.captured_sizes or [0]) > (_largest_graph(case) or 0)
    return "full graph" if pieces_go_on else "captured graph"


def _width(case: Case) -> int:
    return case.engine.tokens_per_request or 1


def _batch_text(requests: int, tokens: int) -> str:
    if requests in (tokens, -1):
        return f"batch {tokens:,}"
    return f"a batch of {counted(requests, 'request')}, {tokens:,} tokens with drafts,"


def _advice(case: Case, tokens: int) -> str:
    fitting = (_largest_graph(case) or 0) // _width(case)
    raise_it, cap = (
        case.engine.advice.capture_up_to(tokens),
        case.engine.advice.admit_at_most(fitting),
    )
    advice = f"Raise the capture limit{f' with {raise_it}' if raise_it else ''}"
    advice += ", which takes some memory from the KV cache"
    return advice + (f", or cap admission{f' with {cap}' if cap else ''}." if fitting else ".")


def _exceeded(case: Case, steps: Selection, largest: int) -> Finding:
    affected = Affected(case, steps)
    rank, mask = max(steps.parts, key=lambda part: part[0].steps["most_tokens"][part[1]].max())
    rows = np.flatnonzero(mask)
    peak = rows[rank.steps["most_tokens"][rows].argmax()]
    requests, tokens = (int(rank.steps[name][peak]) for name in ("requests", "most_tokens"))
    since = case.decode.where(lambda rank: rank.steps["last_index"] >= affected.first_step)
    ways = {"eager": steps.where(ran_eager), "piecewise": steps.where(lambda r: ~ran_eager(r))}
    how = " or ".join(way for way, some in ways.items() if some.parts)
    when = f"{affected.counted} ran {how}, from step {affected.first_step:,}"
    is_all_since = since.size == steps.size == case.decode.where(_fell_back).size < affected.of
    if is_all_since and not affected.where:
        when = f"decode has run {how} since step {affected.first_step:,}"
    varies = (rank.steps["tokens"][rows] < tokens).any()
    return Finding(
        id=_ID,
        severity=affected.severity,
        rank=affected.rank,
        message=affected.sentence(
            f"{when}: {'at its peak, ' * bool(varies)}{_batch_text(requests, tokens)} is above the "
            f"largest {_graph_noun(case)}, {largest:,}."
        ),
        evidence=affected.evidence(
            largest_graph_tokens=largest,
            peak_requests=requests if requests >= 0 else None,
            peak_tokens=tokens,
            max_requests=case.engine.max_requests,
            tokens_per_request=case.engine.tokens_per_request,
        ),
        advice=_advice(case, tokens),
        cost=cost_of_lost_replay(case, steps),
    )


def _may_exceed(case: Case, largest: int) -> Finding:
    requests = case.engine.max_requests or 0
    tokens = requests * _width(case)
    return Finding(
        id=_ID,
        severity="info",
        rank=None,
        message=(
            f"The engine may admit {_batch_text(requests, tokens).rstrip(',')}, and its largest "
            f"{_graph_noun(case)} is {largest:,}. Decode would lose its graph above that."
        ),
        evidence={
            "steps": 0,
            "largest_graph_tokens": largest,
            "max_requests": requests,
            "tokens_per_request": case.engine.tokens_per_request,
        },
        advice=_advice(case, tokens),
        cost=(
            cost_in_all(
                case,
                0,
                0,
                "No decode step in this input fell back for that reason.",
                is_bound=False,
            )
            if case.decode.parts and not case.kinds_are_unknown
            else unknown_cost("no decode step was seen")
        ),
    )
