"""Traces that other people recorded on real GPUs, against answers worked out separately."""

import csv
import hashlib
import json
import shutil
import statistics

import msgspec
import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.render.text.report import SCREEN_LINES, render_report
from tests.support.common import (
    analysed,
    as_json,
    column,
    real_trace,
    rows_of,
    run,
    steps_of,
    unwrapped,
)

RTX_3090 = "kineto/vllm-full-decode-rtx3090.json.gz"
TWO_GPUS = "nsys/vllm-2gpu-nccl.sqlite"
B200 = "kineto/vllm-eager-tp8-rank0-b200.json.gz"
FRONT_END = "kineto/vllm-frontend-no-gpu.json.gz"


def test_every_expected_total_and_step_row():
    expected = json.loads(real_trace("expected.json").read_text())
    assert len(expected) >= 17
    for name, answers in expected.items():
        analysis = analysed(real_trace(name))
        report = build_report(analysis)
        assert msgspec.to_builtins(report.totals) == answers["totals"], name
        if "steps" in answers:
            for row, known in zip(rows_of(analysis), answers["steps"], strict=True):
                assert {field: row[field] for field in known} == known, name
        lines = render_report(report).splitlines()
        assert len(lines) <= SCREEN_LINES and max(map(len, lines)) <= 100, name


def test_the_replayed_decode_steps_of_the_rtx_3090():
    rows = as_json("steps", real_trace(RTX_3090))["steps"]
    decode = [row for row in rows if row["kind"] == "decode"]
    assert column(decode, "path") == ["full"] * 15
    assert statistics.median(column(decode, "wall_ns")) == 12_420_140
    text = unwrapped(run("report", real_trace(RTX_3090)).stdout)
    assert "PROVEN: 15 of 15 decode steps replay CUDA graphs" in text
    assert "1 graph launch against 30 kernel launches per step" in text
    assert "Decode step of 4 requests: 12.42 ms" in text


def test_csv_holds_the_same_rows_as_json():
    trace = real_trace(TWO_GPUS)
    as_cell = {None: "", "True": "true", "False": "false"}
    expected = [
        {name: as_cell.get(None if v is None else str(v), str(v)) for name, v in row.items()}
        for row in as_json("steps", trace)["steps"]
    ]
    lines = run("steps", trace, "--format", "csv").stdout.splitlines()
    assert list(csv.DictReader(lines)) == expected
    assert (expected[3]["comm_wait_ns"], expected[3]["comm_transfer_ns"]) == ("3393668", "157697")


@pytest.mark.parametrize(
    ("name", "options", "exit_code", "words"),
    [
        (RTX_3090, ["--require", "decode=full", "--require", "mixed=piecewise"], 0, "PROVEN"),
        (RTX_3090, ["--require", "any=full"], 1, "15 of 17 steps"),
        (RTX_3090, ["--require", "any=full", "--min-share", "0.85"], 0, "15 of 17 steps"),
        ("kineto/torch-graph.json", [], 0, "all steps were judged"),
        ("kineto/torch-eager.json", [], 1, "0 graph launches against 34 kernel launches"),
        ("kineto/torch-partial-nccl-v100.json.gz", [], 1, "partial"),
        (B200, ["--require", "prefill=eager"], 3, "lacks ranks 1-7"),
        (B200, ["--require", "prefill=eager", "--rank", "0"], 0, "PROVEN"),
        (B200, ["--require", "prefill=graph"], 1, "FAILED"),
        (TWO_GPUS, [], 3, "no decode step"),
        ("nsys/mamba-graph-level.sqlite", [], 0, "396 of 396 steps"),
        ("nsys/graph-only-no-kernel-table.sqlite", [], 3, "totals are 1 graph launch"),
        ("nsys/no-cuda.sqlite", [], 3, "--trace-fork-before-exec=true"),
        (FRONT_END, [], 3, "API server's trace"),
    ],
)
def test_verify(name, options, exit_code, words):
    result = run("verify", real_trace(name), *options)
    assert result.returncode == exit_code
    assert words in unwrapped(result.stdout)


def test_no_cuda_activity_is_unknown_and_not_zero():
    totals = as_json("report", real_trace("nsys/no-cuda.sqlite"))["totals"]
    assert totals.pop("complete") is False
    assert set(totals.values()) == {None}


def test_a_programs_own_ranges_mark_steps():
    trace = real_trace("nsys/user-nvtx-steps.sqlite")
    assert '"Compute & Residual "' in unwrapped(run("report", trace).stdout)
    rows = as_json("steps", trace, "--step", "Compute & Residual")["steps"]
    assert set(column(rows, "path")) == {"eager"}
    assert len(rows) > 10
    result = run("steps", trace, "--step", "Residual")
    assert result.returncode == 2
    assert "try one of" in result.stderr


def test_a_profile_folder_with_the_api_servers_trace_is_read_and_left_alone(tmp_path):
    folder = tmp_path / "odd ?name# 100%"
    folder.mkdir()
    for name in (RTX_3090, FRONT_END, "nsys/no-cuda.sqlite"):
        shutil.copy(real_trace(name), folder)
    (folder / "profiler_out_0.txt").write_text("a table of operators")

    def contents():
        return {p.name: hashlib.sha256(p.read_bytes()).digest() for p in folder.iterdir()}

    before = contents()
    assert steps_of(folder) == steps_of(real_trace(RTX_3090))
    assert "profiler_out_0.txt" in run("report", folder).stdout
    assert contents() == before
