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
    seen = watched | work.calls_are_implied
    timed = seen & launched & (sum_by(launch_step, steps, ~work.recorded) == 0)

    drafted, for_draft = markers.drafted == 1, calls.draft == 1
    target = _Part(work, steps_of(~for_draft), timed)
    draft = _Part(work, steps_of(for_draft), timed)
    evidence = np.select(
        [timed, watched & launched, ~watched & (markers.declared_path != StepPath.UNKNOWN)],
        [Evidence.EXECUTED, Evidence.LAUNCHED, Evidence.DECLARED],
        Evidence.NONE,
    )

    collectives = sum_known_by(launch_step, steps, work.collectives)
    in_graph = sum_by(graph_step, steps, work.collectives)
    counts = {
        "graph_launches": graph_launches,
        "kernel_launches": kernel_launches,
        "captured_launches": count(CallKind.CAPTURED),
    }
    contents = {
        "collectives": collectives,
        "collectives_in_graph": np.where(watched & (collectives != UNKNOWN), in_graph, UNKNOWN),
        "allreduces": sum_known_by(launch_step, steps, work.allreduces),
        "allreduce_bytes": sum_known_by(launch_step, steps, work.allreduce_bytes()),
    }
    for name, part in (("target", target), ("draft", draft)):
        counts[f"{name}_graph_launches"] = np.where(drafted, part.graph_launches, UNKNOWN)
        counts[f"{name}_kernel_launches"] = np.where(drafted, part.kernel_launches, UNKNOWN)
    known = {name: np.where(watched, values, UNKNOWN) for name, values in counts.items()}
    known |= {name: np.where(seen, values, UNKNOWN) for name, values in contents.items()}
    paths = {
        "path": target.path(watched),
        "draft_path": np.where(drafted, draft.path(watched), UNKNOWN),
    }
    return Replay(timed, {**paths, "evidence": evidence, **known})


class _Part:
    """The target's or the draft's calls in each step. With no draft, all are the target's."""

    def __init__(self, work: Work, step_of_call: Ints, timed: Bools) -> None:
        self.work, self.step_of_call, self.timed = work, step_of_call, timed
        kind, count = work.calls.kind, work.calls.count
        self.graph_step = np.where(kind == CallKind.GRAPH, step_of_call, UNKNOWN)
        self.graph_launches = sum_by(self.graph_step, len(timed), count)
        self.kernel_launches = sum_by(step_of_call, len(timed), count * (kind == CallKind.KERNEL))

    def path(self, watched: Bools) -> Ints:
        largest, in_graphs, whole = self._sizes()
        first_that_fits = (
            (~watched, StepPath.UNKNOWN),
            (self.graph_launches + self.kernel_launches == 0, StepPath.EMPTY),
            (self.graph_launches == 0, StepPath.EAGER),
            ((in_graphs == UNKNOWN) | (whole == 0), StepPath.GRAPH),
            (2 * largest >= whole, StepPath.FULL),
            (2 * in_graphs >= whole, StepPath.PIECEWISE),
        )
        conditions, paths = zip(*first_that_fits, strict=True)
        return np.select(conditions, paths, StepPath.PARTIAL)

    def _sizes(self) -> tuple[Ints, Ints, Ints]:
        """Of the largest graph launch, all graph launches, and the whole part."""
        work, graph_step, steps = self.work, self.graph_step, len(self.timed)
        largest = max_by(graph_step, steps, work.largest_launch, 0)
        in_graphs = sum_known_by(graph_step, steps, work.kernels)
        whole = in_graphs + self.kernel_launches

        # Where the trace hides a graph's kernels, GPU time stands in for their number.
        by_time = self.timed & (sum_by(graph_step, steps, work.opaque) > 0)
        if by_time.any():
            ran = work.operations
            running = (ran.end - ran.start) * (ran.kind != OperationKind.MEMORY)
            time = sum_by(work.call_of_operation, len(work.calls), running)
            largest = np.where(by_time, max_by(graph_step, steps, time, 0), largest)
            in_graphs = np.where(by_time, sum_by(graph_step, steps, time), in_graphs)
            whole = np.where(by_time, sum_by(self.step_of_call, steps, time), whole)
        return largest, in_graphs, whole
