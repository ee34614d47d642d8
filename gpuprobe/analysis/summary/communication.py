"""Where communication goes: the collectives' kernel time by kind, backend and message size.

Figures are means over the timed steps of all ranks, since one rank may never wait. Collectives
count in full where compute overlaps them, so the sum may exceed the budget's.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from gpuprobe.analysis.layers import Labels
from gpuprobe.analysis.layers.follows import PARTS, parts_before
from gpuprobe.analysis.layers.roles import includes_compute
from gpuprobe.analysis.roofline.result import OperatorKernel
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.identities import Identities, identify, kind_name
from gpuprobe.analysis.summary.compute import Part
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.util.columns import UNKNOWN, Columns, Ints, at, group_rows, sum_by
from gpuprobe.util.words import counted

MOST_SIZES = 12  # rows with a known size, for one kind and backend
_OTHER_SIZES = -2
_NOT_LABELLED = -2
_NOUNS = {
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "sendrecv": "send/recv",
    "other": "other collective",
}


class Communication(msgspec.Struct):
    """The fields are the JSON names."""

    kind: str
    backend: str | None
    bytes: int | None  # null if it is not known, and in the row of the sizes that have no other
    least_bytes: int | None
    most_bytes: int | None
    count_per_step: float
    ns_per_step: float
    share: float | None  # of all the rows' time
    ns_each: float
    # Of those that were matched across ranks; null if none was.
    transfer_ns_each: float | None
    wait_ns_each: float | None
    transfer_ns_per_step: float | None
    wait_ns_per_step: float | None
    unsplit_ns_per_step: float
    short_name: str | None  # of the first of `kernels`
    kernels: list[OperatorKernel]  # the slowest first
    group: str | None  # several are joined by "+"
    fused: bool  # its time may include a norm
    follows: dict[str, float] | None  # how many in a step come after each part of the model


class KindTotal(NamedTuple):
    """The rows of one kind of collective together."""

    kind: str
    per_step: float
    ns: float
    share: float

    @property
    def counted(self) -> str:
        return counted(round(self.per_step, 1), collective_noun(self.kind))

    @property
    def plural(self) -> str:
        return f"{collective_noun(self.kind)}s"


def collective_noun(kind: str) -> str:
    return _NOUNS.get(kind, kind)


def totals_by_kind(rows: Sequence[Communication], waiting: bool = True) -> list[KindTotal]:
    """The slowest first."""
    sums: dict[str, list[float]] = {}
    for row in rows:
        own = sums.setdefault(row.kind, [0, 0])
        own[0] += row.count_per_step
        own[1] += row.ns_per_step - (0 if waiting else row.wait_ns_per_step or 0)
    whole = sum(ns for _, ns in sums.values()) or 1
    totals = (KindTotal(kind, count, ns, ns / whole) for kind, (count, ns) in sums.items())
    return sorted(totals, key=lambda total: -total.ns)


@dataclass(frozen=True)
class _Ran(Columns):
    """The operations of collectives. All those of one collective agree in the first three."""

    route: Ints  # a kind and a backend
    size: Ints
    group: Ints
    kernel: Ints
    begins: Ints
    ns: Ints
    transfer: Ints
    follows: Ints


class _Words:
    """Each rank numbers its names in its own way, and these numbers hold for all."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {"": UNKNOWN}

    def renumber(self, column: Ints, words: Sequence[str | None]) -> Ints:
        table = np.full(len(words), UNKNOWN)
        for own in np.flatnonzero(sum_by(column, len(words))).tolist():
            table[own] = self.numbers.setdefault(words[own] or "", len(self.numbers) - 1)
        return at(table, column)

    def __getitem__(self, number: int) -> str:
        return list(self.numbers)[number + 1]


def summarise_communication(
    parts: Sequence[Part], labels: Mapping[int, Labels]
) -> list[Communication] | None:
    """The slowest first. None if most of these steps hide kernels. `labels` are by rank."""
    places = [rank.places[rows] for rank, rows in parts]
    places_seen = [own[rank.identified[own]] for (rank, _), own in zip(parts, places, strict=True)]
    steps = sum(map(len, places_seen))
    if not steps or 2 * steps < sum(map(len, places)):
        return None
    words = _Words()
    ran = _Ran.concatenate(
        [
            _ran_on(rank, own, labels.get(rank.number), words)
            for (rank, _), own in zip(parts, places_seen, strict=True)
        ]
    )
    whole = int(ran.ns.sum())
    rows = [
        _row(of_size, steps, whole, words)
        for of_route in _split(ran, ran.route)
        for of_size in _split(of_route, _size_classes(of_route))
    ]
    return sorted(rows, key=lambda row: -row.ns_per_step)


