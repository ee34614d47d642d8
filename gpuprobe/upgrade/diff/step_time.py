"""The change in a step's time, at like batches and contexts, and the parts that it comes from."""

from collections.abc import Iterable
from typing import Literal

import msgspec
import numpy as np

from gpuprobe.analysis.summary.headlines import HEADLINES
from gpuprobe.upgrade.diff.batches import Unit
from gpuprobe.upgrade.diff.compute import ComputeChange, compare_compute
from gpuprobe.upgrade.diff.matching import Among, Matched
from gpuprobe.upgrade.diff.noise import Change
from gpuprobe.upgrade.results.sample import Series, StepSample
from gpuprobe.util.columns import Ints


class Measured(msgspec.Struct):
    ns: Change
    old_steps: int  # those that have their like on the other side
    new_steps: int
    coverage: float  # their share, on the side where it is larger
    unit: Unit | None  # of a batch; null if the inputs do not show batches
    # The means of those steps. Null unless both inputs show contexts, which are then matched too.
    old_context_tokens: float | None = None
    new_context_tokens: float | None = None

    @property
    def matched_by(self) -> str:
        contexts = " and context lengths" * (self.old_context_tokens is not None)
        return f"matching batch sizes{contexts}"


class Attribution(msgspec.Struct):
    """Means on the median rank, so the parts add up to the whole."""

    whole: Measured
    parts: dict[str, Change | None]  # null where an input hides it: it is then in `not_visible`
    transfer: Change | None
    waiting: Change | None
    cause: str | None  # the part with the largest measurable change
    compute: ComputeChange | None = None
    why_no_compute: str | None = None


class StepTime(msgspec.Struct):
    # Tracing slows a step, so `unlike` times, one traced and one not, judge nothing.
    basis: Literal["untraced", "timed", "unlike"] | None = None
    whole: Measured | None = None
    attribution: Attribution | None = None
    why_unknown: str | None = None
    why_no_attribution: str | None = None  # though both runs have timed steps

    @property
    def changed(self) -> bool:
        whole = self.whole and self.basis != "unlike" and self.whole.ns.is_measurable
        return bool(whole or (self.attribution and self.attribution.cause))


def _whole(matched: Matched) -> Measured:
    change = matched.change([np.array(series.step_ns) for series in matched.series])
    old, new = (int(rows.sum()) for rows in matched.rows)
    contexts = matched.contexts or (None, None)
    return Measured(change, old, new, matched.coverage, matched.unit, *contexts)


def _attribution(matched: Matched) -> Attribution:
    def column(name: str) -> list[Ints]:
        return [np.array(series.parts_ns[name]) for series in matched.series]

    shown = set(matched.series[0].parts_ns) & set(matched.series[1].parts_ns)
    columns = {name: column(name) for name in HEADLINES if name in shown}
    columns["not_visible"] = [
        np.array(series.step_ns) - sum(part[side] for part in columns.values())
        for side, series in enumerate(matched.series)
    ]
    parts = {name: matched.change(columns[name]) if name in columns else None for name in HEADLINES}
    transfer = waiting = None
    communication = parts["communication"]
    if "waiting" in shown and communication and (communication.old or communication.new):
        waits = column("waiting")
        rest = [all_ - wait for all_, wait in zip(columns["communication"], waits, strict=True)]
        transfer, waiting = matched.change(rest), matched.change(waits)
    whole = _whole(matched)
    found = Attribution(whole, parts, transfer, waiting, _cause(whole.ns, parts))
    if isinstance(compute := compare_compute(matched, parts["compute"]), str):
        found.why_no_compute = compute
    else:
        found.compute = compute
    return found


def _why_unmatched(matches: Iterable[Matched]) -> str:
    if contexts := next(filter(None, (match.usual_contexts for match in matches)), None):
        return (
            "no steps of one batch size have a like context length: the median step had "
            f"{contexts[0]:,.0f} tokens of context before, and has {contexts[1]:,.0f} now"
        )
    return "the two runs have no batch size in common"


def _cause(whole: Change, parts: dict[str, Change | None]) -> str | None:
    moved = {name: part.change for name, part in parts.items() if part and part.is_measurable}
    if whole.is_measurable:
        moved = {name: change for name, change in moved.items() if change * whole.change > 0}
    return max(moved, key=lambda name: abs(moved[name]), default=None)


def compare_step_time(
    old: StepSample, new: StepSample, kind: str | None, among: Among | None = None
) -> StepTime:
    """With `among`, only the whole step."""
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
    tried = {basis: Matched(pair, kind, among) for basis, pair in candidates.items()}
    matches = {basis: match for basis, match in tried.items() if match.coverage}
    if not matches:
        return StepTime(why_unknown=_why_unmatched(tried.values()))
    if kind in ("prefill", "mixed") and any(match.unit != "tokens" for match in matches.values()):
        return StepTime(why_unknown="one input does not show how many tokens its steps had")
    wholes = {basis: _whole(match) for basis, match in matches.items()}
    basis = max(wholes, key=lambda b: min(wholes[b].old_steps, wholes[b].new_steps))
    found = StepTime(basis, wholes[basis])
    if "timed" in matches and not among:
        found.attribution = _attribution(matches["timed"])
    elif timed and not among:
        found.why_no_attribution = f"among the timed steps, {_why_unmatched([tried['timed']])}"
    return found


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
