"""Whether the model that was given is the one that ran."""

from collections.abc import Mapping, Sequence

from gpuprobe.analysis.roofline.times import ROWS, Times
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.compute import Compute
from gpuprobe.model.weights import LayerWeights, Weights
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.words import counted

# Operators that only one sort of layer runs.
_SIGNS = {
    "MoE": ("experts",),
    "a dense MLP": ("gate_up_proj", "down_proj"),
    "linear attention": ("linear_attention",),
    "MLA": ("q_b_proj", "kv_b_proj"),
    "attention with a QKV projection": ("qkv_proj",),
}
_RIVALS = (("MoE", "a dense MLP"), ("linear attention", "MLA", "attention with a QKV projection"))
_OF_MIXER = dict(zip(("linear", "mla", "attention"), _RIVALS[1], strict=True))
_PADDED, _TILE = 1.1, 64  # An engine may widen a matrix to suit its kernel.


def mismatch(weights: Weights, times: Times) -> str | None:
    """A clause. An architecture that is not known cannot be checked."""
    if not weights.layers:
        return None
    if len(weights.layers) != times.layers:
        return (
            f"it has {counted(len(weights.layers), 'layer')} on this rank, and the trace has "
            f"{times.layers:,}"
        )
    ran = times.seen.mean(axis=0) > 0.5
    for number, layer in enumerate(weights.layers):
        shown = {s for s, ops in _SIGNS.items() if ran[number, [ROWS.index(o) for o in ops]].any()}
        for sort in _sorts(layer):
            rivals = next(rivals for rivals in _RIVALS if sort in rivals)
            if sort not in shown and (other := [rival for rival in rivals if rival in shown]):
                return f"its layer {layer.index} has {sort}, and the trace's has {other[0]}"
    return _other_shape(weights, times.widths)


def _other_shape(weights: Weights, widths: Mapping[str, int]) -> str | None:
    experts = next((layer.experts.total for layer in weights.layers if layer.experts), None)
    for operator, what, size, splits in (
        ("o_proj", "hidden size", weights.hidden_size, {1}),
        ("router", "number of experts", experts, {1}),
        ("lm_head", "vocabulary", weights.vocabulary, {1, weights.tensor_parallel or 1}),
    ):
        if not (size and (width := widths.get(operator))):
            continue
        if not any(size <= width * parts <= _PADDED * size + parts * _TILE for parts in splits):
            shared = f" on each of {max(splits)} ranks" * (max(splits) > 1)
            return f"its {what} is {size:,}, and the trace's {operator} is {width:,} wide{shared}"
    return None


def _sorts(layer: LayerWeights) -> list[str]:
    mlp = "MoE" if layer.experts else "a dense MLP" if "down_proj" in layer.operators else None
    return [sort for sort in (mlp, _OF_MIXER.get(layer.mixer or "")) if sort]


def refuse_unless_one_fits(weights: Weights | None, kinds: Sequence[Times]) -> None:
    """One kind of step is enough, since another may be cut off or a draft's."""
    if weights is None or weights.source == "recorded" or not kinds:
        return
    if all(found := [mismatch(weights, times) for times in kinds]):
        raise GpuprobeError(
            f"--model does not fit the trace: {found[0]}; give the model that was served, with "
            "--tp and --pp if it was divided otherwise"
        )


def unused_model_caveats(
    ranks: Sequence[Rank], computes: Sequence[Compute], has_layers: bool
) -> list[str]:
    """For a model that was given where no layers are found. Refuses one that cannot have run."""
    weights = ranks[0].process.weights if ranks else None
    if has_layers or weights is None or weights.source == "recorded":
        return []
    if not computes or not all(compute.complete for compute in computes):
        return ["--model was not used, since the input does not show each step's kernels."]
    attends = any(compute.categories["attention"].count_per_step for compute in computes)
    if not attends and any(layer.mixer in ("attention", "mla") for layer in weights.layers):
        raise GpuprobeError(
            "--model does not fit the trace: it has attention layers, and the trace has no "
            "attention kernel that gpuprobe knows; leave out --model"
        )
    return ["--model was not used, since no layers were found in the kernels."]
