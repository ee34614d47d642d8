"""A headline that takes a large share of the step."""

from collections.abc import Iterator
from typing import Any

from gpuprobe.analysis.caveats import waits_for_other_ranks
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_of_share
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.findings.floor import FloorComparison, compare_with_floor
from gpuprobe.analysis.summary.communication import KindTotal, totals_by_kind
from gpuprobe.analysis.summary.kinds import KindSummary
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.words import counted, duration, number, percent, step_noun

# The shares from which each is `info`, and a warning. Ranks must communicate; a GPU need not idle.
THRESHOLDS = {"communication": (0.25, 0.5), "launches": (0.15, 0.3), "host": (0.15, 0.3)}
# A benchmark has the GPUs to itself, so a server is not expected to come closer than this share.
_AT_THE_FLOOR = 0.1
_CAUSE_OF_PATH = {
    "eager": "eager-decode",
    "partial": "eager-decode",
    "piecewise": "piecewise-decode",
}


class _Share:
    """One headline of the step that the report breaks down."""

    def __init__(self, case: Case, name: str) -> None:
        self.case, self.name, label = case, name, case.main_kind or ""
        self.kind, self.timed = case.kinds[label], case.steps_by_kind[label].basis
        assert self.kind.headlines and self.kind.budget
        self.headline = self.kind.headlines[name]
        self.budget = {column: part.median for column, part in self.kind.budget.items()}
        self.ns = self.headline.ns.median if self.headline.ns else 0
        self.share = self.headline.share or 0
        at_least = "at least " * self.headline.lower_bound
        self.text = f"{at_least}{percent(self.share)} of a {step_noun(label)} ({duration(self.ns)})"

    def is_large(self, in_doubt_ns: float = 0) -> bool:
        sure = self.share * (1 - in_doubt_ns / self.ns) if self.ns else 0
        return sure >= THRESHOLDS[self.name][0]

    def look_at_a_step(self) -> str:
        indexes = self.timed.column("index")[0]
        return f"`gpuprobe steps INPUT --index {indexes[len(indexes) // 2]}`"

    def finding(
        self, name: str, message: str, advice: str, cause: str | None = None, **evidence: Any
    ) -> Finding:
        ranks = [rank.number for rank, _ in self.timed.parts]
        return Finding(
            id=name,
            severity="warning" if self.share >= THRESHOLDS[self.name][1] else "info",
            rank=ranks[0] if len(ranks) == 1 else None,
            message=message,
            evidence={
                "ranks": ranks,
                "steps": self.timed.size,
                "kind": self.case.main_kind,
                "share": self.share,
                "ns": self.ns,
                **evidence,
            },
            advice=advice,
            cost=cost_of_share(self.case, self.name, "if all of it were removed"),
            explained_by=cause,
        )


def _share_of(case: Case, name: str) -> _Share | None:
    """None unless the timed steps can stand for their kind."""
    kind = case.kinds.get(case.main_kind or "")
    if not (kind and kind.headlines) or kind.rests_on_edge_steps or kind.timed_steps_are_atypical:
        return None
    return _Share(case, name)


def is_bound_by_allreduces(case: Case) -> bool:
    share = _share_of(case, "communication")
    return bool(share and share.is_large() and not heavier_than_allreduces(share.kind))


def heavier_than_allreduces(kind: KindSummary) -> KindTotal | None:
    """The kind of collective that takes most time, waiting aside, unless that is the allreduce."""
    totals = totals_by_kind(kind.communication or (), waiting=False)
    # Where allreduces cannot be counted, a kernel of no known kind may well be one.
    allreduces = ("allreduce",) if kind.allreduce else ("allreduce", "other")
    return totals[0] if totals and totals[0].kind not in allreduces else None


def comm_bound(case: Case) -> Iterator[Finding]:
    share = _share_of(case, "communication")
    if not (share and share.is_large()):
        return
    backends = share.timed.backends()
    every, inside = (share.timed.spread(n) for n in ("collectives", "collectives_in_graph"))
    facts = [counted(every.median, "collective") if every else "collectives"]
    facts += [f"by {' and '.join(backends)}"] if backends else []
    if every and inside:
        some = "all" if inside.median == every.median else number(inside.median)
        facts[-1] += f", {some if inside.median else 'none'} inside graphs"
    parts = {name: share.budget[f"comm_{name}_ns"] for name in ("transfer", "wait", "unsplit")}
    largest = max(parts, key=parts.__getitem__)
    compared = compare_with_floor(case, case.floor) if case.floor else None
    heavier = heavier_than_allreduces(share.kind)
    floor = compared if compared and compared.gain_ns_per_step is not None and not heavier else None
    totals = totals_by_kind(share.kind.communication or ())
    most = ""
    if len(totals) > 1:
        most = f" {percent(totals[0].share)} of their time is in {totals[0].counted}."
    elif totals and totals[0].kind != "other":
        most = f" They are {totals[0].plural}."
    if largest == "unsplit":
        advice = "Give every rank's trace: much of this may be waiting for a straggler."
        if len(case.analysis.all_ranks) > 1 and not case.analysis.lacks_ranks:
            advice = f"It may include waiting: compare the ranks with {share.look_at_a_step()}."
    elif largest == "wait":
        advice = f"Most of it is waiting: find the straggler with {share.look_at_a_step()}."
    elif heavier:
        advice = (
            f"The transfer is mostly in {heavier.plural}, which an allreduce benchmark does not "
            f"measure. {advice_beyond_allreduces(case, heavier)}"
        )
    else:
        advice = _transfer_advice(case, share.kind, floor)
    yield share.finding(
        "comm-bound",
        f"Communication is {share.text}: {' '.join(facts)}.{most}",
        f"{floor.message} {advice}" if floor else advice,
        "straggler-rank" if largest == "wait" else None,
        backends=backends,
        collective=totals[0].kind if totals else None,
        collective_share=totals[0].share if totals else None,
        collectives=every and every.median,
        collectives_in_graph=inside and inside.median,
        **{f"{name}_ns": ns for name, ns in parts.items()},
    )


