"""`gpuprobe record` around real SGLang, on the CPU."""

import json
import os
import subprocess
import sys

import pytest

from gpuprobe.model.engine import Engine
from tests.support.common import ROOT, analysed, as_json, column, pick, real_part, run, steps_of
from tests.support.engine_hooks import assert_setup, marked_kernels, weights_from_files
from tests.support.real_servers import MODEL, own_network
from tests.support.sglang_cpu.serve import environment
from tests.support.timelines import counts, steps, timeline_of

# Each request: its prompts' lengths, and the tokens to generate for each. A step takes 64 at most.
REQUESTS = [([3], 8), ([100], 3), ([5, 6, 7], 6)]


@pytest.fixture
def sglang():
    return real_part("sglang")


def isolated(*command, env):
    result = subprocess.run(
        [*own_network(), *command], env=env, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def serve(venv, folder, requests, *flags, env=None):
    script = [
        sys.executable,
        "-m",
        "tests.support.sglang_cpu.serve",
        venv,
        folder,
        json.dumps(requests),
    ]
    isolated(*script, *flags, env=os.environ | (env or {}))
    report = as_json("report", folder)
    assert "could not record" not in " ".join(report["caveats"])
    return report


def table(rows, names):
    return [tuple(pick(row, names).values()) for row in rows]


def test_every_step_has_its_batch_size_after_the_scheduler_is_killed(sglang, tmp_path):
    folder = tmp_path / "run"
    flags = ["--max-running-requests", "6", "--admin-api-key", "S3CR3T"]
    report = serve(sglang, folder, REQUESTS, *flags, env={"NCCL_SECRET": "S3CR3T"})
    fraction = report["setup"]["arguments"]["mem_fraction_static"]
    assert_setup(report["setup"], folder, max_num_seqs=6, memory_fraction=pytest.approx(fraction))
    set_by_sglang = {"NCCL_NVLS_ENABLE": "0", "NCCL_CUMEM_ENABLE": "0"}
    assert report["setup"]["environment"].items() >= set_by_sglang.items()
    rows = steps_of(folder)
    assert table(rows, ["kind", "requests", "tokens"]) == [
        *[("prefill", 1, 3), *[("decode", 1, 1)] * 7],
        *[("prefill", 1, 64), ("prefill", 1, 36), *[("decode", 1, 1)] * 2],
        *[("prefill", 3, 18), *[("decode", 3, 3)] * 5],
    ]
    lengths = [*range(3, 11), 64, 100, 101, 102, *range(18, 34, 3)]
    assert column(rows, "context_tokens") == lengths
    weights = analysed(folder).ranks[0].process.weights
    given = weights_from_files(folder, MODEL)[0]
    assert (weights.layers, weights.outside_layers) == (given.layers, given.outside_layers)
    assert column(rows, "padded_tokens") == column(rows, "tokens")
    names = ["rank", "declared_path", "reason", "evidence", "path", "kernel_launches", "wall_ns"]
    assert set(table(rows, names)) == {
        (0, "eager", "graphs-off", "declared", "unknown", None, None)
    }
    assert run("verify", folder).returncode == 3
    facts = {
        "name": "sglang",
        "version": "0.5.23",
        "tensor_parallel": 1,
        "pipeline_parallel": 1,
        "data_parallel": 1,
        "enforce_eager": False,
        "requested_mode": "decode=full,prefill=disabled",
        "effective_mode": "decode=disabled,prefill=disabled",
        "attention_backend": "torch_native",
        "captured_sizes": [],
        "capture_finished": False,
        "speculative_method": None,
        "max_requests": 6,
        "tokens_per_request": 1,
        "overlap_scheduling": True,
        "capture_option": "cuda_graph_max_bs_decode",
    }
    (finding,) = [found for found in report["findings"] if found["id"] == "mode-downgraded"]
    assert finding["severity"] == "info" and "on the cpu platform" in finding["message"]
    assert ("attention-backend", "torch native") in table(
        report["engine"]["downgrades"], ["cause", "subject"]
    )
    assert report["engine"]["ready_ns"] > report["ranks"][0]["phases"][-1]["start_ns"]
    assert pick(report["engine"], facts) == facts
    phases = report["ranks"][0]["phases"]
    assert column(phases, "name") == ["init_device", "load_model", "kv_cache", "capture"]
    assert all(phase["duration_ns"] > 0 for phase in phases)


def test_the_real_speculative_workers_draft_is_counted_apart(
    sglang, standin_beside_torch, tmp_path
):
    folder = tmp_path / "run"
    flags = [
        *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", MODEL),
        *("--speculative-num-steps", "1", "--speculative-eagle-topk", "1"),
        *("--speculative-num-draft-tokens", "2", "--disable-overlap-schedule"),
        "--disable-cuda-graph",
    ]
    report = serve(sglang, folder, [([5, 6, 7], 4)], *flags, env=standin_beside_torch)
    names = ["kind", "requests", "tokens", "reason", "path", "draft_path"]
    rows = steps_of(folder)
    assert table(rows, names) == [
        ("prefill", 3, 18, "enforce-eager", "eager", "eager"),
        *[("decode", 3, 6, "enforce-eager", "eager", "eager")] * 3,
    ]
    # One forward of each model in a step, and one launch for each of its two layers.
    assert set(table(rows, ["target_kernel_launches", "draft_kernel_launches"])) == {(2, 2)}
    # Every draft is rejected, so each request gains a token a step.
    assert column(rows, "context_tokens") == [18, 18 + 6, 21 + 6, 24 + 6]
    assert len(analysed(folder).ranks[0].process.weights.layers) == 2, "none is the draft's"
    # The stand-in attaches too late for the first step's marks. The draft's kernels have none.
    target, draft = [("gemm", 0, "attention"), ("gemm", 1, "attention")], [("gemm", None, None)] * 2
    assert marked_kernels(folder) == draft * 2 + (target + draft) * 3
    facts = {"speculative_method": "standalone", "enforce_eager": True, "tokens_per_request": 2}
    facts |= {"eager_flag": "--disable-cuda-graph", "overlap_scheduling": False}
    assert pick(report["engine"], facts) == facts


def advised_flags(version):
    model = ROOT / "tests/support/vllm_cpu/model"
    spelled = Engine(name="sglang", version=version, tokens_per_request=4).advice
    advice = [spelled.capture_up_to(267), spelled.capture_sizes([4, 12, 20]), spelled.eager_flag()]
    advice.append(f"{spelled.admit_at_most(32)} {spelled.full_decode_graphs() or ''}")
    drafts = spelled.speculate(3).replace("` and `", " ").replace("DRAFT", str(model))
    advice.append(f"{spelled.tensor_parallel(2)} {spelled.eight_bit_weights()} {drafts}")
    return json.dumps([text.replace("`", "").split() for text in advice])


@pytest.fixture(scope="module")
def asked():
    """What real SGLang makes of the advice, and of many batches."""
    script = [real_part("sglang") / "bin/python", ROOT / "tests/support/sglang_cpu/admission.py"]
    variables = environment()
    variables["PYTHONPATH"] += f":{ROOT}"
    output = isolated(*script, advised_flags("0.5.23"), env=variables)
    first, *others = map(json.loads, output.splitlines()[-4:])
    return [*others, first]


def test_the_real_labels_make_whole_speculative_steps(asked):
    rows = steps(timeline_of(asked[3]["labels"]))
    assert counts(rows) == [("prefill", 1, 1), ("decode", 1, 2), ("decode", 1, 2)]


def test_a_real_batch_that_is_recast_as_an_extend_still_decodes(asked):
    assert asked[3]["recast"] == ["EXTEND", "decode", 3, 3]


def test_the_real_runners_captures_are_counted_in_tokens(asked):
    # Both turns fail here, so neither counts as captured.
    assert table(asked[0][::2], ["graphs_planned", "graphs_captured"]) == [(2, 0), (4, 0)]
    assert table(asked[0][1::2], ["tokens", "draft", "piecewise"]) == [
        (32, False, False),
        (8, False, True),
    ]


def test_the_real_parser_takes_the_advice(asked):
    raised, listed, eager, capped, planned = asked[1]
    assert (max(raised["sizes"]), listed["sizes"]) == (67, [1, 3, 5])
    assert eager["backend"] == "disabled"
    assert (capped["backend"], capped["max_requests"]) == ("full", 32)
    assert planned["plan"] == [2, "fp8", "EAGLE3", 4]


def test_there_is_a_reason_exactly_when_the_real_graph_runners_refuse(asked):
    answers = asked[2]
    assert [answer for answer in answers if answer[1] != (answer[2] is None)] == []
    reasons = {(phase, reason) for phase, _, reason in answers}
    both = {None, "above-capture-size", "data-parallel", "input-embeddings"}
    decode = {"not-uniform-decode", "no-encoder-input", "no-graph-for-batch", "two-batch-overlap"}
    assert reasons == {
        *(("decode", reason) for reason in both | decode),
        *(("prefill", reason) for reason in both | {"hidden-states", "too-much-padding"}),
    }
