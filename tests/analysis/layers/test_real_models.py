"""Real traces, against answers that were model-labelled from the order of their products."""

import json

import pytest

import gpuprobe
from tests.support.common import real_trace

LABELLED = (
    "kineto/vllm-full-decode-rtx3090.json.gz",
    "kineto/sglang-decode-rocm.json.gz",
    "kineto/vllm-full-decode-rocm.json.gz",
    "kineto/vllm-eager-tp8-rank0-b200.json.gz",
)


@pytest.mark.parametrize("name", LABELLED)
def test_projections_have_the_expected_times(name):
    expected = json.loads(real_trace("../models/expected.json").read_text())[name]
    kind = gpuprobe.load(real_trace(name)).report.kinds[expected["kind"]]
    times = {operator.name: operator.ns_per_step for operator in kind.model.operators}
    assert kind.model.layers == expected["layers"]
    for operator, time in expected["ns_per_step"].items():
        assert times[operator] == pytest.approx(time, rel=0.03), operator
    assert times["unassigned"] < 0.1 * kind.compute.kernel_ns_per_step


def test_piecewise_graphs_and_the_launches_between_them_make_one_sequence():
    frame = gpuprobe.load(real_trace("kineto/vllm-piecewise-mixed-rocm.json.gz")).kernels
    for operator, is_inferred in (("qkv_proj", True), ("attention", False), ("router", True)):
        own = frame[frame.operator == operator]
        assert own.layer.tolist() == list(range(24))
        assert set(own.inferred) == {is_inferred}


def test_the_products_of_sparse_latent_attention():
    frame = gpuprobe.load(real_trace("nsys/vllm-2gpu-nccl.sqlite"), rank=0).kernels
    assert frame.operator[frame.short_name.str.startswith("nvjet")].tolist() == [
        *("qkv_a_proj", "q_b_proj", "indexer", "indexer", "kv_b_proj", "kv_b_proj", "o_proj"),
        *("gate_up_proj", "down_proj", "lm_head"),
    ]
    assert frame.operator[frame.category == "collective"].isna().all()


@pytest.mark.parametrize(
    "name",
    [
        *("kineto/torch-eager.json", "kineto/torch-graph.json"),
        pytest.param("kineto/torch-partial-nccl-v100.json.gz", marks=pytest.mark.slow),
        *("nsys/mamba-graph-level.sqlite", "nsys/nccl-sendrecv-2gpu.sqlite"),
        "nsys/graph-node-level-pdl.sqlite",
    ],
)
def test_other_programs_get_no_layers(name):
    frame = gpuprobe.load(real_trace(name)).kernels
    assert len(frame) and frame.layer.isna().all() and frame.operator.isna().all()
