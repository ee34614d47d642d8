"""Sizes from the headers of safetensors and GGUF files."""

import json
import random
import struct
from contextlib import suppress
from pathlib import Path

import pytest

from gpuprobe.util.errors import InputError
from tests.support.models.files import (
    LLAMA,
    bytes_of,
    llama_tensors,
    totals,
    weights_of,
    write_config,
    write_gguf,
    write_model,
    write_safetensors,
)

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture
def expected(tmp_path):
    return totals(weights_of(write_config(tmp_path / "alone")))


def write_shards(folder, has_index=True):
    write_config(folder)
    tensors, files = list(llama_tensors().items()), {}
    for part, name in enumerate(SHARDS):
        write_safetensors(folder / name, own := dict(tensors[part::2]))
        files |= dict.fromkeys(own, name)
    if has_index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("has_index", [True, False])
def test_weights_that_a_folder_holds_twice_count_once(tmp_path, expected, has_index):
    folder = write_shards(tmp_path, has_index)
    (folder / "original").mkdir()
    for name in ("consolidated", "original/model", "adapter_model"):
        write_safetensors(folder / f"{name}.safetensors", {"output.weight": ("BF16", (1000, 256))})
    weights = weights_of(folder)
    assert (weights.source, totals(weights)) == ("headers", expected)
    assert weights_of(folder / SHARDS[1]) == weights_of(folder / "config.json") == weights


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("pointer", [None, "version https://git-lfs.github.com/spec/v1\n"])
def test_without_every_shard_the_config_is_used(tmp_path, expected, has_index, pointer):
    shard = write_shards(tmp_path, has_index) / SHARDS[0]
    shard.write_text(pointer) if pointer else shard.unlink()
    weights = weights_of(tmp_path)
    assert (weights.source, totals(weights)) == ("config", expected)
    assert "1 of the model's 2 weight files is missing" in weights.notes[0]


def test_a_hub_cache_gives_the_snapshot_of_main(tmp_path, expected):
    blobs = write_model(tmp_path / "blobs")
    write_config(tmp_path / "snapshots/aaa", num_hidden_layers=9)
    (snapshot := tmp_path / "snapshots/bbb").mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    with pytest.raises(InputError, match="2 snapshots"):
        weights_of(tmp_path)
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("bbb\n")
    assert totals(weights_of(tmp_path)) == expected


def test_float32_is_served_in_16_bits_unless_the_run_says_otherwise(tmp_path, expected):
    write_model(tmp_path, llama_tensors("F32"))
    assert totals(weights_of(tmp_path)) == expected
    assert "stored in float32" in weights_of(tmp_path).notes[0]
    wide = weights_of(tmp_path, settings={"dtype": "float32"})
    assert totals(wide) == {name: 2 * size for name, size in expected.items()}


def test_a_tied_head_is_read_though_it_is_not_stored(tmp_path, expected):
    tensors = llama_tensors()
    del tensors["lm_head.weight"]
    assert totals(weights_of(write_model(tmp_path, tensors, tie_word_embeddings=True))) == expected


def test_what_a_text_step_does_not_read(tmp_path, expected):
    extra = ["visual.blocks.0.attn.qkv", "mtp.layers.0.mlp.up_proj", "model.layers.2.mlp.up_proj"]
    tensors = llama_tensors() | {f"{name}.weight": ("BF16", (10, 10)) for name in extra}
    weights = weights_of(write_model(tmp_path, tensors))
    assert (totals(weights), weights.unused_bytes) == (expected, 600)


@pytest.mark.parametrize(("method", "parameters"), [("awq", 256 * 1024), ("novel", None)])
def test_packed_weights(tmp_path, method, parameters):
    tensors, down = llama_tensors(), "model.layers.0.mlp.down_proj"
    del tensors[f"{down}.weight"]
    parts = {
        "qweight": ("I32", (1024, 32)),
        "qzeros": ("I32", (8, 32)),
        "scales": ("F16", (8, 256)),
    }
    tensors |= {f"{down}.{name}": part for name, part in parts.items()}
    write_model(tmp_path, tensors, quantization_config={"quant_method": method, "bits": 4})
    weight = weights_of(tmp_path).layers[0].operators["down_proj"]
    assert (weight.bytes, weight.parameters) == (131072 + 1024 + 4096, parameters)


def novel(folder, names, **fields):
    tensors = {f"blocks.{layer}.{name}": ("BF16", (100, 100)) for layer in (0, 1) for name in names}
    tensors["embed.weight"] = "BF16", (50, 100)
    return weights_of(write_model(folder, tensors, {"architectures": ["Novel"]}, **fields))


def test_an_unknown_architecture_gets_totals(tmp_path):
    weights = novel(tmp_path, ["mix.weight", "self_attn.q_proj.weight"])
    assert weights.layers == []
    assert totals(weights) == {"embedding": 10_000, "lm_head": 10_000, "unassigned": 80_000}
    assert "The layers of Novel are not known" in weights.notes[0]


def test_its_totals_leave_out_the_experts_that_a_token_does_not_use(tmp_path):
    names = ["mix.weight", *(f"experts.{number}.w.weight" for number in range(4))]
    weights = novel(tmp_path, names, num_experts=4, num_experts_per_tok=1)
    assert (totals(weights)["unassigned"], weights.unused_bytes) == (80_000, 120_000)


