"""What to measure: the message sizes, from the options or from a run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import msgspec

from gpuprobe.hardware.allreduce.result import Phase
from gpuprobe.util.errors import GpuprobeError

if TYPE_CHECKING:
    from gpuprobe.analysis.findings.floor import RunAllreduces

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
# What is assumed, and said to be, of a model that was not described: 78 layers, 6,144 wide.
_HIDDEN, _ALLREDUCES = 6144, 157
_BATCHES, _PREFILL_TOKENS, _PREFILL_BYTES = (1, 8, 64), 2048, 32 << 20
_LARGEST_BYTES = 4 << 30
_MOST_SIZES = 8  # of one kind of step


class Size(msgspec.Struct):
    phase: Phase
    tokens: int | None
    bytes: int
    per_step: float | None = None  # where a decode step's allreduces have several sizes


class Sizes(msgspec.Struct):
    sizes: list[Size]  # The first, a decode size, ranks a sweep.
    allreduces: float  # in a decode step
    caveats: list[str]


class Plan(Sizes):
    backend: Literal["nccl", "gloo"]
    dtype: str
    ranks: int | None  # null for every visible GPU
    graphs: bool
    rounds: int | None  # of a sweep
    duration: float
    timeout: float
    share: bool


def choose_sizes(
    run: "Sequence[RunAllreduces]",
    hidden: int | None,
    batches: Sequence[int],
    prefill: int | None,
    allreduces: int | None,
    dtype: str,
    sweep: bool,
) -> Sizes:
    """`run` has an entry for each kind of step with allreduces. The options outrank it."""
    element, caveats = ELEMENT_BYTES[dtype], []
    decode = next((kind for kind in run if kind.kind in ("decode", "unknown")), None)
    other = next((kind for kind in run if kind.kind in ("prefill", "mixed")), None)
    if not (run or hidden):
        hidden = _HIDDEN
        caveats.append(f"A hidden size of {hidden:,} was assumed; give --hidden or --from.")
    seen = (
        kind.bytes / kind.tokens for kind in (decode, other) if kind and kind.bytes and kind.tokens
    )
    token_bytes = hidden * element if hidden else next(seen, None)

    def whole(size: float) -> int:
        if size > _LARGEST_BYTES:
            raise GpuprobeError(
                f"a message of {size:,.0f} bytes is over 4 GiB; give fewer tokens or a smaller "
                "--hidden"
            )
        return max(round(size / element), 1) * element

    def of_tokens(phase: Phase, tokens: int) -> Size:
        if token_bytes is None:
            raise GpuprobeError(
                "--from: the run does not show the message size per token; add --hidden N, the "
                "hidden_size in the model's config.json"
            )
        return Size(phase, tokens, whole(tokens * token_bytes))

    def as_in_run(phase: Phase, kind: "RunAllreduces | None") -> list[Size]:
        if not (kind and kind.bytes) or (hidden and kind.tokens):
            return [of_tokens(phase, kind.tokens)] if kind and kind.tokens else []
        if kind.size_is_mean:
            caveats.append(
                f"The run gives only the sum of a {phase} step's sizes, so they are assumed to be "
                "equal."
            )
        if len(kind.shares) > _MOST_SIZES:
            caveats.append(
                f"A {phase} step has {len(kind.shares):,} sizes, and only the commonest "
                f"{_MOST_SIZES} are timed."
            )
        shares = list(kind.shares.items())[:_MOST_SIZES]
        is_split = phase == "decode" and len(shares) > 1
        calls = allreduces or kind.per_step
        return [
            Size(phase, kind.tokens, whole(size), round(calls * share, 6) if is_split else None)
            for size, share in shares
        ]

    sizes = [] if batches else as_in_run("decode", decode)
    sizes = sizes or [of_tokens("decode", tokens) for tokens in batches or _BATCHES]
    large = [of_tokens("prefill", prefill)] if prefill else as_in_run("prefill", other)
    if sweep and not (prefill or any(one.bytes > max(s.bytes for s in sizes) for one in large)):
        # A short prompt says nothing of what a setting does to large messages.
        by_tokens = [of_tokens("prefill", _PREFILL_TOKENS)] if token_bytes else []
        large += by_tokens or [Size("prefill", None, _PREFILL_BYTES)]
    count = allreduces or next((kind.per_step for kind in (decode, other) if kind), None)
    if count is None:
        caveats.append(
            f"{_ALLREDUCES} allreduces a step were assumed; give --allreduces (twice the layers, "
            "plus one) or --from."
        )
    backends = {name for kind in run for name in kind.backends} - {"NCCL"}
    if backends:
        caveats.append(
            f"The run has allreduces by {' and '.join(sorted(backends))} kernels, which this does "
            "not measure and NCCL's variables do not change."
        )
    distinct = {(size.phase, size.bytes): size for size in sizes + large}
    return Sizes(list(distinct.values()), count or _ALLREDUCES, caveats)
