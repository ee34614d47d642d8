"""What a comparison needs of some steps. It is small enough to keep, without the trace."""

from typing import Annotated, Literal, get_args

import msgspec
import numpy as np

from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.headlines import HEADLINES, NEED_CALLS, NEED_KERNELS
from gpuprobe.analysis.summary.selection import Selection, Spread
from gpuprobe.model.step_fields import Evidence, StepPath
from gpuprobe.upgrade.results.kernel_times import IN_MEMORY, Kernels, Room, kernel_times
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, order_by, previous, starts_of_runs
from gpuprobe.util.words import shares_text

# A path as far as it is proven. Graphs of unknown size are told apart by their number.
Standing = Literal["unknown", "full", "piecewise", "eager", "partial", "one-graph", "graphs"]
_STANDINGS: tuple[Standing, ...] = get_args(Standing)  # The first five are numbered as StepPath.
_Number = Annotated[int, msgspec.Meta(ge=UNKNOWN, le=1 << 53)]  # checked when a result is read


class Tally(msgspec.Struct, array_like=True):
    rank: int
    requests: _Number  # here and in a series, -1 is not known
    tokens: _Number
    standing: Standing
    steps: Annotated[int, msgspec.Meta(ge=1, le=1 << 53)]


class Series(msgspec.Struct):
    """One rank's steps, in order."""

    rank: int
    requests: list[_Number]
    tokens: list[_Number]
    step_ns: list[int]
    parts_ns: dict[str, list[int]] = {}  # the headlines that the input shows, and `waiting`
    context_tokens: list[_Number] | None = None  # null unless most steps have one
    kernels: Kernels | None = None  # where the steps show compute

    def __post_init__(self) -> None:
        columns = (self.requests, self.tokens, self.step_ns, *self.parts_ns.values())
        if self.context_tokens is not None:
            columns += (self.context_tokens,)
        if len(set(map(len, columns))) > 1 or not self.step_ns:
            raise ValueError("a series has columns of unequal length, or no steps")
        if self.kernels:
            self.kernels.check(len(self.step_ns))


class StepSummary(msgspec.Struct, kw_only=True):
    steps: int  # on the median rank
    requests: Spread | None
    tokens: Spread | None
    paths: dict[str, float]
    draft_paths: dict[str, float]
    declared_paths: dict[str, float]
    evidence: dict[str, float]
    reasons: dict[str, float]

    @property
    def path_text(self) -> str:
        """A claim is never worded as something seen."""
        if set(self.paths) - {"unknown"}:
            return shares_text(self.paths)
        if self.declared_paths:
            return f"{shares_text(self.declared_paths)} (declared, not proven)"
        return "not known"


class StepSample(StepSummary, kw_only=True):
    tallies: list[Tally] = []
    draft_tallies: list[Tally] = []
    timed: list[Series] = []  # for each rank
    untraced: Series | None = None  # periods outside timing windows

    @property
    def knows_contexts(self) -> bool:
        every = [*self.timed, *filter(None, [self.untraced])]
        return bool(every) and all(series.context_tokens for series in every)

    @property
    def summary(self) -> StepSummary:
        return StepSummary(**{name: getattr(self, name) for name in StepSummary.__struct_fields__})


def sample_steps(steps: Selection, room: Room = IN_MEMORY) -> StepSample:
    """Give the steps inside timing windows too: they are kept apart from the others here."""
    return StepSample(
        steps=steps.size,
        requests=steps.spread("requests"),
        tokens=steps.spread("tokens"),
        paths=steps.shares("path", StepPath),
        draft_paths=steps.draft_paths(),
        declared_paths=steps.shares("declared_path", StepPath, skip=StepPath.UNKNOWN),
        evidence=steps.shares("evidence", Evidence, skip=Evidence.NONE),
        reasons=steps.reasons(),
        tallies=[tally for part in steps.parts for tally in _tallies(*part, "any")],
        draft_tallies=[tally for part in steps.parts for tally in _tallies(*part, "draft")],
        timed=[series for part in steps.parts if (series := _timed(*part, room))],
        untraced=next(filter(None, (_untraced(*part) for part in steps.parts)), None),
    )


