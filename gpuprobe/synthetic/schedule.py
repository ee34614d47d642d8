"""A tensor-parallel decode run, built from the durations that the analysis must find again.

Each operation is laid down after idle time of stated causes. The answers are the sums of those
inputs, and of the waits that they lead to. Nothing here shares code with the analysis.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gpuprobe.synthetic.transformer import COLLECTIVE, PREPARE, Transformer
from gpuprobe.util.columns import Bools, Ints

US = 1000
_GEMM = "synthetic_gemm_kernel"
# Each operator's kernel, and the time that it takes besides reading its bytes.
_KERNELS = {
    COLLECTIVE: ("ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)", 0),
    PREPARE: ("synthetic_prepare_inputs_kernel", 3 * US),
    "embedding": ("synthetic_embedding_kernel", 3 * US),
    "norm": ("synthetic_rms_norm_kernel", 3 * US),
    "qkv_proj": (_GEMM, 0),
    "rope": ("synthetic_rotary_embedding_kernel", 3 * US),
    "kv_write": ("synthetic_reshape_and_cache_kernel", 2 * US),
    "attention": ("synthetic_attention_kernel", 22 * US),
    "o_proj": (_GEMM, 0),
    "gate_up_proj": (_GEMM, 0),
    "activation": ("synthetic_silu_and_mul_kernel", 3 * US),
    "down_proj": (_GEMM, 0),
    "lm_head": (_GEMM, 0),
    "sampler": ("synthetic_sampler_kernel", 9 * US),
}
KERNEL_NAMES = tuple(dict.fromkeys(name for name, _ in _KERNELS.values()))
ALLREDUCE = 0
SHARES_OF_PEAK = {
    "qkv_proj": 0.30,
    "attention": 0.50,
    "o_proj": 0.20,
    "gate_up_proj": 0.50,
    "down_proj": 0.32,
    "lm_head": 0.85,
}
_NEVER_CAPTURED = (PREPARE, "lm_head", "sampler")
_BETWEEN_PIECES = ("kv_write", "attention")
_KERNEL_SPREAD, _OTHER_SPREAD = 0.05, 0.15


@dataclass(frozen=True)
class Scenario:
    path: Literal["full", "piecewise", "eager"] = "full"
    ranks: int = 8
    steps: int = 12
    layers: int = 78
    weight_bits: Literal[16, 8, 4] = 16
    peak_bytes_per_s: float = 1792e9
    shares_of_peak: Mapping[str, float] = field(default_factory=SHARES_OF_PEAK.copy)
    transfer_ns: int = 48 * US
    dispatch_ns: int = 9 * US  # of host time before each launch
    slow_rank: int = 5  # its kernels take longer, so the others wait for it
    slowdown: float = 1.2
    requests: int = 1
    context_tokens: int = 2048  # of each request
    shows_context: bool = True  # in each step's label, as vLLM's detailed form does
    # The host launches without waiting for the GPU, so launches hide behind kernels. The causes
    # of idle time are then not among the answers.
    host_runs_ahead: bool = False
    product_startup_ns: int = 0  # that each matrix product takes besides reading its bytes
    seed: int = 0

    @property
    def model(self) -> Transformer:
        return Transformer(self.layers, self.weight_bits)

    @property
    def allreduces(self) -> int:
        return 2 * self.layers + 1 if self.ranks > 1 else 0

    @property
    def allreduce_bytes(self) -> int:
        return self.requests * self.model.hidden * 2

    @property
    def bytes_read(self) -> dict[str, float]:
        """By one kernel of an operator, on one rank."""
        return self.model.bytes_read(self.ranks, self.requests * self.context_tokens)

    def kernel_ns(self, operator: str) -> float:
        """The mean, on a rank that is not slow."""
        rate = self.peak_bytes_per_s * self.shares_of_peak.get(operator, 1)
        name, fixed = _KERNELS[operator]
        fixed += self.product_startup_ns * (name == _GEMM)
        return fixed + self.bytes_read.get(operator, 0) / rate * 1e9


@dataclass(frozen=True)
class Schedule:
    """Times are indexed [step, rank, operation], and answers [step, rank]."""

    scenario: Scenario
    kernel: Ints  # for each operation of a step, its index in KERNEL_NAMES
    operator: NDArray[np.str_]  # an Operator's label, or COLLECTIVE
    layer: Ints
    in_graph: Bools
    first_of_launch: Bools  # the operation has a call of its own, and is not a graph's later node
    marker_start: Ints
    marker_end: Ints
    call_start: Ints  # these two mean something only where first_of_launch
    call_end: Ints
    start: Ints
    end: Ints
    answers: dict[str, Ints]
    operator_ns: dict[str, Ints]  # answers too: each operator's kernels, summed

    @property
    def operator_bytes(self) -> dict[str, float]:
        """What a step reads on one rank."""
        each = self.scenario.bytes_read
        return {name: size * int((self.operator == name).sum()) for name, size in each.items()}

    @property
    def label(self) -> str:
        requests = self.scenario.requests
        if not self.scenario.shows_context:
            return f"execute_context_0(0)_generation_{requests}({requests})"
        context = requests * self.scenario.context_tokens
        batch = f"{requests}(sq{requests}sk{context}sqsq{requests}sqsk{context})"
        return f"execute_{requests}_context_0(sq0sk0sqsq0sqsk0)_generation_{batch}"


def build_schedule(scenario: Scenario) -> Schedule:
    operator, layer = map(np.array, zip(*scenario.model.kernels(scenario.ranks), strict=True))
    kernel = np.array([KERNEL_NAMES.index(_KERNELS[name][0]) for name in operator])
    in_graph = ~np.isin(operator, _NEVER_CAPTURED) & (scenario.path != "eager")
    if scenario.path == "piecewise":
        in_graph &= ~np.isin(operator, _BETWEEN_PIECES)
    first = ~(in_graph & np.roll(in_graph, 1))
    is_allreduce = kernel == ALLREDUCE
    shape = (scenario.steps, scenario.ranks, len(kernel))
    random = np.random.default_rng(scenario.seed)

    def about(
        mean: Ints | int, size: tuple[int, ...] = shape, spread: float = _OTHER_SPREAD
    ) -> Ints:
        return (mean * random.uniform(1 - spread, 1 + spread, size)).astype(np.int64)

    nodes = np.bincount(np.cumsum(first))[np.cumsum(first)]
    between = about(350 * US, shape[:2])
    dispatch = about(scenario.dispatch_ns) * first
    launch = about(np.where(in_graph, 5 * US + nodes * US // 4, 4 * US)) * first
    queued = about(np.where(first, 1500 * scenario.host_runs_ahead, 600))
    means = {name: round(scenario.kernel_ns(name)) for name in _KERNELS}
    compute = about(np.array([means[name] for name in operator]), spread=_KERNEL_SPREAD)
    slow = np.arange(scenario.ranks) == scenario.slow_rank
    compute[:, slow] = compute[:, slow] * scenario.slowdown
    # Past the last allreduce the ranks run alike, so that they begin each step together.
    tail = np.cumsum(is_allreduce[::-1])[::-1] == 0
    for column in (dispatch, launch, queued, compute):
        column[..., tail] = column[:, :1, tail]

    transfer = about(scenario.transfer_ns, (scenario.steps, 1, scenario.allreduces))
    duration = compute.copy()
    duration[..., is_allreduce] = transfer
    issued = between[..., None] + np.cumsum(dispatch + launch, axis=2)

    # An allreduce ends for all ranks at once: its transfer time after the last has arrived.
    start, end = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    free = between
    for n, is_shared in enumerate(is_allreduce):
        if scenario.host_runs_ahead:
            begins = np.maximum(free + queued[..., n], issued[..., n])
        else:
            begins = free + dispatch[..., n] + launch[..., n] + queued[..., n]
        free = (begins.max(axis=1, keepdims=True) if is_shared else begins) + duration[..., n]
        start[..., n], end[..., n] = begins, free
    wait = (end - start)[..., is_allreduce] - transfer

    wall = end[..., -1].max(axis=1, keepdims=True)
    step_begins = 1000 * US + np.cumsum(wall, axis=0) - wall
    for times in (start, end, issued):
        times += step_begins[..., None]
    launched = issued if scenario.host_runs_ahead else start
    last_to_arrive = (wait == 0) & ((wait == 0).sum(axis=1, keepdims=True) == 1)

    per_step = {
        "wall_ns": wall,
        "compute_ns": compute.sum(axis=2),
        "comm_transfer_ns": transfer.sum(axis=2),
        "comm_wait_ns": wait.sum(axis=2),
        "allreduce_ns": (wait + transfer).sum(axis=2),
        "allreduces_last": last_to_arrive.sum(axis=2),
        "allreduces": scenario.allreduces,
        "collectives_in_graph": (is_allreduce & in_graph).sum(),
        "graph_launches": (first & in_graph).sum(),
        "kernel_launches": (~in_graph).sum(),
    }
    if not scenario.host_runs_ahead:
        per_step |= {
            "queued_gap_ns": queued.sum(axis=2),
            "launch_ns": launch.sum(axis=2),
            "dispatch_ns": dispatch.sum(axis=2),
            "between_steps_ns": between,
        }
    return Schedule(
        scenario=scenario,
        kernel=kernel,
        operator=operator,
        layer=layer,
        in_graph=in_graph,
        first_of_launch=first,
        marker_start=step_begins + between,
        marker_end=end[..., operator != "sampler"][..., -1],  # As in vLLM.
        call_start=launched - launch,
        call_end=launched - US // 2,
        start=start,
        end=end,
        answers={
            name: np.broadcast_to(np.asarray(values, np.int64), shape[:2])
            for name, values in per_step.items()
        },
        operator_ns={
            name: compute[..., operator == name].sum(axis=2)
            for name in _KERNELS
            if name != COLLECTIVE
        },
    )
