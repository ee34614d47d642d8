"""The results of `vllm bench serve` and of SGLang's `bench_serving`, as rows of an acceptance."""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from gpuprobe.analysis.setup import Setup
from gpuprobe.engines.arguments import flatten
from gpuprobe.engines.sglang.logs.dialect import SglangDialect
from gpuprobe.model.engine import Engine
from gpuprobe.readers.logs.client_text import without_quotations
from gpuprobe.upgrade.results.latency import Distribution, Latency
from gpuprobe.upgrade.results.replies import message_in
from gpuprobe.upgrade.results.result import Acceptance, Load, Row
from gpuprobe.util.errors import InputError
from gpuprobe.util.masking import mask_setting, mask_text
from gpuprobe.util.words import counted, some_of

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_Figure = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_Metric = Literal["ttft", "itl", "tpot"]
_FEWEST_FOR_P99 = 100
# Without --ignore-eos, or with another seed, the repeats of one load differ a little in length.
_SAME_LENGTH = 0.1
_LONGEST_CAUSE = 200
_RAISED = re.compile(r"^ .*\n(\S.*)", re.MULTILINE)  # It follows a traceback's last frame.
_LOAD_NAMES = {"input_tokens": "in", "output_tokens": "out"}


class Benchmark(msgspec.Struct, kw_only=True):
    """One pass. Which figures it has depends on the release and on --percentile-metrics."""

    duration: Annotated[float, msgspec.Meta(ge=sys.float_info.epsilon, le=1e15)]
    completed: _Count
    failed: _Count | None = None
    model_id: str | None = None
    num_prompts: _Count | None = None
    request_rate: float | str | None = None
    max_concurrency: _Count | None = None
    burstiness: float | None = None
    ramp_up_strategy: str | None = None
    total_input_tokens: _Count | None = None
    total_output_tokens: _Count | None = None
    mean_ttft_ms: _Figure | None = None
    median_ttft_ms: _Figure | None = None
    std_ttft_ms: _Figure | None = None
    p99_ttft_ms: _Figure | None = None
    mean_itl_ms: _Figure | None = None
    median_itl_ms: _Figure | None = None
    std_itl_ms: _Figure | None = None
    p99_itl_ms: _Figure | None = None
    mean_tpot_ms: _Figure | None = None
    median_tpot_ms: _Figure | None = None
    std_tpot_ms: _Figure | None = None
    p99_tpot_ms: _Figure | None = None
    # With --save-detailed or --output-details: one for each request.
    output_lens: list[_Count] | None = None
    itls: list[list[float]] | None = None
    errors: list[str | None] | None = None
    server_info: dict[str, Any] | None = None  # SGLang's

    @property
    def sent(self) -> int | None:
        if self.failed is not None:
            return self.completed + self.failed
        return len(self.errors) if self.errors else self.num_prompts

    @property
    def rate(self) -> float | None:
        try:
            rate = float(self.request_rate or "inf")
        except ValueError:  # SGLang's "trace"
            return None
        return rate if math.isfinite(rate) else None

    @property
    def model(self) -> str | None:
        model = self.model_id or (self.server_info or {}).get("model_path")
        return model if isinstance(model, str) else None

    def samples(self, metric: _Metric) -> int | None:
        if metric == "ttft":
            return self.completed
        if metric == "tpot":
            return sum(length > 1 for length in self.output_lens) if self.output_lens else None
        if not self.itls:
            return None
        errors = self.errors or [None] * len(self.itls)
        return sum(len(gaps) for gaps, error in zip(self.itls, errors, strict=False) if not error)

    def most_samples(self, metric: _Metric) -> int:
        """Exact where the file has the details."""
        gaps = max((self.total_output_tokens or 0) - self.completed, 0)
        return self.samples(metric) or (gaps if metric == "itl" else self.completed)


def as_acceptance(path: Path, results: Sequence[Benchmark]) -> Acceptance:
    if len(models := sorted({result.model for result in results if result.model})) > 1:
        cause = f"it holds results for several models ({some_of(models)})"
        raise InputError(path, cause, "give those of one server at a time")
    groups: list[list[Benchmark]] = []
    for result in results:
        group = next((group for group in groups if _same_load(group[0], result)), None)
        if group is None:
            groups.append(group := [])
        group.append(result)
    rows = [_row(group) for group in groups]
    _name_by_load(rows)
    failure = next((row.reason for row in rows if row.status == "failed"), None)
    return Acceptance(
        verdict="failed" if failure else "unknown",
        message=failure
        or "A benchmark's result holds only latency, so graph replay and answers were not checked.",
        warm=True,
        rows=rows,
        correctness="unknown",
        answers=[],
        setup=_setup(results[-1], models),
        caveats=list(_caveats(results)),
    )


def _setup(result: Benchmark, models: Sequence[str]) -> Setup:
    said = flatten(result.server_info or {})
    settings = SglangDialect().settings(said, Engine()) | (
        {"model": mask_setting("model", models[0])} if models else {}
    )
    if "model_path" not in said or not isinstance(version := said.get("version"), str):
        return Setup(settings=settings or None)
    name = SglangDialect.name
    return Setup(engine=Engine(name, version), versions={name: version}, settings=settings)


def _caveats(results: Sequence[Benchmark]) -> Iterator[str]:
    if any(result.sent is None for result in results):
        yield "The benchmark's file counts only completed requests, so some may have failed."
    if any(result.ramp_up_strategy or result.request_rate == "trace" for result in results):
        yield "The benchmark's rate changed as it ran, so the rate does not describe its load."
    if any(result.rate and result.burstiness not in (None, 1) for result in results):
        yield "The benchmark was given a --burstiness, which is not compared."


