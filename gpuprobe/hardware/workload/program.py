"""The steps themselves. plan.py says what each must launch."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from gpuprobe.engines.manual import step
from gpuprobe.engines.native import OPERATORS, recorder
from gpuprobe.hardware.workload import plan as known
from gpuprobe.hardware.workload.cuda_driver import Driver
from gpuprobe.hardware.workload.frameworks import (
    BUFFER_BYTES,
    FRAMEWORKS,
    Framework,
    Work,
    torch_profiler,
)
from gpuprobe.hardware.workload.libraries import find_library
from gpuprobe.hardware.workload.nvrtc import Nvrtc
from gpuprobe.hardware.workload.plan import Plan


def _sequence(*parts: Callable[[], object]) -> Work:
    def work() -> None:
        for part in parts:
            part()

    return work


def _marked(work: Work, layer: int, operator: str) -> Work:
    if (native := recorder()) is None:
        return work
    begin = partial(native.begin_mark, layer, OPERATORS.index(operator))
    return _sequence(begin, work, native.end_mark)


def prepare(gpu: Framework, plan: Plan) -> dict[str, Work]:
    """A step of each shape. Each has run once, so no step loads or uploads anything."""
    driver = Driver()
    nvrtc = find_library("nvrtc", gpu.cuda_major)
    if nvrtc is None:
        raise RuntimeError(f"libnvrtc.so.{gpu.cuda_major} was not found")
    module = driver.load_module(Nvrtc(nvrtc).compile(driver.architecture()))

    def kernel(call: str, name: str, stream: int, *arguments: int) -> Work:
        return driver.launcher(call, module, name, stream, gpu.counter_address, *arguments)

    def clear() -> None:
        driver.clear(gpu.buffer_address, BUFFER_BYTES, gpu.main_stream)

    each_call = [kernel(call, known.COUNT_KERNEL, gpu.main_stream) for call in known.LAUNCH_CALLS]
    count = each_call[0]
    spin = kernel("cuLaunchKernel", known.SPIN_KERNEL, gpu.main_stream, plan.spin_ns)
    side_kernel = known.ALLREDUCE_KERNEL if plan.imitates_allreduce else known.COUNT_KERNEL
    aside = kernel("cuLaunchKernelEx", side_kernel, gpu.side_stream)
    attention = _marked(spin, -1, "attention") if plan.marks_layers else spin
    layers = [_sequence(gpu.add, gpu.fork, aside, attention, gpu.join, gpu.add)] * known.LAYERS
    if plan.marks_layers:
        layers = [_marked(layer, number, "unassigned") for number, layer in enumerate(layers)]
    model = _sequence(*(part for layer in layers for part in (layer, gpu.add)))
    shapes = {
        "framework": _sequence(*[gpu.add] * known.FRAMEWORK_LAUNCHES),
        "driver": _sequence(*each_call),
        "copies": _sequence(*[gpu.copy] * known.COPIES, clear, count),
        "eager": _sequence(model, count),
    }
    _sequence(*shapes.values(), gpu.synchronize)()

    # The driver may give its handles to the graphs that follow.
    discarded = gpu.capture(_sequence(*[count] * known.DISCARDED_GRAPH_KERNELS))
    discarded()
    gpu.synchronize()
    del discarded

    pieces = [_sequence(gpu.capture(layer), gpu.add) for layer in layers]
    replayed = {
        "piecewise": _sequence(*pieces, count),
        "full": _sequence(gpu.capture(model), count),
    }
    _sequence(*replayed.values(), gpu.synchronize)()
    return shapes | replayed


def run(framework: str, plan_fields: dict[str, Any], trace_file: str) -> dict[str, Any]:
    plan = Plan(**plan_fields)
    gpu = FRAMEWORKS[framework]()
    shapes = prepare(gpu, plan)

    def run_steps(indexes: range, named_range: Callable[[str], Any] = nullcontext) -> int:
        start = time.perf_counter_ns()
        for work in [shapes[plan.shape(index)] for index in indexes]:
            with step("decode", requests=1, tokens=1), named_range(known.STEP_RANGE):
                work()
                if plan.waits:
                    gpu.synchronize()
        gpu.synchronize()
        return time.perf_counter_ns() - start

    recorder()  # Otherwise the first lap would include loading it.
    before = gpu.counts()
    if plan.profile_from is None:
        lap = plan.lap_steps or plan.steps
        laps = [run_steps(range(first, first + lap)) for first in range(0, plan.steps, lap)]
    else:
        laps = [run_steps(range(plan.profile_from))]
        with torch_profiler(trace_file) as named_range:
            laps.append(run_steps(range(plan.profile_from, plan.steps), named_range))
    after = gpu.counts()
    return {
        "framework_kernels": after[0] - before[0],
        "own_kernels": after[1] - before[1],
        "laps_ns": laps,
    }
