"""What the rules read. Each part is worked out once, when a rule first asks for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.analysis.summary.kinds import KindSummary, summarise_kinds
from gpuprobe.analysis.summary.selection import KindSteps, Selection, kind_steps
from gpuprobe.analysis.summary.timing_cost import Distortion, measure_distortion
from gpuprobe.model.engine import ENGINES, Engine
from gpuprobe.model.floor import Floor
from gpuprobe.model.step_fields import StepKind
from gpuprobe.util.columns import Bools


@dataclass(frozen=True)
class Case:
    analysis: Analysis
    floor: Floor | None = None

    @cached_property
    def engine(self) -> Engine:
        # An engine's labels give its name away.
        trace = self.analysis.trace
        name = trace.engine.name
        if name is None and self.analysis.step_source in ENGINES:
            name = trace.labelled_engine()
        return msgspec.structs.replace(trace.engine, name=name)

    @cached_property
    def with_peers(self) -> "Case":
        """The same steps on every rank of the chosen ranks' groups, which set each other's pace."""
        analysis = self.analysis
        if not analysis.ranks_were_chosen:
            return self
        groups = {rank.pace_group for rank in analysis.ranks}
        peers = tuple(rank.number for rank in analysis.all_ranks if rank.pace_group in groups)
        return Case(choose(analysis, analysis.choice._replace(ranks=peers)), self.floor)

    @cached_property
    def steps_by_kind(self) -> dict[str, KindSteps]:
        return kind_steps(self.analysis.ranks)

    @cached_property
    def kinds(self) -> dict[str, KindSummary]:
        return summarise_kinds(self.steps_by_kind, self.engine)

    @cached_property
    def main_kind(self) -> str | None:
        """Decode, or else the kind with most timed steps."""
        timed = {label: kind.basis.size for label, kind in self.steps_by_kind.items()}
        timed.pop("empty", None)
        return max(timed, key=lambda k: (timed[k] > 0, k == "decode", timed[k]), default=None)

    @cached_property
    def decode(self) -> Selection:
        """The steps that `verify` judges by default: all of them, where none has a known kind."""
        every = Selection(self.analysis.ranks, lambda rank: rank.not_empty)
        if self.kinds_are_unknown:
            return every
        return every.where(lambda rank: rank.steps["kind"] == StepKind.DECODE)

    @cached_property
    def kinds_are_unknown(self) -> bool:
        ranks = [rank.counted for rank in self.analysis.ranks]
        return all((rank.steps["kind"][rank.not_empty] == StepKind.UNKNOWN).all() for rank in ranks)

    @property
    def noun(self) -> str:
        """For one of `decode`."""
        return "step" if self.kinds_are_unknown else "decode step"

    @cached_property
    def distortion(self) -> Distortion:
        # A step's cost is measured against its neighbours, chosen or not.
        numbers = {rank.number for rank in self.analysis.ranks}
        return measure_distortion([r for r in self.analysis.all_ranks if r.number in numbers])

    @property
    def overhead_ns(self) -> float:
        """What timing is known to have added to a timed step of the main kind."""
        wall = self.kinds[self.main_kind].wall_ns if self.main_kind else None
        return wall.median * (1 - 1 / max(self.distortion.ratio or 1, 1)) if wall else 0

    @cached_property
    def serving_ns(self) -> float | None:
        return self.time_in(lambda rank: rank.not_empty)

    def time_in(self, steps: Callable[[Rank], Bools]) -> float | None:
        """On the median rank."""
        ranks = [rank.counted for rank in self.analysis.ranks]
        times = [rank.steps["total_ns"][steps(rank)].clip(min=0).sum() for rank in ranks]
        return float(np.median(times)) or None if times else None
