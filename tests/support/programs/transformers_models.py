"""Saves a tiny model of each given type with transformers, and packs a Llama in several ways."""

import json
import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import save_file

# No two are alike, so that a formula with the wrong field gives the wrong size.
SIZES = {
    **{"num_hidden_layers": 4, "hidden_size": 48, "intermediate_size": 88, "vocab_size": 200},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16},
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 7),
    **{"num_experts_per_tok": 3, "moe_intermediate_size": 20, "n_shared_experts": 2},
    **{"shared_expert_intermediate_size": 28, "first_k_dense_replace": 1},
    **{"q_lora_rank": 40, "kv_lora_rank": 24, "v_head_dim": 12},
    **{"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "index_n_heads": 5, "index_head_dim": 14},
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 9},
    **{"linear_key_head_dim": 18, "linear_value_head_dim": 22},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}


def save_family(name, folder):
    names = transformers.CONFIG_MAPPING
    kind = names[f"{name}_text" if f"{name}_text" in names else name]
    known = kind().to_dict()
    sizes = {field: size for field, size in SIZES.items() if field in known}
    if "kv_lora_rank" in sizes:
        sizes |= {"num_key_value_heads": 6}
        sizes.pop("head_dim", None)
    config = kind(**sizes)
    try:
        model = transformers.AutoModelForCausalLM.from_config(config)
    except ValueError:  # Half of a multimodal model has no head.
        config.tie_word_embeddings = True
        model = getattr(transformers, kind.__name__.replace("Config", "Model"))(config)
    model.to(torch.bfloat16).save_pretrained(folder)


def save_packed(preset, folder):
    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=256, intermediate_size=384, vocab_size=200
    )
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    ignore = ["lm_head", r"re:.*layers\.1\.mlp\.down_proj$"]
    recipe = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignore)
    apply_quantization_config(model, recipe)
    for name, tensor in model.named_parameters():
        if name.endswith(("scale", "zero_point")):
            tensor.data = torch.ones(tensor.shape).to(tensor.dtype)
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    packing = {"quantization_config": json.loads(recipe.model_dump_json())}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | packing))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        (save_packed if name.isupper() else save_family)(name, Path(sys.argv[1], name))