def test_weights_of_fewer_layers_than_the_config_are_refused(tmp_path):
    with pytest.raises(InputError, match="have 2 layers, and its config gives 3"):
        weights_of(write_model(tmp_path, num_hidden_layers=3))


def framed(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff" * 64,
        framed(b"[]"),
        framed(b"{}"),
        framed(b'{"a": ' + b"[" * 10_000),
        framed(b'{"a": {"dtype": "F16", "shape": [-1], "data_offsets": [0, 2]}}'),
        framed(b'{"a": {"dtype": "F16", "shape": [1000000], "data_offsets": [0, 2]}}'),
    ],
    ids=range(7),
)
def test_a_damaged_header_is_refused(tmp_path, content):
    (write_model(tmp_path) / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.safetensors: .*download it again"):
        weights_of(tmp_path)


def test_a_huge_header_is_not_read(tmp_path):
    with (write_model(tmp_path) / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 1 << 33))
        file.truncate(1 << 34)
    with pytest.raises(InputError, match="over 100 MB"):
        weights_of(tmp_path)


def test_an_index_cannot_lead_out_of_the_folder(tmp_path):
    index = write_shards(tmp_path) / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(InputError, match="outside the model"):
        weights_of(tmp_path)


def test_paths_that_hold_no_model(tmp_path):
    with pytest.raises(InputError, match=r"nothing is downloaded.*models--Qwen--Qwen3-8B"):
        weights_of(Path("Qwen/Qwen3-8B"))
    with pytest.raises(InputError, match="it holds no config"):
        weights_of(tmp_path)


Q4_K, Q6_K, F32 = 12, 14, 0
SETTINGS = {
    **{"general.architecture": "qwen3moe", "qwen3moe.block_count": 1},
    **{"qwen3moe.embedding_length": 256, "qwen3moe.attention.head_count": 8},
    **{"qwen3moe.attention.head_count_kv": 2, "tokenizer.ggml.tokens": ["a", "b"]},
    **{"qwen3moe.expert_count": 4, "qwen3moe.expert_used_count": 2},
}
TENSORS = {
    "token_embd.weight": (Q6_K, (1000, 256)),
    "blk.0.attn_q.weight": (Q4_K, (256, 256)),
    "blk.0.attn_k.weight": (Q4_K, (64, 256)),
    "blk.0.attn_v.weight": (Q6_K, (64, 256)),
    "blk.0.attn_output.weight": (Q4_K, (256, 256)),
    "blk.0.ffn_norm.weight": (F32, (256,)),
    "blk.0.ffn_gate_inp.weight": (F32, (4, 256)),
    "blk.0.ffn_up_exps.weight": (Q4_K, (4, 512, 256)),
}


def test_gguf(tmp_path):
    weights = weights_of(write_gguf(tmp_path / "model", SETTINGS, TENSORS))
    (layer,) = weights.layers
    assert bytes_of(layer.operators) == {
        **{"qkv_proj": 320 * 144 + 64 * 210, "o_proj": 256 * 144, "norm": 512},
        **{"router": 2048, "experts": 2048 * 144},
    }
    assert (layer.kv_bytes_per_token, layer.experts.per_token) == (256, 2)
    assert totals(weights)["lm_head"] == 210_000


def test_a_delta_net_in_gguf_is_not_taken_for_attention(tmp_path):
    names = ("attn_qkv", "attn_gate", "ssm_beta", "ssm_out")
    tensors = {f"blk.0.{name}.weight": (Q4_K, (1, 256)) for name in names}
    (layer,) = weights_of(write_gguf(tmp_path / "a.gguf", SETTINGS, tensors)).layers
    assert layer.mixer == "linear"
    assert bytes_of(layer.operators) == {"linear_in_proj": 3 * 144, "linear_out_proj": 144}


def test_a_split_gguf_is_read_from_any_part_or_its_folder(tmp_path):
    whole = weights_of(write_gguf(tmp_path / "whole", SETTINGS, TENSORS))
    tensors, split = list(TENSORS.items()), {"split.count": 2}
    first = write_gguf(tmp_path / "m-00001-of-00002.gguf", SETTINGS | split, dict(tensors[:3]))
    second = write_gguf(tmp_path / "m-00002-of-00002.gguf", split, dict(tensors[3:]))
    write_config(tmp_path, LLAMA)
    assert weights_of(second) == weights_of(tmp_path) == whole
    renamed = first.rename(tmp_path / "renamed.gguf")
    for path, message in (second, "missing"), (renamed, "one of 2 parts"), (tmp_path, "several"):
        with pytest.raises(InputError, match=message):
            weights_of(path)


def test_a_gguf_header_that_is_cut_short_is_refused(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", SETTINGS, TENSORS)
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError):
            weights_of(path)


@pytest.mark.parametrize("name", ["a.gguf", "model.safetensors", "config.json"])
def test_no_damage_causes_a_crash(tmp_path, name):
    write_gguf(write_model(tmp_path) / "a.gguf", SETTINGS, TENSORS)
    path, chance, read = tmp_path / name, random.Random(0), 0
    whole = path.read_bytes()
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice(b"\0\1\x09\xff09-")
        path.write_bytes(damaged)
        with suppress(InputError):
            read += bool(totals(weights_of(path, tp=2)))
    assert 0 < read < 200
