"""The tensors that a config implies, before any quantisation.

The fields give the sizes. They do not say whether an MLP is gated, or what else a layer holds, so
only the families listed here are worked out. A test holds each against transformers' own model.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuprobe.readers.checkpoint.config import Config
from gpuprobe.readers.checkpoint.tensor import Tensor
from gpuprobe.util.errors import InputError

WITH_HEADERS = "give the model's folder with its safetensors files, or its GGUF file"


class _Family(NamedTuple):
    norms: int = 2  # in a layer, each as wide as the model
    normalises_heads: bool = False
    biased: str = ""  # the projections that always have a bias
    biased_if_asked: str = "qkvo"  # by `attention_bias`
    is_gated: bool = True
    experts: str = "mlp.experts.0.{}"
    expert_matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router: str = "mlp.gate"
    has_sinks: bool = False  # and biases in its router and experts


_LLAMA = _Family()
_QWEN2 = _Family(biased="qkv")
_QWEN3 = _Family(normalises_heads=True)
_GLM = _Family(biased_if_asked="qkv")
_MIXTRAL = _Family(
    experts="block_sparse_moe.experts.0.{}",
    expert_matrices=("w1", "w3", "w2"),
    router="block_sparse_moe.gate",
)
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "ministral3", "gemma", "phi3"), _LLAMA),
    **dict.fromkeys(("granite", "smollm3", "olmo2", "olmo3", "olmoe", "seed_oss"), _LLAMA),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2"), _LLAMA),
    **dict.fromkeys(("glm4_moe_lite", "glm_moe_dsa"), _LLAMA),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"), _QWEN2),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"), _QWEN3),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    **dict.fromkeys(("glm", "glm4_moe", "glm4v_moe"), _GLM),
    **dict.fromkeys(("mixtral", "phimoe", "minimax_m2"), _MIXTRAL),
    **dict.fromkeys(("cohere", "cohere2"), _Family(norms=1)),
    "glm4": _GLM._replace(norms=4),
    "gemma2": _Family(norms=4),
    "gemma3": _Family(norms=4, normalises_heads=True),
    "phi": _Family(norms=1, biased="qkvo", is_gated=False),
    "gpt_oss": _Family(router="mlp.router", has_sinks=True),
}
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def _family_of(config: Config) -> _Family | None:
    """A model that borrows another's class names that class, and a type of its own."""
    by_class = {name.replace("_", ""): family for name, family in FAMILIES.items()}
    borrowed = re.sub("ForCausalLM$", "", config.architecture or "").lower()
    return FAMILIES.get(config.model_type) or by_class.get(borrowed)


def tensors_of(config: Config, path: Path) -> list[Tensor]:
    if (family := _family_of(config)) is None:
        if config.architecture is None:
            cause = "it names no architecture, so it is not a model's config.json"
            raise InputError(path, cause, WITH_HEADERS)
        cause = f"the weights of {config.architecture} cannot be worked out from a config alone"
        raise InputError(path, cause, WITH_HEADERS)
    if config.unreadable:
        name = config.unreadable[0]
        cause = f"its {name} is of the wrong type, or out of range"
        raise InputError(path, cause, f"correct it, or {WITH_HEADERS}")
    if lacking := [name for name in _needed(config) if not getattr(config, name)]:
        raise InputError(path, f"it gives no {' or '.join(lacking[:3])}", WITH_HEADERS)
    width = config.hidden_size
    shapes: list[_Shape] = [
        ("model.embed_tokens.weight", (config.vocab_size, width)),
        ("model.norm.weight", (width,)),
        ("lm_head.weight", (config.vocab_size, width)),
    ]
    for layer in range(config.num_hidden_layers):
        own = _layer(config, family, layer)
        shapes += ((f"model.layers.{layer}.{name}", shape) for name, shape in own)
    return [Tensor.plain(name, shape) for name, shape in shapes]


def _needed(config: Config) -> Iterator[str]:
    layers = range(config.num_hidden_layers)
    yield from ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
    if not (config.moe_intermediate_size and all(map(config.has_experts, layers))):
        yield "intermediate_size"
    if config.num_experts or config.num_experts_per_tok:
        yield from ("num_experts", "num_experts_per_tok")
    if config.kv_lora_rank:
        yield from ("qk_nope_head_dim", "v_head_dim")
    if any(map(config.is_linear, layers)):
        yield from (name for name in config.__struct_fields__ if name.startswith("linear_"))


_Shape = tuple[str, tuple[int, ...]]
_Shapes = Iterator[_Shape]


def _linear(name: str, *shape: int, bias: bool = False) -> _Shapes:
    yield f"{name}.weight", shape
    if bias:
        yield f"{name}.bias", shape[:-1]


