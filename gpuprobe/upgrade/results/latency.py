"""Latency and throughput, as `vllm bench serve` defines them."""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

_SAMPLES_FOR_P99 = 100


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


class Timed(msgspec.Struct):
    """A streamed request that succeeded. Times are seconds, and counts are the server's."""

    sent: float
    arrivals: list[float] = []  # of each chunk with tokens; one may hold several
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


def measure(requests: Sequence[Timed], failed: int, duration_s: float) -> Latency:
    inputs = _total(request.input_tokens for request in requests)
    outputs = _total(request.output_tokens for request in requests)
    total = None if inputs is None or outputs is None else inputs + outputs
    return Latency(
        completed=len(requests),
        failed=failed,
        duration_s=duration_s,
        input_tokens=inputs,
        output_tokens=outputs,
        ttft_ms=_distribution(r.arrivals[0] - r.sent for r in requests),
        itl_ms=_distribution(gap for r in requests for gap in np.diff(r.arrivals)),
        tpot_ms=_distribution(
            (r.arrivals[-1] - r.arrivals[0]) / (r.output_tokens - 1)
            for r in requests
            if r.output_tokens and r.output_tokens > 1
        ),
        request_throughput=len(requests) / duration_s if requests else None,
        output_throughput=None if outputs is None else outputs / duration_s,
        total_token_throughput=None if total is None else total / duration_s,
    )


def _total(counts: Iterable[int | None]) -> int | None:
    every = list(counts)
    return None if not every or None in every else sum(filter(None, every))


def _distribution(seconds: Iterable[float]) -> Distribution | None:
    ms = 1000 * np.fromiter(seconds, float)
    if not len(ms):
        return None
    p99 = float(np.percentile(ms, 99)) if len(ms) >= _SAMPLES_FOR_P99 else None
    return Distribution(len(ms), float(ms.mean()), float(np.median(ms)), float(ms.std()), p99)
