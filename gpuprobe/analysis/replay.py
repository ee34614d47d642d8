"""Each step's launch counts, its path, and the evidence for that path."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.launches import Work
from gpuprobe.columns import LATEST, UNKNOWN, Bools, Ints, max_by, sum_by, sum_known_by
from gpuprobe.trace import CallKind, Markers, OperationKind, Process
from gpuprobe.vocabulary import Evidence, StepPath


@dataclass(frozen=True)
class Replay:
    timed: Bools
    columns: dict[str, Ints]


def analyse_replay(process: Process, markers: Markers, work: Work) -> Replay:
    steps, calls = len(markers), work.calls
    watched = process.watched & (markers.end <= (process.watched_until or LATEST))

    def steps_of(selected: Bools) -> Ints:
        return np.where(selected, work.step_of_call, UNKNOWN)

    def count(kind: CallKind) -> Ints:
        return sum_by(steps_of(calls.kind == kind), steps, calls.count)

    launch_step, graph_step = steps_of(calls.is_launch), steps_of(calls.kind == CallKind.GRAPH)
    graph_launches, kernel_launches = count(CallKind.GRAPH), count(CallKind.KERNEL)
    launched = graph_launches + kernel_launches > 0
    timed = watched & launched & (sum_by(launch_step, steps, ~work.recorded) == 0)

    largest, in_graphs, whole = _sizes(work, graph_step, kernel_launches, timed)
    path = np.select(
        [
            ~watched,
            ~launched,
            graph_launches == 0,
            (in_graphs == UNKNOWN) | (whole == 0),
            2 * largest >= whole,
            2 * in_graphs >= whole,
        ],
        [
            StepPath.UNKNOWN,
            StepPath.EMPTY,
            StepPath.EAGER,
            StepPath.GRAPH,
            StepPath.FULL,
            StepPath.PIECEWISE,
        ],
        StepPath.PARTIAL,
    )
    evidence = np.select(
        [timed, watched & launched, ~watched & (markers.declared_path != StepPath.UNKNOWN)],
        [Evidence.EXECUTED, Evidence.LAUNCHED, Evidence.DECLARED],
        Evidence.NONE,
    )

    collectives = sum_known_by(launch_step, steps, work.collectives)
    in_graph = sum_by(graph_step, steps, work.collectives)
    call_bytes = np.where(work.allreduces == 0, 0, calls.allreduce_bytes)
    counts = {
        "graph_launches": graph_launches,
        "kernel_launches": kernel_launches,
        "captured_launches": count(CallKind.CAPTURED),
        "collectives": collectives,
        "collectives_in_graph": np.where(collectives == UNKNOWN, UNKNOWN, in_graph),
        "allreduces": sum_known_by(launch_step, steps, work.allreduces),
        "allreduce_bytes": sum_known_by(launch_step, steps, call_bytes),
    }
    known = {name: np.where(watched, values, UNKNOWN) for name, values in counts.items()}
    return Replay(timed, {"path": path, "evidence": evidence, **known})


def _sizes(
    work: Work, graph_step: Ints, kernel_launches: Ints, timed: Bools
) -> tuple[Ints, Ints, Ints]:
    """Of the largest graph launch, all graph launches, and the whole step."""
    steps = len(timed)
    largest = max_by(graph_step, steps, work.largest_launch, 0)
    in_graphs = sum_known_by(graph_step, steps, work.kernels)
    whole = in_graphs + kernel_launches

    # Where the trace hides a graph's kernels, GPU time stands in for their number.
    by_time = timed & (sum_by(graph_step, steps, work.opaque) > 0)
    if by_time.any():
        operations = work.operations
        running = (operations.end - operations.start) * (operations.kind != OperationKind.MEMORY)
        time = sum_by(work.call_of_operation, len(work.calls), running)
        largest = np.where(by_time, max_by(graph_step, steps, time, 0), largest)
        in_graphs = np.where(by_time, sum_by(graph_step, steps, time), in_graphs)
        whole = np.where(by_time, sum_by(work.step_of_call, steps, time), whole)
    return largest, in_graphs, whole
