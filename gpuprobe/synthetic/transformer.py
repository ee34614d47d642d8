"""A made-up dense transformer: its kernels in order, and the bytes that each reads on one rank."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpuprobe.readers.nsys.export import SYNTHETIC_KEY
from gpuprobe.util.errors import InputError

PREPARE = "unassigned"  # the kernels that prepare a step's inputs
COLLECTIVE = "allreduce"
LAYER = (
    *("norm", "qkv_proj", "rope", "kv_write", "attention", "o_proj", COLLECTIVE),
    *("norm", "gate_up_proj", "activation", "down_proj", COLLECTIVE),
)
OUTSIDE_LAYERS = -1
_PREPARE_KERNELS, _SAMPLER_KERNELS = 8, 21
_QUANTISATION = {
    8: {"quant_method": "fp8", "activation_scheme": "dynamic"},
    4: {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}
_STORED_BITS = {16: 16, 8: 8, 4: 4 + (16 + 4) / 128}  # A group has a scale and a zero point.


@dataclass(frozen=True)
class Transformer:
    layers: int
    weight_bits: Literal[16, 8, 4] = 16  # of the layers' projections
    hidden: int = 6144
    heads: int = 48
    kv_heads: int = 8
    head_size: int = 128
    intermediate: int = 8192
    vocabulary: int = 131072

    def kernels(self, ranks: int) -> list[tuple[str, int]]:
        """The operator and the layer of each kernel of a step."""
        before = [PREPARE] * _PREPARE_KERNELS + ["embedding", COLLECTIVE]
        after = ["norm", "lm_head"] + ["sampler"] * _SAMPLER_KERNELS
        every = [
            *((name, OUTSIDE_LAYERS) for name in before),
            *((name, layer) for layer in range(self.layers) for name in LAYER),
            *((name, OUTSIDE_LAYERS) for name in after),
        ]
        return [(name, layer) for name, layer in every if ranks > 1 or name != COLLECTIVE]

    def bytes_read(self, ranks: int, context_tokens: int) -> dict[str, float]:
        """By one kernel of each operator that reads weights or the KV cache."""
        queries = self.heads * self.head_size / ranks
        keys = max(self.kv_heads / ranks, 1) * self.head_size  # A head is copied, never split.
        inner = self.intermediate / ranks
        row = self.hidden * _STORED_BITS[self.weight_bits] / 8
        return {
            "qkv_proj": (queries + 2 * keys) * row,
            "attention": 2 * keys * 2 * context_tokens,
            "o_proj": queries * row,
            "gate_up_proj": 2 * inner * row,
            "down_proj": inner * row,
            "lm_head": self.vocabulary / ranks * self.hidden * 2,
        }

    def write_config(self, path: Path) -> None:
        """As a Hugging Face config.json."""
        config: dict[str, object] = {
            SYNTHETIC_KEY: True,
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "intermediate_size": self.intermediate,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }
        if self.weight_bits in _QUANTISATION:
            config["quantization_config"] = _QUANTISATION[self.weight_bits]
        try:
            path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise InputError(path, f"cannot write ({error})", "choose another folder") from error
