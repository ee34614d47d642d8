"""Test fixture: vLLM's CPU platform names no Ray resource, and so its Ray executor refuses it."""

import os


def allow():
    """A platform plugin runs before an actor asks for its device. This one adds no platform."""
    import torch
    from ray.experimental.channel import ChannelContext
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.ray_device_key = "GPU"  # Ray only counts these, and needs no real one.
    CpuPlatform.ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]
    # vLLM keeps Triton's interpreter only if this is empty, and Ray then counts no GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # A compiled graph would look for the GPU that its actor was given.
    ChannelContext.get_current().set_torch_device(torch.device("cpu"))
    check = CpuPlatform.check_and_update_config.__func__

    def keep_ray(cls, config):  # 0.16 falls back to multiprocessing on the CPU.
        backend = config.parallel_config.distributed_executor_backend
        check(cls, config)
        if backend == "ray":
            config.parallel_config.distributed_executor_backend = backend

    CpuPlatform.check_and_update_config = classmethod(keep_ray)


def name_the_device():
    """0.16's Ray executor asks for the worker's device, which a CPU worker leaves unset."""
    import torch
    import vllm

    if vllm.__version__.startswith("0.16"):
        from vllm.v1.worker.cpu_worker import CPUWorker

        CPUWorker.device = property(lambda self: torch.device("cpu"), lambda self, device: None)
