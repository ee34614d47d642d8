"""The breakdown of the timed steps on either side of a change."""

from collections.abc import Sequence
from itertools import product

import msgspec
import numpy as np

from gpuprobe.analysis.changes.rows import DecodeRows, Turn, batch_class
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.times import time_of_row
from gpuprobe.analysis.summary.headlines import Headline, headlines_of
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, starts_of_runs

_NEAREST_WINDOWS = 8
_FEWEST_STEPS, _MOST_STEPS = 3, 20


class TimedSide(msgspec.Struct):
    index: int  # of its first step
    time: str | None
    steps: int
    requests: float | None
    cold: bool  # it is the recording's first window
    wall_ns: float
    headlines: dict[str, Headline]


class BeforeAndAfter(msgspec.Struct):
    before: TimedSide
    after: TimedSide
    like_batch: bool | None  # null if the input gives no batch


def before_and_after(
    decode: DecodeRows, turn: Turn, others: Sequence[Turn], ranks: Sequence[Rank]
) -> BeforeAndAfter | None:
    """A window beyond another change of step time would show that one too."""
    steps = decode.rank.steps
    timed = np.flatnonzero(decode.chosen & _is_inner(decode.rank))
    first = max((other.after for other in others if other.after < turn.before), default=0)
    last = min((other.before for other in others if other.before > turn.after), default=None)
    earlier = timed[(timed >= first) & (timed <= turn.before)]
    later = timed[(timed >= turn.after) & (timed <= (len(decode.chosen) if last is None else last))]
    befores = _windows(decode, earlier[::-1], int(steps["path"][turn.before]))
    afters = _windows(decode, later, int(steps["path"][turn.after]))
    if not (befores and afters):
        return None

    def are_alike(one: Ints, other: Ints) -> bool | None:
        batches = np.array([np.median(steps["requests"][rows]) for rows in (one, other)], np.int64)
        return None if UNKNOWN in batches else bool(np.ptp(batch_class(batches)) <= 1)

    def drawbacks(pair: tuple[int, int]) -> tuple[bool, bool, int]:
        before, after = befores[pair[0]], afters[pair[1]]
        return are_alike(before, after) is False, bool(steps["cold"][before[0]]), sum(pair)

    nearest = min(product(range(len(befores)), range(len(afters))), key=drawbacks)
    before, after = befores[nearest[0]], afters[nearest[1]]
    sides = (_side(decode.rank, rows, ranks) for rows in (before, after))
    return BeforeAndAfter(next(sides), next(sides), are_alike(before, after))


def _is_inner(rank: Rank) -> Bools:
    return (rank.steps["wall_ns"] != UNKNOWN) & (rank.steps["edge"] == 0)


def _windows(decode: DecodeRows, rows: Ints, path: int) -> list[Ints]:
    """The nearest first, as `rows` are. A long one is cut into pieces."""
    steps = decode.rank.steps
    paths = steps["path"][rows]
    rows = rows[paths != StepPath.EAGER if path == StepPath.GRAPH else paths == path]
    rows = rows[: _NEAREST_WINDOWS * _MOST_STEPS]
    untimed_so_far = np.cumsum((steps["wall_ns"] == UNKNOWN) & decode.rank.not_empty)
    firsts = np.flatnonzero(starts_of_runs(untimed_so_far[rows] + decode.stretch[rows]))
    pieces = (
        np.sort(window[first : first + _MOST_STEPS])
        for window in np.split(rows, firsts[1:])
        for first in range(0, len(window), _MOST_STEPS)
    )
    return [piece for piece in pieces if len(piece) >= _FEWEST_STEPS][:_NEAREST_WINDOWS]


def _side(own: Rank, rows: Ints, ranks: Sequence[Rank]) -> TimedSide:
    """On the median rank, where step numbers tell which steps these are on the others."""
    name = "number" if (own.steps["number"][rows] != UNKNOWN).all() else "index"
    timed = Selection(
        ranks if name == "number" else [own],
        lambda rank: np.isin(rank.steps[name], own.steps[name][rows]) & _is_inner(rank),
    )
    requests = timed.spread("requests")
    return TimedSide(
        index=int(own.steps["index"][rows[0]]),
        time=time_of_row(own, int(rows[0])),
        steps=timed.size,
        requests=requests.median if requests else None,
        cold=bool(own.steps["cold"][rows[0]]),
        wall_ns=float(np.median([np.median(walls) for walls in timed.column("wall_ns")])),
        headlines=headlines_of(timed),
    )
