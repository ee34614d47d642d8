"""The names of vLLM's profiler ranges. csrc/step_label.cpp reads the same names."""

import re

from ..labels import COUNT, DraftRange, StepLabel

_LABEL = re.compile(
    rf"execute_(?:(?P<tokens>{COUNT})_)?context_(?P<prefilling>{COUNT})\((?P<first>[^)]*)\)"
    rf"_generation_(?P<decoding>{COUNT})\((?P<second>[^)]*)\)"
)
_OLD = re.compile(rf"execute_new_(?P<prefilling>{COUNT})_cached_(?P<decoding>{COUNT})")
# A part's new tokens, and in the detailed form its tokens with all earlier ones.
_PART = re.compile(rf"(?:sq)?(?P<tokens>{COUNT})(?:sk(?P<with_context>{COUNT}))?")


def read_label(name: str) -> StepLabel | None:
    match = _LABEL.match(name) or _OLD.match(name)
    if not match:
        return None
    prefilling, decoding = int(match["prefilling"]), int(match["decoding"])
    if prefilling and not _arrive_decoding(match):
        kind = "mixed" if decoding else "prefill"
    else:
        kind = "decode" if decoding else "empty"
    return StepLabel(kind, prefilling + decoding, _tokens(match), _context_tokens(match))


def _arrive_decoding(match: re.Match[str]) -> bool:
    """vLLM labels every new request as context, even one whose cache came from a prefill instance.

    Such a request has one token, or is padded with drafts to the width of those that decode.
    """
    if match.re is _OLD or not int(match["decoding"]):
        return False
    first, second = (_PART.match(match[part]) for part in ("first", "second"))
    if not first or not second:
        return False
    arriving, tokens = int(match["prefilling"]), int(first["tokens"])
    if first["with_context"] and int(first["with_context"]) <= tokens:
        return False
    return tokens == arriving or tokens * int(match["decoding"]) == int(second["tokens"]) * arriving


def _tokens(match: re.Match[str]) -> int | None:
    if match.re is _OLD:
        return None
    if match["tokens"]:
        return int(match["tokens"])
    first, second = (_PART.match(match[part]) for part in ("first", "second"))
    return int(first["tokens"]) + int(second["tokens"]) if first and second else None


def _context_tokens(match: re.Match[str]) -> int | None:
    if match.re is _OLD:
        return None
    parts = [_PART.match(match[part]) for part in ("first", "second")]
    known = [int(part["with_context"]) for part in parts if part and part["with_context"]]
    return sum(known) if len(known) == len(parts) else None


def read_draft_range(name: str) -> DraftRange | None:
    """An optional scope. NVTX may add a suffix."""
    is_draft = re.match(r"gpu_model_runner: draft(?:, |$)", name)
    return DraftRange(may_lead=False, is_label=False) if is_draft else None


def label_caveat(name: str) -> str | None:
    if _OLD.match(name):
        return "This vLLM's labels count a later chunk of a long prefill as a decoding request."
    return None
