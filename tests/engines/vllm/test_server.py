"""`gpuprobe record` around real vLLM, on the CPU."""

import json
import shlex
import subprocess
import sys
from itertools import takewhile

import pytest

from gpuprobe.model.engine import Engine
from tests.support.common import GPUPROBE, ROOT, as_json, column, pick, run, steps_of
from tests.support.engine_hooks import assert_setup, facts_in
from tests.support.real_servers import own_network
from tests.support.vllm_cpu.checkpoints import DENSE, save_model
from tests.support.vllm_cpu.recorded import assert_weights, serve
from tests.support.vllm_cpu.serve import NO_COMPILER, environment

FIXTURE = ROOT / "tests/support/vllm_cpu"
# Of the request during which a rank is stopped. V2's steps go through Triton's slow interpreter.
TOKENS_OF_A_STALL = {"V1": 200, "V2": 4}


@pytest.mark.parametrize(
    ("version", "runner"), [("0.35", "V2"), ("0.33", "V2"), ("0.33", "V1"), ("0.16", "V1")]
)
def test_both_ranks_show_every_step_after_the_workers_are_killed(vllm, tmp_path, version, runner):
    folder = tmp_path / "run"
    env = {"VLLM_USE_V2_MODEL_RUNNER": str(int(runner == "V2"))} if version == "0.33" else {}
    env["TOKENS_OF_A_STALL"] = str(TOKENS_OF_A_STALL[runner])
    flags = ["-tp", "2", "--enforce-eager", "--hf-token", "S3CR3T"]
    env |= NO_COMPILER | {"NCCL_SECRET": "S3CR3T"}
    model = save_model(DENSE, tmp_path / "model")
    report = serve(vllm(version), folder, *flags, env=env, model=model)
    assert_weights(folder, model, ranks=2)
    assert_setup(
        report["setup"], folder, model, max_num_seqs=8, memory_fraction=pytest.approx(0.9, 0.03)
    )
    assert report["setup"]["versions"]["vllm"] == f"{version}.0"
    assert report["setup"]["arguments"]["parallel_config.tensor_parallel_size"] == 2
    first, second = (facts for facts in facts_in(folder) if facts.rank is not None)
    assert (first.arguments, first.environment) == (second.arguments, second.environment)

    rows = steps_of(folder)
    shape = ["index", "kind", "requests", "tokens", "padded_tokens", "declared_path", "reason"]
    shape.append("context_tokens")
    first, second = ([pick(row, shape) for row in rows if row["rank"] == rank] for rank in (0, 1))
    assert first == second
    busy = [row for row in first if row["kind"] != "empty"][: -2 * TOKENS_OF_A_STALL[runner]]
    assert [(row["kind"], row["requests"], row["tokens"]) for row in busy[:12]] == [
        *[("prefill", 1, 3), *[("decode", 1, 1)] * 7],
        *[("prefill", 1, 64), ("prefill", 1, 36), *[("decode", 1, 1)] * 2],
    ]
    assert column(busy[:12], "context_tokens") == [*range(3, 11), 64, 100, 101, 102]
    # The three prompts may arrive over one step or several.
    assert sum(column(busy[12:], "tokens")) == 5 + 6 + 7 + 3 * 5
    assert sum(column(busy[12:], "requests")) == 3 * 6
    lengths = [prompt + made for prompt in (5, 6, 7) for made in range(6)]
    assert sum(column(busy[12:], "context_tokens")) == sum(lengths)
    assert {"kind": "decode", "requests": 3} in [pick(row, ["kind", "requests"]) for row in busy]
    for row in busy:
        assert row["padded_tokens"] == row["tokens"]
        assert (row["declared_path"], row["reason"]) == ("eager", "enforce-eager")

    assert {(row["path"], row["kernel_launches"], row["wall_ns"]) for row in rows} == {
        ("unknown", None, None)
    }
    assert {row["evidence"] for row in rows if row["kind"] != "empty"} == {"declared"}
    assert run("verify", folder).returncode == 3
    facts = {
        "name": "vllm",
        "version": f"{version}.0",
        "tensor_parallel": 2,
        "enforce_eager": True,
        "requested_mode": "FULL_AND_PIECEWISE",
        "effective_mode": "NONE",
        "attention_backend": "CPU_ATTN",
        "model_runner": runner,
        "capture_finished": False,
        "max_requests": 8,
        "tokens_per_request": 1,
        "overlap_disabled_by_flag": False,
        "capture_option": (
            "max_decode_cudagraph_capture_requests"
            if version == "0.35"
            else "max_cudagraph_capture_size"
        ),
    }
    assert "mode-downgraded" not in column(report["findings"], "id")
    assert [report["engine"]["downgrades"][-1][key] for key in ("cause", "subject")] == [
        *("platform", "cpu")
    ]
    assert pick(report["engine"], facts) == facts
    for rank in report["ranks"]:
        phases = ["init_device", "load_model", "profile_and_compile", "kv_cache", "warm_up"]
        assert column(rank["phases"], "name") == phases
        assert all(phase["duration_ns"] > 0 for phase in rank["phases"])


