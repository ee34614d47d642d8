"""Synthetic runs and results to compare."""

import msgspec
import numpy as np

from gpuprobe.analysis.setup import Setup
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.trace import CallKind, Calls, Operations, Process, Ranges, Trace
from gpuprobe.upgrade.diff.allowances import Allow
from gpuprobe.upgrade.diff.document import compare
from gpuprobe.upgrade.diff.sides import Side, side_of_analysis, side_of_result
from gpuprobe.upgrade.results.latency import Distribution, Latency
from gpuprobe.upgrade.results.result import KIND_OF_ROW, Acceptance, Load, Row
from tests.support.served_steps import US, Served, vllm
from tests.support.timelines import ALLREDUCE, DECODE

LOAD = Load(requests=8, concurrency=4, rate=None, input_tokens=64, output_tokens=32, seed=0)


def side(*ranks, **trace):
    processes = [rank if isinstance(rank, Process) else rank.build() for rank in ranks]
    return side_of_analysis("run", analyse(Trace(processes, **{"engine": vllm()} | trace)))


def diff(old, new, *allows, limit=5):
    old, new = (run if isinstance(run, Side) else side(run) for run in (old, new))
    return compare(old, new, limit, [Allow.parse(text) for text in allows])


def row_of(comparison, name):
    (row,) = [row for row in comparison.rows if row.name == name]
    return row


def verdicts(row):
    return {judgement.subject: judgement.verdict for judgement in row.judgements}


def drifting(random, steps, spread, correlation=0.8):
    """A factor about 1, of which each step keeps most of the last one's."""
    noise = random.standard_normal(steps)
    for step in range(1, steps):
        noise[step] = correlation * noise[step - 1] + (1 - correlation**2) ** 0.5 * noise[step]
    return 1 + spread * noise


def noisy_ranks(seed, steps=300, ranks=2, **factors):
    """Timed decode steps of 20 ms. Every part drifts, with the GPU's clock and by itself."""
    random = np.random.default_rng(seed)
    clock = drifting(random, steps, 0.02)

    def times(name, usual, spread):
        scale = usual * US * factors.get(name, 1)
        return (scale * clock * drifting(random, steps, spread)).astype(np.int64)

    transfer = times("allreduce", 7500, 0.05)
    host, launch = times("host", 400, 0.2), times("launch", 700, 0.1)
    computes = [times(f"compute{rank}", 11_000, 0.01) for rank in range(ranks)]
    wall = host + launch + np.max(computes, axis=0) + transfer
    end = np.cumsum(wall)
    marker, index = end - wall + host, np.arange(steps)
    return [
        Process(
            pid=rank + 1,
            rank=rank,
            names=[DECODE, "gemm", ALLREDUCE],
            ranges=Ranges.of(steps, start=marker, end=marker + 9, closed=1, name=0),
            calls=Calls.of(
                steps,
                start=marker,
                end=marker + launch,
                kind=CallKind.GRAPH,
                count=1,
                correlation=index,
            ),
            operations=Operations.of(
                2 * steps,
                start=np.r_[marker + launch, marker + launch + compute],
                end=np.r_[marker + launch + compute, end],
                kind=0,
                stream=7,
                correlation=np.r_[index, index],
                name=np.repeat([1, 2], steps),
            ),
        )
        for rank, compute in enumerate(computes)
    ]


def latency(tpot=10.0, ttft=50.0, std=None):
    def about(mean):
        return Distribution(8, mean, mean, std, None)

    rate = 4000 / tpot
    return Latency(
        completed=8,
        failed=0,
        duration_s=256 / rate,
        input_tokens=512,
        output_tokens=256,
        ttft_ms=about(ttft),
        itl_ms=about(tpot),
        tpot_ms=about(tpot),
        request_throughput=rate / 32,
        output_throughput=rate,
        total_token_throughput=3 * rate,
    )


def workload(name, path=None, period=10_000, tpot=10.0, ttft=50.0, steps=None, **fields):
    kind = KIND_OF_ROW.get(name, "decode")
    path = path or ("piecewise" if kind == "mixed" else "full")
    steps = steps or Served().steps(40, path, requests=4, period=period, kind=kind)
    sample = side(steps).rows[0].steps
    repeats = [latency(tpot * factor, ttft * factor) for factor in (0.999, 1, 1.001)]
    given = {"status": "exercised", "load": LOAD, "steps": sample, "repeats": repeats}
    return Row(name=name, **given | {"latency": latency(tpot, ttft)} | fields)


def acceptance(*rows, **fields):
    """Healthy, but for the rows that are given."""
    every = {name: workload(name) for name in KIND_OF_ROW} | {row.name: row for row in rows}
    given = {"verdict": "passed", "message": "", "warm": False, "correctness": "passed"}
    given |= {"answers": [], "setup": Setup(engine=vllm()), "synthetic": True}
    return Acceptance(**given | {"rows": list(every.values())} | fields)


def accepted(*rows, **fields):
    stored = msgspec.json.encode(acceptance(*rows, **fields))
    return side_of_result("result", msgspec.json.decode(stored, type=Acceptance))
