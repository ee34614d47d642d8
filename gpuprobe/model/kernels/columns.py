"""The table of collective patterns, applied to a column of operations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuprobe.model.kernels.collectives import PIECES, Collective, Part, classify, pattern_of
from gpuprobe.model.trace import OperationKind, Operations
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, any_by, at, find, previous, starts_of_runs


def of_names(operations: Operations, names: Sequence[str], value: Callable[[str], int]) -> Ints:
    """A small number for each kernel; UNKNOWN where it has no name, and 0 for all else."""
    is_kernel = operations.kind == OperationKind.KERNEL
    of_name = np.full(len(names), UNKNOWN, np.int8)
    for name in np.flatnonzero(any_by(operations.name, len(names), is_kernel)).tolist():
        if names[name]:
            of_name[name] = value(names[name])
    return np.where(is_kernel, at(of_name, operations.name), np.int8(0))


def collective_kinds(operations: Operations, names: Sequence[str]) -> Ints:
    """A Collective for each operation, taken alone; UNKNOWN where nothing tells of a kernel."""
    kinds = of_names(operations, names, lambda name: classify(name)[0])
    rows = np.flatnonzero(operations.collective > 0)
    if not len(rows):
        return kinds
    told = operations.take(rows)
    # A later release may state kinds that this one lacks.
    named, stated = (
        kinds[rows],
        np.where(told.collective > max(Collective), Collective.OTHER, told.collective),
    )
    settles = np.isin(_parts(told, names), (Part.UNLISTED, Part.HELPER))
    settles |= named == Collective.AMBIGUOUS
    for whole, piece in PIECES:
        settles |= (stated == whole) & (named == piece)
    kinds[rows[settles]] = stated[settles]
    return kinds


def _parts(operations: Operations, names: Sequence[str]) -> Ints:
    part = of_names(operations, names, lambda name: pattern_of(name).part)
    part[(operations.kind != OperationKind.KERNEL) | (part == UNKNOWN)] = Part.UNLISTED
    return part


class Members(NamedTuple):
    """The operations that communicate, and for each the two that stand for its collective."""

    rows: Ints  # ascending
    first: Ints
    main: Ints  # the one that gives it its kind, name and backend


def find_members(
    operations: Operations, names: Sequence[str], kinds: Ints, scope: Callable[[Ints], Ints]
) -> Members:
    """`operations` are in order of start.

    A collective lies within one `scope`: a graph launch, from 0 up, or else a step, below 0.
    """
    rows = np.flatnonzero(kinds > 0)
    own = operations.take(rows)
    part = _parts(own, names)
    in_call = own.collective_call != UNKNOWN
    is_halved = (part == Part.DISPATCH) | (part == Part.COMBINE)
    halves = np.flatnonzero(is_halved & ~in_call)
    sent, received = (halves[side] for side in _halves(part[halves], scope(rows[halves])))
    part[is_halved] = Part.MAIN
    has_parts = (part != Part.MAIN) & (part != Part.UNLISTED) & ~in_call
    if not (has_parts.any() or in_call.any() or len(sent)):
        return Members(rows, rows, rows)

    begins = np.ones(len(rows), bool)
    backends: dict[str | None, int] = {None: 0}
    backend = of_names(own, names, lambda n: backends.setdefault(classify(n)[1], len(backends)))
    # Each collective's operations become neighbours: those of calls, and then each backend's.
    order = np.argsort(np.where(in_call, -2, backend), kind="stable")
    called, named = np.split(order, [np.count_nonzero(in_call)])
    order[: len(called)], begins[: len(called)] = _by_call(own, called, scope(rows))
    if has_parts.any():
        is_next = _runs_next(operations, rows[named])
        is_next &= ~starts_of_runs(backend[named]) & ~starts_of_runs(scope(rows[named]))
        begins[len(called) :] = ~_continues(part[named], kinds[rows[named]], is_next)
        begins |= np.isin(order, received)

    firsts, number = np.flatnonzero(begins), np.cumsum(begins) - 1
    # A kernel in the table says most, and a helper or a copy least.
    merit = np.select([part == Part.MAIN, part == Part.HELPER, part < Part.FUSED], [4, 1, 3], 2)
    merit[own.kind != OperationKind.KERNEL] = 0
    best = np.lexsort((-merit[order], number))[firsts]
    first, main = np.empty_like(rows), np.empty_like(rows)
    first[order], main[order] = rows[order[firsts]][number], rows[order[best]][number]
    # A second half joins the first, with the helpers that follow it.
    pair = find(rows[received], first)
    moved = np.flatnonzero(pair != UNKNOWN)
    first[moved], main[moved] = first[sent[pair[moved]]], main[sent[pair[moved]]]
    return Members(rows, first, main)


def _halves(part: Ints, scope: Ints) -> tuple[Ints, Ints]:
    """Of a rank's low-latency kernels in order, those that send and those that then receive."""
    place = np.arange(len(part))
    run_began = np.maximum.accumulate(place * (starts_of_runs(part) | starts_of_runs(scope)))
    seconds = np.flatnonzero((place - run_began) % 2)
    return seconds - 1, seconds


def _by_call(own: Operations, called: Ints, scope: Ints) -> tuple[Ints, Bools]:
    """A call's number may be used again later, and is in every replay of a graph."""
    is_replayed = scope[called] >= 0
    # A graph's branches interleave, so within a replay only the number tells.
    keys = own.collective_call[called] * is_replayed, own.correlation[called]
    order = called[np.lexsort(keys)]
    begins = starts_of_runs(own.collective_call[order]) | starts_of_runs(scope[order])
    return order[np.lexsort((order, np.cumsum(begins)))], begins


def _runs_next(operations: Operations, rows: Ints) -> Bools:
    """Whether no kernel ran between each row and the one before it, on that one's stream."""
    is_next = np.zeros(len(rows), bool)
    is_kernel, streams = operations.kind == OperationKind.KERNEL, operations.stream[rows[:-1]]
    for stream in np.unique(streams):
        on_stream = np.flatnonzero(is_kernel & (operations.stream == stream))
        pairs = np.flatnonzero(streams == stream)
        before, this = (np.searchsorted(on_stream, rows[pairs + side]) for side in (0, 1))
        is_next[pairs + 1] = this == before + 1
    return is_next


def _continues(part: Ints, kind: Ints, is_next: Bools) -> Bools:
    """The recorder decides the same, a launch at a time, in csrc/kernels.cpp."""
    is_helper = part == Part.HELPER
    # A helper leaves its collective as it found it.
    last = np.maximum.accumulate(np.where(is_helper & is_next, 0, np.arange(len(part))))
    part_before, kind_before = previous(part[last], 0), previous(kind[last], 0)
    is_later = np.where(part == Part.RING, part_before == Part.RING, part > part_before)
    goes_on = is_helper | (part_before == Part.HELPER) | (is_later & (kind == kind_before))
    return is_next & goes_on & (part != Part.UNLISTED)
