"""The change in a step's time, at like batch sizes, and the parts that it comes from."""

from collections.abc import Callable
from typing import Literal

import msgspec
import numpy as np

from gpuprobe.analysis.summary.headlines import HEADLINES
from gpuprobe.upgrade.diff.batches import Unit, like_batches, unit_of
from gpuprobe.upgrade.diff.noise import Change, change_between, mean_of_series
from gpuprobe.upgrade.results.sample import Series, StepSample
from gpuprobe.util.columns import Bools, Ints

# Chooses steps by their requests and tokens.
Among = Callable[[Ints, Ints], Bools]


class Measured(msgspec.Struct):
    ns: Change
    old_steps: int  # those that have a like batch on the other side
    new_steps: int
    coverage: float  # their share, on the side where it is larger
    unit: Unit | None  # of a batch; null if the inputs do not show batches


class Attribution(msgspec.Struct):
    """Means on the median rank, so the parts add up to the whole."""

    whole: Measured
    parts: dict[str, Change | None]  # null where an input hides it: it is then in `not_visible`
    transfer: Change | None
    waiting: Change | None
    cause: str | None  # the part with the largest measurable change


class StepTime(msgspec.Struct):
    # Tracing slows a step, so `unlike` times, one traced and one not, judge nothing.
    basis: Literal["untraced", "timed", "unlike"] | None = None
    whole: Measured | None = None
    attribution: Attribution | None = None
    why_unknown: str | None = None

    @property
    def changed(self) -> bool:
        whole = self.whole and self.basis != "unlike" and self.whole.ns.is_measurable
        return bool(whole or (self.attribution and self.attribution.cause))


class _Matched:
    """Two series, cut to the batches that both have and weighted alike."""

    def __init__(self, old: Series, new: Series, kind: str | None, among: Among | None) -> None:
        self._series = old, new
        columns = [(np.array(s.requests), np.array(s.tokens)) for s in self._series]
        self.unit = unit_of(kind, *zip(*columns, strict=True))
        keys = [like_batches(*batch, self.unit) for batch in columns]
        chosen = [among(*batch) if among else np.ones(len(batch[0]), bool) for batch in columns]
        common = np.intersect1d(keys[0][chosen[0]], keys[1][chosen[1]])
        self._rows = [np.isin(key, common) & mask for key, mask in zip(keys, chosen, strict=True)]
        self._strata = [
            np.searchsorted(common, key[rows]) for key, rows in zip(keys, self._rows, strict=True)
        ]
        # The harmonic mean of the counts makes the difference least noisy.
        weights = 1 / sum(1 / np.bincount(strata) for strata in self._strata)
        self._weights = weights / np.sum(weights)
        self.is_empty = not len(common)

    def column(self, name: str | None = None) -> list[Ints]:
        return [
            np.array(series.parts_ns[name] if name else series.step_ns)[rows]
            for series, rows in zip(self._series, self._rows, strict=True)
        ]

    def change(self, columns: list[Ints]) -> Change:
        old, new = (
            mean_of_series(values.astype(float), strata, np.asarray(self._weights))
            for values, strata in zip(columns, self._strata, strict=True)
        )
        return change_between(old, new)

    def whole(self) -> Measured:
        old, new = map(len, self._strata)
        coverage = max(float(rows.mean()) for rows in self._rows)
        return Measured(self.change(self.column()), old, new, coverage, self.unit)

    def attribution(self) -> Attribution:
        shown = set(self._series[0].parts_ns) & set(self._series[1].parts_ns)
        columns = {name: self.column(name) for name in HEADLINES if name in shown}
        columns["not_visible"] = [
            whole - sum(part[side] for part in columns.values())
            for side, whole in enumerate(self.column())
        ]
        parts = {
            name: self.change(columns[name]) if name in columns else None for name in HEADLINES
        }
        transfer = waiting = None
        if {"waiting", "communication"} <= shown and any(map(np.any, columns["communication"])):
            waits = self.column("waiting")
            rest = [all_ - wait for all_, wait in zip(columns["communication"], waits, strict=True)]
            transfer, waiting = self.change(rest), self.change(waits)
        whole = self.whole()
        return Attribution(whole, parts, transfer, waiting, _cause(whole.ns, parts))


def _cause(whole: Change, parts: dict[str, Change | None]) -> str | None:
    moved = {name: part.change for name, part in parts.items() if part and part.is_measurable}
    if whole.is_measurable:
        moved = {name: change for name, change in moved.items() if change * whole.change > 0}
    return max(moved, key=lambda name: abs(moved[name]), default=None)


def compare_step_time(
    old: StepSample, new: StepSample, kind: str | None, among: Among | None = None
) -> StepTime:
    timed = _median_ranks(old.timed, new.timed)
    candidates: dict[Literal["untraced", "timed", "unlike"], tuple[Series, Series]] = {}
    if old.untraced and new.untraced:
        candidates["untraced"] = old.untraced, new.untraced
    if timed:
        candidates["timed"] = timed
    either = [side.untraced or next(iter(side.timed), None) for side in (old, new)]
    if not (either[0] and either[1]):
        lacking = "the new run" if either[0] else "the old run" if either[1] else "either run"
        return StepTime(why_unknown=f"no step in {lacking} has a measured duration")
    candidates = candidates or {"unlike": (either[0], either[1])}
    matches = {basis: _Matched(*pair, kind, among) for basis, pair in candidates.items()}
    matches = {basis: match for basis, match in matches.items() if not match.is_empty}
    if not matches:
        return StepTime(why_unknown="the two runs have no batch size in common")
    if kind in ("prefill", "mixed") and any(match.unit != "tokens" for match in matches.values()):
        return StepTime(why_unknown="one input does not show how many tokens its steps had")
    wholes = {basis: match.whole() for basis, match in matches.items()}
    basis = max(wholes, key=lambda b: min(wholes[b].old_steps, wholes[b].new_steps))
    attribution = matches["timed"].attribution() if "timed" in matches else None
    return StepTime(basis, wholes[basis], attribution)


def _median_ranks(old: list[Series], new: list[Series]) -> tuple[Series, Series] | None:
    """By communication, in which ranks differ most. One rank serves both sides where it can."""
    if not (old and new):
        return None

    def communication(*series: Series) -> float:
        return sum(float(np.mean(s.parts_ns.get("communication", 0))) for s in series)

    if [series.rank for series in old] == [series.rank for series in new]:
        pairs = sorted(zip(old, new, strict=True), key=lambda pair: communication(*pair))
        return pairs[(len(pairs) - 1) // 2]
    first, second = (sorted(side, key=communication)[(len(side) - 1) // 2] for side in (old, new))
    return first, second
