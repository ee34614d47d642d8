"""Which steps the workload runs, and the known answers for each."""

from dataclasses import dataclass
from typing import NamedTuple

SPIN_KERNEL = "selftest_spin"
COUNT_KERNEL = "selftest_count"
ALLREDUCE_KERNEL = "selftest_not_cross_device_reduce_1stage"
STEP_RANGE = "selftest_step"

LAYERS = 6
FRAMEWORK_LAUNCHES = 7
COPIES = 3
DISCARDED_GRAPH_KERNELS = 3
LAUNCH_CALLS = (
    "cuLaunchKernel",
    "cuLaunchKernel_ptsz",
    "cuLaunchKernelEx",
    "cuLaunchKernelEx_ptsz",
    "cuLaunchCooperativeKernel",
)


class Answer(NamedTuple):
    path: str
    graph_launches: int
    kernel_launches: int
    framework_kernels: int
    own_kernels: int  # from kernels.cu
    layers: int = 0  # each has one spin, and one kernel on the side stream
    memory_operations: int = 0

    @property
    def kernels(self) -> int:
        return self.framework_kernels + self.own_kernels


# A layer is four kernels that every graph holds, and one that piecewise graphs leave out. One
# more follows the last layer, as a sampler does.
LAYER_GRAPH_KERNELS = 4
FULL_GRAPH_KERNELS = 5 * LAYERS
_MODEL = {"framework_kernels": 3 * LAYERS, "own_kernels": 2 * LAYERS + 1, "layers": LAYERS}

# There are six, so that every later timing window holds each of them once.
ANSWERS = {
    "framework": Answer("eager", 0, FRAMEWORK_LAUNCHES, FRAMEWORK_LAUNCHES, 0),
    "driver": Answer("eager", 0, len(LAUNCH_CALLS), 0, len(LAUNCH_CALLS)),
    "copies": Answer("eager", 0, 1, 0, 1, memory_operations=COPIES + 1),
    "eager": Answer("eager", 0, FULL_GRAPH_KERNELS + 1, **_MODEL),
    "piecewise": Answer("piecewise", LAYERS, LAYERS + 1, **_MODEL),
    "full": Answer("full", 1, 1, **_MODEL),
}
MODEL_SHAPES = ("eager", "piecewise", "full")


@dataclass(frozen=True)
class Plan:
    steps: int
    shapes: tuple[str, ...] = tuple(ANSWERS)  # taken in turn
    lap_steps: int | None = None  # keep a shape this long, and time each such lap on the host
    spin_ns: int = 100_000
    waits: bool = False  # for the GPU, inside each step; otherwise the host runs ahead
    imitates_allreduce: bool = True
    marks_layers: bool = True  # each as a whole, and its spin as attention
    profile_from: int | None = None  # the step at which the torch profiler starts

    def shape(self, index: int) -> str:
        return self.shapes[index // (self.lap_steps or 1) % len(self.shapes)]

    def answers(self, first: int = 0) -> list[Answer]:
        return [ANSWERS[self.shape(index)] for index in range(first, self.steps)]
