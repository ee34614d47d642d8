"""The rows under compute in a comparison: operators, their kernels, and what is left over."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuprobe.render.text.compute import category_title
from gpuprobe.render.text.terminal import plain, shorten
from gpuprobe.upgrade.diff.compute import ComputeChange, GroupChange, KernelChange, Moved
from gpuprobe.upgrade.diff.noise import Change

HEAD = ["ms", "old", "new", "change", "kernels a step", ""]
_MOST_GROUPS, _MOST_KERNELS = 8, 3
_NAME_WIDTH, _HINT_WIDTH = 42, 16
_UNSEEN_NS = 500  # It would be printed as zero.
_REMARKS = {"count-changed": "new count", "level": "within noise"}


class ComputeRow(NamedTuple):
    cells: list[str]
    change: Change | None


def compute_rows(found: ComputeChange, compute: Change, whole: bool) -> Iterator[ComputeRow]:
    """What is not shown joins the remainders, so that the rows always sum to the last one."""
    shown = found.groups if whole else found.groups[:_MOST_GROUPS]
    for group in shown:
        yield _row(category_title(group.name) + " (inferred)" * group.inferred, group)
        yield from _kernel_rows(group, whole)
    left_out = found.groups[len(shown) :]
    if left_out:
        yield _remainder(f"{len(left_out)} more, listed by --all", _sum(left_out))
    yield _remainder("Small, or within noise", found.rest_ns)
    for name, ns in (
        ("Overlap between streams", found.overlap_ns),
        ("Steps whose kernels were not kept", found.sampling_ns),
    ):
        if abs(ns) >= _UNSEEN_NS:
            yield _remainder(name, ns)
    yield ComputeRow(["Compute", *_times(compute), "", ""], compute)


def _kernel_rows(group: GroupChange, whole: bool) -> Iterator[ComputeRow]:
    shown = group.kernels if whole else group.kernels[:_MOST_KERNELS]
    for kernel in shown:
        yield _row("  " + _name(kernel, shown, None if whole else _NAME_WIDTH), kernel)
    if left_out := group.kernels[len(shown) :]:
        yield _remainder(f"  {len(left_out)} more, listed by --all", _sum(left_out))
    if shown and abs(group.rest_ns) >= _UNSEEN_NS:
        yield _remainder("  its other kernels", group.rest_ns)


def _name(kernel: KernelChange, beside: Sequence[KernelChange], width: int | None) -> str:
    """Where two would read the same, each shows the place at which it differs."""

    def cut(one: KernelChange, spare: int = 0) -> str:
        return shorten(plain(one.short_name), width - spare) if width else plain(one.short_name)

    twins = [other.name for other in beside if other is not kernel and cut(other) == cut(kernel)]
    if not twins:
        return cut(kernel)
    shared = kernel.name[: max(_shared_length(kernel.name, twin) for twin in twins)]
    word = re.search(r"[^\W_]{0,8}\Z", shared)
    hint = plain(kernel.name[word.start() if word else len(shared) :])[:_HINT_WIDTH]
    return f"{cut(kernel, _HINT_WIDTH + 3)} [{hint}]"


def _shared_length(one: str, other: str) -> int:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _sum(moved: Sequence[Moved]) -> float:
    return sum(one.ns.change for one in moved)


def _times(change: Change) -> list[str]:
    return [f"{change.old / 1e6:,.3f}", f"{change.new / 1e6:,.3f}", _signed(change.change)]


def _signed(ns: float) -> str:
    return f"{round(ns / 1e6, 3) + 0:+,.3f}"


def _row(name: str, moved: Moved) -> ComputeRow:
    counts = (f"{n:,.2f}".rstrip("0").rstrip(".") for n in (moved.old_count, moved.new_count))
    remark = _REMARKS.get(moved.outcome, moved.outcome)
    return ComputeRow([name, *_times(moved.ns), " to ".join(counts), remark], moved.ns)


def _remainder(name: str, ns: float) -> ComputeRow:
    return ComputeRow([name, "", "", _signed(ns), "", ""], None)
