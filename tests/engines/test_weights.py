"""What the hooks count of a loaded model, in the cases that a CPU cannot serve."""

from types import SimpleNamespace as Fields

import msgspec
import pytest

from gpuprobe.engines.sglang.weights import record_runner_weights
from gpuprobe.engines.vllm.weights import record_worker_weights
from gpuprobe.engines.weights import record_weights
from gpuprobe.model.weights import Experts, Weight, Weights
from tests.support.programs.fake_modules import Module, Tensor, numbered


def recorded(record, *arguments):
    facts = {}
    record(Fields(facts=facts.update), *arguments)
    return msgspec.json.decode(msgspec.json.encode(facts["weights"]), type=Weights)


def model_of(*layers, first=0, **others):
    return Module(model=Module(layers=numbered(layers, first)), **others)


def weights_of(model, has_logits=False):
    return recorded(record_weights, model, lambda module, layer: {}, has_logits)


def linear(rows, columns, **tensors):
    sizes = {"output_partition_sizes": [rows], "input_size_per_partition": columns}
    return Module(**sizes, **tensors or {"weight": Tensor(rows, columns)})


def test_packed_weights_count_with_their_scales_and_keep_their_number():
    packed = linear(
        64,
        128,
        qweight=Tensor(16, 64, width=4, dtype="int32"),
        scales=Tensor(1, 64),
        qzeros=Tensor(1, 8, width=4, dtype="int32"),
    )
    fp8 = linear(
        8, 16, weight=Tensor(8, 16, width=1, dtype="float8"), weight_scale=Tensor(1, width=4)
    )
    (layer,) = weights_of(model_of(Module(qkv_proj=packed, o_proj=fp8), first=20)).layers
    assert (layer.index, layer.mixer) == (20, "attention")
    assert layer.operators == {
        "qkv_proj": Weight(4096 + 128 + 32, 64 * 128),
        "o_proj": Weight(128 + 4, 128),
    }


def test_shared_memory_counts_once_and_a_vision_tower_apart():
    fused = Tensor(30, 10)
    views = {
        f"{part}_proj": Module(weight=Tensor(10, 10, within=fused, offset=200 * place))
        for place, part in enumerate("qkv")
    }
    layer = Module(qkv_proj=Module(weight=fused), **views, again=Module(weight=fused))
    tower = Module(blocks=numbered([Module(attn=Module(qkv=linear(6, 2)))]))
    weights = weights_of(model_of(layer, visual=tower))
    assert [one.operators for one in weights.layers] == [{"qkv_proj": Weight(600, 300)}]
    assert weights.unused_bytes == 24


@pytest.mark.parametrize("has_module", [True, False])
def test_a_tied_head_is_listed_twice_and_only_on_the_last_stage(has_module):
    table = Module(weight=Tensor(100, 8))
    model = Module(model=Module(embed_tokens=table), **{"lm_head": table} if has_module else {})
    both = dict.fromkeys(["embedding", "lm_head"], Weight(1600, 800))
    assert weights_of(model, has_logits=True).outside_layers == both
    assert ("lm_head" in weights_of(model).outside_layers) == has_module


@pytest.mark.parametrize("is_a_view", [True, False])
def test_mla_reads_its_absorbed_weights_in_place_of_the_loaded_ones(is_a_view):
    loaded = Tensor(16, 8) if is_a_view else Tensor(16, 8, width=1, dtype="float8")
    within = loaded if is_a_view else None
    absorbed = {"w_kc": Tensor(8, 8, within=within), "w_vc": Tensor(8, 8, within=within, offset=64)}
    attention = Module(plain=absorbed, q_proj=linear(4, 4), kv_b_proj=Module(weight=loaded))
    weights = weights_of(model_of(Module(self_attn=attention)))
    assert weights.layers[0].mixer == "mla"
    assert weights.layers[0].operators == {
        "kv_b_proj": Weight(256, 128),
        "q_b_proj": Weight(32, 16),
    }
    assert weights.unused_bytes == (0 if is_a_view else 128)


def triton_experts(**others):
    sizes = Fields(num_local_experts=4, hidden_size=32, intermediate_size_per_partition=32)
    own = {"moe_runner_config": sizes, "quant_method": Fields(**others), "w13_bias": Tensor(4, 64)}
    return Module(mlp=Module(experts=Module(**own)))


