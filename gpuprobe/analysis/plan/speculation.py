"""Speculative decoding. No input shows how many drafts would be accepted, so this asks how many
must be."""

from gpuprobe.analysis.plan.levers.lever import sentences
from gpuprobe.analysis.plan.result import LeftOut, PlannedChange
from gpuprobe.analysis.plan.run import Run
from gpuprobe.analysis.plan.step import Step
from gpuprobe.analysis.roofline.bandwidth import is_bound_by_arithmetic
from gpuprobe.util.words import at_most, duration

_ID = "speculation"
_DRAFTS = 3
_MOST_ACCEPTED = 3  # of 4. Each draft token would have to be right 8 times in 10.
_DRAFT_WITHOUT_LAYERS = 0.1  # of the step, for one draft token
_WIDEST_BITS = 16


def speculate(run: Run, step: Step, wanted: float) -> PlannedChange | LeftOut:
    requests = run.kind.timed_requests
    if run.case.main_kind != "decode" and run.compute.complete and not run.model:
        why = "nothing shows that these steps are a language model's"
        return LeftOut(_ID, f"Speculation is not estimated, since {why}.")
    if requests and is_bound_by_arithmetic(requests.median * (_DRAFTS + 1), _WIDEST_BITS):
        why = "at this batch, checking the drafts may be bound by arithmetic"
        return LeftOut(_ID, f"Speculation is not estimated, since {why}.")
    room = 1e9 / wanted
    drafts, experts = _drafting_ns(run, step), _more_experts_ns(run, step)
    needed = (step.ns + drafts + experts) / room
    if needed > _MOST_ACCEPTED:
        return LeftOut(
            _ID,
            f"Speculation would still need {at_most(needed)} accepted tokens a step, and a plan "
            f"counts on at most {_MOST_ACCEPTED}.",
        )
    now = run.step
    alone = (now.ns + _drafting_ns(run, now) + _more_experts_ns(run, now)) / room
    flags = run.case.engine.advice.speculate(_DRAFTS)
    return PlannedChange(
        _ID,
        f"Speculate, with an acceptance length of {at_most(needed)} or more.",
        step.ns - room,
        room,
        wanted,
        sentences(
            f"Drafting {_DRAFTS} tokens adds {duration(drafts)} to a step, and checking them adds "
            + (f"{duration(experts)} for more experts." if experts else "nothing."),
            "The model is dense." * (not run.model),
            "Only a trial shows the acceptance length, and this row's times are for each token.",
        ),
        sentences(
            f"Pass {flags}, where DRAFT was trained for your model."
            if flags
            else "Serve with a draft model that was trained for yours.",
            f"With no other change, it would need {at_most(alone)}."
            * (step is not now and alone <= _MOST_ACCEPTED),
        ),
        floor_ns=step.floor and step.floor / needed,
        accepted_tokens=needed,
    )


def _drafting_ns(run: Run, step: Step) -> float:
    """A draft model is taken to be one layer, with the model's own lm_head."""
    if not run.model:
        return _DRAFTS * _DRAFT_WITHOUT_LAYERS * step.ns
    head = step.exposure * step.operators["lm_head"].ns if "lm_head" in step.operators else 0
    return _DRAFTS * (head + (step.ns - head) / run.model.layers)


def _more_experts_ns(run: Run, step: Step) -> float:
    """Each token is taken to pick its experts at random, or else to pick new ones."""
    if (kernels := step.operators.get("experts")) is None:
        return 0
    growth, requests = float(_DRAFTS + 1), run.kind.timed_requests
    layers = run.process.weights.layers if run.process.weights else []
    experts = next((layer.experts for layer in layers if layer.experts), None)
    if experts and experts.per_token and requests and requests.median:
        unread = (1 - experts.per_token / experts.total) ** requests.median
        growth = (1 - unread ** (_DRAFTS + 1)) / (1 - unread)
    return (kernels.ns - kernels.fixed_ns) * step.exposure * (growth - 1)
