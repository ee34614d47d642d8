"""Replaying a step as one graph."""

from dataclasses import replace

from gpuprobe.analysis.findings.causes import find_cause
from gpuprobe.analysis.plan.levers.lever import Offers, Option, sentences
from gpuprobe.analysis.plan.result import LeftOut
from gpuprobe.analysis.plan.run import Run
from gpuprobe.analysis.plan.step import Step
from gpuprobe.util.words import duration

REPLAY = "replay-graphs"
_NODE_NS = 1000  # to launch a graph's kernel, and to start it after the one before


def replay_graphs(run: Run, step: Step) -> Offers:
    if step.is_replayed:
        return
    graphs, kernels = (run.timed.spread(f"{kind}_launches") for kind in ("graph", "kernel"))
    if not (graphs and kernels and run.median.headlines["launches"].ns):
        yield LeftOut(REPLAY, "Replaying graphs needs a trace that has the launch calls.")
        return
    before, after = _loose_launches(step)
    loose = round(min(before + after, kernels.median))
    now = max(graphs.median + kernels.median, loose + 1)
    # A host that runs ahead hides the later launches behind the graph.
    stay = step.host_pace * (before + 1) if step.host_pace else step.launches * (loose + 1)
    launches = min(stay / now, step.launches)
    seen = sum(category.count_per_step or 0 for category in run.compute.categories.values())
    nodes = seen + (run.kind.collectives.median if run.kind.collectives else 0) - loose
    # Graphs that hide their kernels hide their gaps too, which stay.
    gaps = min(max(nodes, 0) * _NODE_NS, step.launches - launches + step.gaps)
    replayed = replace(step, launches=launches, gaps=gaps, host_pace=0, is_replayed=True)
    but = f" but {loose:,} for inputs and sampling" * bool(loose)
    cause = find_cause(run.case, run.timed)
    yield Option(
        REPLAY,
        "Replay each step as one CUDA graph.",
        # Ranks then wait for slow kernels alone, and no longer for uneven launches.
        replace(replayed, wait_by_compute=step.lateness, wait_by_launches=0),
        sentences(
            f"The kernels stay the same, the graph holds all of them{but}, and each one in it "
            f"costs {duration(_NODE_NS)} of idle time.",
            None
            if run.case.distortion.ratio
            else "Tracing slows launches down, so an untraced server has less to gain.",
        ),
        sentences(cause.text and f"The cause: {cause.text}.", cause.advice),
    )


def _loose_launches(step: Step) -> tuple[float, float]:
    """Before the layers, for the inputs, and after them. With no layers, none is known."""
    outside = {
        cost.name: cost.count_per_step * (1 - sum(cost.ns_by_layer) / cost.ns_per_step)
        for cost in (kernels.measured for kernels in step.operators.values())
        if cost.ns_per_step
    }
    return outside.get("unassigned", 0), outside.get("lm_head", 0) + outside.get("sampler", 0)
