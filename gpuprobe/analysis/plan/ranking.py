"""Takes the largest gain, applies it to the step, and weighs the rest again."""

from collections.abc import Sequence

from gpuprobe.analysis.plan.levers import LEVERS
from gpuprobe.analysis.plan.levers.kernels import BANDWIDTH
from gpuprobe.analysis.plan.levers.launches import REPLAY
from gpuprobe.analysis.plan.levers.lever import Lever, Option
from gpuprobe.analysis.plan.result import LeftOut
from gpuprobe.analysis.plan.run import Run
from gpuprobe.analysis.plan.step import Step

_SMALLEST_GAIN = 0.01  # of the step


def rank_options(run: Run, wanted: float, levers: Sequence[Lever] = LEVERS) -> list[Option]:
    """Until they reach `wanted` tokens a second, or nothing is left to gain."""
    chosen: list[Option] = []
    step = before = run.step
    while step.rate < wanted:
        made = set(map(_identity, chosen))
        offers = (offer for lever in levers for offer in lever(run, step))
        options = [o for o in offers if isinstance(o, Option) and _identity(o) not in made]
        gaining = [option for option in options if _gains(step, option, wanted)]
        # While the host sets the pace nothing else can gain, so replay is tried for their sake.
        if not (options := gaining or [option for option in options if option.id == REPLAY]):
            break
        chosen.append(min(options, key=lambda option: option.after.ns))
        before, step = step, chosen[-1].after
    return chosen[:-1] if chosen and not _gains(before, chosen[-1], wanted) else chosen


def _gains(step: Step, option: Option, wanted: float) -> bool:
    return option.after.ns <= step.ns * (1 - _SMALLEST_GAIN) or option.after.rate >= wanted


def _identity(option: Option) -> tuple[object, ...]:
    """What a plan may hold once."""
    return option.id, option.operators if option.id == BANDWIDTH else None


def left_out(run: Run, chosen: Sequence[Option]) -> list[LeftOut]:
    step = chosen[-1].after if chosen else run.step
    offers = (offer for lever in LEVERS for offer in lever(run, step))
    return [offer for offer in offers if isinstance(offer, LeftOut)]
