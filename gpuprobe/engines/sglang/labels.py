"""The names of SGLang's profiler ranges. csrc/step_label.cpp reads the same names."""

import re

from ..labels import COUNT, DraftRange, StepLabel

_LABEL = re.compile(rf"step\[(?P<mode>[A-Z_0-9]+)(?: bs=(?P<requests>{COUNT}))?")
_TOKENS = re.compile(rf" toks=({COUNT})")
# The detailed form has these for requests that prefill, and for those that decode.
_CONTEXT = re.compile(rf" [cg]_sk=({COUNT})")
_VERIFIED = re.compile(rf"VERIFY .* g_sq=({COUNT})")
_KINDS = {
    "DECODE": "decode",
    "EXTEND": "prefill",
    "SPLIT_PREFILL": "prefill",
    "MIXED": "mixed",
    "VERIFY": "decode",
    "TARGET_VERIFY": "decode",
    "IDLE": "dummy",
}


def read_label(name: str) -> StepLabel | None:
    match = _LABEL.match(name)
    if not match:
        return None
    tokens = _TOKENS.search(name)
    context = _CONTEXT.findall(name)
    if context:
        context += _VERIFIED.findall(name)  # A verification's lengths leave its own tokens out.
    return StepLabel(
        _KINDS.get(match["mode"], "unknown"),
        int(match["requests"]) if match["requests"] else None,
        int(tokens[1]) if tokens else None,
        sum(map(int, context)) if context else None,
    )


def read_draft_range(name: str) -> DraftRange | None:
    """A stage of the speculative workers, to which NVTX may add a suffix, or a draft's label."""
    if stage := re.match(r"(draft|draft_extend)(?:, |$)", name):
        return DraftRange(may_lead=stage[1] == "draft", is_label=False)
    if name.startswith("step[DRAFT"):
        extends = any(sign in name for sign in ("[DRAFT_EXTEND", " toks=", " c_sq="))
        return DraftRange(may_lead=not extends, is_label=True)
    return None