def test_status_and_wait_on_a_server_that_is_not_recorded(vllm, tmp_path):
    program = [sys.executable, "-m", "tests.support.vllm_cpu.unrecorded", vllm("0.35"), tmp_path]
    result = subprocess.run([*own_network(), *program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize(("version", "runner"), [("0.35", "V2"), ("0.33", "V1")])
def test_ngram_steps_of_several_tokens_a_request_are_decode(vllm, tmp_path, version, runner):
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    speculation["prompt_lookup_min"] = 1
    flags = ["--enforce-eager", "--speculative-config", json.dumps(speculation)]
    env = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if runner == "V1" else {}
    model, requests = save_model(DENSE, tmp_path / "model"), [([3], 30), ([5, 6], 30)]
    report = serve(vllm(version), tmp_path / "run", *flags, env=env, requests=requests, model=model)
    assert_weights(tmp_path / "run", model, ranks=1)
    assert report["engine"]["speculative_method"].startswith("ngram")
    assert report["engine"]["tokens_per_request"] == 1 + 3

    rows = [row for row in steps_of(tmp_path / "run") if row["kind"] != "empty"]
    shapes = [(row["kind"], row["requests"], row["tokens"]) for row in rows]
    assert {("decode", 1, 1 + 3), ("decode", 2, 2 * (1 + 3))} <= set(shapes)
    # The three prompts come in two or three steps, and every other step is a decode.
    assert shapes[0] == ("prefill", 1, 3)
    assert sum(kind != "decode" for kind, _, _ in shapes) in (2, 3)
    # The first request, whose 30 tokens may be followed by drafts that are never needed.
    alone = column(takewhile(lambda row: row["kind"] == "decode", rows[1:]), "context_tokens")
    assert alone[0] in (4, 4 + 3) and 3 + 29 <= max(alone) <= 3 + 29 + 2 * (1 + 3)
    assert set(column(rows, "draft_path")) == {"unknown"}, "the drafter ran, unwatched"


def test_the_v1_dispatchers_downgrade_padding_and_reasons(vllm, tmp_path):
    compilation = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 4, 8]}
    env = {"STANDIN_GRAPHS": "UNIFORM_BATCH"}
    report = serve(vllm("0.16"), tmp_path / "run", compilation=compilation, env=env)
    modes = pick(report["engine"], ["requested_mode", "effective_mode"])
    assert list(modes.values()) == ["FULL", "FULL_DECODE_ONLY"]
    (finding,) = [found for found in report["findings"] if found["id"] == "mode-downgraded"]
    assert finding["severity"] == "info" and "because CPUAttention attention" in finding["message"]
    names = ["kind", "tokens", "padded_tokens", "declared_path", "reason"]
    assert {tuple(pick(row, names).values()) for row in steps_of(tmp_path / "run")} >= {
        ("prefill", 3, 3, "eager", "not-uniform-decode"),
        ("prefill", 64, 64, "eager", "above-capture-size"),
        ("decode", 3, 4, "full", "graph-matches"),
    }
    assert run("verify", tmp_path / "run").returncode == 3, "a claim is not proof"


