"""Checks on what was launched. Each returns what it found, or raises."""

from gpuprobe.hardware.selftest.evidence import (
    MODES,
    CannotTellError,
    Evidence,
    Run,
    WrongError,
    compare,
    compare_with_answers,
    timed,
)
from gpuprobe.hardware.workload import plan as known
from gpuprobe.util.words import counted

LAUNCH_FIELDS = ("path", "graph_launches", "kernel_launches")


def check_outcome(run: Run) -> int:
    """Returns the kernels that the GPU itself counted."""
    answers, outcome = run.plan.answers(), run.outcome
    expected = (sum(a.framework_kernels for a in answers), sum(a.own_kernels for a in answers))
    found = (outcome.framework_kernels, outcome.own_kernels)
    if found != expected:
        raise WrongError(
            f"{run.name} run: the GPU counted {found[0]:,} of the framework's kernels and "
            f"{found[1]:,} of gpuprobe's, not {expected[0]:,} and {expected[1]:,}"
        )
    return sum(found)


def check_attached(run: Run) -> None:
    seen = run.seen
    if not seen.watched:
        raise WrongError(f"{run.name} run: launches were not watched. {' '.join(seen.caveats)}")
    if (seen.processes, len(seen.steps)) != (1, run.plan.steps):
        raise WrongError(
            f"{run.name} run: {counted(len(seen.steps), 'step')} and "
            f"{counted(seen.processes, 'process')}, not {run.plan.steps:,} and 1"
        )


def unharmed(evidence: Evidence) -> str:
    # Broken runs first, then those that ran: a run that was never begun hides no failure.
    modes = sorted(MODES, key=lambda mode: (mode not in evidence.broken, mode in evidence.not_run))
    kernels = sum(check_outcome(evidence.finished(mode)) for mode in modes)
    return f"the GPU counted all {kernels:,} kernels"


def attached(evidence: Evidence) -> str:
    runs = [evidence.runs[mode] for mode in MODES if mode in evidence.runs]
    for run in runs:
        check_attached(run)
    if len(runs) < len(MODES):
        raise CannotTellError("not every run finished")
    return f"{counted(sum(run.plan.steps for run in runs), 'step')} in {len(runs)} modes"


def _launches(evidence: Evidence, *shapes: str) -> str:
    steps = sum(
        compare_with_answers(run, run.steps(*shapes), *LAUNCH_FIELDS)
        for run in evidence.each_mode()
    )
    return f"exact in {counted(steps, 'step')}"


def framework_launches(evidence: Evidence) -> str:
    return _launches(evidence, "framework")


def driver_launches(evidence: Evidence) -> str:
    return _launches(evidence, "driver")


def paths(evidence: Evidence) -> str:
    return _launches(evidence, *known.MODEL_SHAPES)


def _expected_graphs(plan: known.Plan) -> list[tuple[int, int]]:
    """Kernels and replays, in order of capture. Each graph is replayed once before the steps."""
    shapes = [plan.shape(index) for index in range(plan.steps)]
    return [
        (known.DISCARDED_GRAPH_KERNELS, 1),
        *[(known.LAYER_GRAPH_KERNELS, 1 + shapes.count("piecewise"))] * known.LAYERS,
        (known.FULL_GRAPH_KERNELS, 1 + shapes.count("full")),
    ]


def captured_launches(evidence: Evidence) -> str:
    for run in evidence.each_mode():
        graphs = _expected_graphs(run.plan)
        launches = sum(kernels for kernels, _ in graphs)
        captures = run.seen.recording.captures if run.seen.recording else None
        if (run.seen.captured_launches, captures) != (launches, len(graphs)):
            raise WrongError(
                f"{run.name} run: {run.seen.captured_launches} captured launches in {captures} "
                f"captures, not {launches} in {len(graphs)}"
            )
    return f"{launches} launches in {len(graphs)} captures"


def graph_contents(evidence: Evidence) -> str:
    for run in evidence.each_mode():
        graphs = run.seen.recording.graphs if run.seen.recording else []
        found = [(graph.kernels, graph.replays) for graph in sorted(graphs, key=lambda g: g.id)]
        if found != (expected := _expected_graphs(run.plan)):
            raise WrongError(f"{run.name} run: (kernels, replays) are {found}, not {expected}")
    return f"kernels and replays of {len(found)} graphs are exact"


def kernel_names(evidence: Evidence) -> str:
    # With no GPU records, a name can only have come from the launch.
    run = evidence.watched("off")
    steps = compare(run, run.steps(), lambda step: {"allreduces": run.answer(step).layers})
    return f"allreduces exact in {counted(steps, 'untimed step')}"


def copies(evidence: Evidence) -> str:
    for run in evidence.each_mode():
        compare_with_answers(run, run.steps("copies"), *LAUNCH_FIELDS)
    steps = sum(
        compare_with_answers(run, timed(run.steps("copies")), "memory_operations")
        for run in map(evidence.watched, ("full", "sampled"))
    )
    return f"exact in {counted(steps, 'timed step')}"
