"""The names that engines and profilers give to their step ranges."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gpuprobe.columns import UNKNOWN
from gpuprobe.vocabulary import StepKind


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
_LEADING_TOKENS = re.compile(rf"(?:sq)?({_COUNT})")
_SGLANG = re.compile(rf"step\[(?P<mode>[A-Z_0-9]+)(?: bs=(?P<requests>{_COUNT}))?")
_SGLANG_TOKENS = re.compile(rf" toks=({_COUNT})")
_SGLANG_KINDS = {
    "DECODE": StepKind.DECODE,
    "EXTEND": StepKind.PREFILL,
    "MIXED": StepKind.MIXED,
    "TARGET_VERIFY": StepKind.DECODE,
    "IDLE": StepKind.DUMMY,
}


def _vllm(name: str) -> Label | None:
    match = _VLLM.match(name) or OLD_VLLM.match(name)
    if not match:
        return None
    prefilling, decoding = int(match["prefilling"]), int(match["decoding"])
    if prefilling:
        kind = StepKind.MIXED if decoding else StepKind.PREFILL
    else:
        kind = StepKind.DECODE if decoding else StepKind.EMPTY
    return Label(kind, prefilling + decoding, _vllm_tokens(match), owns_until_next=True)


def _vllm_tokens(match: re.Match[str]) -> int:
    if match.re is OLD_VLLM:
        return UNKNOWN
    if match["tokens"]:
        return int(match["tokens"])
    first, second = (_LEADING_TOKENS.match(match[part]) for part in ("first", "second"))
    return int(first[1]) + int(second[1]) if first and second else UNKNOWN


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
