"""Which rules had the evidence to judge by. One that had none is silent, which is no all-clear."""

from collections.abc import Collection, Iterator

import msgspec

from gpuprobe.analysis.findings import padding, shares, straggler
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.hardware.faults import LEAST_SAMPLES
from gpuprobe.analysis.findings.hardware.load import gpus_under_load
from gpuprobe.analysis.summary.kinds import KindSummary
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import UNKNOWN
from gpuprobe.util.words import counted, percent

_SHARES = {
    "communication": ("Time in communication", "comm-bound"),
    "launches": ("Time waiting for launches", "launch-bound"),
    "host": ("Time waiting for the host", "host-bound"),
}
# The finding of each, and the reading that it needs.
_OF_GPUS = {
    "PCIe links": ("slow-link", "pcie_width"),
    "Throttling": ("throttled", "throttle_reasons"),
}


class Check(msgspec.Struct):
    subject: str
    was_made: bool
    basis: str  # It completes "checked on", or else "not checked, since".


def list_checks(case: Case, main: KindSummary | None, found: Collection[str]) -> list[Check]:
    """`found` are the ids of the findings. A part of the evidence may be enough for one."""
    return [
        _replay(case),
        *_shares(main, found),
        *_straggler(case),
        _padding(case),
        _pauses(case),
        *_gpus(case, found),
    ]


def _replay(case: Case) -> Check:
    seen = case.decode.where(lambda rank: rank.steps["path"] != StepPath.UNKNOWN).size
    basis = counted(seen, case.noun) if seen else f"no launch of a {case.noun} was seen"
    return Check("Graph replay", seen > 0, basis)


def _shares(main: KindSummary | None, found: Collection[str]) -> Iterator[Check]:
    for name, (subject, finding) in _SHARES.items():
        if not (main and main.headlines):
            yield Check(subject, False, "no step was timed")
        elif finding in found:
            yield Check(subject, True, counted(main.timed_steps, "timed step"))
        elif main.rests_on_edge_steps:
            yield Check(subject, False, "too few steps were timed in a row")
        elif main.timed_steps_are_atypical:
            yield Check(subject, False, "the timed steps are not typical")
        elif (headline := main.headlines[name]).lower_bound or headline.ns is None:
            why = f" ({headline.why_unknown})" if headline.why_unknown else ""
            yield Check(subject, False, f"the input does not show all of it{why}")
        elif (headline.share or 0) >= shares.THRESHOLDS[name][0]:
            doubt = "the profiler's overhead" + " or waiting for other ranks" * (name == "launches")
            yield Check(subject, False, f"its {percent(headline.share or 0)} may be {doubt}")
        else:
            yield Check(subject, True, counted(main.timed_steps, "timed step"))


def _straggler(case: Case) -> Iterator[Check]:
    analysis = case.analysis
    if len(analysis.all_ranks) + len(analysis.missing_ranks) < 2 and not any(
        rank.has_peers for rank in analysis.ranks
    ):
        return
    matched = straggler.collectives_compared(case)
    why_not = "no collective was matched across ranks"
    if analysis.ranks_were_chosen:
        why_not = "no two of the ranks chosen with `--rank` have a matched collective"
    yield _enough("A straggler rank", matched, straggler.FEWEST_COLLECTIVES, "collective", why_not)


def _padding(case: Case) -> Check:
    steps = padding.steps_with_known_padding(case)
    why_not = "no replayed step says which size it was padded to"
    size = steps.size if steps else 0
    return _enough("Padding", size, padding.FEWEST_STEPS, "replayed step", why_not)


def _pauses(case: Case) -> Check:
    hooked = case.analysis.step_source == "hooks" and case.engine.name is not None
    basis = "every step" if hooked else "that takes `gpuprobe record` on vLLM or SGLang"
    return Check("Compilation and garbage collection while serving", hooked, basis)


def _gpus(case: Case, found: Collection[str]) -> Iterator[Check]:
    gpus = [on.samples for on in gpus_under_load(case.analysis) if on.is_chosen]
    for subject, (finding, reading) in _OF_GPUS.items():
        counts = [int((getattr(samples, reading) != UNKNOWN).sum()) for samples in gpus]
        count = (max if finding in found else min)(counts, default=0)
        why_not = "a GPU has no such sample" if gpus else "the input has no GPU samples"
        yield _enough(subject, count, LEAST_SAMPLES, "GPU sample", f"{why_not} under load")


def _enough(subject: str, count: int, fewest: int, noun: str, why_none: str) -> Check:
    if count >= fewest:
        return Check(subject, True, counted(count, noun))
    too_few = f"the {noun}s are too few: {count:,}, where it needs {fewest}"
    return Check(subject, False, too_few if count else why_none)
