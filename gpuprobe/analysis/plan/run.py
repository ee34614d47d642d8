"""What the levers know of the run, and the model of its step as it was measured."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.ceilings import MedianStep
from gpuprobe.analysis.findings.floor import allreduces_of
from gpuprobe.analysis.plan.host import issuing_ns
from gpuprobe.analysis.plan.step import Kernels, Step
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.communication import totals_by_kind
from gpuprobe.analysis.summary.headlines import HEADLINES
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import Bools

Part = tuple[Rank, Bools]
_HELPER_BELOW = 0.1  # of its operator's time
_ATTENTION_START_UP_NS = 20_000  # the most that a layer is taken to need before it reads its cache
_SHORT_KERNELS = 0.25  # the quantile of a step's kernels that stands for one with nothing to read
_NOT_REPLAYED = ("eager", "partial", "piecewise")


def median_of(part: Part, columns: Sequence[str]) -> float:
    rank, rows = part
    return float(np.median(np.sum([rank.steps[name][rows] for name in columns], axis=0)))


class Run:
    """Only for a case that has ceilings."""

    def __init__(self, case: Case) -> None:
        self.case, self.median = case, MedianStep(case)
        self.kind, self.timed = self.median.kind, self.median.timed
        assert self.kind.compute
        self.compute, self.model = self.kind.compute, self.kind.model
        self.own = next(part for part in self.timed.parts if part[0].number == self.compute.rank)
        self.process = self.own[0].process
        self.group = [p for p in self.timed.parts if p[0].pace_group == self.own[0].pace_group]
        self.allreduces = allreduces_of(case, case.main_kind or "")
        self.speculates = self.median.tokens > 1 or bool(case.engine.speculative_method)

    @cached_property
    def step(self) -> Step:
        compute, launches, gaps, host = (
            median_of(self.own, HEADLINES[name])
            for name in ("compute", "launches", "gpu_gaps", "host")
        )
        wait = median_of(self.own, ["comm_wait_ns"])
        late = self._most("compute") - compute
        for_compute = min(wait, late)
        for_host = min(wait - for_compute, self._most("host") - host)
        # The rest comes of uneven launches, as far as any rank waits for launches at all.
        for_launches = min(wait - for_compute - for_host, self._most("launches"))
        # What timing added is gone from an untraced step, and it falls mostly on launches.
        now = self.median.ns - self.median.overhead
        launches -= (slowed := min(launches, self.median.overhead))
        for_launches *= launches > 0
        operators, allreduces = self._operators(), self._allreduce_ns()
        summed = sum(kernels.ns for kernels in operators.values())
        exposure = min(median_of(self.own, ["compute_ns"]) / summed, 1) if summed else 1
        is_replayed = self._is_replayed()
        issuing = None if is_replayed else issuing_ns(*self.own)
        return Step(
            operators=operators,
            exposure=exposure,
            other_compute=compute - exposure * summed,
            allreduces=allreduces,
            wait_by_compute=for_compute / compute if compute else 0,
            wait_by_launches=for_launches / launches if launches else 0,
            other_wait=wait - for_compute * bool(compute) - for_launches,
            lateness=late / compute if compute else 0,
            launches=launches,
            gaps=gaps,
            rest=now - compute - allreduces - wait - launches - gaps,
            host_pace=min(host + issuing - slowed, now) if issuing else 0,
            is_replayed=is_replayed,
            ranks=self._ranks(),
            peak=self.model.peak_bytes_per_s if self.model else None,
            measured_floor=min(self.median.floor_ns, now) or None,
        )

    def _most(self, headline: str) -> float:
        return max(median_of(part, HEADLINES[headline]) for part in self.group)

    def _is_replayed(self) -> bool:
        path = next(iter(self.timed.shares("path", StepPath)), None)
        # Where the engine chose one graph, the other pieces are a draft's or a sampler's.
        chose_one = self.timed.mostly(lambda rank: rank.steps["declared_path"] == StepPath.FULL)
        return path not in _NOT_REPLAYED or (path == "piecewise" and chose_one)

    def _ranks(self) -> int | None:
        if self.allreduces:
            return self.allreduces.ranks
        has_none = self.kind.collectives and not self.kind.collectives.median
        return 1 if has_none and (self.case.engine.tensor_parallel or 1) == 1 else None

    def _allreduce_ns(self) -> float:
        allreduce = self.kind.allreduce
        each = allreduce and (allreduce.transfer_ns_each or allreduce.ns_each)
        exposed = median_of(self.own, ["comm_transfer_ns", "comm_unsplit_ns"])
        return min(each.median * allreduce.per_step.median, exposed) if allreduce and each else 0

    @cached_property
    def other_collectives_ns(self) -> float:
        """The part of the step's `rest` that they take."""
        totals = totals_by_kind(self.kind.communication or (), waiting=False)
        others = sum(total.ns for total in totals if total.kind != "allreduce")
        exposed = median_of(self.own, ["comm_transfer_ns", "comm_unsplit_ns"])
        return max(min(others, exposed - self.step.allreduces, self.step.rest), 0)

    def _operators(self) -> dict[str, Kernels]:
        costs = [cost for cost in self.model.operators if cost.kernels] if self.model else []
        if not costs:
            return {}
        each, counts = np.transpose(
            sorted(
                (kernel.ns_per_step / kernel.count_per_step, kernel.count_per_step)
                for cost in costs
                for kernel in cost.kernels
            )
        )
        short = float(each[np.searchsorted(np.cumsum(counts), _SHORT_KERNELS * counts.sum())])
        operators = {}
        for cost in costs:
            ns, minor = cost.ns_per_step, (kernel.ns_per_step for kernel in cost.kernels[1:])
            helpers = sum(time for time in minor if time < _HELPER_BELOW * ns)
            if cost.name == "attention" and cost.most_share_of_peak:
                start_up = _ATTENTION_START_UP_NS * sum(map(bool, cost.ns_by_layer))
                helpers = max(helpers, min(start_up, ns * (1 - cost.most_share_of_peak)))
            shortest = min(ns, short * cost.count_per_step)
            operators[cost.name] = Kernels(cost, ns, helpers, shortest, cost.weight_bits)
        return operators
