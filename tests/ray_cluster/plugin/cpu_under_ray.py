"""Test fixture: vLLM's CPU platform names no Ray resource, and so its Ray executor refuses it."""

import os


def allow():
    """A platform plugin runs before an actor asks for its device. This one adds no platform."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.ray_device_key = "GPU"  # Ray only counts these, and needs no real one.
    CpuPlatform.ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]
    # vLLM keeps Triton's interpreter only if this is empty, and Ray then counts no GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
