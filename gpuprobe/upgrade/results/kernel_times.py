"""Each kernel's time in each timed step of a rank, by operator, in a bounded size."""

import math
import zlib
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuprobe.analysis.layers import Labels, label_kernels
from gpuprobe.analysis.roofline.result import DRAFT
from gpuprobe.analysis.steps import Rank
from gpuprobe.model.kernels.categories import category_of
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.model.operators import Operator
from gpuprobe.model.trace import OperationKind
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at, blocks

COPIES = "copies"  # and memsets. They count as compute, and are a group of their own.
_LONGEST_NAME, _LONGEST_SHORT_NAME = 400, 160
# A list would take a line of accept.json for each number.
_PACKED = np.dtype("<f4")
_GROUPS = (*(operator.label for operator in Operator), DRAFT, COPIES)


class Room(NamedTuple):
    """For one rank's steps of one kind."""

    kernels: int
    times: int  # kernels by steps


IN_A_FILE, IN_MEMORY = Room(256, 1 << 15), Room(2048, 1 << 22)


class KernelTimes(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One kernel name under one operator."""

    operator: str
    category: str
    name: str | None = None  # null for copies, and for the sum of those that found no room
    short_name: str | None = None
    inferred: bool = False
    ns: bytes  # packed, for each kept step
    counts: bytes  # likewise, or one for them all


class Kernels(msgspec.Struct, kw_only=True):
    layers: Literal["recorded", "inferred"] | None  # null if none were found
    every: Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]  # one step in so many is kept
    times: list[KernelTimes]

    def check(self, steps: int) -> None:
        kept = math.ceil(steps / self.every)
        for kernel in self.times:
            ns, counts = unpacked(kernel.ns), unpacked(kernel.counts)
            if len(ns) != kept or len(counts) not in (1, kept):
                raise ValueError("a kernel's times do not match the steps")
            if not all(np.isfinite(v).all() and v.min() >= 0 for v in (ns, counts)):
                raise ValueError("a kernel's time or count is negative or not a number")


def unpacked(packed: bytes) -> NDArray[np.float32]:
    return np.frombuffer(packed, _PACKED)


class _Key(NamedTuple):
    operator: str
    category: str
    name: str | None


def kernel_times(rank: Rank, rows: Bools, room: Room) -> Kernels:
    """Of timed steps in which every kernel has a name. Collectives are left out."""
    labels, steps = label_kernels(rank, rows), int(rows.sum())
    step_of_place = np.full(len(rank.markers), UNKNOWN, np.int32)
    step_of_place[rank.places[rows]] = np.arange(steps)
    step, code, ns, is_inferred = _operations(rank, step_of_place, labels)
    keys, column_of_code = _columns(rank.process.names, np.bincount(code, ns), code, room.kernels)
    every = max(math.ceil(steps / (room.times // max(len(keys), 1))), 1)
    kept, column = math.ceil(steps / every), column_of_code[code]
    inferred = np.bincount(column[is_inferred], minlength=len(keys)) > 0
    if every > 1:
        step, column, ns = (values[step % every == 0] for values in (step, column, ns))
    cell = column * kept + step // every
    times, counts = (
        np.bincount(cell, weights, len(keys) * kept).reshape(-1, kept).astype(_PACKED)
        for weights in (ns, None)
    )
    return Kernels(
        layers=labels.source if labels else None,
        every=every,
        times=[
            KernelTimes(
                operator=key.operator,
                category=key.category,
                name=key.name and _cut(key.name, _LONGEST_NAME),
                short_name=key.name and short_name(key.name)[:_LONGEST_SHORT_NAME],
                inferred=bool(is_guess) and key.operator not in (COPIES, Operator.UNASSIGNED.label),
                ns=time.tobytes(),
                counts=(count if np.ptp(count) else count[:1]).tobytes(),
            )
            for key, is_guess, time, count in zip(keys, inferred, times, counts, strict=True)
        ],
    )


def _operations(rank: Rank, step_of_place: Ints, labels: Labels | None) -> list[NDArray[Any]]:
    """Of each that counts: its step, a code for its name and group, its time, if it is inferred."""
    work, operations = rank.work, rank.work.operations
    found = [(*[np.zeros(0, np.int32)] * 3, np.zeros(0, bool))]
    for block in blocks(len(operations)):
        step = at(step_of_place, work.step_of_operation[block])
        is_copy = operations.kind[block] == int(OperationKind.MEMORY)
        is_kernel = operations.kind[block] == int(OperationKind.KERNEL)
        counts = (step != UNKNOWN) & (is_copy | is_kernel) & (work.collective[block] == 0)
        if not counts.any():
            continue
        group, is_inferred = np.zeros(len(step), np.int32), np.zeros(len(step), bool)
        if labels:
            group = np.where(labels.is_draft[block], _GROUPS.index(DRAFT), labels.operator[block])
            is_inferred = ~labels.is_marked[block]
        code = operations.name[block].astype(np.int32) * len(_GROUPS) + group.astype(np.int32)
        code[is_copy] = _GROUPS.index(COPIES)
        ns = (operations.end[block] - operations.start[block]).clip(min=0)
        found.append((step[counts], code[counts], ns[counts], is_inferred[counts]))
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def _columns(
    names: list[str], ns_of_code: NDArray[Any], codes: Ints, most: int
) -> tuple[list[_Key], Ints]:
    """The slowest first. Beyond `most`, kernels are summed by operator and category."""
    key_of: dict[int, _Key] = {}
    totals: dict[_Key, float] = {}
    for code in np.flatnonzero(np.bincount(codes)).tolist():
        name, group = divmod(code, len(_GROUPS))
        key = _Key(COPIES, COPIES, None)
        if _GROUPS[group] != COPIES:
            key = _Key(_GROUPS[group], category_of(names[name]), demangled(names[name]))
        # A source may list one name twice.
        key_of[code], totals[key] = key, totals.get(key, 0) + ns_of_code[code]
    ordered = sorted(totals, key=lambda key: -totals[key])
    stored = {key: key if i < most else key._replace(name=None) for i, key in enumerate(ordered)}
    column = {key: place for place, key in enumerate(dict.fromkeys(stored.values()))}
    column_of_code = np.zeros(len(ns_of_code), np.int32)
    column_of_code[list(key_of)] = [column[stored[key]] for key in key_of.values()]
    return list(column), column_of_code


def _cut(name: str, longest: int) -> str:
    """Names that differ only in their ends stay apart."""
    if len(name) <= longest:
        return name
    return f"{name[: longest - 12]}... {zlib.crc32(name.encode(errors='replace')):08x}"
