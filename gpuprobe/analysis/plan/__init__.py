"""A ranked list of changes that leads to a rate, or as near to it as they can."""

import math
from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.ceilings import why_no_ceilings
from gpuprobe.analysis.plan.ranking import left_out, rank_options
from gpuprobe.analysis.plan.result import LeftOut, Plan
from gpuprobe.analysis.plan.run import Run
from gpuprobe.analysis.plan.speculation import speculate
from gpuprobe.analysis.plan.step import Step
from gpuprobe.util.words import at_most, counted, duration, number, percent, rate_text

_NOTABLE = 0.01  # of the step
_OVERLAP_BELOW = 0.95


def make_plan(case: Case, wanted: float) -> Plan:
    """`wanted` is in tokens a second for each request."""
    if why := why_no_ceilings(case := case.with_peers):
        return Plan(wanted, None, None, [], None, None, f"There is no plan: {why}.")
    run = Run(case)
    chosen = rank_options(run, wanted)
    steps = [run.step, *(option.after for option in chosen)]
    changes = [option.planned(step) for option, step in zip(chosen, steps, strict=False)]
    now, last = run.step.rate, steps[-1]
    plan = Plan(wanted, run.step.ns, now, changes, last.rate, last.rate >= wanted, "")
    if now >= wanted:
        is_met = _with_prefills(run, run.step) >= wanted
        plan.reaches_target = is_met or None
        plan.message = "No change is needed." if is_met else "Only prefills stand in the way."
        return plan
    if chosen:
        plan.message = (
            f"By estimate, {counted(len(chosen), 'change')} would take a request from "
            f"{rate_text(now)} to {rate_text(last.rate)} tokens/s"
        )
    else:
        plan.message = (
            f"With no gain that could be estimated, a request stays at {rate_text(now)} tokens/s"
        )
    plan.beyond_floor = _beyond_floor(run)
    plan.notes, plan.left_out = list(_notes(run, last)), left_out(run, chosen)
    plan.message += "." if plan.reaches_target else _fall_short(run, last, plan)
    plan.notes[:0] = _above_the_floor(run, plan)
    return plan


def _with_prefills(run: Run, step: Step) -> float:
    """The rate, if prefills hold each decode step up for as long as they did."""
    share = run.median.interrupted
    return 1e9 / (step.ns + run.step.ns * share / max(1 - share, 1e-9))


def _fall_short(run: Run, step: Step, plan: Plan) -> str:
    """Adds what speculation could do about it, and gives the end of the message."""
    goal = number(plan.target)
    if run.speculates:
        now, then = (plan.target / one.rate for one in (run.step, step))
        width = run.median.tokens
        plan.reaches_target = False if then > width > 1 else None
        after = f", or {at_most(then)} after the changes" * bool(plan.changes)
        limit = f", of at most {number(width)}" * (width > 1)
        return (
            f", with no draft accepted. {goal} tokens/s needs {at_most(now)} accepted tokens a "
            f"step{after}{limit}."
        )
    if isinstance(offer := speculate(run, step, plan.target), LeftOut):
        plan.left_out.append(offer)
        return f", which falls short of {goal}."
    plan.changes.append(offer)
    plan.reaches_target = None
    return f". To reach {goal}, add speculation."


def _notes(run: Run, last: Step) -> Iterator[str]:
    if run.median.overhead >= _NOTABLE * run.step.ns:
        yield f"The plan leaves out the {duration(run.median.overhead)} that timing adds to a step."
    if run.median.assumption and not run.speculates:
        yield f"The rates hold {run.median.assumption}."
    if run.median.interrupted >= _NOTABLE:
        yield (
            f"The rates are of decode steps alone. With this run's prefills, "
            f"{rate_text(last.rate)} would be {rate_text(_with_prefills(run, last))}."
        )
    if last is not run.step:
        yield "Host work that now hides behind kernels is taken to stay hidden."
        if last.exposure < _OVERLAP_BELOW:
            yield f"Kernels overlap, so only {percent(last.exposure)} of their gains is counted."


def _above_the_floor(run: Run, plan: Plan) -> Iterator[str]:
    """A row may pass the rate that the report gives as the limit of the run as it is."""
    if not (floor := run.step.floor):
        return
    for place, change in enumerate(plan.changes, 1):
        if change.step_ns < floor and change.floor_ns:
            yield (
                f"Row {place} passes {at_most(1e9 / floor)} tokens/s, the most at today's floor, "
                "only because a GPU then reads fewer bytes for each token. Its own floor is "
                f"{duration(change.floor_ns)}."
            )
            return


def _beyond_floor(run: Run) -> str | None:
    step = run.step
    if not (floor := step.floor):
        return None
    readers = [k for k in step.operators.values() if k.most_bytes and k.name != "norm"]
    reading = max(step.exposure * sum(kernels.ns for kernels in readers), floor)
    is_range = any(k.most_bytes != k.measured.bytes_per_step for k in readers)
    slower = "reading more than that or below peak" if is_range else "reading below peak"
    beyond_their_bytes = (
        step.exposure * k.ns - 1e9 * (k.measured.bytes_per_step or 0) / (step.peak or math.inf)
        for k in readers
        if k.measured.caveat == "arithmetic"
    )
    arithmetic = min(max(sum(beyond_their_bytes), 0), reading - floor)
    parts = {
        slower: reading - floor - arithmetic,
        "where arithmetic may be the limit": arithmetic,
        "in other kernels": step.compute - reading,
        "in allreduces": step.allreduces,
        "in other collectives": run.other_collectives_ns,
        "waiting for other ranks": step.waiting,
        "idle or elsewhere": step.launches + step.gaps + step.rest - run.other_collectives_ns,
    }
    listed = sorted(parts.items(), key=lambda part: -part[1])
    rest = ", ".join(f"{duration(ns)} {how}" for how, ns in listed if ns >= _NOTABLE * step.ns)
    return (
        f"At peak bandwidth, {'the least that a step reads' if is_range else 'what a step reads'} "
        f"would take {duration(floor)} of its {duration(step.ns)}, or {percent(floor / step.ns)}."
    ) + f" It also spends {rest}." * bool(rest)
