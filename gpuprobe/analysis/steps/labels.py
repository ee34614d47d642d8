"""The names that engines and profilers give to their step ranges."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gpuprobe.model.step_fields import StepKind
from gpuprobe.util.columns import UNKNOWN


class Label(NamedTuple):
    kind: StepKind = StepKind.UNKNOWN
    requests: int = UNKNOWN
    tokens: int = UNKNOWN
    # An engine's range closes before its sampler runs.
    owns_until_next: bool = False


_COUNT = r"\d{1,12}"
_VLLM = re.compile(
    rf"execute_(?:(?P<tokens>{_COUNT})_)?context_(?P<prefilling>{_COUNT})\((?P<first>[^)]*)\)"
    rf"_generation_(?P<decoding>{_COUNT})\((?P<second>[^)]*)\)"
)
OLD_VLLM = re.compile(rf"execute_new_(?P<prefilling>{_COUNT})_cached_(?P<decoding>{_COUNT})")
# A part's new tokens, and in the detailed form its tokens with all earlier ones.
_PART = re.compile(rf"(?:sq)?(?P<tokens>{_COUNT})(?:sk(?P<with_context>{_COUNT}))?")
_SGLANG = re.compile(rf"step\[(?P<mode>[A-Z_0-9]+)(?: bs=(?P<requests>{_COUNT}))?")
_SGLANG_TOKENS = re.compile(rf" toks=({_COUNT})")
_SGLANG_KINDS = {
    "DECODE": StepKind.DECODE,
    "EXTEND": StepKind.PREFILL,
    "SPLIT_PREFILL": StepKind.PREFILL,
    "MIXED": StepKind.MIXED,
    "VERIFY": StepKind.DECODE,
    "TARGET_VERIFY": StepKind.DECODE,
    "IDLE": StepKind.DUMMY,
}


def _vllm(name: str) -> Label | None:
    match = _VLLM.match(name) or OLD_VLLM.match(name)
    if not match:
        return None
    prefilling, decoding = int(match["prefilling"]), int(match["decoding"])
    if prefilling and not _arrive_decoding(match):
        kind = StepKind.MIXED if decoding else StepKind.PREFILL
    else:
        kind = StepKind.DECODE if decoding else StepKind.EMPTY
    return Label(kind, prefilling + decoding, _vllm_tokens(match), owns_until_next=True)


def _arrive_decoding(match: re.Match[str]) -> bool:
    """vLLM labels every new request as context, even one whose cache came from a prefill instance.

    Such a request has one token, or is padded with drafts to the width of those that decode.
    """
    if match.re is OLD_VLLM or not int(match["decoding"]):
        return False
    first, second = (_PART.match(match[part]) for part in ("first", "second"))
    if not first or not second:
        return False
    arriving, tokens = int(match["prefilling"]), int(first["tokens"])
    if first["with_context"] and int(first["with_context"]) <= tokens:
        return False
    return tokens == arriving or tokens * int(match["decoding"]) == int(second["tokens"]) * arriving


def _vllm_tokens(match: re.Match[str]) -> int:
    if match.re is OLD_VLLM:
        return UNKNOWN
    if match["tokens"]:
        return int(match["tokens"])
    first, second = (_PART.match(match[part]) for part in ("first", "second"))
    return int(first["tokens"]) + int(second["tokens"]) if first and second else UNKNOWN


def _sglang(name: str) -> Label | None:
    match = _SGLANG.match(name)
    if not match:
        return None
    tokens = _SGLANG_TOKENS.search(name)
    return Label(
        _SGLANG_KINDS.get(match["mode"], StepKind.UNKNOWN),
        int(match["requests"] or UNKNOWN),
        int(tokens[1]) if tokens else UNKNOWN,
        owns_until_next=True,
    )


class DraftRange(NamedTuple):
    """A range that holds a draft model's part of a step."""

    may_lead: bool  # It may draft for the verification that follows, and not extend the last one.
    is_label: bool  # A label owns the calls until the next one, and a stage only those inside it.


# A stage of SGLang's speculative workers, and vLLM's optional scope. NVTX may add a suffix.
_DRAFT_STAGE = re.compile(r"(draft|draft_extend|gpu_model_runner: draft)(?:, |$)")


def draft_range(name: str) -> DraftRange | None:
    if stage := _DRAFT_STAGE.match(name):
        return DraftRange(may_lead=stage[1] == "draft", is_label=False)
    if name.startswith("step[DRAFT"):
        extends = any(sign in name for sign in ("[DRAFT_EXTEND", " toks=", " c_sq="))
        return DraftRange(may_lead=not extends, is_label=True)
    return None


def _profiler_step(name: str) -> Label | None:
    return Label() if re.match(r"ProfilerStep#\d", name) else None


LabelReader = Callable[[str], Label | None]

# By `step_source`, in order of preference.
LABEL_READERS: dict[str, LabelReader] = {
    "vllm": _vllm,
    "sglang": _sglang,
    "profiler_step": _profiler_step,
}


def any_label(name: str) -> Label:
    """For a range that the user chose: it means what its name says, if it says anything."""
    return next(filter(None, (read(name) for read in LABEL_READERS.values())), Label())
