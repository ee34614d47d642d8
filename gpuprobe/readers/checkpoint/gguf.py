"""The header of a GGUF file, under the names of a Hugging Face model.

The `gguf` library builds arrays for every token of the vocabulary, which takes seconds, and it
cannot open a file without its weights.
"""

import math
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO

from gpuprobe.readers.checkpoint.config import Config, config_of
from gpuprobe.readers.checkpoint.folder import shards_of
from gpuprobe.readers.checkpoint.tensor import MOST_NAME_LENGTH, MOST_TENSORS, Tensor
from gpuprobe.util.errors import InputError

_MAGIC = b"GGUF"
_MOST_HEADER_BYTES = 128 << 20
_MOST_SETTINGS = 4096
_MOST_STRINGS = 4_000_000  # in all its lists
_LONGEST_KEPT_LIST = 4096
_STRING, _ARRAY = 8, 9
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
# By ggml's number for a type: the weights in a block, and the block's bytes.
_BLOCKS = {
    **{0: (1, 4), 1: (1, 2), 28: (1, 8), 30: (1, 2)},  # F32, F16, F64, BF16
    **{24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8)},  # I8 to I64
    **{2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34)},  # Q4_0 to Q8_0
    **{10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176)},  # Q2_K to Q5_K
    **{14: (256, 210), 15: (256, 292)},  # Q6_K, Q8_K
    **{19: (256, 50), 29: (256, 56), 16: (256, 66), 17: (256, 74), 22: (256, 82)},  # IQ1, IQ2
    **{18: (256, 98), 21: (256, 110), 20: (32, 18), 23: (256, 136)},  # IQ3, IQ4
    **{34: (256, 54), 35: (256, 66), 41: (128, 18)},  # TQ1_0, TQ2_0, Q1_0
    **{39: (32, 17), 40: (64, 36)},  # MXFP4, NVFP4
}
_FLOATS = (0, 1, 28, 30)
_FIELDS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.top_k": "index_topk",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
}
_DELTA_NET_FIELDS = {
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
}
_TYPES = {"gpt-oss": "gpt_oss", "qwen3next": "qwen3_next", "qwen35": "qwen3_5"}
_TYPES |= {"qwen35moe": "qwen3_5_moe"}
_OUTSIDE_LAYERS = {"token_embd": "embed_tokens", "output": "lm_head", "rope_freqs": "rotary_emb"}
_IN_A_LAYER = {
    **{f"attn_{own}": f"self_attn.{own}_proj" for own in ("q", "k", "v", "qkv", "q_a", "q_b")},
    **{f"attn_{own}": f"self_attn.{own}_proj" for own in ("kv_b", "k_b", "v_b")},
    **{f"ffn_{own}": f"mlp.{own}_proj" for own in ("gate", "up", "down")},
    **{f"ffn_{own}_exps": f"mlp.experts.{own}_proj" for own in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{own}_shexp": f"mlp.shared_experts.{own}_proj" for own in ("gate", "up", "down")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b": "mlp.gate.e_score_correction_bias",
    **{f"ssm_{own}": f"linear_attn.in_proj_{own}" for own in ("in", "ba", "alpha", "beta")},
    **{f"ssm_{own}": "linear_attn.A_log" for own in ("a", "d", "dt", "x")},
    "ssm_out": "linear_attn.out_proj",
    "attn_gate": "self_attn.gate_proj",
}
_BLOCK = re.compile(r"blk\.(\d{1,6})\.(\w+)(.*)", re.DOTALL)


def recognises(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    if not path.is_file():  # A pipe can be read only once.
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read(path: Path) -> tuple[Config, list[Tensor]]:
    shards = shards_of(path)
    if shards.absent:
        raise InputError(shards.absent[0], "it is missing, or a Git LFS pointer", "download it")
    settings: dict[str, Any] = {}
    tensors: list[Tensor] = []
    for shard in shards.files:
        with shard.open("rb") as file:
            own, listed = _Header(shard, file).read()
        settings, tensors = own | settings, tensors + listed
        if len(tensors) > MOST_TENSORS:
            cause = f"its parts have over {MOST_TENSORS:,} tensors, far more than any model"
            raise InputError(path, cause, "check that it is the right file")
    parts = settings.get("split.count")
    if isinstance(parts, int) and parts > len(shards.files):
        remedy = f"keep all its parts in one folder, named as in model-00001-of-{parts:05}.gguf"
        raise InputError(path, f"it is one of {parts} parts", remedy)
    if not tensors:
        raise InputError(path, "it holds no tensor", "give the GGUF file that was served")
    return _config(settings), _with_delta_nets(tensors)


def _with_delta_nets(tensors: list[Tensor]) -> list[Tensor]:
    """GGUF stores a gated delta net's input projections under attention's names."""
    layers = {one.name.rpartition(".linear_attn.in_proj_")[0] for one in tensors}

    def named(name: str) -> str:
        layer, _, rest = name.rpartition(".self_attn.")
        is_its_input = layer and layer in layers and rest.startswith(("qkv_proj", "gate_proj"))
        return f"{layer}.linear_attn.in_proj_{rest}" if is_its_input else name

    return [one._replace(name=named(one.name)) for one in tensors]


def _config(settings: dict[str, Any]) -> Config:
    family = str(settings.get("general.architecture", ""))
    own = {name.removeprefix(f"{family}."): value for name, value in settings.items()}
    names = _FIELDS | (_DELTA_NET_FIELDS if family.startswith("qwen3") else {})
    fields = {ours: own[theirs] for theirs, ours in names.items() if theirs in own}
    # A hybrid lists some sizes by layer, with 0 for a layer of the other kind.
    fields = {n: max(v, default=0) if isinstance(v, list) else v for n, v in fields.items()}
    # The blocks include those for multi-token prediction.
    if all(isinstance(own.get(name), int) for name in ("block_count", "nextn_predict_layers")):
        fields["num_hidden_layers"] -= own["nextn_predict_layers"]
    fields["linear_value_head_dim"] = fields.get("linear_key_head_dim")
    if isinstance(slides := own.get("attention.sliding_window_pattern"), list):
        fields["layer_types"] = ["sliding_attention" if one else "full_attention" for one in slides]
    return config_of(fields | {"model_type": _TYPES.get(family, family)})


def _renamed(name: str) -> str:
    if block := _BLOCK.fullmatch(name):
        return f"layers.{block[1]}.{_IN_A_LAYER.get(block[2], block[2])}{block[3]}"
    module, dot, rest = name.partition(".")
    return _OUTSIDE_LAYERS.get(module, module) + dot + rest


class _Header:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._room = min(path.stat().st_size, _MOST_HEADER_BYTES)
        self._strings = 0

    def read(self) -> tuple[dict[str, Any], list[Tensor]]:
        if self._file.read(len(_MAGIC)) != _MAGIC:
            raise InputError(self._path, "it is not a GGUF file", "download it again")
        if (version := self._number("I")) not in (2, 3):
            cause = f"it is of GGUF version {version}, or big-endian"
            raise InputError(self._path, cause, "give a file of version 2 or 3")
        tensors, count = self._count(MOST_TENSORS), self._count(_MOST_SETTINGS)
        settings = {self._text(): self._value(self._number("I")) for _ in range(count)}
        return settings, [self._tensor() for _ in range(tensors)]

    def _damaged(self) -> InputError:
        cause = "its GGUF header is damaged, cut short or far larger than any model's"
        return InputError(self._path, cause, "download it again")

    def _take(self, size: int) -> bytes:
        self._room -= size
        if self._room < 0 or len(data := self._file.read(size)) < size:
            raise self._damaged()
        return data

    def _number(self, form: str) -> Any:
        return struct.unpack(f"<{form}", self._take(struct.calcsize(form)))[0]

    def _count(self, most: int, form: str = "Q") -> int:
        if (count := self._number(form)) > most:
            raise self._damaged()
        return count

    def _text(self, most: int = _MOST_HEADER_BYTES) -> str:
        return self._take(self._count(most)).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self._number(_SCALARS[kind])
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            raise self._damaged()
        kind, count = self._number("I"), self._number("Q")
        if kind in _SCALARS:
            data = self._take(count * struct.calcsize(_SCALARS[kind]))
            is_kept = count <= _LONGEST_KEPT_LIST
            return list(struct.unpack(f"<{count}{_SCALARS[kind]}", data)) if is_kept else None
        self._strings += count
        if kind != _STRING or self._strings > _MOST_STRINGS:
            raise self._damaged()
        for _ in range(count):
            self._take(int.from_bytes(self._take(8), "little"))
        return None

    def _tensor(self) -> Tensor:
        name = self._text(MOST_NAME_LENGTH)
        shape = tuple(reversed([self._count(1 << 32) for _ in range(self._count(4, "I"))]))
        kind, _ = self._number("I"), self._number("Q")
        if kind not in _BLOCKS:
            cause = f"its tensor {name!r} is of ggml type {kind}, which is not known"
            raise InputError(self._path, cause, "give a file with another quantisation")
        weights, size = _BLOCKS[kind]
        count = math.prod(shape)
        return Tensor(_renamed(name), shape, count * size // weights, count, kind in _FLOATS)
