"""A rank that the others wait for."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_in_all
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.headlines import HEADLINES
from gpuprobe.util.columns import Bools
from gpuprobe.util.words import percent, ranks_text

FEWEST_COLLECTIVES = 20
_NOTABLE_WAIT = 0.03  # of the step
_WAIT = ("comm_wait_ns",)
_COMMUNICATION = HEADLINES["communication"]
_AS_LATE = 0.8  # of the latest rank's delay
_TELLING_SHARE = 0.05  # of the collectives
_EXPLAINS = 0.6  # of the wait
_LATE_PARTS = {
    "compute": HEADLINES["compute"],
    "host": (*HEADLINES["launches"], *HEADLINES["host"]),
}
_CAUSES = {
    "compute": (
        "its compute takes {} longer",
        "Record again with the order in `CUDA_VISIBLE_DEVICES` reversed. If the delay follows the "
        "GPU, it is hardware. If it stays with the rank, the work is uneven.",
    ),
    "host": (
        "its GPU waits {} longer for its host",
        "Pin its process to free cores of its GPU's NUMA node, with `taskset -acp CORES PID`.",
    ),
}
_UNEVEN_GROUPS = (
    "Compare their requests and tokens with the other ranks' in `gpuprobe steps INPUT`. If those "
    "are larger, balance the load between replicas; if not, look at what their GPUs share."
)
Part = tuple[Rank, Bools]


def straggler_rank(case: Case) -> Iterator[Finding]:
    for members in _groups(case):
        steps = case.steps_by_kind[case.main_kind or ""].steps_like_basis
        yield from _of_group(case, members, steps)


def collectives_compared(case: Case) -> int:
    """In the group of ranks that has most."""
    return max(
        (_total(_latest(group)[0], "collectives_matched") for group in _groups(case)), default=0
    )


def _groups(case: Case) -> Iterator[list[Part]]:
    if case.main_kind is None:
        return
    basis = case.steps_by_kind[case.main_kind].basis
    matched = basis.where(lambda rank: rank.steps["collectives_matched"] > 0).parts
    for group in dict.fromkeys(rank.pace_group for rank, _ in matched):
        if len(members := [part for part in matched if part[0].pace_group == group]) > 1:
            yield members


def _total(part: Part, column: str) -> int:
    return int(part[0].steps[column][part[1]].sum())


def _typical(parts: Sequence[Part], columns: Sequence[str], percentile: int = 50) -> float:
    sums = (np.sum([rank.steps[name][mask] for name in columns], axis=0) for rank, mask in parts)
    return float(np.median([np.percentile(times, percentile) for times in sums]))


def _latest(members: list[Part]) -> list[Part]:
    """The latest rank, and then the rest of its smaller group if all of that is as late.

    A rank that is held up in one group comes late to the next, so who came last does not tell.
    But all end the step together, and the rank that causes the delay spends least in collectives.
    """
    times = {part[0].number: _typical([part], _COMMUNICATION) for part in members}
    members = sorted(members, key=lambda part: times[part[0].number])
    least = times[members[0][0].number]
    for ranks in sorted(members[0][0].met, key=len, reverse=True):
        if ranks < times.keys():
            usual = np.median([ns for number, ns in times.items() if number not in ranks])
            if usual - max(times[number] for number in ranks) > _AS_LATE * (usual - least):
                return [part for part in members if part[0].number in ranks]
    return members[:1]


def _of_group(case: Case, members: list[Part], steps: int) -> Iterator[Finding]:
    latest = _latest(members)
    late, numbers = latest[0], sorted(rank.number for rank, _ in latest)
    others = [part for part in members if part[0].number not in numbers]
    collectives = _total(late, "collectives_matched")
    share = _total(late, "collectives_last") / collectives

    def excess(columns: Sequence[str]) -> float:
        return _typical(latest, columns) - _typical(others, columns)

    # A rank may wait little where it is matched, and make up for that where it is not.
    # Transfer is left out, since its spread would blur a difference of medians.
    waiting = max(_WAIT, (*_WAIT, "comm_unsplit_ns"), key=excess)
    wait = -excess(waiting)
    notable = _NOTABLE_WAIT * _typical(members, ["wall_ns"])
    # Halfway from chance to always: of two equal ranks, one comes last to half.
    to_most = share > (1 + 1 / min(map(len, late[0].met), default=len(members))) / 2
    # A host that begins each step late holds up only the step's first collective.
    in_most_steps = _typical(others, _WAIT, 25) - _typical(latest, _WAIT, 75) >= notable
    if collectives < FEWEST_COLLECTIVES or wait < notable or not (to_most or in_most_steps):
        return
    excesses = {name: excess(columns) for name, columns in _LATE_PARTS.items()}
    largest = max(excesses, key=excesses.__getitem__)
    cause = largest if excesses[largest] >= _EXPLAINS * wait else None
    rank, mask = late
    index = int(rank.steps["index"][mask][mask.sum() // 2])
    why, advice = _CAUSES.get(cause or "") or (
        "neither compute nor host time alone explains that",
        f"Read its idle gaps with `gpuprobe steps INPUT --rank {rank.number} --index {index}`.",
    )
    why = why.format(_ms(excesses[largest]))
    facts = [] if to_most else ["holds the others up in most steps"]
    # It may tie with a peer that it has held up, and a share near 0 would read as an acquittal.
    if to_most or share >= _TELLING_SHARE:
        facts.append(f"arrives last at {percent(share)} of {collectives:,} collectives")
    message = f"Rank {rank.number} {', and '.join(facts)}: {why}."
    if len(latest) > 1:
        advice = _UNEVEN_GROUPS
        message = f"The group of {ranks_text(numbers)} holds the others up. On each rank, {why}."
    theirs, own = (round(_typical(ranks, waiting), -4) for ranks in (others, latest))
    description = (
        f"That costs {_ms(theirs - own)} a step: the other ranks wait {_ms(theirs)}, against its "
        f"own {_ms(own)}"
        f"{'' if waiting == _WAIT else ', with the collectives that were not split'}."
    )
    yield Finding(
        id="straggler-rank",
        severity="warning",
        rank=rank.number if len(latest) == 1 else None,
        message=message,
        evidence={
            "ranks": numbers,
            "steps": int(mask.sum()),
            "collectives": collectives,
            "last_share": share,
            "late": cause,
            "wait_ns": wait,
            **{f"extra_{name}_ns": ns for name, ns in excesses.items()},
            "pid": rank.process.pid,
            "device": rank.process.device,
        },
        advice=advice.replace("PID", str(rank.process.pid or "PID")),
        cost=cost_in_all(case, wait * steps, steps, description, is_bound=False),
    )


def _ms(ns: float) -> str:
    """As the tables give it, so that the reader finds the same figures there."""
    return f"{ns / 1e6:,.2f} ms"
