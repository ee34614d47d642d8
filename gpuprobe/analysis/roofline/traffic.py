"""The bytes that each step must read: its weights, its KV cache and its states.

Activations are left out, so the least of a range is a true lower bound.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.compute import Floats
from gpuprobe.model.engine import Engine
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.weights import LayerWeights, Weight, Weights
from gpuprobe.util.columns import Bools

OUTSIDE = -1
MOST_DECODE_TOKENS = 16  # of a request in one step, with its drafts


@dataclass(frozen=True)
class Batches:
    """A value for each step, or None unless all are known."""

    requests: Floats | None
    tokens: Floats | None  # with padding, which the matrix products also run on
    context: Floats | None
    replicas: int  # whose tokens reach the same experts
    tokens_are_assumed: bool  # to be one for each request

    @classmethod
    def of(cls, rank: Rank, rows: Bools, engine: Engine) -> "Batches":
        def known(*names: str) -> Floats | None:
            values = np.max([rank.steps[name][rows] for name in names], axis=0)
            return values.astype(float) if (values > 0).all() else None

        replicas = max(engine.data_parallel or 1, engine.attention_groups or 1)
        requests, tokens, is_assumed = known("requests"), known("tokens", "padded_tokens"), False
        is_decode = (rank.steps["kind"][rows] == StepKind.DECODE).all()
        if tokens is None and requests is not None and is_decode:
            is_assumed = engine.tokens_per_request is None
            tokens = requests * (engine.tokens_per_request or 1)
        return cls(requests, tokens, known("context_tokens"), replicas, is_assumed)


class Read(NamedTuple):
    """Of one operator in one layer. The bytes are for each step, or for all alike."""

    layer: int  # on this rank, or OUTSIDE
    operator: str
    least: Floats | float | None  # None if it is not known
    most: Floats | float | None
    weight: Weight | None = None
    # That pass through each weight it reads. Enough of them make it bound by arithmetic.
    tokens: float | None = None


def reads_of(weights: Weights, batches: Batches) -> Iterator[Read]:
    tokens, requests = known_mean(batches.tokens), known_mean(batches.requests)
    for number, layer in enumerate(weights.layers):
        for operator, weight in layer.operators.items():
            if operator == "experts" and layer.experts:
                yield _experts(number, layer, batches)
            elif operator not in ("attention", "linear_attention"):
                yield Read(number, operator, weight.bytes, weight.bytes, weight, tokens)
        if layer.mixer == "linear":
            yield _state(number, layer, batches)
        elif layer.mixer:
            yield _kv_cache(number, layer, batches)
    for operator, weight in weights.outside_layers.items():
        if operator != "embedding":  # It is looked up, and not read.
            # Of a prompt, only the last token gets logits.
            is_prompt = tokens and requests and tokens > MOST_DECODE_TOKENS * requests
            passing = requests if operator == "lm_head" and is_prompt else tokens
            yield Read(OUTSIDE, operator, weight.bytes, weight.bytes, weight, passing)


def known_mean(values: Floats | None) -> float | None:
    return None if values is None else float(values.mean())


def _experts(number: int, layer: LayerWeights, batches: Batches) -> Read:
    """Under expert parallelism this is the mean rank's part, and the busiest reads no less."""
    weight, experts = layer.operators["experts"], layer.experts
    assert experts
    least = weight.bytes * experts.per_token / experts.total
    if batches.tokens is None:
        return Read(number, "experts", least, weight.bytes, weight)
    choices = batches.tokens * batches.replicas * experts.per_token
    chosen = choices.clip(max=experts.total)
    most = weight.bytes * chosen / experts.total
    return Read(number, "experts", least, most, weight, float((choices / chosen).mean()))


def _kv_cache(number: int, layer: LayerWeights, batches: Batches) -> Read:
    each, context, requests = layer.kv_bytes_per_token, batches.context, batches.requests
    if each is None or context is None:
        return Read(number, "attention", None, None)
    least = most = context
    if layer.window:
        # Only the sum of the lengths is known: one request may hold nearly all of it.
        least = context.clip(max=layer.window)
        most = context if requests is None else context.clip(max=layer.window * requests)
    return Read(number, "attention", each * least, each * most)


def _state(number: int, layer: LayerWeights, batches: Batches) -> Read:
    if layer.state_bytes is None or batches.requests is None:
        return Read(number, "linear_attention", None, None)
    read_and_written = 2 * layer.state_bytes * batches.requests
    return Read(number, "linear_attention", read_and_written, read_and_written)
