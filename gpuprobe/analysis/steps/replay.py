"""Each step's launch counts, its path, and the evidence for that path."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.step_fields import Evidence, StepPath
from gpuprobe.model.trace import CallKind, Markers, OperationKind, Process
from gpuprobe.util.columns import (
    LATEST,
    UNKNOWN,
    Bools,
    Ints,
    any_by,
    is_constant,
    max_by,
    sum_by,
    sum_known_by,
)


@dataclass(frozen=True)
class Replay:
    timed: Bools
    columns: dict[str, Ints]


def analyse_replay(process: Process, markers: Markers, work: Work) -> Replay:
    steps, calls = len(markers), work.calls
    watched = process.watched & (markers.end <= (process.watched_until or LATEST))

    def total(values: Ints, selected: Bools) -> Ints:
        return sum_known_by(work.step_of_call, steps, _only(selected, values))

    is_launch, is_graph = calls.is_launch, calls.kind == CallKind.GRAPH
    graph_launches = total(calls.count, is_graph)
    kernel_launches = total(calls.count, calls.kind == CallKind.KERNEL)
    launched = graph_launches + kernel_launches > 0
    seen = watched | work.calls_are_implied
    timed = seen & launched & ~any_by(work.step_of_call, steps, is_launch & ~work.recorded)

    drafted, for_draft = markers.drafted == 1, calls.draft == 1
    target = _Part(work, ~for_draft, timed)
    draft = _Part(work, for_draft, timed)
    evidence = np.select(
        [timed, watched & launched, ~watched & (markers.declared_path != StepPath.UNKNOWN)],
        [Evidence.EXECUTED, Evidence.LAUNCHED, Evidence.DECLARED],
        Evidence.NONE,
    )

    # Pipeline stages may pass their data by a copy, which is no launch.
    collectives = total(work.collectives, is_launch | (work.collectives > 0))
    in_graph = total(work.collectives, is_graph)
    counts = {
        "graph_launches": graph_launches,
        "kernel_launches": kernel_launches,
        "captured_launches": total(calls.count, calls.kind == CallKind.CAPTURED),
    }
    contents = {
        "collectives": collectives,
        "collectives_in_graph": np.where(watched & (collectives != UNKNOWN), in_graph, UNKNOWN),
        "allreduces": total(work.allreduces, is_launch | (work.allreduces > 0)),
        "allreduce_bytes": total(work.allreduce_bytes(), is_launch | (work.allreduces > 0)),
    }
    for name, part in (("target", target), ("draft", draft)):
        counts[f"{name}_graph_launches"] = np.where(drafted, part.graph_launches, UNKNOWN)
        counts[f"{name}_kernel_launches"] = np.where(drafted, part.kernel_launches, UNKNOWN)
    known = {name: np.where(watched, values, UNKNOWN) for name, values in counts.items()}
    all_seen = seen & (not process.may_hide_graphs)
    known |= {name: np.where(all_seen, values, UNKNOWN) for name, values in contents.items()}
    paths = {
        "path": target.path(watched),
        "draft_path": np.where(drafted, draft.path(watched), UNKNOWN),
    }
    return Replay(timed, {**paths, "evidence": evidence, **known})


def _only(selected: Bools, values: Ints) -> Ints:
    """Zero in the other rows. Leaving those out would break up the runs of each step's calls."""
    return selected.view(np.int8) if is_constant(values) and values[0] == 1 else values * selected


class _Part:
    """The target's or the draft's calls in each step. With no draft, all are the target's."""

    def __init__(self, work: Work, own: Bools, timed: Bools) -> None:
        self.work, self.own, self.timed = work, own, timed
        kind, count, steps = work.calls.kind, work.calls.count, len(timed)
        self.graphs = np.flatnonzero(own & (kind == CallKind.GRAPH))
        self.graph_step = work.step_of_call[self.graphs]
        self.graph_launches = sum_by(self.graph_step, steps, count[self.graphs])
        loose = _only(own & (kind == CallKind.KERNEL), count)
        self.kernel_launches = sum_by(work.step_of_call, steps, loose)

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
        work, graphs, graph_step, steps = self.work, self.graphs, self.graph_step, len(self.timed)
        largest = max_by(graph_step, steps, work.largest_launch[graphs], 0)
        in_graphs = sum_known_by(graph_step, steps, work.kernels[graphs])
        whole = in_graphs + self.kernel_launches

        # Where the trace hides a graph's kernels, GPU time stands in for their number.
        by_time = self.timed & any_by(graph_step, steps, work.opaque[graphs])
        if by_time.any():
            ran = work.operations
            running = (ran.end - ran.start) * (ran.kind != OperationKind.MEMORY)
            time = sum_by(work.call_of_operation, len(work.calls), running)
            largest = np.where(by_time, max_by(graph_step, steps, time[graphs], 0), largest)
            in_graphs = np.where(by_time, sum_by(graph_step, steps, time[graphs]), in_graphs)
            whole = np.where(by_time, sum_by(work.step_of_call, steps, time * self.own), whole)
        return largest, in_graphs, whole
