"""The weights and the marks of a mixture of experts, on real vLLM on the CPU."""

import json
import subprocess

from gpuprobe.model.weights import Experts
from tests.support.common import ROOT
from tests.support.engine_hooks import marked_collectives, marked_kernels
from tests.support.real_servers import own_network
from tests.support.vllm_cpu.checkpoints import MOE, save_model
from tests.support.vllm_cpu.recorded import assert_weights, serve
from tests.support.vllm_cpu.serve import NO_COMPILER


def test_two_ranks_share_the_experts_and_mark_their_collectives(
    vllm, standin_beside_torch, tmp_path
):
    model, folder = save_model(MOE, tmp_path / "model"), tmp_path / "run"
    flags = ["-tp", "2", "--enforce-eager", "--enable-expert-parallel"]
    env = NO_COMPILER | standin_beside_torch
    serve(vllm("0.35"), folder, *flags, model=model, env=env, requests=[([3], 2)])
    for weights in assert_weights(folder, model, ranks=2):
        assert [layer.experts for layer in weights.layers] == [None, *[Experts(4, 2, 2)] * 2]
        assert weights.layers[1].operators["experts"].bytes == 2 * 3 * 64 * 128 * 4

    config = json.loads((model / "config.json").read_text())

    def one_pass(tokens):
        """After the embedding, and twice in each layer."""
        return [("allreduce", tokens * config["hidden_size"] * 4, ("tp", 0, 1))] * 7

    # Each step runs eager, gathers the logits, and replays a graph of one token.
    logits = ("allgather", config["vocab_size"] // 2 * 4, ("tp", 0, 1))
    for rank in 0, 1:
        marked = [one[1:4] for one in marked_collectives(folder, rank)]
        assert marked == [*one_pass(3), logits, *one_pass(1), *one_pass(1), logits, *one_pass(1)]


def test_each_layer_is_marked_once_in_a_capture_and_in_an_eager_step(
    vllm, standin_beside_torch, tmp_path
):
    model, folder = save_model(MOE, tmp_path / "model"), tmp_path / "run"
    env = NO_COMPILER | standin_beside_torch
    serve(vllm("0.35"), folder, "--enforce-eager", model=model, env=env, requests=[([3], 3)])
    (weights,) = assert_weights(folder, model, ranks=1)
    assert weights.layers[2].experts == Experts(4, 4, 2)

    def attention(layer):
        return [("store", layer, "kv_write"), ("attend", layer, "attention")]

    def experts(layer):
        shared = [("gemm", layer, "shared_experts")] * 3
        return [("gemm", layer, "router"), *shared, ("moe", layer, "experts")]

    one_pass = [*attention(0), *attention(1), *experts(1), *attention(2), *experts(2)]
    kernels = marked_kernels(folder)
    assert [kernel for kernel in kernels if kernel[1] is not None] == one_pass * 2 * 3
    # Projections are compiled on a GPU, so they are left to inference.
    assert {kernel for kernel in kernels if kernel[1] is None} == {("gemm", None, None)}


def test_marks_change_nothing_that_dynamo_traces(vllm):
    program = [vllm("0.35") / "bin/python", "-m", "tests.support.vllm_cpu.compiled_marks"]
    seen = json.loads(subprocess.check_output([*own_network(), *program], cwd=ROOT))
    assert (seen["compilations"], seen["fired"]) == (1, [[3, 6], [1, 5, 8, 0]])
    assert [graph.count(" = torch.") for graph in seen["graphs"]] == [2, 2, 2]
