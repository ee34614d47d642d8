"""What timing cost this run: the step period inside the timing windows against that outside."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.model.step_fields import StepKind
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, previous

# Contexts grow and the load drifts, so a window is compared only with its neighbourhood.
_NEARBY_STEPS = 200
_FEWEST_STEPS = 3
_SAME_WORK = ("kind", "requests", "tokens", "path", "draft_path")


class Distortion(msgspec.Struct):
    """On the median rank. It leaves out the cost of counting, which is the same on both sides."""

    ratio: float | None = None
    inside_ns: float | None = None
    outside_ns: float | None = None
    inside_steps: int = 0
    outside_steps: int = 0
    closing_ns: float | None = None  # added to the period of a window's last step
    includes_first_window: bool | None = None
    why_unknown: str | None = None


class _Match(NamedTuple):
    step: int
    peers: Ints  # nearby steps outside windows that did the same work


def measure_distortion(ranks: Sequence[Rank]) -> Distortion:
    measured = sorted(filter(None, map(_of_rank, ranks)), key=lambda found: found.ratio or 0)
    if measured:
        return measured[(len(measured) - 1) // 2]
    flags = {flag for rank in ranks for flag in np.unique(rank.steps["traced"]).tolist()}
    if {0, 1} <= flags:
        return Distortion(why_unknown="too few timed and untimed decode steps are comparable")
    if 0 in flags:
        return Distortion(why_unknown="no step fell in a timing window")
    return Distortion(why_unknown="the input has no untraced steps to compare with")


def _of_rank(rank: Rank) -> Distortion | None:
    traced, period = rank.steps["traced"], rank.steps["period_ns"]
    inside, steady = traced == 1, _steady(rank)
    stays = traced == np.append(traced[1:], UNKNOWN)[: len(traced)]
    outside = steady & stays & (traced == 0)
    # A window's first step may still be catching up with the switch.
    body = list(_matches(rank, steady & stays & inside & previous(inside, False), outside))
    # The first window holds the server's first requests, which may be slow for other reasons.
    later = np.logical_or.accumulate(traced == 0)
    from_later = [match for match in body if later[match.step]]
    includes_first_window = len(from_later) < _FEWEST_STEPS
    if not includes_first_window:
        body, inside = from_later, inside & later
    if len(body) < _FEWEST_STEPS:
        return None
    periods = period[[match.step for match in body]]
    expected = np.array([np.median(period[match.peers]) for match in body])
    ratio = float(np.median(periods / expected))
    closings = [
        period[match.step] - ratio * np.median(period[match.peers])
        for match in _matches(rank, steady & inside & ~stays, outside)
    ]
    closing = float(np.median(closings)) if closings else 0
    outside_ns = float(np.median(expected))
    return Distortion(
        ratio=ratio,
        inside_ns=ratio * outside_ns,
        outside_ns=outside_ns,
        inside_steps=len(body),
        outside_steps=len(np.unique(np.concatenate([match.peers for match in body]))),
        closing_ns=closing if closing > 0 else None,
        includes_first_window=includes_first_window,
    )


def _steady(rank: Rank) -> Bools:
    """Decode steps that another follows, so that their period holds no wait for a request."""
    kind = rank.steps["kind"]
    decodes = np.isin(kind, (StepKind.DECODE, StepKind.UNKNOWN)) & (rank.steps["period_ns"] > 0)
    decodes &= np.append(np.diff(rank.steps["index"]) == 1, False)[: len(kind)]
    return decodes & (kind == np.append(kind[1:], UNKNOWN)[: len(kind)])


def _matches(rank: Rank, chosen: Bools, outside: Bools) -> Iterator[_Match]:
    candidates, index = np.flatnonzero(outside), rank.steps["index"]
    nearby = index[candidates]
    for step in np.flatnonzero(chosen).tolist() if len(candidates) else ():
        first, stop = np.searchsorted(nearby, index[step] + np.array([-1, 1]) * _NEARBY_STEPS)
        peers = candidates[first:stop]
        for name in _SAME_WORK if len(peers) else ():
            peers = peers[rank.steps[name][peers] == rank.steps[name][step]]
        if len(peers) >= _FEWEST_STEPS:
            yield _Match(step, peers)
