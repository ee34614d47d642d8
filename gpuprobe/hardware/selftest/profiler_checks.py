"""Checks against the torch profiler and nsys. Each returns what it found, or raises."""

from statistics import median

from gpuprobe.hardware.harness.observed import Profile
from gpuprobe.hardware.selftest.count_checks import LAUNCH_FIELDS, check_outcome
from gpuprobe.hardware.selftest.evidence import (
    NSYS_SKIPPED,
    NSYS_STEPS,
    CannotTellError,
    Evidence,
    WrongError,
    compare,
    compare_with_answers,
)
from gpuprobe.hardware.selftest.time_checks import microseconds, spins_of
from gpuprobe.util.words import counted

# Both read CUPTI's records, so they differ only as two runs do.
AGREEMENT_NS = 3_000


def _reference(evidence: Evidence) -> Profile:
    """The torch profiler with no recorder beside it. If that is wrong, it is no yardstick."""
    if "profiler" in evidence.broken:
        raise CannotTellError(f"the torch profiler alone failed: {evidence.broken['profiler']}")
    run = evidence.finished("profiler")
    assert run.profile
    kernels = sum(answer.kernels for answer in run.plan.answers())
    if run.profile.kernels != kernels or not run.profile.spins_ns:
        raise CannotTellError(
            f"the torch profiler alone saw {run.profile.kernels:,} of {kernels:,} kernels"
        )
    return run.profile


def agrees_with_torch_profiler(evidence: Evidence) -> str:
    theirs, run = _reference(evidence), evidence.watched("full")
    steps = run.steps()
    kernels, spins = sum(step["kernels"] for step in steps), spins_of(steps)
    if (kernels, len(steps)) != (theirs.kernels, len(theirs.steps)) or not spins:
        raise WrongError(
            f"the recorder has {kernels:,} kernels in {len(steps)} steps, and the torch profiler "
            f"{theirs.kernels:,} in {len(theirs.steps)}"
        )
    # Its trace may lack launches made straight to the driver, which eager steps consist of.
    compare(
        run,
        run.steps("framework", "piecewise", "full"),
        lambda step: {f: theirs.steps[step["index"]][f] for f in ("path", "graph_launches")},
    )
    ours, other = median(spins), median(theirs.spins_ns)
    found = (
        f"{kernels:,} kernels in both; {microseconds(ours)} here and {microseconds(other)} in the "
        "torch profiler"
    )
    if abs(ours - other) > AGREEMENT_NS:
        raise WrongError(found)
    return found


def steps_aside(evidence: Evidence) -> str:
    alone = _reference(evidence)
    evidence.finished("handover")
    run = evidence.watched("handover")
    check_outcome(run)
    assert run.profile and run.plan.profile_from
    first = run.plan.profile_from
    kernels = sum(answer.kernels for answer in run.plan.answers(first))
    if run.profile.kernels != kernels or not run.profile.spins_ns:
        raise WrongError(f"the torch profiler got {run.profile.kernels:,} of {kernels:,} kernels")
    beside, without = median(run.profile.spins_ns), median(alone.spins_ns)
    if abs(beside - without) > AGREEMENT_NS:
        raise WrongError(
            f"the torch profiler measured {microseconds(beside)} for a kernel, and "
            f"{microseconds(without)} without the recorder"
        )
    compare_with_answers(run, run.steps()[:first], *LAUNCH_FIELDS)
    compare(run, run.steps()[first:], lambda _: {"path": "unknown", "wall_ns": None})
    if not any("torch profiler" in caveat for caveat in run.seen.caveats):
        raise WrongError("the recording does not say that it stepped aside")
    return f"it got all {kernels} kernels, and the recording says why it has none"


def agrees_with_nsys(evidence: Evidence) -> str:
    run, plain = evidence.finished("nsys"), evidence.watched("full").steps()
    check_outcome(run)
    expected = plain[NSYS_SKIPPED : NSYS_SKIPPED + NSYS_STEPS]
    if not len(run.steps()) == len(expected) == NSYS_STEPS:
        raise WrongError(
            f"nsys has {len(run.steps())} and a plain recording {len(expected)} of the "
            f"{NSYS_STEPS} steps. {' '.join(run.seen.caveats)}"
        )
    fields = ("kind", *LAUNCH_FIELDS, "kernels", "allreduces")
    compare(run, run.steps(), lambda step: {f: expected[step["index"]][f] for f in fields})
    return f"the same paths and counts in {counted(NSYS_STEPS, 'step')}"
