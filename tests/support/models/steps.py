"""Synthetic timed decode steps of a small transformer, kernel by kernel, to compare."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuprobe.model.operators import Operator
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import CallKind, Calls, Markers, OperationKind, Operations, Process
from tests.support.comparisons import drifting
from tests.support.served_steps import US

LAYERS = 4
GEMM = "ampere_bf16_s16816gemm_bf16_64x64_sliced1x2_ldg8_f2f_stages_64x5_tn"
ATTENTION = "void flash::flash_fwd_splitkv_kernel<Traits<128, 64>>(Params)"
NORM = "void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>(int)"


class Kernel(NamedTuple):
    operator: str
    name: str
    us: float
    us_per_token: float = 0  # of context
    beside: bool = False  # It starts with the kernel before it, on a stream of its own.
    kind: OperationKind = OperationKind.KERNEL


LAYER = (
    Kernel("norm", NORM, 10),
    Kernel("qkv_proj", GEMM, 200),
    Kernel("rope", "void vllm::rotary_embedding_kernel<c10::BFloat16, true>(long)", 10),
    Kernel("kv_write", "void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>(long)", 10),
    Kernel("attention", ATTENTION, 100, 0.05),
    Kernel("o_proj", GEMM, 150),
    Kernel("norm", NORM, 10),
    Kernel("gate_up_proj", GEMM, 900),
    Kernel("activation", "void vllm::act_and_mul_kernel<c10::BFloat16>(int)", 10),
    Kernel("down_proj", GEMM, 450),
)
_HEAD = (Kernel("norm", NORM, 10), Kernel("lm_head", GEMM, 1000))


def changed(operator, *instead, **fields):
    """The layer, with other kernels or other fields for that operator's."""
    return [
        new
        for old in LAYER
        for new in ((instead or [old._replace(**fields)]) if old.operator == operator else [old])
    ]


def without_contexts(process):
    unknown = np.full(len(process.hook_steps), -1)
    return replace(process, hook_steps=replace(process.hook_steps, context_tokens=unknown))


def model_steps(layer=LAYER, steps=40, seed=None, contexts=None, requests=1, marked=True, rank=0):
    """With a `seed`, every kernel drifts, with the GPU's clock and by itself."""
    steps = steps if contexts is None else len(contexts)
    kernels = [*list(layer) * LAYERS, *_HEAD]
    names = sorted({kernel.name for kernel in kernels})
    times = np.array([k.us for k in kernels]) + np.outer(
        np.zeros(steps) if contexts is None else np.maximum(contexts, 0),
        [k.us_per_token for k in kernels],
    )
    if seed is not None:
        random = np.random.default_rng(seed)
        own = {key: drifting(random, steps, 0.03) for key in dict.fromkeys(k[:2] for k in kernels)}
        times *= (np.array([own[k[:2]] for k in kernels]) * drifting(random, steps, 0.02)).T
    times = np.rint(times * US).astype(np.int64)
    beside = np.array([kernel.beside for kernel in kernels])
    ends = np.cumsum(times * ~beside, axis=1)
    starts = np.where(beside, np.roll(ends - times, 1, axis=1), ends - times)
    wall = ends[:, -1] + 100 * US
    began, index = np.cumsum(wall) - wall, np.arange(steps)
    starts = starts + began[:, None] + 100 * US
    marks = {
        "layer": [*np.repeat(range(LAYERS), len(layer)), *[-1] * len(_HEAD)],
        "operator": [Operator[kernel.operator.upper()] for kernel in kernels],
    }
    of_a_step = (marks if marked else {}) | {
        "kind": [kernel.kind for kernel in kernels],
        "stream": 7 + beside,
        "name": [names.index(kernel.name) for kernel in kernels],
    }
    return Process(
        pid=rank + 1,
        rank=rank,
        names=names,
        hook_steps=Markers.of(
            steps,
            start=began,
            end=began + wall,
            closed=1,
            kind=StepKind.DECODE,
            declared_path=StepPath.FULL,
            number=index,
            requests=requests,
            tokens=requests,
            context_tokens=-1 if contexts is None else contexts,
        ),
        calls=Calls.of(
            steps, start=began, end=began + US, kind=CallKind.GRAPH, count=1, correlation=index
        ),
        operations=Operations.of(
            times.size,
            start=starts.ravel(),
            end=(starts + times).ravel(),
            correlation=np.repeat(index, len(kernels)),
            **{name: np.tile(values, steps) for name, values in of_a_step.items()},
        ),
    )
