"""Tiny models with random weights, saved as safetensors."""

import json
import struct

import numpy as np

from tests.support.real_servers import MODEL

DENSE = json.loads((MODEL / "config.json").read_text())
# Its first layer is dense, and it has biases, a shared expert and an lm_head of its own.
MOE = DENSE | {
    "architectures": ["Qwen2MoeForCausalLM"],
    "model_type": "qwen2_moe",
    "num_hidden_layers": 3,
    "mlp_only_layers": [0],
    "decoder_sparse_step": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 192,
    "vocab_size": 2048,
    "tie_word_embeddings": False,
}


def _shapes(config):
    hidden, is_moe = config["hidden_size"], "num_experts" in config
    kv_rows = hidden // config["num_attention_heads"] * config["num_key_value_heads"]

    def mlp(name, width):
        yield from ((f"{name}.{part}_proj.weight", (width, hidden)) for part in ("gate", "up"))
        yield f"{name}.down_proj.weight", (hidden, width)

    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for norm in "input", "post_attention":
            yield f"{layer}.{norm}_layernorm.weight", (hidden,)
        for part, rows in ("q", hidden), ("k", kv_rows), ("v", kv_rows), ("o", hidden):
            yield f"{layer}.self_attn.{part}_proj.weight", (rows, hidden)
            if is_moe and part != "o":
                yield f"{layer}.self_attn.{part}_proj.bias", (rows,)
        if not is_moe or index in config["mlp_only_layers"]:
            yield from mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        yield f"{layer}.mlp.gate.weight", (config["num_experts"], hidden)
        yield f"{layer}.mlp.shared_expert_gate.weight", (1, hidden)
        yield from mlp(f"{layer}.mlp.shared_expert", config["shared_expert_intermediate_size"])
        for expert in range(config["num_experts"]):
            yield from mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])


def save_model(config, folder):
    random, header, data = np.random.default_rng(0), {}, bytearray()
    for name, shape in _shapes(config):
        values = (random.standard_normal(shape, np.float32) / 50).tobytes()
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder
