"""Less waiting for a late rank, and allreduces as fast as a benchmark's."""

from dataclasses import replace

from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.analysis.findings.floor import compare_with_floor
from gpuprobe.analysis.findings.shares import (
    advice_beyond_allreduces,
    floor_advice,
    heavier_than_allreduces,
    sweep_command,
)
from gpuprobe.analysis.findings.straggler import straggler_rank
from gpuprobe.analysis.plan.levers.lever import Offers, Option, sentences
from gpuprobe.analysis.plan.result import LeftOut
from gpuprobe.analysis.plan.run import Run, median_of
from gpuprobe.analysis.plan.step import Step
from gpuprobe.analysis.summary.headlines import HEADLINES
from gpuprobe.util.words import duration

_LATE, _FLOOR, _OTHERS = "late-rank", "allreduce-floor", "other-collectives"
_NOTABLE = 0.03  # of the step


def late_rank(run: Run, step: Step) -> Offers:
    if median_of(run.own, ["comm_unsplit_ns"]) > _NOTABLE * step.ns and len(run.group) == 1:
        yield LeftOut(_LATE, "A late rank shows only with every rank's trace.")
    own = {rank.number for rank, _ in run.group}
    for finding in straggler_rank(run.case) if step.waiting else ():
        if finding.rank in own:
            yield Option(
                _LATE,
                f"Make rank {finding.rank} as fast as the others.",
                _without_delay(run, step, finding),
                "Its delay can be removed, and is not work that the others must take over.",
                finding.advice,
            )


def _without_delay(run: Run, step: Step, straggler: Finding) -> Step:
    """The next latest rank then sets the pace."""
    is_compute = straggler.evidence["late"] == "compute" and run.step.lateness
    columns = HEADLINES["compute"] if is_compute else ["comm_wait_ns"]
    times = {part[0].number: median_of(part, columns) for part in run.group}
    late = times.pop(straggler.rank or 0)
    if is_compute:
        lateness = max(max(times.values()) / run.step.compute - 1, 0)
        return replace(step, lateness=lateness, wait_by_compute=min(step.wait_by_compute, lateness))
    gain = min(times.values()) - late
    return step.with_waiting(1 - gain / max(run.step.waiting, gain, 1))


def other_collectives(run: Run, step: Step) -> Offers:
    heavier = heavier_than_allreduces(run.kind)
    if heavier and run.other_collectives_ns > _NOTABLE * step.ns:
        yield LeftOut(
            _OTHERS,
            f"Faster {heavier.plural}, which take {duration(heavier.ns)}, are not estimated, since "
            f"no benchmark here measures them. {advice_beyond_allreduces(run.case, heavier)}",
        )


def allreduce_floor(run: Run, step: Step) -> Offers:
    floor = run.case.floor
    if run.allreduces is None or step.ranks != run.step.ranks:
        return
    if floor is None:
        if step.allreduces > _NOTABLE * step.ns and not heavier_than_allreduces(run.kind):
            yield LeftOut(
                _FLOOR,
                f"Faster allreduces, which take {duration(step.allreduces)}, need a benchmark: "
                f"{sweep_command(run.kind)}, then `--floor floor.json`.",
            )
        return
    compared = compare_with_floor(run.case, floor)
    if compared.gain_ns_per_step is None:
        yield LeftOut(_FLOOR, compared.message)
        return
    assert compared.floor_ns is not None
    left = max(run.step.allreduces - compared.gain_ns_per_step, 0)
    yield Option(
        _FLOOR,
        f"Bring an allreduce from {duration(compared.ns_each or 0)} to the benchmark's "
        f"{duration(compared.floor_ns)}.",
        replace(step, allreduces=left),
        sentences(
            "The server can match a benchmark that had the GPUs to itself.",
            "The run's time holds no waiting for a late rank." * bool(compared.includes_waiting),
            "The benchmark's message is as large as the run's."
            * (compared.size_match == "fastest"),
        ),
        floor_advice(run.kind, compared),
    )
