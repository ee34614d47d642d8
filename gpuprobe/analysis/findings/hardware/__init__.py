"""What NVML's samples show of the GPUs under load."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_of_share, unknown_cost
from gpuprobe.analysis.findings.finding import Cost, Finding
from gpuprobe.analysis.findings.hardware.faults import (
    ClockFault,
    Fault,
    LinkFault,
    clock_faults,
    link_faults,
)
from gpuprobe.analysis.findings.hardware.load import LoadedGpu, gpus_under_load
from gpuprobe.util.columns import UNKNOWN
from gpuprobe.util.words import counted, ranks_text

_CAUSES = {
    "thermal": "heat",
    "power_brake": "the power brake",
    "hardware_slowdown": "a hardware slowdown",
    "power_cap": "its power cap",
}
_LEAST_LOSS = 0.005


def slow_link(case: Case) -> Iterator[Finding]:
    faults = list(link_faults(gpus_under_load(case.analysis)))
    if not faults:
        return
    worst = max(faults, key=lambda fault: (not _why_link_is_spare(case, fault), fault.loss))
    spare = _why_link_is_spare(case, worst)
    against = "it and its slot allow" if worst.against == "maximum" else "its peers have"
    how = "if communication is bound by this link"
    yield Finding(
        id="slow-link",
        severity="info" if spare else "warning",
        rank=_rank(faults),
        message=(
            f"{_name(case, worst.on)} ran at PCIe {_link(worst.link)} {_how_often(worst)}, where "
            f"{against} {_link(worst.expected)}.{_others(faults)}"
        ),
        evidence=_evidence(faults, worst),
        advice=_link_advice(worst),
        cost=unknown_cost(spare) if spare else _cost(case, worst, "communication", how),
    )


def throttled(case: Case) -> Iterator[Finding]:
    faults = list(clock_faults(gpus_under_load(case.analysis)))
    if not faults:
        return
    worst = max(faults, key=lambda fault: (not fault.is_by_design, fault.loss))
    against = {"peers": "on its peers", "itself": "at other times", "maximum": "at most"}
    clock = ""
    if worst.clock_mhz and worst.expected_mhz and worst.clock_mhz < worst.expected_mhz:
        clock = f": {worst.clock_mhz:,} MHz, against {worst.expected_mhz:,} "
        clock += against[worst.against]
    yield Finding(
        id="throttled",
        severity="info" if worst.is_by_design else "warning",
        rank=_rank(faults),
        message=(
            f"{_name(case, worst.on)} was throttled by {_CAUSES[worst.cause]}{_reading(worst)} "
            f"{_how_often(worst)}{clock}.{_others(faults)}"
        ),
        evidence=_evidence(faults, worst),
        advice=_clock_advice(worst),
        cost=_cost(case, worst, "compute", "if compute time scales with the clock")
        if worst.loss >= _LEAST_LOSS
        else unknown_cost("the samples show no drop in clock speed"),
    )


def _why_link_is_spare(case: Case, fault: LinkFault) -> str | None:
    ranks = fault.on.ranks
    may_be_hidden = len(case.analysis.all_ranks) > 1 or case.analysis.lacks_ranks
    counts = [rank.steps["collectives"] for rank in ranks]
    if not any((own > 0).any() or (may_be_hidden and (own == UNKNOWN).any()) for own in counts):
        return "no collective was seen, and without them steps barely use the link"
    return "collectives may use this GPU's NVLink instead" if fault.on.gpu.nvlinks else None


def _link_advice(fault: LinkFault) -> str:
    if fault.against == "peers":
        return "Move it to the same kind of slot as the other GPUs."
    if fault.link.width < fault.expected.width:
        return "Reseat the card and its riser, in a slot that is wired for all its lanes."
    return "Check the slot's PCIe generation in the BIOS."


def _clock_advice(fault: ClockFault) -> str:
    gpu = fault.on.gpu
    if fault.cause == "thermal":
        return "Check its fans and airflow."
    if fault.cause != "power_cap":
        return "Check its power cables and the power supply."
    if fault.is_below_default and gpu.default_power_limit_mw:
        watts = gpu.default_power_limit_mw // 1000
        return f"Restore its default limit: `nvidia-smi -i {gpu.gpu} -pl {watts}`."
    return f"See whether its limit can be raised: `nvidia-smi -i {gpu.gpu} -q -d POWER`."


def _cost(case: Case, fault: Fault, headline: str, how: str) -> Cost:
    """The share was measured in the timed steps, when the GPU may have been faster or slower."""
    kind = case.steps_by_kind.get(case.main_kind or "")
    host, parts = fault.on.ranks[0].process.host, kind.basis.parts if kind else []
    starts = [r.markers.start[r.places[mask]] for r, mask in parts if r.process.host == host]
    speed = fault.speed_at(np.concatenate(starts)) if starts else 1
    return cost_of_share(case, headline, how, speed * fault.loss)


def _name(case: Case, on: LoadedGpu) -> str:
    name = f"GPU {on.gpu.gpu}"
    if len({rank.process.host for rank in case.analysis.all_ranks}) > 1:
        name += f" of {on.readings.host}"
    return f"{name} ({ranks_text(r.number for r in on.ranks)})" if on.is_tied else name


def _rank(faults: Sequence[Fault]) -> int | None:
    on = faults[0].on
    return on.ranks[0].number if len(faults) == len(on.ranks) == 1 and on.is_tied else None


def _link(link: tuple[int, int]) -> str:
    generation, width = link
    return " ".join([f"Gen{generation}"] * (generation > 0) + [f"x{width}"] * (width > 0))


def _how_often(fault: Fault) -> str:
    return f"in {fault.slow_samples:,} of {counted(fault.samples, 'sample')} under load"


def _reading(fault: ClockFault) -> str:
    if fault.cause == "power_cap" and fault.power_limit_w:
        return f" ({fault.power_limit_w:,} W)"
    return (
        f" ({fault.temperature_c} °C)" if fault.cause == "thermal" and fault.temperature_c else ""
    )


def _others(faults: Sequence[Fault]) -> str:
    others = len(faults) - 1
    verb = "is" if others == 1 else "are"
    return f" {counted(others, 'other GPU')} {verb} slowed too." if others else ""


def _evidence(faults: Sequence[Fault], worst: Fault) -> dict[str, Any]:
    return {"gpus": [fault.evidence() for fault in sorted(faults, key=lambda f: f is not worst)]}
