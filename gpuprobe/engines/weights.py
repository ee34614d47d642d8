"""What a loaded model holds, in the shape of model/weights.py.

Only shapes and addresses are read, which the host knows.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

from .native import Recorder
from .tensor_names import UNUSED, mixer_of, places_of

WEIGHTS = "the model's weights"

# MLA decodes with these, which are made from kv_b_proj after loading.
_ABSORBED = re.compile(r"W_UK_T|W_UV|W_K|W_V|w_kc|w_vc")
# Triton's MoE kernels keep weights and scales in objects that are no parameters.
_WRAPPED = re.compile(r"w(?:13|2)_(?:weight(?:_triton\w*)?|precision_config)")
_DESCRIBES_WEIGHTS = re.compile(r"scale|zero|_zp|g_idx|shape|perm|alpha|workspace")

Fields = dict[str, Any]
# Given a module and its layer, the fields of that layer which only the module can tell.
Describe = Callable[[Any, int], Fields]


class Held(NamedTuple):
    name: str
    module: Any
    tensor: Any


def record_weights(native: Recorder, model: Any, describe: Describe, has_logits: bool) -> None:
    """`has_logits` says that this rank's part of the model ends in an lm_head."""
    modules = dict(model.named_modules(remove_duplicate=False))
    tensors = [held for name, module in modules.items() for held in _tensors_of(name, module)]
    if not tensors:
        return
    places = places_of([*(held.name for held in tensors), *modules])
    places |= _absorbed_places(tensors, places)
    tally = _Tally()
    # What a step reads comes first, since memory that two tensors share counts for the first.
    for held in sorted(tensors, key=lambda held: places[held.name][1] == UNUSED):
        tally.add(held, *places[held.name])
    operators, notes = tally.operators()
    outside = operators.pop(None, {})
    unused = outside.pop(UNUSED, [0])[0]
    if has_logits and "lm_head" not in outside:
        outside |= _tied_head(tensors)
    layers: dict[Any, Fields] = {
        index: {"index": index, "mixer": mixer_of(own), "operators": own}
        for index, own in operators.items()
    }
    for name, module in modules.items():
        layer, operator = places[name]
        if layer is not None and layer in layers and operator != "indexer":
            layers[layer] |= describe(module, layer)
    for fields in layers.values():
        if fields["mixer"] is None and "kv_bytes_per_token" in fields:
            fields["mixer"] = "attention"
        elif "state_bytes" in fields and "kv_bytes_per_token" not in fields:
            fields["mixer"] = "linear"
    if any("indexer" in own for own in operators.values()):
        notes.append("The cache that the sparse indexer reads is not counted.")
    weights = {
        "source": "recorded",
        "architecture": _architecture(model),
        "layers": [layers[index] for index in sorted(layers)],
        "outside_layers": outside,
        "unused_bytes": unused,
        "notes": notes,
    }
    native.facts(weights=weights)


def _architecture(model: Any) -> str:
    """One class may serve many."""
    named = getattr(getattr(model, "config", None), "architectures", None)
    return str(named[0]) if named else type(model).__name__


def size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _tensors_of(prefix: str, module: Any) -> Iterator[Held]:
    """Buffers are left out: they are tables that a step looks up, and scratch space."""
    found = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    others = getattr(getattr(module, "quant_method", None), "__dict__", {}) | vars(module)
    for name, value in others.items():
        if value is not None and (_WRAPPED.fullmatch(name) or _ABSORBED.fullmatch(name)):
            # Scales in a kernel's own layout take the place of those that were loaded.
            found[name.replace("precision_config", "weight_scale")] = _scales_or_self(value)
    for name, tensor in found.items():
        for part in _plain_parts(tensor):
            yield Held(f"{prefix}.{name}".lstrip("."), module, part)


def _scales_or_self(value: Any) -> Any:
    return getattr(value, "b_mx_scale", getattr(value, "weight_scale", value))


