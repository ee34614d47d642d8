"""Plans for synthetic runs, and those runs with a plan's changes made."""

from dataclasses import replace

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.loading import Given, Input
from gpuprobe.model.floor import Floor, Point
from gpuprobe.model.selection import Choice
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule

SMALL = Scenario(steps=5, layers=12, slow_rank=1)
BENCHMARK_NS = {2: 9_000, 4: 16_000, 8: 30_000}


def benchmark(times=BENCHMARK_NS):
    points = [Point(ranks, 12288, "graph", ns, tokens=1) for ranks, ns in times.items()]
    return Floor("nccl-tests", points, [], [])


def analysis_of(folder, scenario, model=True, bandwidth=None, **written):
    number = len(list(folder.iterdir()))
    trace, config = folder / f"{number}.sqlite", folder / f"{number}.json"
    write_nsys(build_schedule(scenario), trace, **written)
    scenario.model.write_config(config)
    given = Given.read(config if model else None, bandwidth, None, None)
    return Input([trace], None, Choice(), given).summary


def case_of(folder, scenario, floor=None, **options):
    return Case(analysis_of(folder, scenario, **options), floor)


def step_ns(scenario):
    """By the generator alone, and with other random times than the run that was analysed."""
    schedule = build_schedule(replace(scenario, seed=scenario.seed + 1))
    return float(np.median(schedule.answers["wall_ns"]))


def with_change(scenario, change, times=BENCHMARK_NS):
    """It takes only what the change is, and none of the plan's figures."""
    if change.id == "operator-bandwidth":
        shares = scenario.shares_of_peak
        best = dict.fromkeys(change.operators, max(shares.values()))
        return replace(scenario, shares_of_peak=shares | best)
    size = change.tensor_parallel
    fields = {
        "replay-graphs": {"path": "full"},
        "late-rank": {"slowdown": 1},
        "allreduce-floor": {"transfer_ns": times.get(scenario.ranks)},
        "fewer-weight-bytes": {"weight_bits": change.weight_bits},
        "tensor-parallel": {"ranks": size, "transfer_ns": times.get(size, 0)},
    }
    return replace(scenario, **fields[change.id])