def advice_cases(version):
    """Flags as the findings spell them, and what they are meant to bring about."""
    # As from a log, and as the hooks see a server that was given no sizes.
    options = [None, *["max_decode_cudagraph_capture_requests"] * (version == "0.35")]
    for option in options:
        spelled = Engine(name="vllm", version=version, capture_option=option).advice
        yield spelled.capture_up_to(67), lambda got: 67 <= max(got["sizes"]) <= 72
        yield spelled.capture_sizes([3, 5, 67]), lambda got: got["sizes"] == [3, 5, 67]
    yield spelled.eager_flag(), lambda got: got["mode"] == "NONE"
    yield f"-O1 {spelled.full_decode_graphs()}", lambda got: got["mode"] == "FULL_AND_PIECEWISE"
    uncompiled = Engine(name="vllm", version=version, piecewise_possible=False).advice
    yield f"-O0 {uncompiled.full_decode_graphs()}", lambda got: got["mode"] == "FULL_DECODE_ONLY"
    yield (
        f"{spelled.admit_at_most(32)} --no-async-scheduling --attention-backend TRITON_ATTN",
        lambda got: (
            [got["max_num_seqs"], got["async"], got["backend"]] == [32, False, "TRITON_ATTN"]
        ),
    )


def advised_flags(version):
    return json.dumps([shlex.split(text.replace("`", "")) for text, _ in advice_cases(version)])


def assert_advice_works(version, output):
    outcomes = json.loads(output.splitlines()[-1])
    for (text, is_intended), outcome in zip(advice_cases(version), outcomes, strict=True):
        assert is_intended(outcome), (text, outcome)


def test_the_oldest_parser_takes_the_advice(vllm):
    program = [vllm("0.16") / "bin/python", FIXTURE / "advice.py", advised_flags("0.16")]
    output = subprocess.check_output([*own_network(), *program], env=environment(), text=True)
    assert_advice_works("0.16", output)


def test_the_real_compilers_are_seen_in_their_steps(vllm, tmp_path):
    program = [vllm("0.35") / "bin/python", FIXTURE / "compile_late.py"]
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    result = run("record", "-o", tmp_path / "run", "--", *program, env=variables)
    assert result.returncode == 0, result.stderr
    findings = as_json("report", tmp_path / "run")["findings"]
    assert {
        (found["evidence"]["kind"], pause["name"], pause["step"])
        for found in findings
        if found["id"] == "late-compile" and found["evidence"]["kind"] != "garbage-collection"
        for pause in found["evidence"]["longest"]
    } == {("torch-compile", "late_function", 1), ("triton-compile", "late_kernel", 2)}


@pytest.mark.parametrize("version", ["0.35", "0.33"])
def test_the_v2_managers_choices_and_captures_and_the_advice(vllm, tmp_path, version):
    program = [vllm(version) / "bin/python", FIXTURE / "dispatch.py", advised_flags(version)]
    command = [*own_network(), *GPUPROBE, "record", "-o", tmp_path, "--", *program]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    names = ["padded_tokens", "declared_path", "reason"]
    assert [tuple(pick(row, names).values()) for row in steps_of(tmp_path)] == [
        (4, "full", "graph-matches"),
        (24, "piecewise", "not-uniform-decode"),
        (99, "eager", "above-capture-size"),
    ]
    engine = as_json("report", tmp_path)["engine"]
    assert engine["requested_mode"] == engine["effective_mode"] == "FULL_AND_PIECEWISE"
    assert engine["captured_sizes"] == [1, 2, 4, 8, 16, 24, 32]
    assert (engine["full_graph_sizes"], engine["max_requests"]) == ([1, 2, 4, 8, 16], 16)
    spans = [span for facts in facts_in(tmp_path) for span in facts.captures if span.piecewise]
    assert [span.tokens for span in spans] == [32, 24, 16, 8, 4, 2, 1]
    # From the log, and from the arguments.
    assert [
        (*list(found.values())[:3], bool(found["message"])) for found in engine["downgrades"]
    ] == [
        ("speculation-with-backend", "FlashInferBackend", "PIECEWISE", logged)
        for logged in (True, False)
    ]
    arrivals, blame = json.loads(result.stdout.partition("Retraced:")[2].splitlines()[0])
    assert arrivals == [
        [["prefill", 1, 20], ["mixed", 2, 21]],
        [["decode", 1, 1], ["decode", 2, 2]],
        [["decode", 1, 4], ["decode", 2, 5]],
    ]
    assert column(blame, "largest") == [[128, 128], [512, 512], [512, 512]]
    assert column(blame, "lowered") == [["data-parallel"]] * 3
    assert not any("data-parallel" in reasons for reasons in column(blame, "own"))
    assert_advice_works(version, result.stdout)
