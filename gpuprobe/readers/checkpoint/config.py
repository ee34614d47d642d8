"""A model's dimensions, from the fields of its config.json."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gpuprobe.util.errors import InputError
from gpuprobe.util.files import read_text

_MOST_LAYERS = 512
_MOST_BYTES = 16 << 20
_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 26)]

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "model_type", "architectures")
_TIES = "tie_word_embeddings"
_OTHER_NAMES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "moe_k", "top_k_experts"),
    "dtype": ("torch_dtype",),
    "quantization_config": ("compression_config",),
}
_QWEN_HYBRID = {"full_attention_interval": 4, "attn_output_gate": True, "head_dim": 256}
# What transformers leaves out of a file because the class implies it.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256, "sliding_window_pattern": 2},
    "gemma3": {
        **{"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4},
        **{"vocab_size": 262208, "sliding_window_pattern": 6},
    },
    "gpt_oss": {"head_dim": 64, "sliding_window_pattern": 2, "attention_bias": True},
    "cohere2": {"sliding_window_pattern": 4},
    "qwen2": {"use_sliding_window": False},
    "qwen2_moe": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False, "head_dim": 128},
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5": _QWEN_HYBRID,
    "qwen3_5_moe": _QWEN_HYBRID,
}


class Config(msgspec.Struct):
    """A size of 0 is one that the file does not give."""

    unreadable: list[str] = []  # the fields of another type, or out of range
    architectures: list[str] = []
    model_type: str = ""
    dtype: str | None = None
    quantization_config: dict[str, Any] = {}
    tie_word_embeddings: bool = True
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=0, le=_MOST_LAYERS)] = 0
    hidden_size: _Size = 0
    intermediate_size: _Size = 0
    vocab_size: _Size = 0
    mlp_bias: bool = False

    num_attention_heads: _Size = 0
    num_key_value_heads: _Size = 0
    head_dim: _Size = 0
    v_head_dim: _Size = 0
    attention_bias: bool = False
    attn_output_gate: bool = False
    use_qk_norm: bool = False
    layer_types: list[str] = []
    sliding_window: _Size = 0
    use_sliding_window: bool = True
    sliding_window_pattern: _Size | str = 0
    max_window_layers: _Size = 0
    attention_chunk_size: _Size = 0

    q_lora_rank: _Size = 0
    kv_lora_rank: _Size = 0
    qk_nope_head_dim: _Size = 0
    qk_rope_head_dim: _Size = 0
    index_n_heads: _Size = 0
    index_head_dim: _Size = 0
    index_topk: _Size = 0
    indexer_types: list[str] = []

    full_attention_interval: _Size = 0
    linear_num_key_heads: _Size = 0
    linear_num_value_heads: _Size = 0
    linear_key_head_dim: _Size = 0
    linear_value_head_dim: _Size = 0
    linear_conv_kernel_dim: _Size = 0
    mamba_ssm_dtype: str | None = None

    num_experts: _Size = 0
    num_experts_per_tok: _Size = 0
    moe_intermediate_size: _Size = 0
    n_shared_experts: _Size = 0
    shared_expert_intermediate_size: _Size = 0
    first_k_dense_replace: _Size = 0
    moe_layer_freq: _Size | list[int] = 1
    decoder_sparse_step: _Size = 1
    mlp_only_layers: frozenset[int] = frozenset()
    mlp_layer_types: list[str] = []

    @property
    def architecture(self) -> str | None:
        name = next(iter(self.architectures), self.model_type)
        return "".join(filter(str.isprintable, name[:80])) or None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // max(self.num_attention_heads, 1)

    @property
    def q_rows(self) -> int:
        return self.num_attention_heads * self.head_size * (1 + self.attn_output_gate)

    @property
    def kv_rows(self) -> int:
        """Of K and V together."""
        return self.kv_heads * (self.head_size + (self.v_head_dim or self.head_size))

    @property
    def conv_channels(self) -> int:
        """Of a gated delta net: its Q, K and V."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * self.linear_value_head_dim

    def is_linear(self, layer: int) -> bool:
        if layer < len(self.layer_types):
            return self.layer_types[layer] == "linear_attention"
        return bool(self.full_attention_interval and (layer + 1) % self.full_attention_interval)

    def has_experts(self, layer: int) -> bool:
        if not self.num_experts or layer in self.mlp_only_layers:
            return False
        if layer < len(self.mlp_layer_types):
            return self.mlp_layer_types[layer] != "dense"
        if isinstance(every := self.moe_layer_freq, list):
            return layer < len(every) and bool(every[layer])
        is_its_turn = layer % (every or 1) == 0 == (layer + 1) % (self.decoder_sparse_step or 1)
        return layer >= self.first_k_dense_replace and is_its_turn

    def window(self, layer: int) -> int | None:
        if self.index_topk:
            return self.index_topk
        if layer < len(self.layer_types):
            kind = self.layer_types[layer].removesuffix("_attention")
            sizes = {"sliding": self.sliding_window, "chunked": self.attention_chunk_size}
            return sizes.get(kind) or None
        every = self.sliding_window_pattern
        period = len(every) if isinstance(every, str) else every  # such as "LLLG"
        is_full = layer < self.max_window_layers or (period and (layer + 1) % period == 0)
        return None if is_full or not self.use_sliding_window else self.sliding_window or None


def read_object(path: Path, most_bytes: int = _MOST_BYTES) -> dict[str, Any]:
    text = read_text(path, most_bytes=most_bytes)
    try:
        found = json.loads(text)  # Unlike msgspec, it takes the Infinity that transformers writes.
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(
            path, f"it is not valid JSON{where}", "correct it, or download it again"
        ) from error
    if not isinstance(found, dict):
        raise InputError(path, "it is not a JSON object", "check that it is the right file")
    return found


def config_of(fields: dict[str, Any]) -> Config:
    """That of the language model, where the file describes several."""
    fields = _given(fields)
    for name in _NESTED:
        if isinstance(inner := fields.get(name), dict):
            outer = {key: fields[key] for key in _INHERITED if key in fields}
            ties = [own[_TIES] for own in (fields, inner) if own.get(_TIES) is not None]
            fields = outer | _given(inner) | {_TIES: any(ties) or not ties}
    for name, others in _OTHER_NAMES.items():
        if found := [fields[key] for key in (name, *others) if key in fields]:
            fields[name] = found[0]
    if isinstance(window := fields.get("sliding_window"), int) and not 0 < window < 1 << 26:
        del fields["sliding_window"]  # -1 or a huge number, for none
    if fields.get("multi_query") is True:
        fields.setdefault("num_key_value_heads", 1)
    family = fields["model_type"] = str(fields.get("model_type", "")).removesuffix("_text")
    fields, config = _DEFAULTS.get(family, {}) | fields, Config()
    for name in Config.__struct_fields__[1:]:
        try:
            if name in fields:
                one = msgspec.convert({name: fields[name]}, Config, strict=False)
                setattr(config, name, getattr(one, name))
        except msgspec.ValidationError:
            config.unreadable.append(name)
    return config


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
