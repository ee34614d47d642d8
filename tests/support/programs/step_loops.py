"""For the benchmark: one decode step of each engine's imitation, with the hooks and without."""

import importlib.util
from functools import cache, partial
from pathlib import Path


def _fresh_copy(name):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name(f"{name}.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _vllm_worker(hooked):
    from gpuprobe.engines.vllm.worker import hook_worker

    fake = _fresh_copy("fake_vllm")
    if hooked:
        hook_worker(fake)
    return fake, fake.Worker(draft=lambda: None).start()


def vllm_step(requests, hooked):
    """A speculative step, which is the dearest: the hooks must look at every request."""
    fake, worker = _vllm_worker(hooked)
    batch = fake.scheduled(cached=[(4, 9)] * requests, drafts=3)
    return partial(worker.serve, batch, "FULL", 4 * requests)


@cache
def _sglang_scheduler(hooked):
    fake = _fresh_copy("fake_sglang")
    if not hooked:
        fake.MODULES.clear()  # The hooks wait for these imports.
    return fake, fake.start(algorithm="EAGLE")


def sglang_step(requests, hooked):
    """With EAGLE, whose two drafts in each step make it the dearest."""
    fake, scheduler = _sglang_scheduler(hooked)
    return partial(scheduler.serve, fake.decode(requests))


ENGINES = {"vLLM": vllm_step, "SGLang": sglang_step}
