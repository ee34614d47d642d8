"""The share of a model that each rank holds."""

import pytest

from gpuprobe.engines.known import ENGINES
from gpuprobe.util.errors import InputError
from tests.support.models.files import (
    MOE,
    bytes_of,
    llama_tensors,
    weights_of,
    write_config,
    write_model,
)

VLLM, SGLANG = ENGINES["vllm"], ENGINES["sglang"]


def parts(path, **serving):
    """Into how many each operator of the last layer is cut."""
    whole, own = (weights_of(path, **given) for given in ({}, serving))
    ours, all_of = (bytes_of(w.layers[-1].operators | w.outside_layers) for w in (own, whole))
    return {name: all_of[name] / size for name, size in ours.items()}


@pytest.mark.parametrize("is_fused", [False, True])
def test_kv_heads_are_copied_when_there_are_fewer_than_ranks(tmp_path, is_fused):
    tensors = llama_tensors()
    if is_fused:
        tensors = {
            n: t for n, t in tensors.items() if not n.endswith(("k_proj.weight", "v_proj.weight"))
        }
        for name in [name for name in tensors if "q_proj" in name]:
            del tensors[name]
            tensors[name.replace("q_proj", "qkv_proj")] = "BF16", (384, 256)
    layer = weights_of(write_model(tmp_path, tensors), tp=4).layers[0]
    assert layer.operators["qkv_proj"].parameters == (2 * 32 + 32 + 32) * 256
    assert layer.kv_bytes_per_token == 2 * 32 * 2


def test_tensor_parallelism_copies_what_it_cannot_cut(tmp_path):
    found = parts(write_config(tmp_path, MOE), tp=4)
    assert {name for name in found if found[name] == 1} == {"norm", "router", "qkv_a_proj"}
    assert set(found.values()) == {1, 4}
    assert weights_of(tmp_path, tp=4).layers[1].kv_bytes_per_token == 288


@pytest.mark.parametrize(
    ("sharding", "cut", "held"),
    [
        (VLLM.sharding(2, 4, 1, {}), (2, 8, 2, 2), 16),
        (VLLM.sharding(4, 1, 1, {"enable_expert_parallel": True}), (4, 4, 4, 4), 4),
        (VLLM.sharding(2, 4, 1, {"parallel_config.enable_expert_parallel": True}), (2, 8, 1, 2), 2),
        (SGLANG.sharding(4, 2, 1, {"ep_size": 2}), (4, 4, 4, 4), 8),
        (SGLANG.sharding(8, 4, 4, {"moe_a2a_backend": "none"}), (2, 8, 8, 8), 16),
        (
            SGLANG.sharding(8, 8, 8, {"moe_a2a_backend": "deepep", "enable_dp_lm_head": True}),
            (1, 8, 1, 1),
            2,
        ),
    ],
)
def test_expert_and_data_parallelism(tmp_path, sharding, cut, held):
    found = parts(path := write_config(tmp_path, MOE), sharding=sharding)
    assert tuple(found[name] for name in ("o_proj", "experts", "shared_experts", "lm_head")) == cut
    assert weights_of(path, sharding=sharding).layers[1].experts.held == held


@pytest.mark.parametrize(
    ("traits", "environment", "layers"),
    [
        (VLLM, {}, [[0, 1], [2, 3, 4], [5, 6]]),
        (SGLANG, {}, [[0, 1], [2, 3], [4, 5, 6]]),
        (VLLM, {"VLLM_PP_LAYER_PARTITION": "5,1,1"}, [[0, 1, 2, 3, 4], [5], [6]]),
    ],
)
def test_pipeline_stages(tmp_path, traits, environment, layers):
    path = write_config(tmp_path, num_hidden_layers=7)
    serving = {"stages": 3, "traits": traits, "environment": environment}
    stages = [weights_of(path, stage=stage, **serving) for stage in range(3)]
    assert [[layer.index for layer in stage.layers] for stage in stages] == layers
    assert [set(one.outside_layers) for one in stages] == [
        {"embedding"},
        set(),
        {"norm", "lm_head"},
    ]
    assert stages[2].outside_layers["lm_head"].parameters == 1024 * 256  # padded from 1,000


@pytest.mark.parametrize(
    ("dtype", "size"), [("fp8_e4m3", 144), ("fp8_ds_mla", 164), ("bfloat16", 288), ("nvfp4", None)]
)
def test_the_kv_cache_has_the_dtype_that_the_run_states(tmp_path, dtype, size):
    weights = weights_of(write_config(tmp_path, MOE), settings={"kv_cache_dtype": dtype})
    assert weights.layers[0].kv_bytes_per_token == size
    assert len(weights.kv_notes) == (size is None)


def test_the_state_of_a_delta_net(tmp_path):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "num_hidden_layers": 4}
    path = write_config(tmp_path, model_type="qwen3_next", **sizes)
    layers = weights_of(path, tp=2, traits=SGLANG).layers
    assert [layer.mixer for layer in layers] == ["linear"] * 3 + ["attention"]
    assert layers[0].state_bytes == 2 * 16 * 8 * 4 + 48 * 3 * 2


def test_an_engine_may_quantise_as_it_loads(tmp_path):
    found = parts(write_model(tmp_path), settings={"quantization": "fp8"})
    assert (round(found["down_proj"], 3), found["lm_head"]) == (2, 1)


def test_files_that_the_runs_settings_rule_out(tmp_path):
    with pytest.raises(InputError, match="not quantised, and the run's settings give 'awq'"):
        weights_of(write_config(tmp_path), settings={"quantization": "awq"})
    path = write_config(tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="the served model was not"):
        weights_of(path, settings={"quantization": None})
    with pytest.raises(InputError, match="8 attention heads cannot be divided among 3"):
        weights_of(path, tp=3)
