"""Did a path get worse? Steps are judged against the other run's steps of like batch."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import msgspec
import numpy as np

from gpuprobe.model.step_fields import DEFAULT_MIN_SHARE
from gpuprobe.upgrade.diff.batches import Unit, unit_of
from gpuprobe.upgrade.diff.noise import Floats
from gpuprobe.upgrade.results.sample import Tally
from gpuprobe.util.columns import Ints

Path = Literal["eager", "partial", "piecewise", "full"]
PATHS: tuple[Path, ...] = get_args(Path)  # worst first

# As `verify`, which lets so many steps be.
_TOLERANCE = 1 - DEFAULT_MIN_SHARE
_BEYOND_LUCK = 0.5  # as a share of steps
# The worst and the best that a step of each standing may be, as places in PATHS.
_RANGES: dict[str, tuple[int, int]] = {path: (place, place) for place, path in enumerate(PATHS)}
_RANGES |= {"unknown": (0, 3), "one-graph": (2, 3), "graphs": (2, 3)}
# Where both runs hide their graphs' sizes, the number of launches is all that can change.
_BOTH_UNSIZED = {"one-graph": (3, 3), "graphs": (2, 2)}


class Fallback(msgspec.Struct):
    """The new steps that took a worse path."""

    share: float  # on the rank where it is largest
    steps: int
    ranks: list[int]
    old_path: Path  # the best that they lost
    new_path: Path  # the worst that they took
    unit: Unit | None
    batches: list[int]


class PathChange(msgspec.Struct):
    outcome: Literal["same", "better", "worse", "unknown"]
    fallback: Fallback | None = None
    # Why `unknown`: steps have no proven path, or the old run had no such batch.
    doubt: Literal["unproven", "unlike-batches"] | None = None


class _Levels(NamedTuple):
    """For each batch and each of PATHS, the share of steps that were at least as good."""

    batches: Ints
    steps: Floats
    surely: Floats
    perhaps: Floats


def compare_paths(
    old: Sequence[Tally],
    new: Sequence[Tally],
    kind: str | None,
    had_one_load: bool,
    allowed: Path = "full",
) -> PathChange:
    """A fall to `allowed`, or to a better path, does not count."""
    if not (old and new):
        return PathChange("unknown", doubt="unproven")
    every = [*old, *new]
    unit = unit_of(kind, [[t.requests for t in every]], [[t.tokens for t in every]])
    unsized = all(any(t.standing in _BOTH_UNSIZED for t in side) for side in (old, new))
    ranges = {**_RANGES, **(_BOTH_UNSIZED if unsized else {})}
    ranks = sorted({tally.rank for tally in new})
    same_ranks = set(ranks) == {tally.rank for tally in old}
    changes = {
        rank: _compare(
            _levels([t for t in old if t.rank == rank or not same_ranks], unit, ranges),
            _levels([t for t in new if t.rank == rank], unit, ranges),
            unit,
            had_one_load,
            PATHS.index(allowed),
        )
        for rank in ranks
    }
    if fallbacks := {rank: c.fallback for rank, c in changes.items() if c.fallback}:
        worst = max(fallbacks.values(), key=lambda fallback: fallback.share)
        return PathChange("worse", msgspec.structs.replace(worst, ranks=list(fallbacks)))
    return min(changes.values(), key=lambda c: ("unknown", "same", "better").index(c.outcome))


def _levels(
    tallies: Sequence[Tally], unit: Unit | None, ranges: dict[str, tuple[int, int]]
) -> _Levels:
    batches, places = np.unique([getattr(t, unit or "", 0) for t in tallies], return_inverse=True)
    counts = np.array([tally.steps for tally in tallies], float)
    steps = np.bincount(places, counts).astype(float)
    surely, perhaps = (
        np.stack([np.bincount(places, counts * (ends >= level)) for level in range(4)], 1)
        / steps[:, None]
        for ends in np.array([ranges[tally.standing] for tally in tallies]).T
    )
    return _Levels(batches, steps, surely, perhaps)


def _compare(
    old: _Levels, new: _Levels, unit: Unit | None, had_one_load: bool, allowed: int
) -> PathChange:
    # A path only gets worse as the batch grows, so the old run's neighbouring batches bound it.
    above = np.searchsorted(old.batches, new.batches)
    below = (np.searchsorted(old.batches, new.batches, side="right") - 1).clip(min=0)
    bounded = above < len(old.batches)
    above = above.clip(max=len(old.batches) - 1)
    weights, judged = new.steps / new.steps.sum(), np.arange(4) <= allowed

    def shortfall(wanted: Floats, reached: Floats) -> Floats:
        return (wanted - reached).clip(min=0) * judged

    lost = shortfall(old.surely[above], new.perhaps)
    # Under one load, mostly larger batches than ever before are the new server's own doing. A few
    # are prompts that arrived together, and may have outgrown the old server's graphs too.
    if not (had_one_load and weights @ lost.max(axis=1) > _BEYOND_LUCK):
        lost *= bounded[:, None]
    if (share := float(weights @ lost.max(axis=1))) > _TOLERANCE:
        levels = np.flatnonzero(lost.any(axis=0))
        fallback = Fallback(
            share=min(round(share, 9), 1),
            steps=round(share * new.steps.sum()),
            ranks=[],
            old_path=PATHS[levels[-1]],
            new_path=PATHS[levels[0] - 1],
            unit=unit,
            batches=new.batches[lost.any(axis=1)].tolist() if unit else [],
        )
        return PathChange("worse", fallback)
    best_before = np.maximum(old.perhaps[above], old.perhaps[below])
    # Under one load, batches differ only by the luck of arrival.
    expected = old.perhaps[above] if had_one_load else best_before
    if weights @ shortfall(expected, new.surely).max(axis=1) > _TOLERANCE:
        unlike = weights @ shortfall(old.surely[below], new.perhaps).max(axis=1) > _TOLERANCE
        return PathChange("unknown", doubt="unlike-batches" if unlike else "unproven")
    gained = weights @ shortfall(new.surely, best_before).max(axis=1)
    return PathChange("better" if gained > _TOLERANCE else "same")
