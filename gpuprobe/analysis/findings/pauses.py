"""Work that belongs to start-up, or to the garbage collector, done while serving."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from operator import attrgetter
from statistics import median_low

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_in_all, unknown_cost
from gpuprobe.analysis.findings.finding import Cost, Finding
from gpuprobe.analysis.findings.stalls import Stall, find_stalls
from gpuprobe.util.words import counted, duration, ranks_text

# A warning needs one pause this long, or this much in all and this share of the time in steps.
_NOTICEABLE_NS, _NOTICEABLE_SHARE = 100_000_000, 0.01
_MOST_LISTED = 20
_STEP = attrgetter("step")

_WHAT = {
    "capture": "A CUDA graph was captured",
    "torch-compile": "torch.compile ran",
    "triton-compile": "Triton compiled a kernel",
    "garbage-collection": "Python's garbage collector paused the worker",
}
_WARM_UP = "Warm the server up with requests like that step's before it takes traffic."
_ADVICE = {
    "capture": _WARM_UP,
    "torch-compile": "Run with `TORCH_LOGS=recompiles` to see which input makes it compile again.",
    "triton-compile": _WARM_UP,
    "garbage-collection": "Call `gc.freeze()` in the worker once it has warmed up.",
}


def late_compile(case: Case) -> Iterator[Finding]:
    stalls = {rank.number: find_stalls(rank, case.engine.ready_ns) for rank in case.analysis.ranks}
    for kind in _WHAT:
        of_kind = {rank: [s for s in own if s.pause.kind == kind] for rank, own in stalls.items()}
        costly = {rank: [s for s in own if not s.idle] for rank, own in of_kind.items()}
        # Collecting while idle is just what a server should do.
        shown = costly if any(costly.values()) or kind == "garbage-collection" else of_kind
        if by_rank := {rank: own for rank, own in shown.items() if own}:
            yield _finding(case, kind, by_rank)


def _finding(case: Case, kind: str, by_rank: dict[int, list[Stall]]) -> Finding:
    listed = [(rank, stall) for rank, own in by_rank.items() for stall in own]
    listed.sort(key=lambda entry: -entry[1].pause.duration_ns)
    rank, longest = listed[0]
    ranks = list(by_rank)
    typical = _of_median_group(case, by_rank)
    times = median_low(map(len, by_rank.values()))
    left_out = kind != "capture" and any(
        r.process.pauses_left_out or r.folded for r in case.analysis.ranks if r.number in ranks
    )

    cost = _cost(case, typical, left_out)
    noticeable = longest.stalled_ns >= _NOTICEABLE_NS or (
        _stalled_ns(typical) >= _NOTICEABLE_NS and (cost.share or 0) >= _NOTICEABLE_SHARE
    )
    # A capture's own duration leaves out the warm-up run and the instantiation around it.
    warns = noticeable or (kind == "capture" and not longest.idle)
    how_often = "" if times == 1 else f" {'at least ' * left_out}{counted(times, 'time')}"
    where = _where(longest, rank, ranks, len(listed))
    return Finding(
        id="late-compile",
        severity="warning" if warns else "info",
        rank=rank if len(ranks) == 1 else None,
        message=f"{_WHAT[kind]}{how_often} while serving{where}.",
        evidence={
            "kind": kind,
            "ranks": ranks,
            "steps": len({stall.step for stall in typical}),
            "first_step": min(stall.step for _, stall in listed),
            "pauses": times,
            "shorter_pauses_left_out": left_out,
            "longest": [
                {
                    "rank": number,
                    "step": stall.step,
                    "inside_step": stall.inside,
                    "duration_ns": stall.pause.duration_ns or None,
                    "name": stall.pause.name,
                }
                for number, stall in listed[:_MOST_LISTED]
            ],
        },
        advice=_advice(case, kind),
        cost=cost,
    )


def _of_median_group(case: Case, by_rank: dict[int, list[Stall]]) -> list[Stall]:
    """A pause on one rank stops its group, so each step counts the rank that paused longest."""
    groups: dict[int | None, dict[int, list[Stall]]] = defaultdict(dict)
    for rank in case.analysis.ranks:
        for step, stalls in groupby(sorted(by_rank.get(rank.number, ()), key=_STEP), _STEP):
            longest = groups[rank.process.group]
            longest[step] = max(list(stalls), longest.get(step, []), key=_stalled_ns)
    joined = ([*chain.from_iterable(steps.values())] for steps in groups.values())
    return sorted(joined, key=_stalled_ns)[(len(groups) - 1) // 2]


def _stalled_ns(stalls: list[Stall]) -> int:
    return sum(stall.stalled_ns for stall in stalls)


def _where(longest: Stall, rank: int, ranks: list[int], count: int) -> str:
    pause = longest.pause
    step = f"{'in' if longest.inside else 'after'} step {longest.step:,}"
    took = f"took {duration(pause.duration_ns)}" if pause.duration_ns else "was"
    on_rank = f" on rank {rank}" if len(ranks) > 1 else ""
    subject = "It" if count == 1 else "The longest" if pause.duration_ns else "One"
    named = f" ({pause.name})" if pause.name else ""
    return f", on {ranks_text(ranks)}. {subject} {took}{on_rank} {step}{named}"


def _cost(case: Case, stalls: list[Stall], left_out: bool) -> Cost:
    steps, total = len({stall.step for stall in stalls}), _stalled_ns(stalls)
    if all(stall.idle for stall in stalls):
        return cost_in_all(case, 0, steps, "No request is known to have waited.", is_bound=False)
    if not total:
        return unknown_cost("the input does not say how long it took")
    amount = f"{'at least ' * left_out}{duration(total)}"
    # With work queued on the GPU, a request may feel less of it.
    is_bound = not left_out and stalls[0].pause.kind != "capture"
    return cost_in_all(case, total, steps, f"That paused the server for {amount}.", is_bound)


def _advice(case: Case, kind: str) -> str:
    spelled = case.engine.advice.shorten_collections() if kind == "garbage-collection" else None
    return spelled or _ADVICE[kind]
