"""What one layer keeps on one rank: keys and values for a token, or a state for a request."""

from gpuprobe.model.weights import Mixer, Weight
from gpuprobe.readers.checkpoint.config import Config
from gpuprobe.readers.checkpoint.quantisation import packs_kv_cache
from gpuprobe.readers.checkpoint.serving import Serving, width_of


def _stated(serving: Serving) -> str | None:
    dtype = serving.settings.get("kv_cache_dtype")
    return None if dtype in (None, "auto") else str(dtype)


def _kv_width(config: Config, serving: Serving) -> int | None:
    if stated := _stated(serving):
        return width_of(stated)
    return 1 if packs_kv_cache(config.quantization_config) else serving.width or 2


def kv_notes(config: Config, serving: Serving) -> list[str]:
    stated, width = _stated(serving), _kv_width(config, serving)
    if width is None:
        return [f"The size of a KV cache of type {str(stated)[:40]!r} is not known."]
    if stated or not config.kv_rows:
        return []
    return [f"The KV cache is taken to hold {8 * width} bits a value."]


def kv_bytes_per_token(
    config: Config, serving: Serving, mixer: Mixer, qkv_proj: Weight
) -> int | None:
    """`qkv_proj` is the whole layer's. It shows whether the config's heads are this layer's."""
    sharding, width = serving.sharding, _kv_width(config, serving)
    if width is None:
        return None
    if mixer == "mla":
        size = (config.kv_lora_rank + config.qk_rope_head_dim) * width
        if _stated(serving) == "fp8_ds_mla":  # a scale for each 128 values, and RoPE in 16 bits
            size += config.kv_lora_rank // 128 * 4 + config.qk_rope_head_dim
        return size // sharding.context if config.kv_lora_rank else None
    if not config.kv_rows:
        return None
    expected = (config.q_rows + config.kv_rows) * config.hidden_size
    if qkv_proj.parameters is not None and not expected <= qkv_proj.parameters <= 1.05 * expected:
        return None
    return config.kv_rows // min(sharding.attention, config.kv_heads) * width // sharding.context


def state_bytes(config: Config, serving: Serving) -> int | None:
    """Only a gated delta net's is known."""
    head = config.linear_key_head_dim * config.linear_value_head_dim
    if not (recurrent := config.linear_num_value_heads * head):
        return None
    width = serving.width or 2
    state_width = width_of(config.mamba_ssm_dtype or serving.traits.state_dtype) or width
    inputs = config.conv_channels * max(config.linear_conv_kernel_dim - 1, 0)
    return (recurrent * state_width + inputs * width) // serving.sharding.attention
