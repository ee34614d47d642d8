"""Models' files with headers and no weights, and the share of them that a rank holds."""

import json
import math
import struct
from collections import Counter

from gpuprobe.engines.sharding import Sharding
from gpuprobe.readers.checkpoint import read_checkpoint
from gpuprobe.readers.checkpoint.serving import Serving
from gpuprobe.readers.checkpoint.shares import Shares

LLAMA = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"},
    **{"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1000},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": False},
}
MOE = LLAMA | {
    **{"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"},
    **{"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    **{"n_shared_experts": 1, "first_k_dense_replace": 1, "q_lora_rank": 96, "kv_lora_rank": 128},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32},
}
# Rows and columns, written out so that they owe nothing to the arithmetic under test.
LLAMA_LAYER = {
    **{"self_attn.q_proj": (256, 256), "self_attn.k_proj": (64, 256)},
    **{"self_attn.v_proj": (64, 256), "self_attn.o_proj": (256, 256)},
    **{"mlp.gate_proj": (1024, 256), "mlp.up_proj": (1024, 256), "mlp.down_proj": (256, 1024)},
    **{"input_layernorm": (256,), "post_attention_layernorm": (256,)},
}
_WIDTHS = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "U8": 1, "F8_E4M3": 1}


def write_config(folder, fields=LLAMA, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "config.json").write_text(json.dumps(fields | changes))
    return path


def llama_tensors(dtype="BF16", layers=2):
    shapes = {"model.embed_tokens": (1000, 256), "model.norm": (256,), "lm_head": (1000, 256)}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in LLAMA_LAYER.items()}
    return {f"{name}.weight": (dtype, shape) for name, shape in shapes.items()}


def write_safetensors(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return path


def write_model(folder, tensors=None, fields=LLAMA, **changes):
    write_config(folder, fields, **changes)
    write_safetensors(folder / "model.safetensors", tensors or llama_tensors())
    return folder


def _text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _gguf_value(value):
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_text, value))
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    return struct.pack("<II", 4, value)


def write_gguf(path, settings, tensors):
    """`tensors` gives each one's ggml type, and its rows and columns."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(settings))]
    parts += (_text(name) + _gguf_value(value) for name, value in settings.items())
    for name, (kind, shape) in tensors.items():
        sizes = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, 0)
        parts.append(_text(name) + sizes)
    path.write_bytes(b"".join(parts))
    return path


def weights_of(path, tp=1, stage=0, **serving):
    serving = Serving(**{"sharding": Sharding.even(tp)} | serving)
    return Shares(read_checkpoint(path), serving).of_stage(stage)


def bytes_of(operators):
    return {name: weight.bytes for name, weight in operators.items()}


def totals(weights):
    own = [weights.outside_layers, *(layer.operators for layer in weights.layers)]
    return dict(sum(map(Counter, map(bytes_of, own)), Counter()))
