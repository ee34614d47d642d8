"""Groups the steps that ran the same kernels, so that only one of each group has to be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.steps import Rank
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import OperationKind
from gpuprobe.util.columns import (
    UNKNOWN,
    Ints,
    at,
    blocks,
    group_rows,
    is_constant,
    starts_of_runs,
)

_ATTENDING = r.ATTENTION + r.LATENT_ATTENTION + r.KV_WRITE + r.LATENT_WRITE


@dataclass(frozen=True)
class LikeSteps:
    roles: Ints  # of each operation
    steps: Ints  # as `work` numbers them
    example_of_step: Ints
    examples: list[Ints]  # the operations of one step of each group, in order of start
    # Streams interleave differently each time, so steps are compared a stream after another.
    _order: Ints | None  # of all operations, by step and stream; None if they are in it
    _spans: list[slice]  # of each step, in that order
    _places: list[Ints]  # for each example, its operations' places in order of start

    def spread(self, values: Sequence[NDArray[Any]], default: int) -> NDArray[Any]:
        """From a column for each example, one for all operations."""
        if not default and not any(column.any() for column in values):
            return np.zeros(len(self.roles), values[0].dtype)
        column = np.full(len(self.roles), default, values[0].dtype)
        ordered = [own[places] for own, places in zip(values, self._places, strict=True)]
        for span, example in zip(self._spans, self.example_of_step.tolist(), strict=True):
            column[span] = ordered[example]
        if self._order is not None:
            column[self._order] = column.copy()
        return column


def find_like_steps(rank: Rank, places: Ints) -> LikeSteps | None:
    """None if these steps can have no layers."""
    work, operations = rank.work, rank.work.operations
    marks = [column for column in (operations.layer, operations.operator) if _tells(column)]
    roles = _roles(rank, is_marked=bool(marks))
    if roles is None:
        return None
    step, order = work.step_of_operation, None
    columns: list[NDArray[Any]] = [roles, *(column.astype(np.int16) for column in marks)]
    if _tells(operations.output_width):
        columns.append(operations.output_width.clip(max=2).astype(np.int8))
    if _tells(work.calls.draft) and (work.calls.draft == 1).any():
        columns.append(at(work.calls.draft == 1, work.call_of_operation, False))
    # Copies have streams of their own, and are not read.
    is_copy = roles == ord(r.COPY)
    main = operations.stream[np.argmin(is_copy)]
    if has_branches := ((operations.stream != main) & ~is_copy).any():
        order = group_rows(operations.stream)[0]
    if order is not None:
        order = order[np.argsort(step[order], kind="stable")]
    elif len(np.unique(runs := step[starts_of_runs(step) & (step != UNKNOWN)])) < len(runs):
        order = np.argsort(step, kind="stable")
    if order is not None:
        step, columns = step[order], [column[order] for column in columns]
    if has_branches:
        # Only where one stream ends matters: a graph's branches need not keep their numbers.
        stream = operations.stream if order is None else operations.stream[order]
        columns.append(starts_of_runs(stream) | starts_of_runs(step))

    firsts = np.flatnonzero(starts_of_runs(step))
    ends = np.append(firsts[1:], len(step))
    is_wanted = np.isin(step[firsts], places[places != UNKNOWN])
    spans = list(map(slice, firsts[is_wanted].tolist(), ends[is_wanted].tolist()))
    table = np.column_stack([c.view(np.uint8).reshape(len(c), -1) for c in columns])
    numbers: dict[bytes, int] = {}
    example_of_step = np.array(
        [numbers.setdefault(table[s].tobytes(), len(numbers)) for s in spans]
    )
    examples, places_in_example = [], []
    for index in np.unique(example_of_step, return_index=True)[1].tolist():
        span = spans[index]
        rows = np.arange(span.start, span.stop) if order is None else order[span]
        examples.append(np.sort(rows))
        places_in_example.append(np.searchsorted(examples[-1], rows))
    steps = step[firsts[is_wanted]]
    return LikeSteps(roles, steps, example_of_step, examples, order, spans, places_in_example)


def _tells(column: Ints) -> bool:
    return bool((column[:1] if is_constant(column) else column).max(initial=UNKNOWN) >= 0)


def _roles(rank: Rank, is_marked: bool) -> Ints | None:
    operations, names = rank.work.operations, rank.process.names
    # Names of ranges may be many more than those of kernels. The last place is for no name.
    is_used = np.zeros(len(names) + 1, bool)
    is_used[operations.name] = True
    table = np.full(len(names) + 1, ord(r.UNKNOWN_ROLE), np.int8)
    for number in np.flatnonzero(is_used[:-1]).tolist():
        table[number] = ord(r.role_of(names[number]))
    if not is_marked and not set(_ATTENDING.encode()) & set(table.tolist()):
        return None
    roles = np.empty(len(operations), np.int8)
    for block in blocks(len(operations)):
        roles[block] = table.take(operations.name[block])
    # The call that launched a kernel may say more than its name.
    told = np.flatnonzero((operations.collective > 0) & (rank.work.collective > 0))
    pairs = (operations.name[told].astype(np.int64) + 1) * len(Collective) + rank.work.collective[
        told
    ]
    distinct, which = np.unique(pairs, return_inverse=True)
    found = (divmod(pair, len(Collective)) for pair in distinct.tolist())
    letters = [r.role_of_collective(names[n - 1] if n else "", kind) for n, kind in found]
    roles[told] = np.array(list(map(ord, letters)), np.int8)[which]
    roles[operations.kind == int(OperationKind.MEMORY)] = ord(r.COPY)
    return roles