def _load(results: Sequence[Benchmark]) -> Load:
    """Lengths are means. A file does not hold its seed."""
    first, pooled = results[0], _latency(results)

    def mean(total: int | None) -> int | None:
        return round(total / pooled.completed) if total and pooled.completed else None

    return Load(
        requests=first.completed if first.sent is None else first.sent,
        concurrency=first.max_concurrency or None,
        rate=first.rate,
        input_tokens=mean(pooled.input_tokens),
        output_tokens=mean(pooled.output_tokens),
        seed=None,
    )


def _same_load(one: Benchmark, other: Benchmark) -> bool:
    a, b = _load([one]), _load([other])
    lengths = (a.input_tokens, b.input_tokens), (a.output_tokens, b.output_tokens)
    return (
        (a.requests, a.concurrency, a.rate) == (b.requests, b.concurrency, b.rate)
        and (one.burstiness, one.ramp_up_strategy) == (other.burstiness, other.ramp_up_strategy)
        and all(math.isclose(x, y, rel_tol=_SAME_LENGTH) for x, y in lengths if x and y)
    )


def _name_by_load(rows: Sequence[Row]) -> None:
    """The rows of a sweep are named by what varies, so that two sweeps pair up."""
    if len(rows) == 1:
        return
    loads = [msgspec.structs.asdict(row.load) for row in rows]
    varying: list[str] = []

    def distinct(names: Sequence[str]) -> int:
        return len({tuple(load[name] for name in names) for load in loads})

    for name in "concurrency", "rate", "requests", "input_tokens", "output_tokens":
        if distinct([*varying, name]) > distinct(varying):
            varying.append(name)
    for number, (row, load) in enumerate(zip(rows, loads, strict=True), 1):
        for name in varying:
            row.name += f" {_LOAD_NAMES.get(name, name)}={load[name] or math.inf:.10g}"
        if distinct(varying) < len(rows):
            row.name += f" #{number}"


def _row(results: Sequence[Benchmark]) -> Row:
    pooled = _latency(results)
    failure = _failure(results, pooled)
    return Row(
        name="bench",
        status="failed" if failure else "unconfirmed",
        reason=failure or "A benchmark's result holds no steps.",
        load=_load(results),
        latency=pooled,
        repeats=[_latency([result]) for result in results],
    )


def _failure(results: Sequence[Benchmark], pooled: Latency) -> str | None:
    if not pooled.failed:
        return None if all(r.completed for r in results) else "A pass completed no request."
    errors = (error.strip() for result in results for error in result.errors or () if error)
    cause = _cause(next(errors, ""))
    sent = counted(pooled.completed + pooled.failed, "request")
    return f"{pooled.failed:,} of {sent} failed" + (f": {cause}" if cause else ".")


def _cause(error: str) -> str:
    """The benchmarks keep a whole traceback, or the server's reply. Either may quote a prompt."""
    status, is_reply, body = error.partition(": {")
    if is_reply and "\n" not in status:
        line = f"{status}: {message_in(('{' + body).encode(errors='replace'))}".partition("\n")[0]
    else:
        raised = _RAISED.findall(error) if error.startswith("Traceback") else []
        line = raised[-1] if raised else error.partition("\n")[0]
    return without_quotations(mask_text(line)[:_LONGEST_CAUSE])[0]


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _latency(results: Sequence[Benchmark]) -> Latency:
    completed, duration = sum(r.completed for r in results), sum(r.duration for r in results)
    sent = _total([result.sent for result in results])
    read = _total([result.total_input_tokens for result in results])
    written = _total([result.total_output_tokens for result in results])

    def per_second(count: int | None) -> float | None:
        return count / duration if count else None

    return Latency(
        completed=completed,
        failed=None if sent is None else max(sent - completed, 0),
        duration_s=duration,
        input_tokens=read,
        output_tokens=written,
        ttft_ms=_distribution(results, "ttft"),
        itl_ms=_distribution(results, "itl"),
        tpot_ms=_distribution(results, "tpot"),
        request_throughput=per_second(completed),
        output_throughput=per_second(written),
        total_token_throughput=per_second(_total([read, written])),
    )


def _distribution(results: Sequence[Benchmark], metric: _Metric) -> Distribution | None:
    """Means and deviations can be pooled from summaries, and percentiles cannot."""

    def figures(name: str) -> list[Any]:
        return [getattr(result, f"{name}_{metric}_ms") for result in results]

    # With no sample, the benchmarks write zeros.
    results = [r for r, mean in zip(results, figures("mean"), strict=True) if mean and r.completed]
    if not results:
        return None
    means, deviations = figures("mean"), figures("std")
    samples = _total([result.samples(metric) for result in results])
    weights = [max(result.most_samples(metric), 1) for result in results]
    if len(results) == 1:
        p99 = figures("p99")[0] if weights[0] >= _FEWEST_FOR_P99 else None
        return Distribution(samples, means[0], figures("median")[0], deviations[0], p99)
    shares = [weight / sum(weights) for weight in weights]
    mean = sum(share * part for share, part in zip(shares, means, strict=True))
    parts = zip(shares, means, deviations, strict=True)
    variances = (share * (std**2 + (part - mean) ** 2) for share, part, std in parts)
    std = None if None in deviations else math.sqrt(sum(variances))
    return Distribution(samples, mean, None, std, None)
