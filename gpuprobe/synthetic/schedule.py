"""A tensor-parallel decode run, built from the durations that the analysis must find again.

Each operation is laid down after idle time of stated causes. The answers are the sums of those
inputs: nothing here looks at the finished timeline, or shares code with the analysis.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuprobe.util.columns import Bools, Ints

US = 1000
KERNEL_NAMES = (
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
    "synthetic_rms_norm_kernel",
    "synthetic_gemm_kernel",
    "synthetic_attention_kernel",
    "synthetic_prepare_inputs_kernel",
    "synthetic_sampler_kernel",
)
ALLREDUCE, _NORM, _GEMM, _ATTENTION, _PREPARE, _SAMPLER = range(len(KERNEL_NAMES))
_LAYER = (_NORM, _GEMM, _ATTENTION, _GEMM, _NORM, _GEMM, ALLREDUCE)
_MEAN_NS = np.array([0, 2 * US, 17 * US, 14 * US, 3 * US, 9 * US])
_LOOSE_BEFORE, _LOOSE_AFTER = 8, 22


@dataclass(frozen=True)
class Scenario:
    path: Literal["full", "piecewise", "eager"] = "full"
    ranks: int = 8
    steps: int = 12
    allreduces: int = 157
    allreduce_bytes: int = 12288
    transfer_ns: int = 48 * US
    slow_rank: int = 5  # its kernels take longer, so the others wait for it
    slowdown: float = 1.2
    requests: int = 1
    seed: int = 0


@dataclass(frozen=True)
class Schedule:
    """Times are indexed [step, rank, operation], and answers [step, rank]."""

    scenario: Scenario
    kernel: Ints  # for each operation of a step, its index in KERNEL_NAMES
    in_graph: Bools
    first_of_launch: Bools  # the operation has a call of its own, and is not a graph's later node
    marker_start: Ints
    marker_end: Ints
    call_start: Ints  # these two mean something only where first_of_launch
    call_end: Ints
    start: Ints
    end: Ints
    answers: dict[str, Ints]

    @property
    def label(self) -> str:
        requests = self.scenario.requests
        return f"execute_context_0(0)_generation_{requests}({requests})"


def _layout(scenario: Scenario) -> tuple[Ints, Bools, Bools]:
    kernel = np.array(
        [_PREPARE] * _LOOSE_BEFORE + [*_LAYER] * scenario.allreduces + [_SAMPLER] * _LOOSE_AFTER
    )
    in_graph = (kernel < _PREPARE) & (scenario.path != "eager")
    if scenario.path == "piecewise":
        in_graph &= kernel != _ATTENTION
    return kernel, in_graph, ~(in_graph & np.roll(in_graph, 1))


def build_schedule(scenario: Scenario) -> Schedule:
    kernel, in_graph, first = _layout(scenario)
    shape = (scenario.steps, scenario.ranks, len(kernel))
    random = np.random.default_rng(scenario.seed)

    def about(mean: Ints | int, size: tuple[int, ...] = shape) -> Ints:
        return (mean * random.uniform(0.85, 1.15, size)).astype(np.int64)

    nodes = np.bincount(np.cumsum(first))[np.cumsum(first)]
    between = about(350 * US, shape[:2])
    dispatch = about(9 * US) * first
    launch = about(np.where(in_graph, 5 * US + nodes * US // 4, 4 * US)) * first
    queued = about(600) * ~first
    compute = about(_MEAN_NS[kernel])
    slow = np.arange(scenario.ranks) == scenario.slow_rank
    compute[:, slow] = compute[:, slow] * scenario.slowdown
    # Past the last allreduce the ranks run alike, so that they begin each step together.
    for column in (dispatch, launch, queued, compute):
        column[..., -_LOOSE_AFTER:] = column[:, :1, -_LOOSE_AFTER:]

    # An allreduce ends for all ranks at once: its transfer time after the last has arrived.
    is_allreduce = kernel == ALLREDUCE
    idle = dispatch + launch + queued
    idle[..., 0] += between
    alone = np.cumsum(idle + compute, axis=2)[..., is_allreduce]
    arrival = np.diff(alone, axis=2, prepend=0)
    wait = arrival.max(axis=1, keepdims=True) - arrival
    transfer = about(scenario.transfer_ns, (scenario.steps, 1, scenario.allreduces))
    duration = compute.copy()
    duration[..., is_allreduce] = wait + transfer

    end = np.cumsum(idle + duration, axis=2)
    wall = end[..., -1].copy()
    step_begins = 1000 * US + np.cumsum(wall, axis=0) - wall
    end += step_begins[..., None]
    start = end - duration
    call_start = start - launch
    last_to_arrive = (wait == 0) & ((wait == 0).sum(axis=1, keepdims=True) == 1)

    per_step = {
        "wall_ns": wall,
        "compute_ns": compute.sum(axis=2),
        "comm_transfer_ns": transfer.sum(axis=2),
        "comm_wait_ns": wait.sum(axis=2),
        "queued_gap_ns": queued.sum(axis=2),
        "launch_ns": launch.sum(axis=2),
        "dispatch_ns": dispatch.sum(axis=2),
        "between_steps_ns": between,
        "allreduce_ns": (wait + transfer).sum(axis=2),
        "allreduces_last": last_to_arrive.sum(axis=2),
        "allreduces": scenario.allreduces,
        "collectives_in_graph": (is_allreduce & in_graph).sum(),
        "graph_launches": (first & in_graph).sum(),
        "kernel_launches": (~in_graph).sum(),
    }
    return Schedule(
        scenario=scenario,
        kernel=kernel,
        in_graph=in_graph,
        first_of_launch=first,
        marker_start=step_begins + between,
        marker_end=end[..., -_LOOSE_AFTER - 1],  # As vLLM's does, before the sampler.
        call_start=call_start,
        call_end=start - US // 2,
        start=start,
        end=end,
        answers={
            name: np.broadcast_to(np.asarray(values, np.int64), shape[:2])
            for name, values in per_step.items()
        },
    )
