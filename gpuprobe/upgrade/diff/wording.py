"""The sentences of a comparison."""

from collections.abc import Sequence

from gpuprobe.upgrade.diff.allowances import Allowance
from gpuprobe.upgrade.diff.compute import ComputeChange
from gpuprobe.upgrade.diff.measure import Measure
from gpuprobe.upgrade.diff.noise import FEWEST_STEPS, Change
from gpuprobe.upgrade.diff.paths import Fallback, PathChange
from gpuprobe.upgrade.diff.sides import Pair, SideRow
from gpuprobe.upgrade.diff.step_time import Attribution, StepTime
from gpuprobe.upgrade.results.kernel_times import COPIES
from gpuprobe.upgrade.results.sample import StepSample
from gpuprobe.util.words import counted, duration, percent, ranks_text, shares_text

_CAUSES = {
    "gpu_gaps": "GPU gaps",
    "host": "the host",
    "not_visible": "time that the inputs do not show",
}


def signed_percent(share: float) -> str:
    return f"{share:+.1%}" if abs(share) < 1 else f"{share:+,.0%}"


def signed_duration(ns: float) -> str:
    return ("-" if ns < 0 else "+") + duration(abs(ns))


def relative_change(change: Change) -> str:
    """For example "+12.0% (+10.1% to +13.9%)"."""
    if not change.old:
        return "from zero"
    low, high = change.relative(change.low), change.relative(change.high)
    ends = (
        "no interval"
        if low is None or high is None
        else " to ".join(map(signed_percent, (low, high)))
    )
    return f"{signed_percent(change.change / change.old)} ({ends})"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")


def not_run(run: str, row: SideRow) -> str:
    what = "failed" if row.status == "failed" else "was not exercised"
    return _sentence(f"it {what} in the {run} run" + (f": {row.reason}" if row.reason else ""))


def no_steps(pair: Pair) -> str:
    lacking = [
        run for run, row in (("old", pair.old), ("new", pair.new)) if not (row and row.steps)
    ]
    subject = "Neither input has" if len(lacking) == 2 else f"The {lacking[0]} input has no"
    # An acceptance knows why. A benchmark's row has no kind, and never had steps.
    reasons = [row.reason for row in pair.rows if row.kind and row.reason and not row.steps]
    if reasons:
        return _sentence(f"{subject} steps, so no path is proven: {reasons[-1]}")
    return f"{subject} steps, so no path is proven. `gpuprobe accept` and `record` keep them."


def path(
    change: PathChange, old: StepSample, new: StepSample, is_draft: bool, had_one_load: bool
) -> str:
    subject = "The draft's path" if is_draft else "The path"
    before, after = (shares_text(s.draft_paths) if is_draft else s.path_text for s in (old, new))
    if fallback := change.fallback:
        lost = "Replay was lost. " if fallback.new_path == "eager" else ""
        reasons = {} if is_draft else {k: v for k, v in new.reasons.items() if k != "graph-matches"}
        why = f" The engine's reason: {', '.join(reasons)}." if reasons else ""
        went = f"{fallback.old_path} to {fallback.new_path}"
        if len(old.paths) == len(new.paths) == 1 and not is_draft:
            went = f"{before} to {after}"
        elif "graph" in old.paths | new.paths:
            went = f"({before}) to ({after})"
        return f"{lost}{subject} fell from {went} in {_scope(fallback)}.{why}"
    both = f"{after} in both runs" if before == after else f"{before} before, and {after} now"
    if change.outcome == "better":
        return f"{subject} got better: {both}."
    if change.outcome == "same":
        return f"{subject} is {both}" + (
            "." if before == after else ": no worse at matching batch sizes."
        )
    if change.doubt == "unlike-batches":
        advice = "Repeat the run" if had_one_load else "Run both under the same load"
        return f"{subject} is {both}, but at batch sizes that the old run never had. {advice}."
    return f"{subject} cannot be compared: it is {both}." + (
        " A graph's size is hidden; trace with --cuda-graph-trace=node."
        if "graph" in old.paths | new.paths
        else ""
    )


def _scope(fallback: Fallback) -> str:
    text = f"{percent(fallback.share)} of steps ({fallback.steps:,})"
    if fallback.unit and (batches := fallback.batches):
        lowest = f"{batches[0]:,} to " if len(batches) > 1 else ""
        text += f", at {lowest}{counted(batches[-1], fallback.unit[:-1])}"
    return text + (f", on {ranks_text(fallback.ranks)}" if fallback.ranks != [0] else "")