def advice_beyond_allreduces(case: Case, heaviest: KindTotal) -> str:
    engine = case.engine
    # Under data parallelism, experts get their tokens by allgather and reduce-scatter by default.
    gathers = heaviest.kind in ("allgather", "reduce_scatter") and (engine.data_parallel or 1) > 1
    if heaviest.kind == "all_to_all" or gathers:
        flag = engine.advice.all_to_all_backend()
        how = f" with {flag}" if flag else ""
        return f"If they carry the experts' tokens, compare another all-to-all backend{how}."
    if heaviest.kind == "sendrecv":
        return "Run `gpuprobe doctor` to check the links between these ranks."
    return _fewer_ranks(case)


def _fewer_ranks(case: Case) -> str:
    ranks = case.engine.tensor_parallel or len(case.analysis.all_ranks)
    flag = case.engine.advice.tensor_parallel(ranks // 2) if ranks > 1 else None
    return f"If the model fits, try half the ranks{f' with {flag}' if flag else ''}."


def _transfer_advice(case: Case, kind: KindSummary, floor: FloorComparison | None) -> str:
    fewer_ranks = _fewer_ranks(case)
    allreduce = kind.allreduce
    if not (allreduce and "NCCL" in allreduce.backends and allreduce.transfer_ns_each):
        return fewer_ranks
    sweep = sweep_command(kind)
    if floor is None:
        return (
            f"An allreduce's transfer takes {duration(allreduce.transfer_ns_each.median)}. See "
            f"whether this host can do better: {sweep}, then `--floor floor.json`."
        )
    in_all = (floor.allreduces or 0) * (floor.ns_each or 0)
    if (floor.gain_ns_per_step or 0) > _AT_THE_FLOOR * in_all:
        return floor_advice(kind, floor)
    if case.floor and case.floor.swept:
        return f"No setting that was tried does much better. {fewer_ranks}"
    return f"It is already as fast as the benchmark with these settings. Try others: {sweep}."


def sweep_command(kind: KindSummary) -> str:
    hidden = "" if kind.allreduce and kind.allreduce.bytes_each else " --hidden N"
    return f"`gpuprobe allreduce --from INPUT{hidden} --sweep -o floor.json`"


def floor_advice(kind: KindSummary, floor: FloorComparison) -> str:
    """Where the benchmark was faster than the run."""
    if floor.size_match == "fastest":
        sweep = sweep_command(kind)
        return f"That floor may be for a smaller message. Benchmark the run's size: {sweep}."
    if kind.allreduce and "NCCL" not in kind.allreduce.backends:
        return "Have the engine use NCCL in place of its own kernels, and record again."
    if floor.setting and not floor.run_has_setting:
        return f"Record again with the sweep's best setting, `{floor.setting}`."
    return "Give the server the benchmark's GPUs, NCCL and variables, and record again."


def launch_bound(case: Case) -> Iterator[Finding]:
    share = _share_of(case, "launches")
    if share is None:
        return
    # Neither what timing added, nor a wait for another stage or replica, is launch cost.
    waits = share.budget["dispatch_ns"] * waits_for_other_ranks(case.analysis)
    if not share.is_large(in_doubt_ns=waits + case.overhead_ns):
        return
    graphs, kernels = (share.timed.spread(f"{kind}_launches") for kind in ("graph", "kernel"))
    assert graphs and kernels, "the input has no launch calls"
    path = next(iter(share.timed.shares("path", StepPath)))
    advice = f"See which launches it waits for with {share.look_at_a_step()}."
    is_decode = case.main_kind == "decode" or case.kinds_are_unknown
    yield share.finding(
        "launch-bound",
        f"The GPU waits for launches{' or other ranks' * bool(waits)} for {share.text}, at "
        f"{counted(graphs.median, 'graph launch')} and {counted(kernels.median, 'kernel launch')}.",
        advice,
        _CAUSE_OF_PATH.get(path) if is_decode else None,
        path=path,
        graph_launches=graphs.median,
        kernel_launches=kernels.median,
    )


def host_bound(case: Case) -> Iterator[Finding]:
    share = _share_of(case, "host")
    if not (share and share.is_large(in_doubt_ns=case.overhead_ns)):
        return
    advice = "Profile the host between steps with `py-spy record --subprocesses --pid PID`."
    if clause := case.engine.advice.overlap_scheduling():
        advice = f"Let the scheduler work while the GPU does: {clause}."
    yield share.finding(
        "host-bound", f"The GPU idles before the host begins the step for {share.text}.", advice
    )
