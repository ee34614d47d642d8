"""Where SGLang's layers can be marked: at its modules, unless torch.compile traces them."""

from __future__ import annotations

import weakref
from typing import Any

from ..marks import Site, placed_modules, sites_of
from ..tensor_names import UNASSIGNED
from .config import resolved_arguments

# These have no weights by whose names to place them.
_BY_CLASS = {
    "RadixAttention": "attention",
    "RadixLinearAttention": "linear_attention",
    "TopK": "experts",
    "SiluAndMul": "activation",
    "GeluAndMul": "activation",
}
# Few, since an eager step in a window pays for each. No compiled helper calls these.
_IN_WINDOWS = ("attention", "linear_attention", "experts")
_found: weakref.WeakKeyDictionary[Any, list[Site]] = weakref.WeakKeyDictionary()


def sites_for_capture(graphs: Any) -> list[Site]:
    """Of a graph runner of the target model."""
    names = type(graphs).__name__ + type(getattr(graphs, "backend", None)).__name__
    return [] if "Piecewise" in names else _sites(graphs.model_runner)


def sites_for_windows(runner: Any, prefill_backend: str) -> list[Site]:
    if "piecewise" in prefill_backend:
        return []
    return [site for site in _sites(runner) if site.operator in _IN_WINDOWS]


def _sites(runner: Any) -> list[Site]:
    if resolved_arguments(runner.server_args).get("enable_torch_compile"):
        return []
    if runner.model not in _found:
        _found[runner.model] = _find_sites(runner.model)
    return _found[runner.model]


def _find_sites(model: Any) -> list[Site]:
    """The outermost module of each layer, and of each operator."""
    sites: list[Site] = []
    marks: dict[str, tuple[int | None, str]] = {}
    for name, module, layer, operator in placed_modules(model):
        if operator == UNASSIGNED:
            operator = _BY_CLASS.get(type(module).__name__, operator)
        outer_layer, outer_operator = marks.get(name.rpartition(".")[0], (None, UNASSIGNED))
        # The indexer and the shared experts keep all their parts.
        if outer_operator != UNASSIGNED and operator not in ("router", "shared_experts"):
            operator = outer_operator
        marks[name] = outer_layer if layer is None else layer, operator
        if marks[name] != (outer_layer, outer_operator):
            sites += sites_of(module, ["forward"], layer, operator)
    return sites
