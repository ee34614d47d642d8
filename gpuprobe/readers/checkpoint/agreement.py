"""Whether a model's files can be those of the weights that the hooks recorded."""

from collections.abc import Iterator

from gpuprobe.engines.tensor_names import UNASSIGNED
from gpuprobe.model.weights import LayerWeights, Weight, Weights

_KINDS = {
    "attention": "attention",
    "mla": "MLA",
    "linear": "linear attention",
    None: "no attention",
}
_COMPARED = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "experts", "lm_head")
# How many times the files' size a recorded one may be. Engines pad the experts and the vocabulary,
# and some of them fuse the shared expert with the others.
_LEAST, _MOST, _MOST_IF_PADDED = 0.85, 1.15, 1.7
_VOCABULARY_PADDING = 64


def mismatch(recorded: Weights, given: Weights, hidden_size: int) -> str | None:
    """The first difference, as what the files have and what the recording has."""
    return next(_differences(recorded, given, hidden_size), None)


def _differences(recorded: Weights, given: Weights, hidden_size: int) -> Iterator[str]:
    if recorded.layers and given.layers:
        if len(recorded.layers) != len(given.layers):
            yield f"it has {len(given.layers)} layers, and the recording has {len(recorded.layers)}"
        for ours, theirs in zip(given.layers, recorded.layers, strict=False):
            if (kind := _kind(ours)) != (other := _kind(theirs)):
                yield f"its layer {ours.index} has {kind}, and the recording's has {other}"
            if UNASSIGNED not in ours.operators | theirs.operators:
                yield from _sizes(ours.operators, theirs.operators, f" of layer {ours.index}", 0)
    padding = _VOCABULARY_PADDING * hidden_size * 4
    yield from _sizes(given.outside_layers, recorded.outside_layers, "", padding)


def _kind(layer: LayerWeights) -> str:
    experts = layer.experts
    return f"{_KINDS[layer.mixer]} and {f'{experts.total} experts' if experts else 'no experts'}"


def _sizes(
    given: dict[str, Weight], recorded: dict[str, Weight], where: str, padding: int
) -> Iterator[str]:
    for name in _COMPARED:
        if name in given and name in recorded:
            ours, theirs = given[name].bytes, recorded[name].bytes
            most = _MOST_IF_PADDED if name == "experts" else _MOST
            if not _LEAST * ours <= theirs <= most * ours + padding:
                yield (
                    f"its {name}{where} takes {ours:,} bytes on a rank, and the recording's "
                    f"takes {theirs:,}"
                )
