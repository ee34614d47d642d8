"""How advice is spelled. The servers' tests give these flags to the real parsers."""

import pytest

from gpuprobe.model.engine import Engine


def spelled(name, version=None, **facts):
    return Engine(name=name, version=version, **facts).advice


@pytest.mark.parametrize(
    ("version", "limit", "eager"),
    [
        ("0.5.9", "--cuda-graph-max-bs 72", "--disable-cuda-graph"),
        ("0.5.13.post1+fork", "--cuda-graph-max-bs 72", "--disable-cuda-graph"),
        ("0.5.23", "--cuda-graph-max-bs-decode 67", "--disable-cuda-graph"),
        ("1.0.2.dev31+g1a2b3c", "--cuda-graph-max-bs-decode 67", "--disable-decode-cuda-graph"),
        ("0.0.0.dev0", "--cuda-graph-max-bs-decode 67", "--disable-cuda-graph"),
        ("nightly", "--cuda-graph-max-bs-decode 67", "--disable-cuda-graph"),
    ],
)
def test_sglangs_flags_follow_its_version(version, limit, eager):
    settings = spelled("sglang", version)
    assert (settings.capture_up_to(67), settings.eager_flag()) == (f"`{limit}`", f"`{eager}`")
    assert (settings.full_decode_graphs() is None) == ("decode" not in limit)


def test_what_the_hooks_saw_outranks_the_version():
    fork = spelled("sglang", "2.0", capture_option="cuda_graph_max_bs", eager_flag="--off")
    assert (fork.capture_up_to(64), fork.eager_flag()) == ("`--cuda-graph-max-bs 64`", "`--off`")


@pytest.mark.parametrize(
    ("tokens", "width", "limit"), [(67, 1, 72), (3, 1, 4), (257, 1, 272), (45, 5, 56)]
)
def test_vllms_limit_is_not_cut_back_below_the_batch(tokens, width, limit):
    advice = spelled("vllm", tokens_per_request=width).capture_up_to(tokens)
    assert advice == f"`--max-cudagraph-capture-size {limit}`"


def test_a_list_of_sizes_that_was_given_is_extended():
    listed = spelled("vllm", capture_option="cudagraph_capture_sizes", captured_sizes=[1, 8])
    assert listed.capture_up_to(67) == "`--cudagraph-capture-sizes 1 8 16 32 64 67`"
    facts = {"captured_sizes": [4, 32], "tokens_per_request": 4}
    listed = spelled("sglang", capture_option="cuda_graph_bs_decode", **facts)
    assert listed.capture_up_to(80) == "`--cuda-graph-bs-decode 1 8 16 20`"


def test_only_sglang_shares_its_admission_limit_out():
    facts = {"data_parallel": 8, "attention_groups": 4, "pipeline_parallel": 2}
    assert spelled("sglang", **facts).admit_at_most(10) == "`--max-running-requests 80`"
    assert spelled("vllm", **facts).admit_at_most(10) == "`--max-num-seqs 10`"


@pytest.mark.parametrize(
    ("name", "version", "is_on", "by_flag", "advice"),
    [
        ("vllm", "0.35.0", True, None, None),
        ("vllm", "0.35.0", False, False, None),
        ("vllm", "0.35.0", False, True, "remove `--no-async-scheduling`"),
        ("vllm", "0.35.0", None, None, "remove `--no-async-scheduling`, if it is set"),
        ("vllm", None, None, None, "pass `--async-scheduling`"),
        ("sglang", None, False, True, "remove `--disable-overlap-schedule`"),
    ],
)
def test_overlap_is_advised_only_where_it_may_help(name, version, is_on, by_flag, advice):
    settings = spelled(name, version, overlap_scheduling=is_on, overlap_disabled_by_flag=by_flag)
    assert settings.overlap_scheduling() == advice


@pytest.mark.parametrize(
    ("name", "version", "method"),
    [("vllm", "0.35.0", "fp8_per_tensor"), ("vllm", "0.16.0", "fp8"), ("sglang", "0.5.23", "fp8")],
)
def test_quantising_on_load(name, version, method):
    assert spelled(name, version).eight_bit_weights() == f"`--quantization {method}`"


def test_an_unknown_engine_gets_no_flags():
    settings = spelled(None, "1.0")
    assert {
        *(settings.eager_flag(), settings.full_decode_graphs(), settings.overlap_scheduling()),
        *(settings.capture_up_to(8), settings.capture_sizes([8]), settings.admit_at_most(8)),
        *(settings.tensor_parallel(2), settings.eight_bit_weights(), settings.speculate(3)),
    } == {None}
