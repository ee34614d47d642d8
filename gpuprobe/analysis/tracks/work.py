"""The tracks of a rank's calls and GPU operations."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpuprobe.analysis.layers import Labels
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.tracks.track import Argument, Details, Flags, Track, Words
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.model.operators import Operator
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.util.columns import LATEST, UNKNOWN, Bools, Ints, at, blocks, distinct, row_type

_CALLS = {
    CallKind.KERNEL: "kernel launch",
    CallKind.GRAPH: "graph launch",
    CallKind.MEMORY: "memory call",
    CallKind.CAPTURED: "captured launch",
}
# What a recording counts before its first step has this for a time.
_UNDATED = 1


class WorkTracks:
    """With `chosen_only`, of what the rank's chosen steps launched."""

    def __init__(self, rank: Rank, chosen_only: bool, labels: Labels | None) -> None:
        self.labels = labels
        self._rank, self._work, self._chosen_only = rank, rank.work, chosen_only
        self._index_of_step = np.full(len(rank.markers), UNKNOWN, row_type(len(rank.markers)))
        self._index_of_step[rank.places] = rank.steps["index"]

    def index(self, steps: Ints) -> Ints:
        return at(self._index_of_step, steps)

    def shown(self, selected: Bools, steps: Ints) -> Ints:
        if self._chosen_only:
            selected = selected & (self.index(steps) != UNKNOWN)
        return np.flatnonzero(selected).astype(row_type(len(selected)))

    def calls(self) -> Iterator[Track]:
        if self._work.calls_are_implied:
            return
        calls, steps = self._work.calls, self._work.step_of_call
        is_count = (calls.count != 1) | (
            (calls.correlation == UNKNOWN) & (calls.end == calls.start)
        )
        rows = self.shown(~is_count, steps)
        yield Track(
            "Launch calls",
            "From every thread of the process. An arrow leads to a call's first GPU operation.",
            "slices",
            rows,
            calls.start[rows],
            calls.end[rows],
            self._of_calls,
        )
        rows = self.shown(is_count, steps)
        start = calls.start[rows]
        if (undated := start == _UNDATED).any():
            dated = (calls.start[calls.start != _UNDATED], self._rank.markers.start)
            first = min(int(times.min(initial=LATEST)) for times in dated)
            start = np.where(undated & (first < LATEST), first, start)
        yield Track(
            "Launches counted, not timed",
            "Each mark stands for the launches counted from then on. They have no times.",
            "instants",
            rows,
            start,
            start,
            self._of_counts,
        )

    @cached_property
    def _first_operation(self) -> Ints:
        """Of each call, where an arrow can lead to it."""
        work = self._work
        first = np.full(len(work.calls) + 1, UNKNOWN, row_type(len(work.operations)))
        for block in reversed([*blocks(len(work.operations))]):
            calls, rows = np.unique(work.call_of_operation[block], return_index=True)
            first[calls] = rows + block.start
        first = first[:-1]
        # The host's clock and the GPU's may disagree a little, and no arrow points backwards.
        backwards = at(work.operations.start, first) < work.calls.start
        first[backwards | work.calls_are_implied] = UNKNOWN
        return first

    def _held_by(self, rows: Ints) -> dict[str, Argument]:
        work = self._work
        is_graph = work.calls.kind[rows] == CallKind.GRAPH
        return {
            "step": self.index(work.step_of_call[rows]),
            "kernels": np.where(is_graph, work.kernels[rows], UNKNOWN),
            "collectives": np.where(is_graph, work.collectives[rows], UNKNOWN),
            "draft": Flags(np.where(work.calls.draft[rows] == 1, 1, UNKNOWN)),
        }

    def _of_calls(self, rows: Ints) -> Details:
        calls = self._work.calls
        return Details(
            Words(calls.kind[rows], lambda kind: _CALLS[CallKind(kind)]),
            "call",
            self._held_by(rows) | {"correlation": calls.correlation[rows]},
            arrow_from=np.where(self._first_operation[rows] == UNKNOWN, UNKNOWN, rows),
        )

    def _of_counts(self, rows: Ints) -> Details:
        calls = self._work.calls
        undated = calls.start[rows] == _UNDATED

        def name(code: int) -> str:
            kind, is_undated = divmod(code, 2)
            return f"{_CALLS[CallKind(kind)]} count{' before this' if is_undated else ''}"

        arguments = {"count": calls.count[rows], **self._held_by(rows)}
        return Details(Words(calls.kind[rows] * 2 + undated, name), "count", arguments)

    def streams(self) -> Iterator[Track]:
        operations = self._work.operations
        for stream in distinct(operations.stream).tolist():
            rows = self.shown(operations.stream == stream, self._work.step_of_operation)
            yield Track(
                "Stream not known" if stream == UNKNOWN else f"Stream {stream}",
                "A kernel that started early through programmatic dependent launch is drawn from "
                "the end of the previous kernel.",
                "slices",
                rows,
                operations.start[rows],
                operations.end[rows],
                self._of_operations,
            )

    def _of_operations(self, rows: Ints) -> Details:
        work, names = self._work, self._rank.process.names
        kind, call = work.operations.kind[rows], work.call_of_operation[rows]
        # Each name has a code for each kind of operation.
        codes = (work.operations.name[rows].astype(np.int64) + 1) * len(OperationKind) + kind

        def texts(code: int) -> tuple[str, str | None]:
            number, kind = divmod(code, len(OperationKind))
            return _operation_names(names[number - 1] if number else "", OperationKind(kind))

        launched_by = at(work.calls.kind, call)
        is_known = (launched_by != UNKNOWN) & (not work.calls_are_implied)
        return Details(
            Words(codes, lambda code: texts(code)[0]),
            Words(kind, lambda kind: OperationKind(kind).name.lower()),
            {
                "step": self.index(work.step_of_operation[rows]),
                "in_graph": Flags(np.where(is_known, launched_by == CallKind.GRAPH, UNKNOWN)),
                "full_name": Words(codes, lambda code: texts(code)[1]),
                **self._operator_of(rows),
            },
            arrow_to=np.where(at(self._first_operation, call) == rows, call, UNKNOWN),
        )

    def _operator_of(self, rows: Ints) -> dict[str, Argument]:
        """The layer is left to its own track, since each argument adds a twelfth to the file."""
        if (labels := self.labels) is None:
            return {}
        operator = labels.operator[rows]
        return {"operator": model_names(operator, labels.is_draft[rows], ~labels.is_marked[rows])}


def model_names(what: Ints, is_draft: Bools, is_inferred: Bools) -> Words:
    """`what` is an Operator, or a layer's number counted on from the last of those."""

    def name(code: int) -> str | None:
        what, is_draft, is_inferred = code // 4, code & 2, code & 1
        if what == Operator.UNASSIGNED:
            return None
        text = Operator(what).label if what < len(Operator) else f"layer {what - len(Operator)}"
        return f"{'draft ' if is_draft else ''}{text}{' (inferred)' if is_inferred else ''}"

    return Words(what.astype(np.int64) * 4 + is_draft * 2 + is_inferred, name)


def _operation_names(name: str, kind: OperationKind) -> tuple[str, str | None]:
    """A short one, and the full one if that is another."""
    if kind == OperationKind.OPAQUE_GRAPH:
        return "graph replay (kernels hidden)", None
    if kind == OperationKind.MEMORY:
        return name or "copy or set", None
    short, full = short_name(name) or "kernel (name not known)", demangled(name)
    return short, None if full in (short, "") else full
