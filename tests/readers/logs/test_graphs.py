"""What a log says of graphs: their sizes, decode batches without one, and the flags to advise."""

import json

import pytest

from tests.support.commands import invoke
from tests.support.server_logs import (
    SGLANG_READY,
    VLLM_WARM,
    bar,
    sglang,
    sglang_opening,
    state_of,
)


def batches(*sizes, graph):
    line = "Decode batch, #running-req: {}, cuda graph: {}, gen throughput (token/s): 9"
    return "".join(sglang(line.format(size, graph), "TP0", 30) for size in sizes)


def findings_of(log, tmp_path):
    (path := tmp_path / "server.log").write_text(log)
    return json.loads(invoke("report", path, "--format", "json").stdout)["findings"]


def started_with(**settings):
    return SGLANG_READY.replace(sglang_opening(), sglang_opening(**settings))


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        (batches(2, graph=True) + batches(5, 9, graph=False), {"batch-above-capture": 2}),
        (batches(3, graph=False) + batches(3, graph=True), {"eager-decode": 1}),
        (batches(4, 5, 6, graph=False), {"batch-above-capture": 2, "eager-decode": 1}),
        (batches(1, 4, graph=True), {}),
        (sglang("Prefill batch, #new-seq: 1, #running-req: 9, cuda graph: False, input"), {}),
        (sglang(f"Receive: text={batches(9, graph=False)!r}"), {}),
    ],
    ids=range(6),
)
def test_decode_lines_without_a_graph_are_a_warning(tmp_path, lines, found):
    findings = findings_of(SGLANG_READY + lines, tmp_path)
    assert {f["id"]: f["evidence"]["eager_batches"] for f in findings} == found
    assert all(
        f["severity"] == "warning" and ("the engine (not proven)") in f["message"] for f in findings
    )
    assert state_of(SGLANG_READY + lines, 40) == state_of(SGLANG_READY + lines)


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"cuda_graph_max_bs": 4, "cuda_graph_bs": [1, 2, 4]}, "--cuda-graph-max-bs 16"),
        ({"cuda_graph_max_bs": 4, "cuda_graph_bs": [1, 4]}, "--cuda-graph-bs 1 2 4 8 9"),
        ({"cuda_graph_max_bs_decode": None}, "--cuda-graph-max-bs-decode 9"),
        ({"cuda_graph_bs_decode": [1, 2, 4]}, "--cuda-graph-bs-decode 1 2 4 8 9"),
    ],
)
def test_advice_names_the_flag_that_the_settings_show(tmp_path, settings, flag):
    (finding,) = findings_of(started_with(**settings) + batches(9, graph=False), tmp_path)
    assert f"`{flag}`" in finding["advice"]


@pytest.mark.parametrize("name", ["disable_cuda_graph", "disable_decode_cuda_graph"])
def test_the_flag_that_turned_graphs_off_is_named(tmp_path, name):
    config = {"decode": {"backend": "disabled"}, "prefill": {"backend": "disabled"}}
    log = sglang_opening(cuda_graph_config=config, **{name: True}) + batches(1, graph=False)
    (finding,) = findings_of(log, tmp_path)
    assert f"`--{name.replace('_', '-')}` is set" in finding["message"]


@pytest.mark.parametrize(
    ("drafts", "requests", "graphs", "full"),
    [(0, [1, 3, 8], 3, [1, 3, 8]), (1, [1, 3, 8], 3, [2, 6, 8]), (0, [1, 3, 8], 2, None)],
)
def test_vllms_decode_sizes_are_its_own_list(drafts, requests, graphs, full):
    sizes = f"[1, 2, 3, 4, 8], 'decode_cudagraph_capture_request_sizes': {requests}, "
    sizes += "'prefill_cudagraph_capture_token_sizes': [1, 2, 4, 8]"
    log = VLLM_WARM.replace("[1, 2, 4, 8]", sizes).replace(
        bar("FULL", 3, 3), bar("FULL", graphs, graphs)
    )
    if drafts:
        log = log.replace("config=None", f"config=SpeculativeConfig(num_spec_tokens={drafts})")
    assert state_of(log).engine.full_graph_sizes == full
