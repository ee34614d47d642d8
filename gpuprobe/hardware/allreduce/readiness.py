"""Whether the GPUs can take the benchmark, and if not, what is missing."""

import os
from collections.abc import Sequence

from gpuprobe.hardware.allreduce.launching import Ending
from gpuprobe.hardware.allreduce.plan import Plan
from gpuprobe.hardware.allreduce.result import BenchmarkGpu, Finding, shared_gpu_caveats
from gpuprobe.util.words import counted, some_of

GET_TORCH = "Give the engine's interpreter with `--python ENV/bin/python`."
_GIB = 2**30
# NCCL's buffers and kernels, beside the message and the copies that check it.
_WORKING_BYTES, _COPIES = _GIB // 2, 4
_ON_CPUS = "`--backend gloo` tries the command on CPUs."


def find_obstacle(plan: Plan, probes: Sequence[Ending], under_torchrun: bool) -> Finding | None:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    among = "" if chosen is None else f" with CUDA_VISIBLE_DEVICES={chosen!r}"
    for ending in probes:
        probe, on = ending.probe, f" on {ending.host}" * under_torchrun
        if probe is None:
            how = ending.error or ("it hung" if ending.exit_code is None else "it crashed")
            message = f"The search for GPUs failed{on}: {how}."
            return Finding("probe", message, "Check that `nvidia-smi` works.")
        if probe.no_cuda:
            message = f"This torch cannot use a GPU{on}: {probe.no_cuda}."
            return Finding("no-gpu", message, f"{GET_TORCH} {_ON_CPUS}")
        if probe.no_gpu or not probe.visible:
            message = f"No GPU{on}{among}: {(probe.no_gpu or 'CUDA finds none').rstrip('.')}."
            return Finding("no-gpu", message, f"Check that `nvidia-smi` lists them. {_ON_CPUS}")
        seen = f"{counted(probe.visible, 'GPU')} can be seen{on}{among}"
        if under_torchrun and not probe.gpus:
            message = f"Rank {ending.rank} has no GPU of its own: {seen}."
            return Finding("too-few-gpus", message, "Lower torchrun's --nproc-per-node.")
        if not under_torchrun and probe.visible < (plan.ranks or 2):
            if probe.visible == 1:
                message = f"Only {seen}, and an allreduce needs {plan.ranks or 'two or more'}."
                advice = (
                    "Use torchrun to run across nodes. `--ranks 1` checks that NCCL and CUDA "
                    "graphs work."
                )
                return Finding("one-gpu", message, advice)
            advice = "Choose fewer with --ranks, or use torchrun to run across nodes."
            return Finding("too-few-gpus", f"It needs {plan.ranks} GPUs, and {seen}.", advice)
    return _memory_obstacle(plan, list_gpus(probes))


def list_gpus(probes: Sequence[Ending]) -> list[BenchmarkGpu]:
    gpus = []
    for ending in probes:
        for gpu in ending.probe.gpus if ending.probe else []:
            gpu.host = ending.host
            gpus.append(gpu)
    return gpus


def _memory_obstacle(plan: Plan, gpus: Sequence[BenchmarkGpu]) -> Finding | None:
    needed = _WORKING_BYTES + _COPIES * max(size.bytes for size in plan.sizes)
    free_them = "Stop what runs there, or choose other GPUs with CUDA_VISIBLE_DEVICES."
    for gpu in gpus:
        if gpu.unusable:
            kind = "memory" if "out of memory" in gpu.unusable else "unusable-gpu"
            return Finding(kind, f"{gpu.label} cannot be used: {gpu.unusable}.", free_them)
        if (free := gpu.free_bytes or 0) < needed:
            message = (
                f"Too little free GPU memory: {gpu.label} has {free / _GIB:.2f} GiB, and this "
                f"needs {needed / _GIB:.2f}."
            )
            return Finding("memory", message, free_them)
    busy = [gpu.label for gpu in gpus if gpu.used_bytes > gpu.total_bytes / 2]
    if busy and not plan.share:
        return Finding(
            "in-use",
            f"Over half the memory of {some_of(busy)} is in use. The benchmark would slow a server "
            "there, and be slowed by it.",
            f"{free_them} --share runs it anyway.",
        )
    return None


def gpu_caveats(probes: Sequence[Ending]) -> list[str]:
    caveats = shared_gpu_caveats(list_gpus(probes))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    probe = probes[0].probe
    if probe and 0 < probe.visible < len(listed) and listed[probe.visible]:
        caveats.append(
            f"{listed[probe.visible]!r} in CUDA_VISIBLE_DEVICES is not a GPU, so CUDA ignores the "
            "list from there on."
        )
    return caveats
