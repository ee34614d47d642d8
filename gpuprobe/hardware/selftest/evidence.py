"""The runs that the checks judge, and the two ways in which a check does not pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuprobe.hardware.harness.observed import Observed, Profile, Step
from gpuprobe.hardware.harness.runner import Outcome
from gpuprobe.hardware.workload.plan import ANSWERS, Answer, Plan
from gpuprobe.util.words import counted

# The steps that `--timing sampled` must time.
WINDOW_INTERVAL = 2000
WINDOWS = (
    range(21),
    range(200, 211),
    *(range(n * WINDOW_INTERVAL, n * WINDOW_INTERVAL + 6) for n in (1, 2, 3)),
)

_ROUND = len(ANSWERS)
MODES = ("off", "full", "sampled")
NSYS_SKIPPED, NSYS_STEPS = 2 * _ROUND, 3 * _ROUND
PLANS = {
    "off": Plan(20 * _ROUND),
    "full": Plan(20 * _ROUND, waits=True),
    # The host runs ahead, so kernels are in flight whenever a window opens or closes.
    "sampled": Plan(WINDOWS[-1].stop + _ROUND),
    "profiler": Plan(20 * _ROUND, waits=True, profile_from=0),
    # It starts inside the first window, while the recorder is tracing.
    "handover": Plan(5 * _ROUND, waits=True, profile_from=2 * _ROUND),
    "nsys": Plan(20 * _ROUND, waits=True),
}


class WrongError(Exception):
    """The check failed."""


class CannotTellError(Exception):
    """The check is skipped."""


@dataclass
class Run:
    name: str
    plan: Plan
    outcome: Outcome
    observed: Observed | None = None
    profile: Profile | None = None

    @property
    def seen(self) -> Observed:
        assert self.observed, "this run had no recorder"
        return self.observed

    def steps(self, *shapes: str) -> list[Step]:
        """Those of the given shapes, or all."""
        rows = self.seen.steps
        return [row for row in rows if not shapes or self.plan.shape(row["index"]) in shapes]

    def answer(self, step: Step) -> Answer:
        return ANSWERS[self.plan.shape(step["index"])]


@dataclass
class Evidence:
    """One framework's runs. One that gave nothing has its reason in `broken` or `not_run`."""

    runs: dict[str, Run] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)

    def finished(self, name: str) -> Run:
        """For the one check that a broken run fails."""
        if name in self.broken:
            raise WrongError(f"{name} run: {self.broken[name]}")
        if name in self.not_run:
            raise CannotTellError(self.not_run[name])
        return self.runs[name]

    def watched(self, name: str) -> Run:
        if name in self.broken:
            raise CannotTellError(f"the {name} run did not finish")
        run = self.finished(name)
        if not run.seen.watched:
            raise CannotTellError("the recorder did not attach")
        return run

    def each_mode(self) -> Iterator[Run]:
        """A mode that cannot be judged is raised last, so that it hides no other's failure."""
        reasons = []
        for mode in MODES:
            try:
                run = self.watched(mode)
            except CannotTellError as error:
                reasons.append(error)
            else:
                yield run
        if reasons:
            raise reasons[0]


def timed(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if step["wall_ns"] is not None]


def compare(run: Run, steps: Sequence[Step], expected: Callable[[Step], dict[str, Any]]) -> int:
    """Raises unless there are steps and each has the expected fields. Returns their number."""
    if not steps:
        raise WrongError(f"{run.name} run: it has none of the steps to check")
    wrong = [
        (step, name, value)
        for step in steps
        for name, value in expected(step).items()
        if step[name] != value
    ]
    if wrong:
        step, name, value = wrong[0]
        found = "unknown" if step[name] is None else step[name]
        affected = len({step["index"] for step, _, _ in wrong})
        raise WrongError(
            f"{run.name} run: {affected:,} of {counted(len(steps), 'step')} differ; step "
            f"{step['index']} has {name} {found}, not {value}"
        )
    return len(steps)


def compare_with_answers(run: Run, steps: Sequence[Step], *fields: str) -> int:
    return compare(run, steps, lambda step: {f: getattr(run.answer(step), f) for f in fields})