def identify_in_steps(rank: Rank, places: Ints) -> Identities:
    work, is_chosen = rank.work, np.zeros(len(rank.markers), bool)
    is_chosen[places] = True
    rows = work.members.rows
    return identify(rank, rows[at(is_chosen, work.step_of_operation[rows], False)])


def _ran_on(rank: Rank, places: Ints, labels: Labels | None, words: _Words) -> _Ran:
    work, operations, found = rank.work, rank.work.operations, identify_in_steps(rank, places)
    rows, begins = found.rows, work.begins_collective[found.rows]
    follows = np.full(len(rows), _NOT_LABELLED)
    if labels:
        follows[begins] = parts_before(work, labels, rows[begins])
    kind = np.where(found.kind == Collective.AMBIGUOUS, Collective.OTHER, found.kind)
    return _Ran.of(
        len(rows),
        route=words.renumber(found.backend, found.backends) * len(Collective) + kind,
        size=found.size,
        group=words.renumber(found.group, found.groups),
        kernel=words.renumber(operations.name[rows], rank.process.names),
        begins=begins.view(np.int8),
        ns=operations.end[rows] - operations.start[rows],
        transfer=rank.transfer_of(rows),
        follows=follows,
    )


def _split(ran: _Ran, keys: Ints) -> Iterator[_Ran]:
    order, parts = group_rows(keys)
    if len(parts) == 1:
        yield ran
        return
    rows = np.arange(len(keys)) if order is None else order
    yield from (ran.take(rows[part]) for part in parts.values())


def _size_classes(ran: _Ran) -> Ints:
    """The sizes that take most time have a row each, and the other known ones share one."""
    if ran.size.min() == ran.size.max():
        return ran.size
    sizes, place = np.unique(ran.size, return_inverse=True)
    known = np.flatnonzero(sizes != UNKNOWN)
    if len(known) <= MOST_SIZES:
        return ran.size
    by_time = known[np.argsort(-sum_by(place, len(sizes), ran.ns)[known], kind="stable")]
    sizes[by_time[MOST_SIZES - 1 :]] = _OTHER_SIZES
    return sizes[place]


def _row(ran: _Ran, steps: int, whole: int, words: _Words) -> Communication:
    backend, kind = divmod(int(ran.route[0]), len(Collective))
    least, most = (None if size < 0 else int(size) for size in (ran.size.min(), ran.size.max()))
    count, ns, is_split = int(ran.begins.sum()), int(ran.ns.sum()), ran.transfer != UNKNOWN
    matched, transfer, split_ns = (
        int(column.sum(where=is_split)) for column in (ran.begins, ran.transfer, ran.ns)
    )
    kernels = _kernels(ran, steps, words)
    groups = np.flatnonzero(sum_by(ran.group, len(words.numbers))).tolist()
    return Communication(
        kind=kind_name(kind),
        backend=words[backend] or None,
        bytes=least if least == most else None,
        least_bytes=least,
        most_bytes=most,
        count_per_step=count / steps,
        ns_per_step=ns / steps,
        share=ns / whole if whole else None,
        ns_each=ns / max(count, 1),
        transfer_ns_each=transfer / matched if matched else None,
        wait_ns_each=(split_ns - transfer) / matched if matched else None,
        transfer_ns_per_step=transfer / steps if is_split.any() else None,
        wait_ns_per_step=(split_ns - transfer) / steps if is_split.any() else None,
        unsplit_ns_per_step=(ns - split_ns) / steps,
        short_name=kernels[0].short_name if kernels else None,
        kernels=kernels,
        group="+".join(sorted(words[group] for group in groups)) or None,
        fused=any(includes_compute(kernel.name) for kernel in kernels),
        follows=_follows(ran.follows, count / steps),
    )


def _kernels(ran: _Ran, steps: int, words: _Words) -> list[OperatorKernel]:
    counts, times = (sum_by(ran.kernel, len(words.numbers), values) for values in (None, ran.ns))
    kernels = (
        OperatorKernel(demangled(name), short_name(name), int(ns) / steps, int(count) / steps)
        for name, ns, count in zip(list(words.numbers)[1:], times, counts, strict=False)
        if count
    )
    return sorted(kernels, key=lambda kernel: (-kernel.ns_per_step, kernel.name))


def _follows(parts: Ints, per_step: float) -> dict[str, float] | None:
    """Only one rank's layers are read, so its proportions stand for the others'."""
    labelled = parts[parts != _NOT_LABELLED]
    counts = Counter(dict(zip(PARTS, sum_by(labelled, len(PARTS)).tolist(), strict=True)))
    return {part: count * per_step / len(labelled) for part, count in (+counts).items()} or None
