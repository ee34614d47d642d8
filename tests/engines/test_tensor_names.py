import pytest

from gpuprobe.engines.tensor_names import UNUSED, mixer_of, place_of, places_of


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("self_attn.qkv_proj.weight_scale", "qkv_proj"),
        ("self_attn.kv_a_layernorm.weight", "norm"),
        ("self_attn.fused_qkv_a_proj_with_mqa.weight", "qkv_a_proj"),
        ("self_attn.indexer.k_norm.weight", "indexer"),
        ("attn.sinks", "attention"),
        ("linear_attn.in_proj_qkvz.weight", "linear_in_proj"),
        ("mlp.gate.weight", "router"),
        ("mlp.gate_proj.weight", "gate_up_proj"),
        ("mlp.experts.12.gate_proj.weight", "experts"),
        ("mlp.experts.w13_weight", "experts"),
        ("mlp.experts._shared_experts.down_proj.weight", "shared_experts"),
        ("self_attn.gate_proj.weight", "unassigned"),
    ],
)
def test_a_tensor_of_a_layer(name, operator):
    assert place_of(f"language_model.model.layers.7.{name}") == (7, operator)


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("model.embedding.weight", "embedding"),
        ("transformer.ln_f.bias", "norm"),
        ("lm_head.weight", "lm_head"),
        ("model.vision_tower.encoder.layers.1.mlp.fc1.weight", UNUSED),
        ("mtp.layers.0.mlp.gate.weight", UNUSED),
        ("transformer.h.0.attn.bias", UNUSED),
    ],
)
def test_a_tensor_of_no_layer(name, operator):
    assert place_of(name) == (None, operator)


@pytest.mark.parametrize(
    ("others", "operator", "mixer"),
    [
        (["self_attn.k_conv1d"], "qkv_proj", "attention"),
        (["self_attn.kv_b_proj"], "q_b_proj", "mla"),
        (["self_attn.A_log"], "linear_in_proj", "linear"),
        (["mamba.A_log", "mamba.in_proj"], "qkv_proj", "attention"),
        (["eh_proj"], UNUSED, None),
    ],
)
def test_the_rest_of_a_layer_decides_what_q_proj_is(others, operator, mixer):
    names = [f"model.layers.0.{name}.weight" for name in ("self_attn.q_proj", *others)]
    operators = [own for _, own in places_of(names).values()]
    assert (operators[0], mixer_of(operators)) == (operator, mixer)