def _layer(config: Config, family: _Family, layer: int) -> _Shapes:
    for name in _NORMS[: family.norms]:
        yield f"{name}_layernorm.weight", (config.hidden_size,)
    if config.is_linear(layer):
        yield from _gated_delta_net(config)
    elif config.kv_lora_rank:
        yield from _latent_attention(config)
        if config.index_n_heads and config.indexer_types[layer : layer + 1] != ["shared"]:
            yield from _indexer(config)
    else:
        yield from _attention(config, family)
    if config.has_experts(layer):
        yield from _experts(config, family)
    elif family.is_gated:
        yield from _mlp("mlp", config.hidden_size, config.intermediate_size, config.mlp_bias)
    else:
        yield from _linear("mlp.fc1", config.intermediate_size, config.hidden_size, bias=True)
        yield from _linear("mlp.fc2", config.hidden_size, config.intermediate_size, bias=True)


def _attention(config: Config, family: _Family) -> _Shapes:
    width, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
    biased = family.biased + family.biased_if_asked * config.attention_bias
    kv = config.kv_heads * size, width
    shapes = {"q": (config.q_rows, width), "k": kv, "v": kv, "o": (width, heads * size)}
    for letter, shape in shapes.items():
        yield from _linear(f"self_attn.{letter}_proj", *shape, bias=letter in biased)
    if family.normalises_heads or config.use_qk_norm:
        yield from ((f"self_attn.{letter}_norm.weight", (size,)) for letter in "qk")
    if family.has_sinks:
        yield "self_attn.sinks", (heads,)


def _latent_attention(config: Config) -> _Shapes:
    width, heads, rope = config.hidden_size, config.num_attention_heads, config.qk_rope_head_dim
    q_rows, latent = heads * (config.qk_nope_head_dim + rope), config.kv_lora_rank
    if config.q_lora_rank:
        yield from _linear("self_attn.q_a_proj", config.q_lora_rank, width)
        yield "self_attn.q_a_layernorm.weight", (config.q_lora_rank,)
        yield from _linear("self_attn.q_b_proj", q_rows, config.q_lora_rank)
    else:
        yield from _linear("self_attn.q_proj", q_rows, width)
    yield from _linear("self_attn.kv_a_proj_with_mqa", latent + rope, width)
    yield "self_attn.kv_a_layernorm.weight", (latent,)
    kv_rows = heads * (config.qk_nope_head_dim + config.v_head_dim)
    yield from _linear("self_attn.kv_b_proj", kv_rows, latent)
    yield from _linear("self_attn.o_proj", width, heads * config.v_head_dim)


def _indexer(config: Config) -> _Shapes:
    heads, size = config.index_n_heads, config.index_head_dim
    yield from _linear("self_attn.indexer.wq_b", heads * size, config.q_lora_rank)
    yield from _linear("self_attn.indexer.wk", size, config.hidden_size)
    yield from _linear("self_attn.indexer.weights_proj", heads, config.hidden_size)
    yield from ((f"self_attn.indexer.k_norm.{name}", (size,)) for name in ("weight", "bias"))


def _gated_delta_net(config: Config) -> _Shapes:
    width, heads, channels = config.hidden_size, config.linear_num_value_heads, config.conv_channels
    values = heads * config.linear_value_head_dim
    # The names matter to the lists of what is not quantised.
    if config.model_type == "qwen3_next":
        inputs = {"qkvz": channels + values, "ba": 2 * heads}
    else:
        inputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
    for name, rows in inputs.items():
        yield from _linear(f"linear_attn.in_proj_{name}", rows, width)
    yield "linear_attn.conv1d.weight", (channels, 1, config.linear_conv_kernel_dim)
    yield from ((f"linear_attn.{name}", (heads,)) for name in ("A_log", "dt_bias"))
    yield "linear_attn.norm.weight", (config.linear_value_head_dim,)
    yield from _linear("linear_attn.out_proj", width, values)


def _mlp(name: str, width: int, inner: int, bias: bool = False) -> _Shapes:
    yield from _linear(f"{name}.gate_proj", inner, width, bias=bias)
    yield from _linear(f"{name}.up_proj", inner, width, bias=bias)
    yield from _linear(f"{name}.down_proj", width, inner, bias=bias)


def _experts(config: Config, family: _Family) -> _Shapes:
    width, count = config.hidden_size, config.num_experts
    inner = config.moe_intermediate_size or config.intermediate_size
    yield from _linear(family.router, count, width, bias=family.has_sinks)
    shapes = (inner, width), (inner, width), (width, inner)
    for name, shape in zip(family.expert_matrices, shapes, strict=True):
        yield from _linear(family.experts.format(name), count, *shape, bias=family.has_sinks)
    if config.shared_expert_intermediate_size:
        yield from _mlp("mlp.shared_expert", width, config.shared_expert_intermediate_size)
        yield from _linear("mlp.shared_expert_gate", 1, width)
    elif config.n_shared_experts:
        yield from _mlp("mlp.shared_experts", width, inner * config.n_shared_experts)