def allowed(allowance: Allowance) -> str:
    costs = []
    if step := allowance.step_cost_ns:
        costs.append(f"{signed_duration(step.change)} a step there, {relative_change(step)}")
    if tpot := allowance.tpot_cost_ms:
        costs.append(f"TPOT {relative_change(tpot)}")
    cost = f"Its cost: {'; '.join(costs)}." if costs else "Its cost could not be measured."
    return f"Allowed by --allow {allowance.allow}. {cost}"


def _listed(measures: Sequence[Measure]) -> str:
    return ", ".join(f"{m.name} {relative_change(m.change)}" for m in measures)


def _cause(attribution: Attribution | None) -> str:
    if not (attribution and attribution.cause and (part := attribution.parts[attribution.cause])):
        return ""
    name = _CAUSES.get(attribution.cause, attribution.cause)
    text = f" The largest change is in {name}: {signed_duration(part.change)} a step"
    waiting = attribution.waiting if attribution.cause == "communication" else None
    if waiting and waiting.is_measurable and waiting.change / part.change > 0.5:
        text += ", mostly waiting for a late rank"
    if attribution.cause == "compute" and attribution.compute:
        text += _leading_group(attribution.compute, part)
    return text + "."


def _leading_group(found: ComputeChange, compute: Change) -> str:
    group = next(iter(found.groups), None)
    if not (group and group.ns.is_measurable and group.ns.change / compute.change > 0.5):
        return ""
    names_kernels = group.name != COPIES and (found.by == "category" or group.name == "unassigned")
    return f", mostly in {group.name}{' kernels' * names_kernels}" + " (inferred)" * group.inferred


def regressed(failed: Sequence[Measure], limit: float, attribution: Attribution | None) -> str:
    return f"Slower by more than {limit * 100:g}%: {_listed(failed)}.{_cause(attribution)}"


def within(measures: Sequence[Measure], limit: float, attribution: Attribution | None) -> str:
    moved = [measure for measure in measures if measure.change.is_measurable]
    if (cause := _cause(attribution)) or moved:
        faster = moved and all(measure.loss(measure.change.change) < 0 for measure in moved)
        head = "Faster" if faster else f"Within {limit * 100:g}%"
        text = f"{head}: {_listed(moved or measures[:1])}.{cause}"
    elif all(m.change.is_level() for m in measures[:2]):
        text = f"No measurable change in time: {_listed(measures[:2])}."
    else:
        text = (
            f"Within {limit * 100:g}%, with too little data to say more: {_listed(measures[:2])}."
        )
    open_ended = [m.name for m in measures if not m.stays_within(limit)]
    return text + (
        f" Too noisy to compare with the limit: {', '.join(open_ended)}." if open_ended else ""
    )


def why_time_is_unknown(
    measures: Sequence[Measure],
    limit: float,
    step_time: StepTime | None,
    pair: Pair,
    why_steps_differ: str | None,
) -> str:
    if usable := [m for m in measures if m.can_pass and m.change.low is not None]:
        moved = any(measure.change.is_measurable for measure in usable)
        # A longer pass would leave its requests as far apart.
        is_lone = any(len(row.repeats) == 1 for row in pair.rows)
        advice = "Repeat the workload" if is_lone else "Measure for longer"
        return (
            f"Inconclusive: {'time changed, and' if moved else 'there is too little data, so'} a "
            f"regression of more than {limit * 100:g}% cannot be ruled out: {_listed(usable)}. "
            f"{advice}."
        )
    if step_time and why_steps_differ:
        why = why_steps_differ
    elif step_time and step_time.basis == "unlike":
        why = "one run's steps were traced and the other's were not. Record both the same way"
    elif step_time and step_time.whole and step_time.whole.ns.low is None:
        like = step_time.whole.matched_by
        why = f"a confidence interval needs {FEWEST_STEPS} steps with {like} in each run"
    elif step_time and step_time.whole:
        context = " and context length" * (step_time.whole.old_context_tokens is not None)
        why = (
            f"only {percent(step_time.whole.coverage)} of steps have a matching batch size"
            f"{context} in the other run"
        )
    elif step_time and step_time.why_unknown:
        why = step_time.why_unknown
    elif all(row.latency for row in pair.rows):
        why = (
            "a single pass gives no confidence interval"
            if pair.had_one_load
            else "the loads differ"
        )
    else:
        why = "the inputs have no time metric in common"
    return f"Time cannot be judged: {why}."
