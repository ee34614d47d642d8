"""Makes the real dynamo and Triton compile, before and in steps. Runs under `gpuprobe record`."""

from importlib import import_module
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def late_kernel(values, size: tl.constexpr):
    tl.store(values + tl.arange(0, size), 1.0)


def late_function(values):
    return values.sin() + 1


def main():
    import_module("torch._dynamo")  # That loads the hooks.
    from _gpuprobe_engines.native import recorder
    from _gpuprobe_engines.patching import Patcher
    from _gpuprobe_engines.pauses import watch_pauses

    # Compiling needs only to be told which GPU it is for.
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 80, 32),
        )
    )
    native, seen_by_engine = recorder(), []
    watch_pauses(native, Patcher(native, "vLLM"))
    # As vLLM's own monitor does.
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: seen_by_engine.append(fn.name)
    torch.compiler.reset()

    compiled = torch.compile(late_function, backend="eager")
    for work in (
        lambda: None,
        lambda: compiled(torch.ones(2)),
        lambda: late_kernel.warmup(torch.float32, 16, grid=(1,)),
        lambda: (compiled(torch.ones(2)), late_kernel.warmup(torch.float32, 16, grid=(1,))),
    ):
        native.begin_step("decode", 1, 1, True)
        work()
        native.end_step()
    assert seen_by_engine == ["late_kernel"], seen_by_engine


main()
