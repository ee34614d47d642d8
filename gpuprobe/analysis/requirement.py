"""What `verify` may ask of a kind of step, and which steps meet it, fail it or cannot tell."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.util.columns import UNKNOWN, Bools, Ints
from gpuprobe.util.errors import GpuprobeError

# Beyond this, a graph of unknown size may be a small one beside an eager model.
MAX_KERNELS_PER_UNSIZED_GRAPH = 200

_KINDS = ("any", "draft", *(kind.label for kind in StepKind if kind != StepKind.EMPTY))
_WHAT_STEPS_DO = {
    "graph": "replay CUDA graphs",
    "full": "replay one full graph",
    "piecewise": "replay piecewise graphs",
    "partial": "replay graphs for less than half of the step",
    "eager": "run eager",
}


@dataclass(frozen=True)
class Requirement:
    kind: str
    path: str

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        kind, _, path = text.lower().partition("=")
        if kind not in _KINDS or path not in _WHAT_STEPS_DO:
            raise GpuprobeError(
                f"--require {text}: write KIND=PATH, with KIND one of {', '.join(_KINDS)} and "
                f"PATH one of {', '.join(_WHAT_STEPS_DO)}"
            )
        return cls(kind, path)

    @property
    def noun(self) -> str:
        return {"any": "step", "draft": "draft"}.get(self.kind, f"{self.kind} step")

    @property
    def deed(self) -> str:
        return _WHAT_STEPS_DO[self.path]

    @property
    def path_field(self) -> str:
        return "draft_path" if self.kind == "draft" else "path"

    def launches(self, rank: Rank, kind: str) -> Ints:
        if self.kind == "draft":
            return rank.steps[f"draft_{kind}_launches"]
        return rank.target_launches(kind)

    def matching(self, rank: Rank) -> Bools:
        judged = rank.not_empty | _went_blind(rank)
        if self.kind == "any":
            return judged
        if self.kind == "draft":
            decode = rank.steps["kind"] == StepKind.DECODE
            return judged & decode & (rank.steps["draft_path"] != UNKNOWN)
        return judged & (rank.steps["kind"] == StepKind[self.kind.upper()])

    def _has_path(self, rank: Rank) -> Bools:
        path = rank.steps[self.path_field]
        if self.path != "graph":
            return path == StepPath[self.path.upper()]
        most_kernels = MAX_KERNELS_PER_UNSIZED_GRAPH * self.launches(rank, "graph")
        dominant = (path == StepPath.GRAPH) & (self.launches(rank, "kernel") <= most_kernels)
        return dominant | np.isin(path, (StepPath.FULL, StepPath.PIECEWISE))

    def disowned(self, rank: Rank) -> Bools:
        """Graphs ran, and may be a draft model's that were not marked as such."""
        declared = rank.steps["declared_path"]
        unmarked = (rank.steps["draft_path"] == UNKNOWN) & rank.has_draft_model
        doubted = (declared == StepPath.EAGER) | ((declared == StepPath.UNKNOWN) & unmarked)
        wants_replay = self.kind != "draft" and self.path in ("graph", "full", "piecewise")
        return self.matching(rank) & self._has_path(rank) & doubted & wants_replay

    def met(self, rank: Rank) -> Bools:
        return self.matching(rank) & self._has_path(rank) & ~self.disowned(rank)

    def undecided(self, rank: Rank) -> Bools:
        open_paths = [StepPath.UNKNOWN, StepPath.EMPTY]
        open_paths += [] if self.path == "eager" else [StepPath.GRAPH]
        is_open = np.isin(rank.steps[self.path_field], open_paths) & ~self._has_path(rank)
        return (self.matching(rank) & is_open) | self.disowned(rank)

    def failed(self, rank: Rank) -> Bools:
        return self.matching(rank) & ~self.met(rank) & ~self.undecided(rank)


def _went_blind(rank: Rank) -> Bools:
    """Silent steps, except where another profiler may simply have not yet begun, or stopped."""
    blind = rank.silent & rank.process.was_recorded
    if rank.process.recording is None:
        index = rank.steps["index"]
        blind &= (index > 0) & (index < rank.finished.sum() - 1)
    return blind
