"""The operators and kernels that a change in compute comes from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from gpuprobe.model.operators import Operator
from gpuprobe.upgrade.diff.matching import Matched
from gpuprobe.upgrade.diff.noise import CONFIDENCE, Change, Floats, change_between
from gpuprobe.upgrade.results.kernel_times import COPIES, Kernels, KernelTimes, unpacked

Outcome = Literal["slower", "faster", "appeared", "vanished", "count-changed", "level"]

_LEAST_SHARE = 0.001  # of compute, for a change in time alone
# With too few steps for an interval, only a gross change is told from noise.
_GROSS_RATIO, _GROSS_SHARE = 2, 0.01
_UNASSIGNED = Operator.UNASSIGNED.label


class Moved(msgspec.Struct, kw_only=True):
    name: str
    outcome: Outcome  # `level` only for a group in which some kernel changed
    ns: Change
    old_count: float  # of kernels in a step
    new_count: float


class KernelChange(Moved, kw_only=True):
    short_name: str


class GroupChange(Moved, kw_only=True):
    """An operator, or a category."""

    inferred: bool
    kernels: list[KernelChange]  # the largest change first
    rest_ns: float  # the change in its other kernels


class ComputeChange(msgspec.Struct, kw_only=True):
    """The groups' changes, `rest_ns`, `overlap_ns` and `sampling_ns` sum to that of compute."""

    by: Literal["operator", "category"]
    ranks: tuple[int, int]  # the old run's, and the new one's
    groups: list[GroupChange]  # the largest change first, and the level ones last
    rest_ns: float  # in all the other groups: small, or within noise
    overlap_ns: float  # Kernels that run at once each count in full, and compute counts them once.
    sampling_ns: float  # from the steps whose kernels were not kept
    notes: list[str]


class _Kernel(NamedTuple):
    """What the two runs stored of it."""

    old: list[KernelTimes]
    new: list[KernelTimes]


def compare_compute(matched: Matched, compute: Change | None) -> ComputeChange | str:
    """Or why it cannot be broken down."""
    old, new = (series.kernels for series in matched.series)
    if compute is None:
        hides = _runs(*("compute" not in series.parts_ns for series in matched.series))
        return f"{hides} not show every kernel; trace with --cuda-graph-trace=node"
    if not (old and new):
        return f"{_runs(not old, not new)} not hold kernel times; run `gpuprobe accept` again"
    if (every := (old.every, new.every)) != (1, 1):
        matched = Matched(matched.series, matched.kind, every=every)
        if not matched.coverage:
            return "the steps whose kernels were kept have no match in the other run"
    by_operator, judge = bool(old.layers and new.layers), _Judge(matched, every, compute)
    groups, in_groups, in_all = [], 0.0, 0.0
    for name, kernels in _grouped(old, new, by_operator).items():
        group = _group(name, kernels, judge, by_operator)
        in_all += group.ns.change
        if group.kernels or group.outcome != "level":
            groups.append(group)
            in_groups += group.ns.change
    kept = matched.change([np.array(series.parts_ns["compute"]) for series in matched.series])
    return ComputeChange(
        by="operator" if by_operator else "category",
        ranks=(matched.series[0].rank, matched.series[1].rank),
        groups=sorted(groups, key=_size),
        rest_ns=in_all - in_groups,
        overlap_ns=kept.change - in_all,
        sampling_ns=compute.change - kept.change,
        notes=list(_notes(old, new, compute)),
    )


def _runs(old: bool, new: bool) -> str:
    return "the inputs do" if old and new else f"the {'old' if old else 'new'} input does"


def _size(moved: Moved) -> tuple[bool, float, str]:
    return moved.outcome == "level", -abs(moved.ns.change), moved.name


def _grouped(old: Kernels, new: Kernels, by_operator: bool) -> dict[str, dict[str | None, _Kernel]]:
    """By group, and then by name."""
    unsettled = _named_in_one_run(old, new) if by_operator else set()
    groups: dict[str, dict[str | None, _Kernel]] = defaultdict(dict)
    for side, kernels in enumerate((old, new)):
        for kernel in kernels.times:
            operator = _UNASSIGNED if kernel.name in unsettled else kernel.operator
            group = groups[operator if by_operator else kernel.category]
            group.setdefault(kernel.name, _Kernel([], []))[side].append(kernel)
    return groups