def test_weights_in_a_kernels_own_objects_are_found():
    def wrapped(size):
        return Fields(storage=Fields(data=Tensor(size, width=1, dtype="uint8")))

    layer = triton_experts(
        w13_weight_triton_tensor=wrapped(4096),
        w2_weight_triton_tensor=wrapped(2048),
        w13_precision_config=Fields(b_mx_scale=wrapped(256)),
        w2_precision_config=Fields(weight_scale=wrapped(128)),
    )
    experts = Weight(4096 + 2048 + 256 + 128 + 512, 3 * 4 * 32 * 32)
    assert weights_of(model_of(layer)).layers[0].operators == {"experts": experts}


def test_weights_that_cannot_be_seen_are_unknown_and_not_as_small_as_their_bias():
    weights = weights_of(model_of(triton_experts()))
    assert weights.layers[0].operators == {} and "weights of experts" in weights.notes[0]


@pytest.mark.parametrize("is_old", [False, True])
def test_vllms_windows_shared_caches_and_states(is_old):
    mixers = {
        "full": Module(),
        "windowed": Module(sliding_window=128),
        "borrower": Module(kv_sharing_target_layer_name="full"),
        "linear": Module(),
    }
    page = Fields(block_size=16, page_size_bytes=99_999, real_page_size_bytes=16 * 512)
    state = Fields(shapes=[(3, 10), (4, 5, 5)], dtypes=[Fields(itemsize=2), Fields(itemsize=4)])
    groups = [
        Fields(layer_names=names, kv_cache_spec=spec)
        if is_old
        else Fields(kv_cache_specs=dict.fromkeys(names, spec))
        for names, spec in ((["full", "windowed", "a draft's"], page), (["linear"], state))
    ]
    model = model_of(*(Module(norm=linear(1, 8), mixer=mixer) for mixer in mixers.values()))
    config = Fields(
        compilation_config=Fields(static_forward_context=mixers | {"a draft's": Module()}),
        parallel_config=Fields(world_size=1, pipeline_parallel_size=1),
        model_config=Fields(),
    )
    runner = Fields(kv_cache_config=Fields(kv_cache_groups=groups))
    worker = Fields(vllm_config=config, model_runner=runner, rank=0, get_model=lambda: model)
    layers = recorded(record_worker_weights, worker).layers
    assert [(one.mixer, one.kv_bytes_per_token, one.window, one.state_bytes) for one in layers] == [
        ("attention", 512, None, None),
        ("attention", 512, 128, None),
        ("attention", 512, None, None),
        ("linear", None, None, 60 + 400),
    ]


def test_sglangs_windows_states_and_experts():
    def pool(heads):
        buffers = {name: [Tensor(101, heads, 64)] for name in ("k_buffer", "v_buffer")}
        return Fields(size=100, **buffers)

    def attention(layer, window):
        return Module(tp_k_head_num=2, layer_id=layer, sliding_window_size=window)

    experts = Module(moe_runner_config=Fields(), num_experts=8, num_local_experts=4, top_k=None)
    parts = attention(0, -1), attention(1, 127), experts
    states = Fields(conv=[Tensor(1, 9, 30)], temporal=Tensor(1, 9, 100, width=4))
    runner = Fields(
        model=model_of(*(Module(norm=linear(1, 8), part=part) for part in parts)),
        model_config=Fields(hf_text_config=Fields(num_experts_per_tok=2)),
        server_args=Fields(),
        token_to_kv_pool=Fields(
            layers_mapping={0: (0, False), 1: (0, True)}, full_kv_pool=pool(2), swa_kv_pool=pool(4)
        ),
        req_to_token_pool=Fields(mamba_map={2: 0}, mamba_pool=Fields(mamba_cache=states)),
    )
    layers = recorded(record_runner_weights, runner, False).layers
    assert [(one.kv_bytes_per_token, one.window, one.state_bytes) for one in layers] == [
        *[(512, None, None), (1024, 128, None), (None, None, 60 + 400)]
    ]
    assert layers[2].experts == Experts(total=8, held=4, per_token=2)
