"""Why steps were not fully replayed, as far as the input shows, and what to try about it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuprobe.analysis.findings.capture_limit import above_capture, limit_advice
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.declared import contradicted
from gpuprobe.analysis.findings.unused_graphs import unused_by_target
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.engine import ENGINES
from gpuprobe.util.words import percent, shares_text

NEARLY_ALL = 0.95
_EAGER_FLAG = re.compile(r"enforce[-_]eager|disable\S*cuda[-_]graph|cuda[-_]graph\S*\W+disabled")
_OTHER_VERSION = "Try another engine version."
# The hooks' reasons that no setting of the graphs explains: the cause, and what to try.
_REASONS = {
    **{name: words for one in ENGINES.values() for name, words in one.advice.reasons.items()},
    "not-uniform-decode": (
        "its requests have drafts of different lengths",
        "Try a speculative method whose drafts have one length, or none.",
    ),
    "data-parallel": (
        "another data-parallel rank could not replay, as is usual while it prefills",
        "Look at the other ranks' steps with `gpuprobe steps`, dummy steps included.",
    ),
    "no-graph-for-batch": (
        "it has no graph for that batch",
        "Capture those batch sizes, and the adapter counts if you serve LoRA.",
    ),
    "encoder-input": ("the batch has encoder input", "Compare with requests that have none."),
    "no-encoder-input": (
        "a request has no encoder input",
        "Serve such requests on a separate server.",
    ),
    "input-embeddings": (
        "the batch has input embeddings",
        "Serve such requests on a separate server.",
    ),
    "hidden-states": (
        "a request asks for hidden states",
        "Serve such requests on a separate server.",
    ),
    "kv-scales": ("it was calculating KV scales", "No action is needed: this happens only once."),
}


class Cause(NamedTuple):
    text: str | None  # a clause
    advice: str
    finding: str | None = None  # that says more


def find_cause(case: Case, steps: Selection) -> Cause:
    """One that holds for only some of the steps says so, and leaves them their own finding."""
    share, cause = next(found for found in _candidates(case, steps) if found[0] > 0.5)
    if share >= NEARLY_ALL or cause.text is None:
        return cause
    return Cause(f"in {percent(share)} of them {cause.text}", cause.advice)


def _candidates(case: Case, steps: Selection) -> Iterator[tuple[float, Cause]]:
    """Each with the share of the steps that it holds for."""

    def share_of(some: Selection) -> float:
        return sum(some.counts) / sum(steps.counts)

    reasons = steps.reasons()
    yield (1 if case.engine.enforce_eager else reasons.get("enforce-eager", 0)), _eager_flag(case)
    if (above := steps.where(above_capture(case))).parts:
        text = "the batch is above the largest decode graph"
        yield share_of(above), Cause(text, limit_advice(case, above), "batch-above-capture")
    unused = steps.where(lambda rank: unused_by_target(rank, case.engine).steps)
    text = "graphs that fit were never launched"
    yield share_of(unused), Cause(text, _OTHER_VERSION, "graphs-never-replayed")
    text = "the engine says that it chose a graph"
    yield share_of(steps.where(contradicted)), Cause(text, _OTHER_VERSION, "declared-mismatch")
    for reason, share in reasons.items():
        if reason in ("graphs-off", "piecewise-mode"):
            yield share, _mode(case)
        elif reason in _REASONS:
            text, advice = _REASONS[reason]
            yield share, Cause(f"the engine's reason is that {text}", advice)
        elif reason != "graph-matches":
            yield share, Cause(f"the engine's reason is {reason}", _OTHER_VERSION)
    if len(reasons) > 1:
        text = f"the engine's reasons are {shares_text(reasons)}"
        yield 1, Cause(text, "See each step's `reason` in `gpuprobe steps INPUT`.")
    yield 1, Cause(None, _how_to_learn_why(case))


def _eager_flag(case: Case) -> Cause:
    flag = case.engine.advice.eager_flag() or "the flag that turns graphs off"
    commands = [" ".join(run.command) for run in case.analysis.trace.manifests if run.command]
    # Then compiled kernels come back too, and the cost counts only launches.
    also = (
        " That also turns compilation back on."
        if case.engine.traits.eager_flag_stops_compiling
        else ""
    )
    if commands and not any(map(_EAGER_FLAG.search, commands)):
        return Cause(
            f"{flag} is in effect, though the recorded command does not have it",
            f"Remove it from the wrapper or config file that sets it.{also}",
        )
    return Cause(f"{flag} is set", f"Remove it.{also}")


def _mode(case: Case) -> Cause:
    engine, flag = case.engine, case.engine.advice.full_decode_graphs()
    text = f"the graph mode is {engine.effective_mode}" if engine.effective_mode else None
    if engine.requested_mode not in (None, engine.effective_mode):
        advice = "Read the engine's log for why it changed the mode that was asked for."
        return Cause(text, advice, "mode-downgraded")
    return Cause(text, f"Ask for full decode graphs{f' with {flag}' if flag else ''}.")


def _how_to_learn_why(case: Case) -> str:
    if case.engine.effective_mode:
        return _OTHER_VERSION
    if flag := case.engine.advice.eager_flag():
        return f"Run the server under `gpuprobe record`, which shows the cause, such as {flag}."
    return (
        "Capture the whole step in one CUDA graph. For vLLM or SGLang, `gpuprobe record` says why."
    )
