"""Where vLLM's layers can be marked: inside custom ops, which torch.compile never sees."""

from __future__ import annotations

from typing import Any

from ..marks import Site, placed_modules, sites_of

_MOE_BODIES = ("_forward_impl", "forward_impl")
_LINEAR_BODIES = ("_forward_core", "conv_ssm_forward")


def find_sites(runner: Any) -> list[Site]:
    compilation = runner.compilation_config
    # Custom ops find their layers here.
    known = set(map(id, compilation.static_forward_context.values()))
    sites: list[Site] = []
    for name, module, layer, _ in placed_modules(runner.get_model()):
        if layer is None or id(module) not in known:
            continue
        if not _is_opaque(module) and compilation.mode.name != "NONE":
            continue
        if "moe_config" in vars(module):
            sites += sites_of(module, _MOE_BODIES, layer, "experts", _within_moe(name, module))[:1]
        elif impl := vars(module).get("impl"):
            # MLA's own method also holds the products around its attention.
            whole = sites_of(module, ["forward_impl"], layer, "attention")
            sites += whole or sites_of(impl, ["forward"], layer, "attention")
            sites += sites_of(impl, ["do_kv_cache_update"], layer, "kv_write")
        else:
            sites += sites_of(module, _LINEAR_BODIES, layer, "linear_attention")
    return sites


def _is_opaque(module: Any) -> bool:
    """Some platforms call an op's body directly."""
    if entry := vars(module).get("_forward_entry"):
        return type(entry).__module__ == "torch._ops"
    return not getattr(module, "use_direct_call", False)


def _within_moe(prefix: str, moe: Any) -> list[Site]:
    sites: list[Site] = []
    for name, module, _, operator in placed_modules(moe, prefix):
        # What vLLM calls its router only chooses the experts.
        is_gate = operator == "router" and hasattr(module, "weight")
        # A wrapper holds the shared experts, and on another stream they run without it.
        is_shared = operator == "shared_experts" and name[len(prefix) :].count(".") <= 2
        if is_gate or is_shared:
            sites += sites_of(module, ["forward"], None, operator)
    return sites
