"""How fast a request could go if a share of the step were gone. These are bounds, not forecasts."""

from typing import Literal

import msgspec

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.gains import gain_without
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.headlines import HEADLINES, why_communication_is_in_doubt
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.step_fields import StepKind
from gpuprobe.util.columns import Bools
from gpuprobe.util.words import at_most, duration, number, percent

_LAUNCHES_AND_COMMUNICATION = ("launches", "communication")
Reach = Literal["met", "within_reach", "out_of_reach", "unknown"]


class Ceiling(msgspec.Struct):
    gain_ns: float | None = None  # the most that a step could gain
    tokens_per_second: float | None = None  # an upper bound, for each request
    why_unknown: str | None = None


class Ceilings(msgspec.Struct):
    tokens_per_second: float  # now, for each request
    tokens_per_step: float  # at most, for each request
    assumption: str | None  # as in "if each step gives a request one token"
    without: dict[str, Ceiling]  # by headline, and `launches_and_communication`
    floor_tokens_per_second: float | None = None  # at peak bandwidth; no bound is above it


class Target(msgspec.Struct):
    tokens_per_second: float
    verdict: Reach
    message: str


def find_ceilings(case: Case) -> Ceilings | None:
    label, case = case.main_kind, case.with_peers
    if why_no_ceilings(case) or case.main_kind != label:
        return None
    step = MedianStep(case)
    without = {name: step.ceiling((name,)) for name in HEADLINES if name != "not_visible"}
    without["launches_and_communication"] = step.ceiling(_LAUNCHES_AND_COMMUNICATION)
    at_floor = step.tokens * 1e9 / step.floor_ns if step.floor_ns else None
    return Ceilings(step.tokens * 1e9 / step.ns, step.tokens, step.assumption, without, at_floor)


def judge_target(case: Case, wanted: float) -> Target:
    """Whether launches and communication alone stand between the step and that rate."""
    goal, case = f"{number(wanted)} tokens/s", case.with_peers
    if why := why_no_ceilings(case):
        return Target(wanted, "unknown", f"Cannot tell whether {goal} is within reach: {why}.")
    verdict, message = _reach(MedianStep(case), wanted, goal)
    return Target(wanted, verdict, message)


def why_no_ceilings(case: Case) -> str | None:
    kind = case.kinds.get(case.main_kind or "")
    if case.main_kind not in ("decode", "unknown") or not (kind and kind.wall_ns):
        return "no decode step was timed"
    if kind.rests_on_edge_steps or not kind.wall_ns.median:
        return "the timed steps may include a wait for work that was not recorded"
    if kind.timed_steps_are_atypical:
        return "most steps differ from those that were timed"
    stages = case.engine.pipeline_parallel
    if (stages or 1) > 1:
        return "under pipeline parallelism a token needs one step of every stage"
    if stages is None and case.steps_by_kind[case.main_kind].basis.backends(Collective.SENDRECV):
        return "the ranks send to each other, as pipeline stages do, so a token may take many steps"
    return None


def _holds_up_decode(rank: Rank) -> Bools:
    kind, waiting = rank.steps["kind"], rank.steps["request_waiting"] == 1
    return (kind == StepKind.MIXED) | ((kind == StepKind.PREFILL) & waiting)


class MedianStep:
    """The median step of the main kind."""

    def __init__(self, case: Case) -> None:
        label = case.main_kind or ""
        self.kind, self.timed = case.kinds[label], case.steps_by_kind[label].basis
        assert self.kind.wall_ns and self.kind.headlines and self.kind.budget
        self.ns, self.headlines = self.kind.wall_ns.median, self.kind.headlines
        self.budget, self.doubt = self.kind.budget, why_communication_is_in_doubt(self.timed)
        self.floor_ns = (self.kind.model and self.kind.model.floor_ns) or 0
        # What timing added may be in any share, and is gone from an untraced step anyway.
        self.overhead = case.overhead_ns
        self.interrupted = (case.time_in(_holds_up_decode) or 0) / (case.serving_ns or 1)
        width = self.timed.spread_of_ratio("tokens", "requests")
        declared, log = case.engine.tokens_per_request, case.analysis.trace.log
        if log and "tokens_per_request" in log.state.doubtful_facts:
            declared = None
        self.tokens = float(declared or (width.median if width else 1))
        self.assumption = None
        if self.tokens > 1:
            self.assumption = f"if all {number(self.tokens)} tokens of each step are accepted"
        elif label == "unknown" or not (width or declared):
            self.assumption = "if each step gives a request one token"

    def seen(self, names: tuple[str, ...]) -> float:
        return gain_without(self.timed, [column for name in names for column in HEADLINES[name]])

    def unseen(self, names: tuple[str, ...]) -> float:
        """Time that may also belong to these headlines."""
        hidden = any(self.headlines[name].lower_bound for name in names)
        idle = any(name not in ("compute", "communication") for name in names)
        in_compute = self.timed.spread("maybe_comm_ns") if "communication" in names else None
        return (
            hidden * self.budget["graph_opaque_ns"].median
            + idle * self.budget["unknown_ns"].median
            + (in_compute.median if in_compute else 0)
        )

    def least_ns(self, names: tuple[str, ...]) -> float:
        return max(self.ns - self.seen(names) - self.unseen(names) - self.overhead, self.floor_ns)

    def ceiling(self, names: tuple[str, ...]) -> Ceiling:
        for headline in map(self.headlines.__getitem__, names):
            if headline.ns is None or headline.lower_bound:
                in_compute = self.doubt if headline is self.headlines["communication"] else None
                why = headline.why_unknown or in_compute or "partly hidden inside graphs"
                return Ceiling(why_unknown=why)
        if (least := self.least_ns(names)) <= 0:
            return Ceiling(why_unknown="it may be the whole step")
        return Ceiling(self.ns - least, self.tokens * 1e9 / least)


def _reach(step: MedianStep, wanted: float, goal: str) -> tuple[Reach, str]:
    needed, now = 1e9 / wanted, step.ns - step.overhead
    left = step.ns - step.seen(_LAUNCHES_AND_COMMUNICATION)
    least = step.least_ns(_LAUNCHES_AND_COMMUNICATION)
    both = "launches and communication"
    proviso = f", {step.assumption}" if step.assumption else ""
    if least > needed * step.tokens:
        bound = at_most(step.tokens * 1e9 / least)
        return "out_of_reach", (
            f"{goal} NEEDS MORE than cutting {both}: even if they took no time, a step would "
            f"still take {duration(least)}, for at most {bound} tokens/s{proviso}."
        )
    proviso = ", even if no draft token is accepted" if step.tokens > 1 else proviso
    # What prefills add to each decode step, which neither share would shorten.
    room = needed - now * step.interrupted / max(1 - step.interrupted, 1e-9)
    if now <= room:
        return "met", f"{goal} is met: a step takes {duration(now)}{proviso}."
    if max(left, step.floor_ns) <= room:
        return "within_reach", (
            f"{goal} MAY BE WITHIN REACH by cutting {both}{proviso}: they cost "
            f"{duration(step.ns - left)} a step, and {duration(now - room)} of that must go."
        )
    why = "it depends on time that the input does not show, or on profiler overhead"
    if step.doubt:
        why = f"some communication may count as compute ({step.doubt})"
    if min(left, now) <= needed:
        why = (
            f"decode steps could reach it, but prefills take {percent(step.interrupted)} of the "
            "time"
        )
    elif step.tokens > 1 and left <= needed * step.tokens:
        why = f"it needs {left / needed:.1f} accepted tokens per step even if {both} took no time"
    return "unknown", f"Cannot tell whether {goal} is within reach: {why}."