def _standings(rank: Rank, kind: str) -> Ints:
    """By the rules of `verify`."""
    replays = Requirement(kind, "graph")
    path = rank.steps[replays.path_field]
    unsized = np.where(
        replays.launches(rank, "graph") == 1,
        _STANDINGS.index("one-graph"),
        _STANDINGS.index("graphs"),
    )
    proven = replays.met(rank) | replays.failed(rank)
    return np.where(proven, np.where(path == StepPath.GRAPH, unsized, path), StepPath.UNKNOWN)


def _tallies(rank: Rank, chosen: Bools, kind: str) -> list[Tally]:
    chosen = chosen & Requirement(kind, "graph").matching(rank)
    if not chosen.any():
        return []
    columns = (rank.steps["requests"], rank.steps["tokens"], _standings(rank, kind))
    keys, steps = np.stack([column[chosen] for column in columns]), rank.steps["count"][chosen]
    if (order := order_by(*keys)) is not None:
        keys, steps = keys[:, order], steps[order]
    firsts = np.flatnonzero(np.any([starts_of_runs(key) for key in keys], axis=0))
    counts = np.add.reduceat(steps, firsts)
    return [
        Tally(rank.number, requests, tokens, _STANDINGS[standing], count)
        for requests, tokens, standing, count in np.vstack((keys[:, firsts], counts)).T.tolist()
    ]


def _series(rank: Rank, chosen: Bools, times: Ints, parts: dict[str, Ints]) -> Series | None:
    if not chosen.any():
        return None
    contexts = rank.steps["context_tokens"][chosen]
    return Series(
        rank=rank.number,
        requests=rank.steps["requests"][chosen].tolist(),
        tokens=rank.steps["tokens"][chosen].tolist(),
        step_ns=times[chosen].tolist(),
        parts_ns={name: values[chosen].tolist() for name, values in parts.items()},
        context_tokens=contexts.tolist() if np.mean(contexts != UNKNOWN) >= 0.5 else None,
    )


def _timed(rank: Rank, chosen: Bools, room: Room) -> Series | None:
    steps = rank.steps
    chosen = chosen & (steps["wall_ns"] != UNKNOWN) & (steps["edge"] == 0)
    hidden = {"not_visible"}
    if (steps["collectives"][chosen] == UNKNOWN).any():
        hidden.update(NEED_KERNELS)
    communicates = sum(steps[column][chosen].sum() for column in HEADLINES["communication"])
    if steps["maybe_comm_ns"][chosen].any() and not communicates:
        hidden.add("communication")
    if (steps["kernel_launches"][chosen] == UNKNOWN).any():
        hidden.update(NEED_CALLS)
    parts = {
        name: np.sum([steps[column] for column in columns], axis=0)
        for name, columns in HEADLINES.items()
        if name not in hidden
    }
    if "communication" in parts and not steps["comm_unsplit_ns"][chosen].any():
        parts["waiting"] = steps["comm_wait_ns"]
    series = _series(rank, chosen, steps["wall_ns"], parts)
    if series and "compute" in parts:
        series.kernels = kernel_times(rank, chosen, room)
    return series


def _untraced(rank: Rank, chosen: Bools) -> Series | None:
    steps, times = rank.steps, rank.steps["step_ns"]
    # The host may run a step ahead of the GPU, so a period is a step's own only among its like.
    kind = np.where((steps["traced"] == 1) | (steps["wall_ns"] != UNKNOWN), UNKNOWN, steps["kind"])
    kind, stretch = kind[rank.is_single], rank.stretch[rank.is_single]
    follows_its_like = (kind != UNKNOWN) & (kind == previous(kind, UNKNOWN))
    follows_its_like &= ~starts_of_runs(stretch)
    steady = rank.is_single
    steady[rank.is_single] = follows_its_like & np.append(follows_its_like[1:], False)
    return _series(rank, chosen & steady & (times > 0), times, {})
