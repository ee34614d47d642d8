"""Which layer and operator a tensor belongs to, by its name.

The names are those of a Hugging Face checkpoint, or of an engine's `named_parameters()`. The
operators are the labels of model/operators.py. A module's name is placed as its tensors are.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

UNASSIGNED = "unassigned"
UNUSED = "unused"  # No operator: a text step does not read it.

_NOT_TEXT = re.compile(
    r"(?:^|\.)(?:visual|vision|vpm|vit|audio|apm|image|img|video|speech|talker|token2wav|code2wav"
    r"|mtp|nextn|resampler|mlp_AR|multi_modal_projector|mm|modality_projection|connector"
    r"|patch_merger|pre_mm_projector|embed_vision|embed_audio|embed_tokens_extend)[._]|^mlp1\."
)
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks?)\.(\d{1,6})(?:\.|$)")


def _rules(*rules: tuple[str, str]) -> list[tuple[str, re.Pattern[str]]]:
    """Each pattern matches whole parts of a name. The first that matches decides."""
    return [(label, re.compile(rf"(?:^|\.)(?:{parts})(?:\.|$)")) for label, parts in rules]


# DBRX keeps its attention in a module named norm_attn_norm.
_NORM = r"(?!norm_attn_norm)\w*(?:norm|Norm)\w*|ln_?\w?|\w+_ln"
_ATTENTION = r"(?:self_attn|attn|attention|self_attention|mixer)"
_LINEAR = r"(?:linear_attn|mamba|mixer|conv|short_conv)"
_MLP = r"(?:mlp|feed_forward|ffn|block_sparse_moe|moe|mixer)"

_IN_A_LAYER = _rules(
    (UNUSED, r"(?:attn|attention)\.(?:masked_)?bias"),  # causal masks in old checkpoints
    ("indexer", r"indexer"),
    ("norm", _NORM),
    ("shared_experts", r"_?shared_(?:experts?|mlp|expert_gate)|share_expert"),
    # An engine's fused MoE module may hold the router as well.
    ("router", rf"router|(?:{_MLP}|experts)\._?gate|e_score_correction_bias|expert_bias"),
    ("experts", r"experts|routed_experts|block_sparse_moe\.(?:in|out)put_linear"),
    ("qkv_a_proj", r"q_a_proj|kv_a_proj_with_mqa|fused_qkv_a_proj(?:_with_mqa)?|wq_a|wkv_a\w*"),
    ("q_b_proj", r"q_b_proj|wq_b"),
    ("kv_b_proj", r"kv_b_proj|[kv]_b_proj|wkv_b"),
    ("linear_conv", r"\w*conv1d\w*|(?:short_)?conv\.conv"),
    ("linear_in_proj", rf"{_LINEAR}\.in_proj\w*|self_attn\.in_proj_qkv\w+"),
    ("linear_out_proj", rf"{_LINEAR}\.out_proj"),
    ("linear_attention", r"A_log|dt_bias|(?:mixer|mamba)\.(?:A|D|x_proj|dt_proj)"),
    ("qkv_proj", rf"(?:q|k|v|qkv)_proj|{_ATTENTION}\.(?:w[qkv]|[wW]qkv|c_attn|W_pack)"),
    ("qkv_proj", r"query_key_value"),
    ("o_proj", rf"o_proj|{_ATTENTION}\.(?:wo|out_proj|c_proj|dense)"),
    ("attention", r"sinks|[qkv]_scale|prob_scale|kv_scale|[qkv]_zero_point"),
    ("rope", r"rotary_emb"),
    ("gate_up_proj", rf"{_MLP}\.(?:(?:gate|up|gate_up)_proj|w1|w3|w13|c_fc|dense_h_to_4h)|fc1"),
    ("down_proj", rf"{_MLP}\.(?:down_proj|w2|c_proj|dense_4h_to_h)|fc2"),
)
_OUTSIDE_LAYERS = _rules(
    ("lm_head", r"lm_head|embed_out|output|output_layer|unembedding"),
    ("norm", _NORM),
    ("embedding", r"embed_tokens\w*|embed_in|embed_positions|(?:\w+_)?embeddings?|embed|w[tp]e"),
    ("rope", r"rotary_emb"),
)
# Only a layer that predicts further tokens has these.
_OF_A_DRAFT_LAYER = re.compile(r"\.(?:eh_proj|enorm|hnorm|shared_head)\.")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SIDE_BY_SIDE = {"qkv_proj", "linear_in_proj"}
# What attention's names stand for in a layer of another kind.
_MEANT = {
    "mla": {"qkv_proj": "q_b_proj"},
    "linear": {"qkv_proj": "linear_in_proj", "o_proj": "linear_out_proj"},
}


def place_of(name: str) -> tuple[int | None, str]:
    """Its layer, if it is in one, and its operator, UNASSIGNED or UNUSED."""
    if _NOT_TEXT.search(name):
        return None, UNUSED
    if layer := _LAYER.search(name):
        operator = _operator_of(_NUMBER.sub("0", name[layer.end() :]), True)
        return None if operator == UNUSED else int(layer[1]), operator
    return None, _operator_of(name, False)


@lru_cache(maxsize=4096)
def _operator_of(name: str, is_in_a_layer: bool) -> str:
    rules = _IN_A_LAYER if is_in_a_layer else _OUTSIDE_LAYERS
    return next((label for label, pattern in rules if pattern.search(name)), UNASSIGNED)


def mixer_of(operators: Iterable[str]) -> str | None:
    """What mixes tokens in a layer whose weights have these operators."""
    found = set(operators)
    # A layer that runs both kinds side by side counts as attention, since it has a KV cache.
    if found & {"linear_attention", "linear_in_proj"} and not found >= _SIDE_BY_SIDE:
        return "linear"
    if "kv_b_proj" in found:
        return "mla"
    return "attention" if "qkv_proj" in found else None


def places_of(names: Iterable[str]) -> dict[str, tuple[int | None, str]]:
    """As `place_of`, and also with what only the other names of a layer tell.

    `q_proj` is `q_b_proj` in an MLA layer, and a layer for multi-token prediction is UNUSED.
    """
    places = {name: place_of(name) for name in names}
    operators: dict[int | None, set[str]] = {}
    for layer, operator in places.values():
        operators.setdefault(layer, set()).add(operator)
    meant = {layer: _MEANT.get(mixer_of(own) or "", {}) for layer, own in operators.items()}
    drafts = {at[0] for name, at in places.items() if _OF_A_DRAFT_LAYER.search(name)} - {None}
    return {
        name: (None, UNUSED) if layer in drafts else (layer, meant[layer].get(operator, operator))
        for name, (layer, operator) in places.items()
    }