def _plain_parts(tensor: Any) -> Iterator[Any]:
    """A wrapper around packed weights has the shape and type of those that they stand for."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif hasattr(tensor, "untyped_storage"):
        if tensor.data_ptr():
            yield tensor
    elif (inner := getattr(getattr(tensor, "storage", tensor), "data", None)) is not None:
        yield from _plain_parts(inner)


def _absorbed_places(
    tensors: list[Held], places: dict[str, tuple[int | None, str]]
) -> dict[str, tuple[int | None, str]]:
    absorbed = {
        held.name: (places[held.name][0], "kv_b_proj")
        for held in tensors
        if _ABSORBED.fullmatch(held.name.rpartition(".")[2])
    }
    replaced = set(absorbed.values())
    return {
        held.name: (None, UNUSED) for held in tensors if places[held.name] in replaced
    } | absorbed


def _tied_head(tensors: list[Held]) -> dict[str, list[int | None]]:
    """Some models have no module for it, and multiply by their embedding."""
    tally = _Tally()
    for held in tensors:
        if held.name.split(".")[-2:-1] == ["embed_tokens"]:
            tally.add(held, None, "lm_head")
    return tally.operators()[0].get(None, {})


class _Tally:
    """Counts memory once, however many tensors view it. Only an lm_head may count it again."""

    def __init__(self) -> None:
        self._seen: set[tuple[bool, int, int]] = set()
        self._uncounted: dict[tuple[bool, int], int] = {}  # of each storage
        self._by_module: dict[tuple[int | None, str, int], list[tuple[Held, int]]] = {}

    def add(self, held: Held, layer: int | None, operator: str) -> None:
        size, storage = size_of(held.tensor), held.tensor.untyped_storage()
        is_head = operator == "lm_head"
        view, whole = (is_head, held.tensor.data_ptr(), size), (is_head, storage.data_ptr())
        size = min(size, self._uncounted.setdefault(whole, storage.nbytes()))
        if size and view not in self._seen:
            self._seen.add(view)
            self._uncounted[whole] -= size
            self._by_module.setdefault((layer, operator, id(held.module)), []).append((held, size))

    def operators(self) -> tuple[dict[int | None, dict[str, list[Any]]], list[str]]:
        """Each layer's operators, with their bytes and parameters. Also notes on them."""
        found: dict[int | None, dict[str, list[Any]]] = {}
        hidden = set()
        for (layer, operator, _), parts in self._by_module.items():
            size, tensors = sum(size for _, size in parts), [held for held, _ in parts]
            own = found.setdefault(layer, {})
            # Under a bit for each weight, these are only its scales or its bias.
            if operator != UNUSED and 8 * size < (_matrix_size(tensors[0].module) or 0):
                hidden.add(operator)
                continue
            total, count = own.get(operator, (0, 0))
            parameters = _parameters(tensors)
            own[operator] = [
                total + size,
                None if count is None or parameters is None else count + parameters,
            ]
        note = "The engine keeps weights of {} where they cannot be seen, so they are left out."
        return found, [note.format(operator) for operator in sorted(hidden)]


def _parameters(tensors: list[Held]) -> int | None:
    """Of one module, before packing."""
    weights = [
        t for name, _, t in tensors if not _DESCRIBES_WEIGHTS.search(name.rpartition(".")[2])
    ]
    if all(t.is_floating_point() and "float4" not in str(t.dtype) for t in weights):
        return sum(t.numel() for t in weights)
    return _matrix_size(tensors[0].module)


def _matrix_size(module: Any) -> int | None:
    """Both engines give their linear layers and their experts these attributes."""
    sizes = vars(module)
    if (outputs := sizes.get("output_partition_sizes")) and (
        inputs := sizes.get("input_size_per_partition") or sizes.get("input_size")
    ):
        return int(sum(outputs) * inputs)
    moe = sizes.get("moe_config") or sizes.get("moe_runner_config")
    if moe is None or "quant_method" not in (sizes | sizes.get("_modules", {})):
        return None
    is_gated = getattr(moe, "is_act_and_mul", getattr(moe, "is_gated", True))
    hidden = getattr(moe, "hidden_dim", None) or moe.hidden_size
    factors = 2 + is_gated, moe.num_local_experts, hidden, moe.intermediate_size_per_partition
    return None if None in factors else prod(factors)
