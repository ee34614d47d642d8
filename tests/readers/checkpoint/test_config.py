"""Sizes from a config.json alone."""

import pytest

from gpuprobe.util.errors import InputError
from tests.support.models.files import LLAMA, MOE, bytes_of, totals, weights_of, write_config

DOWN = 256 * 1024  # the weights of one down_proj


def test_a_dense_layer(tmp_path):
    weights = weights_of(write_config(tmp_path))
    assert (weights.source, weights.architecture) == ("config", "LlamaForCausalLM")
    assert bytes_of(weights.layers[1].operators) == {
        **{"norm": 1024, "qkv_proj": 384 * 512, "o_proj": 256 * 512},
        **{"gate_up_proj": 4 * DOWN, "down_proj": 2 * DOWN},
    }
    assert weights.layers[1].kv_bytes_per_token == 2 * 64 * 2
    assert bytes_of(weights.outside_layers) == {"embedding": 512e3, "norm": 512, "lm_head": 512e3}


def test_latent_attention_and_a_dense_first_layer(tmp_path):
    dense, sparse = weights_of(write_config(tmp_path, MOE)).layers
    assert dense.experts is None and "down_proj" in dense.operators
    assert (sparse.mixer, sparse.kv_bytes_per_token, sparse.experts.per_token) == ("mla", 288, 2)
    sizes = {name: weight.parameters for name, weight in sparse.operators.items()}
    assert sizes == {
        **{"norm": 512 + 96 + 128, "qkv_a_proj": (96 + 144) * 256, "q_b_proj": 384 * 96},
        **{"kv_b_proj": 512 * 128, "o_proj": 256 * 256, "router": 16 * 256},
        **{"experts": 16 * 3 * 128 * 256, "shared_experts": 3 * 128 * 256},
    }


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"model_type": "mistral"}, [64, 64, 64]),
        ({"model_type": "gemma2"}, [64, None, 64]),
        ({"model_type": "qwen2"}, [None, None, None]),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2},
            [None, None, 64],
        ),
        (
            {"layer_types": ["full_attention", "sliding_attention", "full_attention"]},
            [None, 64, None],
        ),
    ],
)
def test_sliding_windows(tmp_path, fields, windows):
    path = write_config(tmp_path, LLAMA | fields, num_hidden_layers=3, sliding_window=64)
    assert [layer.window for layer in weights_of(path).layers] == windows


def test_a_language_model_inside_another_takes_the_outer_quantisation(tmp_path):
    outer = {"architectures": ["Llava"], "model_type": "llava", "vision_config": {"hidden_size": 8}}
    packing = {"quant_method": "fp8", "ignored_layers": ["language_model.model.layers.0"]}
    path = write_config(tmp_path, outer, text_config=LLAMA, quantization_config=packing)
    sizes = [layer.operators["down_proj"].bytes for layer in weights_of(path).layers]
    assert sizes == [2 * DOWN, DOWN + 4]


def test_a_type_of_its_own_with_a_known_class(tmp_path):
    path = write_config(tmp_path, MOE, model_type="borrower")
    assert weights_of(path).layers[1].mixer == "mla"


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8 + 32 / 128**2),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8 + 24 / 1024),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"quant_method": "mxfp4"}, 16),  # It packs only experts.
        (compressed(num_bits=4, group_size=32, type="int"), 4.5),
        (compressed(num_bits=4, group_size=32, type="float"), 4.25),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}},
            },
            4.25,
        ),
    ],
)
def test_bits_for_each_weight(tmp_path, packing, bits):
    weights = weights_of(write_config(tmp_path, quantization_config=packing))
    down = weights.layers[0].operators["down_proj"]
    assert (down.bytes, down.parameters) == (DOWN * bits / 8, DOWN)
    assert weights.outside_layers["lm_head"].bytes == 512_000


@pytest.mark.parametrize(
    ("ignored", "plain"),
    [
        ("model.layers.1.mlp.down_proj", {1}),
        ("model.layers.1.", {1}),
        ("model.layers.1.*", {1}),
        ("model.layers.1*", {1, 10, 11}),
        ("*.mlp", set(range(12))),
        ("down_proj", set(range(12))),
        (r"re:.*layers\.[23]\.mlp.*", {2, 3}),
        ("down", set()),
    ],
)
def test_modules_that_are_not_quantised(tmp_path, ignored, plain):
    packing = {"quant_method": "fp8", "modules_to_not_convert": [ignored]}
    path = write_config(tmp_path, num_hidden_layers=12, quantization_config=packing)
    sizes = [layer.operators["down_proj"].bytes for layer in weights_of(path).layers]
    assert {index for index, size in enumerate(sizes) if size == 2 * DOWN} == plain


def test_rules_for_single_modules(tmp_path):
    dynamic = {r"-:.*\.0\..*": {}, "+:.*down_proj": {"bits": 8}}
    packing = {"quant_method": "gptq", "bits": 4, "dynamic": dynamic, "lm_head": True}
    weights = weights_of(write_config(tmp_path, quantization_config=packing))
    first, second = (layer.operators for layer in weights.layers)
    found = first["down_proj"], second["down_proj"], second["o_proj"]
    found += (weights.outside_layers["lm_head"],)
    assert [8 * one.bytes // one.parameters for one in found] == [16, 8, 4, 4]


def test_modelopt_keeps_its_settings_beside_the_config(tmp_path):
    settings = '{"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}'
    (tmp_path / "hf_quant_config.json").write_text(settings)
    weights = weights_of(write_config(tmp_path))
    assert totals(weights)["down_proj"] == 2 * DOWN
    assert weights.layers[0].kv_bytes_per_token == 128


def packed(**fields):
    return {"quantization_config": fields}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["Novel"], "model_type": "novel"}, "Novel cannot be worked out"),
        ({"architectures": None, "model_type": None}, "names no architecture"),
        ({"hidden_size": None}, "gives no hidden_size"),
        ({"num_local_experts": 8}, "gives no num_experts_per_tok"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is of the wrong type, or out of range"),
        ({"head_dim": -4}, "head_dim is of the wrong type"),
        (packed(quant_method="aqlm"), "the method 'aqlm'"),
        (packed(quant_method="awq", bits="four"), "of the wrong type"),
        (packed(quant_method="fp8", ignore=["re:("]), "a pattern"),
        (packed(quant_method="fp8", ignore=["*a"] * 1001), "over 1,000 patterns"),
        (packed(quant_method="fp8", ignore=[3]), "of the wrong type"),
    ],
)
def test_what_cannot_be_worked_out_is_refused(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        weights_of(write_config(tmp_path, LLAMA | fields))


@pytest.mark.parametrize("text", ["", '{"a": ', "[1]", "[" * 100_000])
def test_a_file_that_is_no_config(tmp_path, text):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match="JSON"):
        weights_of(path)
