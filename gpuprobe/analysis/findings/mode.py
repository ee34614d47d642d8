"""The engine runs in another graph mode than was asked for."""

import re
from collections.abc import Iterator

import msgspec

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_of_lost_replay, unknown_cost
from gpuprobe.analysis.findings.finding import Finding
from gpuprobe.model.engine import Downgrade, Engine, Graphs, decode_graphs
from gpuprobe.model.step_fields import StepPath

_LONGEST_QUOTE = 110

# Each completes "…, because". The engine means these, and they take nothing from a decode step.
_INTENDED = {
    "platform": "it has no CUDA graphs on the {} platform",
    "prefill-server": "this server only prefills",
    "decode-server": "this server only decodes",
    "pooling": "a pooling model cannot use full graphs",
}
_BECAUSE = _INTENDED | {
    "speculation-with-backend": "{} attention has no full graphs under speculative decoding",
    "attention-backend": "{} attention does not support it",
    "compilation-mode": "the compilation mode does not allow it",
    "no-piecewise": "the model is not compiled in pieces",
    "attention-fusion": "fuse_attn_quant rules out piecewise graphs",
    "encoder-decoder": "an encoder-decoder model has graphs only for decode",
    "kv-connector": "the KV connector {} needs piecewise graphs",
    "dynamic-speculation": "the draft's length varies, which the V1 model runner cannot capture",
    "deepep": "DeepEP's high-throughput kernels cannot be captured",
}
# Triton's attention supports every graph mode, and can take the place of these.
_REPLACEABLE = re.compile(r"(?i)(flashinfer|flashattention|flexattention|torch native|torch flex)$")


def mode_downgraded(case: Case) -> Iterator[Finding]:
    engine = case.engine
    requested, effective = engine.requested_mode, engine.effective_mode
    if not requested or not effective or requested == effective:
        return
    # Graphs that the user turned off are `eager-decode`'s.
    if engine.enforce_eager or decode_graphs(requested) == Graphs.OFF:
        return
    downgrade = _cause(engine, set(effective.split(",")) - set(requested.split(",")))
    cause = downgrade.cause if downgrade else None
    lost = decode_graphs(effective) < decode_graphs(requested) and cause not in _INTENDED
    steps = case.decode.where(lambda rank: lost & (rank.steps["path"] != StepPath.FULL))
    # What the driver saw outranks what the engine says.
    harms_decode = lost and bool(steps.parts or not case.decode.parts)

    name = case.engine.traits.title
    message = f"{name} says that it runs {effective} in place of {requested}{_why(downgrade)}"
    if decode_graphs(effective) == Graphs.FULL:
        message += " According to the engine, decode has full graphs."
    elif lost and not harms_decode:
        message += f" Yet every {case.noun} replayed a full graph."
    if steps.parts:
        cost = cost_of_lost_replay(case, steps)
    elif harms_decode:
        cost = unknown_cost(f"no {case.noun} was seen")
    else:
        cost = unknown_cost("only a run in the other mode can show it")
    first, first_rank = steps.first() if steps.parts else (None, None)
    yield Finding(
        id="mode-downgraded",
        severity="warning" if harms_decode else "info",
        rank=None,
        message=message,
        evidence={
            "ranks": [rank.number for rank, _ in steps.parts],
            "steps": steps.size if case.decode.parts else None,
            "first_step": first,
            "first_rank": first_rank,
            "requested_mode": requested,
            "effective_mode": effective,
            "attention_backend": engine.attention_backend,
            "downgrade": msgspec.to_builtins(downgrade),
        },
        advice=_advice(case, downgrade, harms_decode),
        cost=cost,
    )


def _cause(engine: Engine, changes: set[str]) -> Downgrade | None:
    """Only one that led to the mode in force: an earlier change may have been overtaken."""
    changes = {change for change in changes if change.startswith("decode=")} or changes
    fitting = [found for found in engine.downgrades or () if found.mode in changes]
    # With a platform that has no graphs, nothing else would have mattered.
    return min(
        fitting,
        key=lambda d: (d.cause not in _INTENDED, d.cause not in _BECAUSE, d.message is None),
        default=None,
    )


def _subject(downgrade: Downgrade) -> str:
    return (downgrade.subject or "its").removesuffix("Backend")


def _why(downgrade: Downgrade | None) -> str:
    if downgrade and downgrade.cause in _BECAUSE:
        return f", because {_BECAUSE[downgrade.cause].format(_subject(downgrade))}."
    if downgrade and downgrade.message:
        words = " ".join(downgrade.message.split())
        cut = words if len(words) <= _LONGEST_QUOTE else f"{words[: _LONGEST_QUOTE - 1]}…"
        return f'. It logged: "{cut}"'
    return ". The cause is not known."


def _advice(case: Case, downgrade: Downgrade | None, harms_decode: bool) -> str:
    if downgrade and downgrade.cause == "platform":
        return "To judge graph replay, record the server on an NVIDIA GPU."
    if downgrade and downgrade.cause in (*_INTENDED, "encoder-decoder"):
        return "Nothing needs changing: this server cannot use the other mode."
    if downgrade is None:
        return (
            'Find the line about "CUDA graph" or "cudagraph" in the server\'s log, and compare '
            "one run without the feature that it names."
        )
    condition = "Compare" if harms_decode else "If prefill or mixed steps are slow, compare"
    return f"{condition} one run {_other_run(case, downgrade, harms_decode)}."


def _other_run(case: Case, downgrade: Downgrade, harms_decode: bool) -> str:
    cause, advice = downgrade.cause, case.engine.advice
    is_of_attention = cause in ("attention-backend", "speculation-with-backend")
    if is_of_attention and _REPLACEABLE.match(_subject(downgrade)) and advice.triton_attention():
        return f"with {advice.triton_attention()}"
    if cause in ("compilation-mode", "no-piecewise"):
        flag = advice.full_decode_graphs() if harms_decode else None
        return f"with {flag or 'the default compilation settings'}"
    if is_of_attention:
        return advice.avoid_downgrade(cause) or "with another `--attention-backend`"
    return advice.avoid_downgrade(cause) or "without the feature that the engine names"
