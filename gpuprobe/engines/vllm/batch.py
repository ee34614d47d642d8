"""What a vLLM step holds, and why its dispatcher chose as it did."""

from __future__ import annotations

from typing import Any, NamedTuple

PATH_OF_MODE = {"FULL": "full", "PIECEWISE": "piecewise", "NONE": "eager"}
ANY_WIDTH = 0


class Batch(NamedTuple):
    kind: str = "unknown"
    requests: int | None = None
    tokens: int | None = None
    request_waiting: bool | None = None
    uniform_decode: bool = False
    encoder_input: bool = False


class GraphLimits(NamedTuple):
    mode: str
    enforce_eager: bool
    max_tokens: int
    encoder_decoder: bool
    follows_other_ranks: bool


class Captured(NamedTuple):
    """The largest graphs that the runner has, in tokens."""

    full: dict[int, int]  # by tokens per request
    piecewise: int
    uneven_drafts: bool  # Adaptive verification's full graphs take drafts of any lengths.


def read_batch(output: Any) -> Batch:
    """From a SchedulerOutput."""
    scheduled, tokens = output.num_scheduled_tokens, output.total_num_scheduled_tokens
    if not tokens:
        return Batch("empty", 0, 0, False)
    cached, drafts = output.scheduled_cached_reqs, output.scheduled_spec_decode_tokens
    requests = len(scheduled)
    prefilling = 0
    for new in output.scheduled_new_reqs:
        prefilling += not _arrives_decoding(new, scheduled, drafts)
    if tokens != requests + sum(map(len, drafts.values())) or not all(cached.num_output_tokens):
        # A preempted request has output already, and gives itself away by its many tokens.
        prefilling += sum(
            outputs == 0 or scheduled[request] - len(drafts.get(request, ())) > 1
            for request, outputs in zip(cached.req_ids, cached.num_output_tokens, strict=True)
        )
    kind = "decode" if not prefilling else "prefill" if prefilling == requests else "mixed"
    # In half the time that a set of them takes.
    uniform = not prefilling and (
        not drafts or [*scheduled.values()].count(tokens // requests) == requests
    )
    waiting, encoder_input = bool(cached.req_ids), bool(output.scheduled_encoder_inputs)
    # In half the time that Batch(...) takes.
    return tuple.__new__(Batch, (kind, requests, tokens, waiting, uniform, encoder_input))


def context_tokens(output: Any) -> int:
    """Under async scheduling, drafts that are still being verified count as accepted."""
    total = sum(output.scheduled_cached_reqs.num_computed_tokens, output.total_num_scheduled_tokens)
    for new in output.scheduled_new_reqs:
        total += new.num_computed_tokens
    return total


def _arrives_decoding(request: Any, scheduled: dict[str, int], drafts: dict[str, Any]) -> bool:
    """A request whose cache came from a prefill instance has one token left to compute.

    vLLM runs that as a decode, and may pad it with drafts to the width of the others.
    """
    return (
        getattr(request, "num_computed_tokens", 0) > 0
        and scheduled[request.req_id] - len(drafts.get(request.req_id, ())) == 1
        and getattr(request, "pooling_params", None) is None
    )


def is_warm_up(output: Any) -> bool:
    prefixes = ("_warmup_", "_v2_mixed_warmup")
    return any(request.startswith(prefixes) for request in output.num_scheduled_tokens)


def read_limits(config: Any) -> GraphLimits:
    """From a VllmConfig, once the worker has resolved its mode."""
    compilation = config.compilation_config
    return GraphLimits(
        mode=compilation.cudagraph_mode.name,
        enforce_eager=bool(config.model_config.enforce_eager),
        max_tokens=max(compilation.cudagraph_capture_sizes or [0]),
        encoder_decoder=bool(config.model_config.is_encoder_decoder),
        # With LoRA, a missing graph for the adapter count would explain it as well.
        follows_other_ranks=config.parallel_config.data_parallel_size > 1
        and config.lora_config is None,
    )


def reason_for(
    choice: str, batch: Batch, limits: GraphLimits, cascade: bool, captured: Captured | None = None
) -> str | None:
    """vLLM gives no reason, so its rules are retraced, in its order."""
    if choice == "FULL":
        return "graph-matches"
    if limits.mode == "NONE":
        return "enforce-eager" if limits.enforce_eager else "graphs-off"
    if batch.tokens is None:
        return None
    if batch.tokens > limits.max_tokens:
        return "above-capture-size"
    if choice == "PIECEWISE" and limits.mode == "PIECEWISE":
        return "piecewise-mode"
    fits_decode = batch.uniform_decode or bool(
        captured and captured.uneven_drafts and batch.kind == "decode"
    )
    if not fits_decode and (choice == "PIECEWISE" or limits.mode == "FULL_DECODE_ONLY"):
        return "not-uniform-decode"
    if batch.encoder_input and limits.encoder_decoder:
        return "encoder-input"
    if cascade:
        return "cascade-attention"
    if not limits.follows_other_ranks:
        return "no-graph-for-batch"
    if captured and choice == _choice_alone(batch, limits, captured, fits_decode):
        return "no-graph-for-batch"
    return "data-parallel"


def _choice_alone(batch: Batch, limits: GraphLimits, captured: Captured, fits_decode: bool) -> str:
    """What this rank would have chosen with no peers."""
    tokens, largest = batch.tokens or 0, 0
    if fits_decode or limits.mode == "FULL":
        largest = captured.full.get(ANY_WIDTH, 0)
    if batch.uniform_decode and batch.requests:
        largest = max(largest, captured.full.get(tokens // batch.requests, 0))
    return "FULL" if tokens <= largest else "PIECEWISE" if tokens <= captured.piecewise else "NONE"
