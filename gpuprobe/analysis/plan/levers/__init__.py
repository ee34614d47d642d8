"""Each lever offers changes to a step, or says why it cannot. docs/plan.md lists them."""

from gpuprobe.analysis.plan.levers import communication, kernels, launches, parallelism
from gpuprobe.analysis.plan.levers.lever import Lever

LEVERS: tuple[Lever, ...] = (
    launches.replay_graphs,
    communication.late_rank,
    communication.allreduce_floor,
    communication.other_collectives,
    kernels.operator_bandwidth,
    kernels.fewer_weight_bytes,
    parallelism.tensor_parallel,
)
