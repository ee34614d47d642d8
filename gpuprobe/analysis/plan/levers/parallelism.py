"""Another TP size, which changes both the bytes that a rank reads and the allreduces."""

from dataclasses import replace

from gpuprobe.analysis.findings.floor import RunAllreduces, benchmark_ns
from gpuprobe.analysis.findings.shares import heavier_than_allreduces
from gpuprobe.analysis.plan.levers.kernels import why_no_bandwidth
from gpuprobe.analysis.plan.levers.lever import Offers, Option, sentences
from gpuprobe.analysis.plan.result import LeftOut
from gpuprobe.analysis.plan.run import Run
from gpuprobe.analysis.plan.step import Step
from gpuprobe.model.weights import Weights
from gpuprobe.util.words import byte_size, counted, duration

TENSOR_PARALLEL = "tensor-parallel"
_SPLIT = (
    *("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "experts", "shared_experts", "lm_head"),
    *("q_b_proj", "kv_b_proj", "linear_in_proj", "linear_out_proj", "linear_attention"),
    "embedding",
)
_MOST_UNASSIGNED = 0.1  # of the kernels' time
_ROOM_FOR_WEIGHTS = 0.85  # of a GPU's memory
# Shares of the step. So much changes with the size that a smaller gain is within the error.
_SMALLEST_GAIN, _WORTH_A_BENCHMARK = 0.05, 0.1
_GPUS_OF_A_NODE = 8


def tensor_parallel(run: Run, step: Step) -> Offers:
    weights = run.process.weights
    if why_no_bandwidth(run) or weights is None or step.ranks != run.step.ranks:
        return
    if why := _why_not(run, weights):
        yield LeftOut(TENSOR_PARALLEL, f"Another TP size is not estimated, since {why}.")
        return
    assert step.ranks
    sizes = {1, *(point.ranks for point in run.case.floor.points)} if run.case.floor else {1}
    sizes |= {step.ranks // 2} if step.ranks % 2 == 0 else set()
    sizes |= {2 * step.ranks} if step.ranks < _GPUS_OF_A_NODE else set()
    for size in sorted(sizes - {step.ranks}):
        yield from _to_size(run, step, weights, size)


def _why_not(run: Run, weights: Weights) -> str | None:
    engine, step = run.case.engine, run.step
    if step.ranks is None:
        return "the input does not show the present one"
    has_groups = engine.has_several_groups or (engine.attention_groups or 1) > 1
    if has_groups or weights.tensor_parallel not in (None, step.ranks):
        return "the ranks are split in other ways too"
    if run.median.doubt:
        return f"some communication may count as compute ({run.median.doubt})"
    if heavier := heavier_than_allreduces(run.kind):
        return f"{heavier.plural} take longer than allreduces, and would change too"
    if not weights.layers:
        return "the model's architecture is not known"
    unsized = (
        k.ns
        for k in step.operators.values()
        if k.name in ("unassigned", "draft")
        or k.measured.caveat in ("above_peak", "other_width")
        or (k.name in _SPLIT and k.name != "embedding" and not k.most_bytes)
    )
    if sum(unsized) * step.exposure > _MOST_UNASSIGNED * step.compute:
        return "much of the kernels' time has no known bytes"
    return None


def _to_size(run: Run, step: Step, weights: Weights, size: int) -> Offers:
    assert run.model and step.peak and step.ranks
    factors = _factors(weights, step.ranks, size)
    resized = [
        k.resized(factors[k.name], step.peak) for k in step.operators.values() if k.name in factors
    ]
    alone = replace(step.with_kernels(resized).with_waiting(size > 1), ranks=size, allreduces=0)
    calls = run.allreduces or _new_allreduces(run)
    calls = calls._replace(ranks=size, mode="graph" if step.is_replayed else calls.mode)
    if 1 in (size, step.ranks) and not step.is_replayed:
        alone = _with_launches(run, alone, calls.per_step if size > 1 else -calls.per_step)
    if 1 in (size, step.ranks):  # Each allreduce has a gap before it, as other kernels do.
        kernels = sum(k.measured.count_per_step for k in step.operators.values())
        growth = 1 + calls.per_step / kernels
        alone = replace(alone, gaps=alone.gaps * (growth if size > 1 else 1 / growth))
    each = benchmark_ns(run.case, calls) if size > 1 else 0
    after = replace(alone, allreduces=(each or 0) * calls.per_step)
    if step.ns - after.ns < (_WORTH_A_BENCHMARK if each is None else _SMALLEST_GAIN) * step.ns:
        return
    held = _bytes_held(weights, after, factors)
    doubt = _attention_in_doubt(step, factors["attention"])
    if obstacle := _obstacle(run, weights, size, held):
        yield LeftOut(TENSOR_PARALLEL, f"TP={size} is ruled out, since {obstacle}.")
    elif each is None:
        sizes = "--from INPUT" if calls.bytes else f"--hidden {weights.hidden_size or 'N'}"
        yield LeftOut(
            TENSOR_PARALLEL,
            f"{'After these changes, ' * (step is not run.step)}TP={size} gains only if an "
            f"allreduce on {size} GPUs takes under "
            f"{duration((step.ns - alone.ns) / calls.per_step)}. Give `--floor` the result of "
            f"`gpuprobe allreduce --ranks {size} {sizes} -o floor.json`.",
        )
    elif after.ns + doubt > step.ns:
        yield LeftOut(
            TENSOR_PARALLEL,
            f"TP={size} would save {duration(step.ns - after.ns)} at short contexts, and may be "
            "slower at long ones. `gpuprobe record` gives the context lengths.",
        )
    else:
        flag = run.case.engine.advice.tensor_parallel(size)
        yield Option(
            TENSOR_PARALLEL,
            f"Serve at TP={size} in place of TP={step.ranks}.",
            after,
            _assumptions(run, weights, size, held, each, doubt),
            flag and f"Pass {flag}.",
            tuple(
                k.name for k in resized if k.size != step.operators[k.name].size and k.most_bytes
            ),
            tensor_parallel=size,
        )


def _attention_in_doubt(step: Step, factor: float) -> float:
    """What it would add, or save, if all its time went on a KV cache of unknown size."""
    attention = step.operators.get("attention")
    if attention is None or attention.most_bytes:
        return 0
    return step.exposure * attention.ns * (factor - 1)


def _with_launches(run: Run, step: Step, more: float) -> Step:
    """Where no graph holds them, allreduces are launches too."""
    graphs, kernels = (run.timed.spread(f"{kind}_launches") for kind in ("graph", "kernel"))
    if not (graphs and kernels and kernels.median) or graphs.median:
        return step
    growth = max(1 + more / kernels.median, 0)
    return replace(step, launches=step.launches * growth, host_pace=step.host_pace * growth)


def _new_allreduces(run: Run) -> RunAllreduces:
    """Two in each layer, and the embedding's."""
    assert run.model
    tokens = round(run.model.tokens_per_step or 0) or None
    count = 2 * run.model.layers + 1
    return RunAllreduces(run.case.main_kind or "", count, None, tokens, None, None, [])


def _factors(weights: Weights, ranks: int, size: int) -> dict[str, float]:
    """How each operator's bytes on a rank would grow."""
    factors = dict.fromkeys((*_SPLIT, "attention"), ranks / size)
    if any(layer.mixer == "mla" for layer in weights.layers):
        factors["attention"] = 1  # Every rank holds the whole latent.
    elif weights.heads and weights.kv_heads:
        # A KV head is copied, and never split.
        now, then = (max(weights.kv_heads / n, 1) for n in (ranks, size))
        factors["attention"] = then / now
        factors["qkv_proj"] = (weights.heads / size + 2 * then) / (weights.heads / ranks + 2 * now)
    return factors


def _bytes_held(weights: Weights, after: Step, factors: dict[str, float]) -> float:
    tables = (weights.outside_layers, *(layer.operators for layer in weights.layers))
    sizes = factors | {name: kernels.size for name, kernels in after.operators.items()}
    return sum(w.bytes * sizes.get(name, 1) for table in tables for name, w in table.items())


def _gpu_memory(run: Run) -> int | None:
    sizes = (gpu.memory_total_bytes for one in run.case.analysis.trace.gpus for gpu in one.gpus)
    return min(filter(None, sizes), default=None)


def _obstacle(run: Run, weights: Weights, size: int, held: float) -> str | None:
    if weights.heads and weights.heads % size:
        return f"it does not divide the model's {weights.heads} attention heads"
    if weights.kv_heads and max(weights.kv_heads, size) % min(weights.kv_heads, size):
        return f"the model's {counted(weights.kv_heads, 'KV head')} cannot be shared out evenly"
    memory = _gpu_memory(run)
    if memory and size < (run.step.ranks or 0) and held > _ROOM_FOR_WEIGHTS * memory:
        return f"{byte_size(held)} of weights would leave too little of a GPU's {byte_size(memory)}"
    return None


def _assumptions(
    run: Run, weights: Weights, size: int, held: float, each: float, doubt: float
) -> str:
    ranks = run.step.ranks or 1
    return sentences(
        "Each projection keeps its share of peak"
        + f", and an allreduce takes the benchmark's {duration(each)}" * (size > 1)
        + ".",
        (
            "Attention keeps its time, as at short contexts; at long ones it may take up to "
            f"{duration(abs(doubt))} {'more' if doubt > 0 else 'less'}."
        )
        * bool(doubt),
        f"Each GPU has room for {byte_size(held)} of weights and for the KV cache."
        if size < ranks
        else f"The server can have {size} GPUs that are as fast as these.",
        f"The model's heads divide by {size}." * bool(ranks % size and not weights.heads),
    )
