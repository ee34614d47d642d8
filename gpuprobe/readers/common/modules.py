"""A kernel's layer and operator, from the ranges of the modules that were around its launch.

The torch profiler names a module by its class, and the engines' layerwise NVTX by its path.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuprobe.engines.tensor_names import UNUSED, place_of
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Columns, Ints, distinct

BY_CLASS, BY_PATH = "nn.Module: ", "{'Module': '"

_LAYER_CLASS = re.compile(r"Decoder(Layer|Block)$|TransformerBlock$|^GPT\w*(Block|Layer)$")
_OTHER_MODEL = re.compile(r"Vision|Visual|Siglip|CLIP|Audio|Encoder|Eagle|MTP|NextN|Medusa")
# A class, the class that it must be in, and its operator. The first match wins.
_CLASSES = (
    (r"Indexer", r"", Operator.INDEXER),
    (r"\w*MLP|SharedExperts?", r"Mo[Ee]", Operator.SHARED_EXPERTS),
    (r"\w*(RMS|Layer)Norm\w*", r"", Operator.NORM),
    (r"QKVParallelLinear\w*", r"", Operator.QKV_PROJ),
    (r"RowParallelLinear\w*", r"Attention", Operator.O_PROJ),
    (r"RowParallelLinear\w*", r"MLP$", Operator.DOWN_PROJ),
    (r"MergedColumnParallelLinear\w*", r"MLP$", Operator.GATE_UP_PROJ),
    (r"\w+AndMul", r"MLP$", Operator.ACTIVATION),
    (r"\w*RotaryEmbedding", r"", Operator.ROPE),
    (r"(Radix|MLA)?Attention", r"Attention", Operator.ATTENTION),
    (r"MoEGate|GateLinear", r"Mo[Ee]", Operator.ROUTER),
    (r"(Shared)?FusedMoE|TopK", r"", Operator.EXPERTS),
    (r"VocabParallelEmbedding\w*", r"", Operator.EMBEDDING),
    (r"LogitsProcessor\w*", r"", Operator.LM_HEAD),
    (r"(Rejection)?Sampler", r"", Operator.SAMPLER),
)
# Modules with no weights, which tensors' names do not place.
_PATHS = (
    (r"(attn|attention)\.attn(_m[hq]a)?$|mla_attn\.mla_attn$", Operator.ATTENTION),
    (r"\.act(_fn)?$", Operator.ACTIVATION),
    (r"\.topk$", Operator.EXPERTS),
    (r"\.logits_processor$", Operator.LM_HEAD),
)
# What torch.compile leaves whole.
_CUSTOM_OPERATIONS = (
    (r"\w*unified_(mla_)?kv_cache_update", Operator.KV_WRITE),
    (r"unified_(mla_)?attention(_with_output)?", Operator.ATTENTION),
    (r"moe_forward(_shared)?", Operator.EXPERTS),
    (r"\w*sparse_attn_indexer", Operator.INDEXER),
    (r"\w*gdn_attention_core|mamba_mixer2?|linear_attention", Operator.LINEAR_ATTENTION),
)
# All that runs within these is theirs.
_WHOLE = (Operator.INDEXER, Operator.SHARED_EXPERTS, Operator.SAMPLER, Operator.EMBEDDING)


@dataclass(frozen=True)
class Scopes(Columns):
    thread: Ints
    start: Ints
    end: Ints
    name: Ints
    output_width: Ints  # if it is a matrix product


class _Inside(NamedTuple):
    module: str = ""
    layer: int = UNKNOWN
    operator: int = UNKNOWN
    is_other_model: bool = False


@lru_cache(maxsize=1024)
def operator_of_custom(name: str) -> Operator | None:
    _, separator, short = name.partition("::")
    found = (operator for pattern, operator in _CUSTOM_OPERATIONS if re.fullmatch(pattern, short))
    return next(found, None) if separator else None


def marks_of(scopes: Scopes, names: Sequence[str], thread: Ints, time: Ints) -> dict[str, Ints]:
    """Columns of Operations, for kernels launched or captured on these threads at these times."""
    marks = np.full((3, len(time)), UNKNOWN, np.int32)
    for one in distinct(scopes.thread):
        own = scopes.take(scopes.thread == one)
        changes = np.array(_changes(own.sorted_by(own.start, -own.end), names), np.int64)
        rows = np.flatnonzero(thread == one)
        marks[:, rows] = changes[np.searchsorted(changes[:, 0], time[rows], "right") - 1, 1:].T
    return dict(zip(("layer", "operator", "output_width"), marks, strict=True))


def _changes(scopes: Scopes, names: Sequence[str]) -> list[tuple[int, int, int, int]]:
    """From each time on: the layer, the operator and the output's width."""
    changes = [(EARLIEST, UNKNOWN, UNKNOWN, UNKNOWN)]
    ends, insides, layers_so_far = [LATEST], [_Inside()], [0]

    def leave(until: int) -> None:
        while ends[-1] <= until:
            del insides[-1], layers_so_far[-1]
            changes.append((ends.pop(), insides[-1].layer, insides[-1].operator, UNKNOWN))

    columns = (scopes.start, scopes.end, scopes.name, scopes.output_width)
    for start, end, name, width in zip(*(column.tolist() for column in columns), strict=True):
        leave(start)
        inside = _enter(insides[-1], names[name], layers_so_far[-1])
        layers_so_far[-1] += inside.layer != insides[-1].layer
        ends.append(max(min(end, ends[-1], LATEST - 1), start))
        insides.append(inside)
        layers_so_far.append(0)
        changes.append((start, inside.layer, inside.operator, width))
    leave(LATEST - 1)
    return changes


@lru_cache(maxsize=1 << 14)
def _enter(outer: _Inside, name: str, layers_before: int) -> _Inside:
    if outer.is_other_model or outer.operator in _WHOLE:
        return outer
    module, layer, operator = outer.module, None, operator_of_custom(name)
    if name.startswith(BY_CLASS):
        module = name.removeprefix(BY_CLASS)
        if _OTHER_MODEL.search(module):
            return _Inside(is_other_model=True)
        # Only a model whose call was seen to begin has shown all its layers.
        layer = layers_before if outer.module and _LAYER_CLASS.search(module) else None
        matches = (
            operator
            for own, around, operator in _CLASSES
            if re.fullmatch(own, module) and re.search(around, outer.module)
        )
        operator = next(matches, None)
    elif name.startswith(BY_PATH):
        path = name.removeprefix(BY_PATH).partition("'")[0]
        layer, label = place_of(path)
        if label == UNUSED:
            return _Inside(is_other_model=True)
        named = (operator for pattern, operator in _PATHS if re.search(pattern, path))
        operator = Operator[label.upper()] or next(named, None)
    # A module that layers share, as they do the rotary embedding, has the first one's path.
    if layer is None or outer.layer != UNKNOWN:
        layer = outer.layer
    return _Inside(module, layer, operator or outer.operator)
