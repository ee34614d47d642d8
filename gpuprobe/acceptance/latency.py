"""Latency and throughput, as `vllm bench serve` defines them."""

import msgspec


class Distribution(msgspec.Struct):
    """In milliseconds."""

    samples: int | None
    mean: float
    median: float | None
    std: float | None
    p99: float | None  # null under 100 samples


class Latency(msgspec.Struct, kw_only=True):
    """Of one pass over a workload, or of several pooled. Failed requests count in nothing else."""

    completed: int
    failed: int | None
    duration_s: float
    input_tokens: int | None
    output_tokens: int | None
    ttft_ms: Distribution | None
    itl_ms: Distribution | None
    tpot_ms: Distribution | None
    request_throughput: float | None
    output_throughput: float | None
    total_token_throughput: float | None