def _named_in_one_run(old: Kernels, new: Kernels) -> set[str]:
    """Kernels that gained or lost an operator's name. That is no change in what ran."""
    gains: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for sign, kernels in ((-1, old), (1, new)):
        for kernel in kernels.times:
            if kernel.name:
                count = float(unpacked(kernel.counts).mean())
                gains[kernel.name][kernel.operator == _UNASSIGNED] += sign * count
    return {name for name, (named, unnamed) in gains.items() if named * unnamed < 0}


class _Judge:
    def __init__(self, matched: Matched, every: Sequence[int], compute: Change) -> None:
        self._matched, self._every = matched, every
        self._compute = max(compute.old, compute.new, 1)

    def _columns(self, kernel: _Kernel, field: str) -> list[Floats]:
        columns = [np.zeros(len(rows)) for rows in self._matched.rows]
        for column, every, stored in zip(columns, self._every, kernel, strict=True):
            for part in stored:
                column[::every] += unpacked(getattr(part, field))
        return columns

    def _are_apart(self, columns: Sequence[Floats], ratio: float) -> bool:
        """Every step of one run, from every step of the other."""
        old, new = (own[rows] for own, rows in zip(columns, self._matched.rows, strict=True))
        return bool(new.min() > ratio * old.max() or old.min() > ratio * new.max())

    def moved(self, name: str, kernel: _Kernel) -> Moved:
        columns = [self._columns(kernel, field) for field in ("ns", "counts")]
        times, counts = map(self._matched.estimates, columns)
        ns, (old, new) = self._matched.between(times), (count.mean for count in counts)
        # Among so many, some would pass a 99% test by chance. They share that 1% by their time.
        share = min(max(max(ns.old, ns.new) / self._compute, _LEAST_SHARE), 1)
        strict = 1 - (1 - CONFIDENCE) * share
        if ns.low is None:
            is_gross, recounted = map(self._are_apart, columns, (_GROSS_RATIO, 1))
            retimed = is_gross and abs(ns.change) >= _GROSS_SHARE * self._compute
        else:
            recounted = change_between(counts[0], counts[1], strict).is_measurable
            retimed = abs(ns.change) >= _LEAST_SHARE * self._compute
            retimed = retimed and self._matched.between(times, strict).is_measurable
        outcome: Outcome = "count-changed" if recounted else "level"
        if (retimed or recounted) and not (old and new):
            outcome = "appeared" if new else "vanished"
        elif retimed:
            outcome = "slower" if ns.change > 0 else "faster"
        return Moved(name=name, outcome=outcome, ns=ns, old_count=old, new_count=new)


def _group(
    name: str, kernels: dict[str | None, _Kernel], judge: _Judge, by_operator: bool
) -> GroupChange:
    old, new = ([part for kernel in kernels.values() for part in kernel[side]] for side in (0, 1))
    whole, listed = judge.moved(name, _Kernel(old, new)), []
    unnamed = kernels.get(None, _Kernel([], []))
    for kernel_name, kernel in kernels.items():
        # It may be among those of the other run that were stored only as a sum.
        may_be_summed = any(summed and not own for summed, own in zip(unnamed, kernel, strict=True))
        if kernel_name is None or may_be_summed:
            continue
        if (moved := judge.moved(kernel_name, kernel)).outcome != "level":
            short = (kernel.new or kernel.old)[0].short_name or kernel_name
            listed.append(KernelChange(**msgspec.structs.asdict(moved), short_name=short))
    return GroupChange(
        **msgspec.structs.asdict(whole),
        inferred=by_operator and name != _UNASSIGNED and any(p.inferred for p in (*old, *new)),
        kernels=sorted(listed, key=_size),
        rest_ns=whole.ns.change - sum(kernel.ns.change for kernel in listed),
    )


def _notes(old: Kernels, new: Kernels, compute: Change) -> Iterator[str]:
    if bool(old.layers) != bool(new.layers):
        yield (
            f"Layers were found only in the {'old' if old.layers else 'new'} run, so kernels are "
            "grouped by category."
        )
    elif old.layers and _named_in_one_run(old, new):
        yield "A kernel whose operator is known in only one run is unassigned in both."
    if compute.low is None:
        yield "With so few steps, a time is listed only if it doubled or halved in every one."
    for run, kernels in (("old", old), ("new", new)):
        if kernels.every > 1:
            yield f"The {run} input keeps the kernels of one step in {kernels.every:,}."
        if any(kernel.name is None and kernel.category != COPIES for kernel in kernels.times):
            yield f"The {run} input keeps its smallest kernels only as sums, which are not named."
