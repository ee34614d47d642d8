import re
import subprocess

import pandas as pd
import pytest

import gpuprobe
from gpuprobe.model.trace import CallKind
from tests.support.commands import give_input, invoke, json_of, text_of
from tests.support.common import ROOT, python, real_trace
from tests.support.timelines import ALLREDUCE, PREFILL, Timeline


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def test_the_examples_in_the_docs_print_what_they_say(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", page, re.S)
    source, printed = map("".join, zip(*examples, strict=True))
    invoke("demo", "--synthetic", "-o", tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    exec(source, {})
    assert capsys.readouterr().out == printed


def test_it_agrees_with_the_commands():
    trace = real_trace("nsys/vllm-2gpu-nccl.sqlite")
    run = gpuprobe.load([trace])
    rows = json_of("steps", trace)["steps"]
    assert records(run.steps[list(rows[0])]) == [
        row | {"time": pd.Timestamp(row["time"])} for row in rows
    ]
    assert run.report_dict() == json_of("report", trace)
    assert run.report_text() == text_of("report", trace)
    assert run.report_markdown() == text_of("report", trace, "--format", "markdown")
    assert isinstance(run.report, gpuprobe.Report)
    assert len(run.kernels) == run.report.totals.kernels
    assert len(run.collectives) == run.report.totals.collectives
    assert run.collectives.groupby("rank")["wait_ns"].sum().tolist() == [0, 3_393_668]
    types = run.steps.dtypes.astype(str)
    assert types[["wall_ns", "kind", "edge"]].tolist() == ["Int64", "category", "boolean"]


@pytest.fixture
def two_ranks(monkeypatch):
    first = Timeline().call(0).ran(1, 2, ALLREDUCE).label(10, name=PREFILL).call(11).ran(20, 30)
    first.label(100).call(101, kind=CallKind.GRAPH).ran(110, 130, "_Z8rms_normPf")
    first.ran(120, 160, ALLREDUCE).ran(170, 171, "", orphan=True)
    second = Timeline(pid=2).label(100).call(101).ran(150, 160, ALLREDUCE)
    second.operations[0]["message_bytes"] = 64
    give_input(monkeypatch, first, second)


def test_kernels_and_collectives(two_ranks):
    run = gpuprobe.load("in")
    kernels = run.kernels[["rank", "index", "name", "category", "duration_ns", "in_graph"]]
    assert [tuple(row.values()) for row in records(kernels)] == [
        (0, None, ALLREDUCE, "collective", 1, False),
        (0, 0, "gemm", "gemm", 10, False),
        (0, 1, "rms_norm(float*)", "norm", 20, True),
        (0, 1, ALLREDUCE, "collective", 30, True),
        (0, None, None, None, 1, None),
        (1, 0, ALLREDUCE, "collective", 10, False),
    ]
    fields = ["rank", "index", "position", "kind", "transfer_ns", "wait_ns", "came_last", "bytes"]
    assert [tuple(row.values()) for row in records(run.collectives[fields])] == [
        (0, None, None, "allreduce", None, None, None, None),
        (0, 1, 0, "allreduce", 10, 20, False, None),
        (1, 0, 0, "allreduce", 10, 0, True, 64),
    ]
    assert run.steps["padded_tokens"][0] is pd.NA


@pytest.mark.parametrize(
    "choice", [{"kind": "decode"}, {"index": 1}, {"index": range(1, 2)}, {"index": slice(1, None)}]
)
def test_a_choice_narrows_every_frame(two_ranks, choice):
    run = gpuprobe.load("in", rank=0, **choice)
    assert run.steps["index"].tolist() == [1]
    assert run.kernels["start_ns"].tolist() == [110, 130]
    assert run.collectives["wait_ns"].tolist() == [20]


def test_an_input_with_no_gpu_work_has_empty_frames_with_their_columns(two_ranks, monkeypatch):
    full = gpuprobe.load("in")
    give_input(monkeypatch, Timeline())
    empty = gpuprobe.load("in")
    for name in ("steps", "kernels", "collectives"):
        assert getattr(empty, name).empty
        assert list(getattr(empty, name)) == list(getattr(full, name))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 7}, "it has ranks 0-1"),
        ({"rank": []}, "`rank` is empty"),
        ({"kind": "mixed"}, "no mixed steps"),
        ({"index": -1}, "give a step from 0"),
        ({"index": range(0, 9, 2)}, "consecutive steps"),
        ({"step": "("}, "not a regular expression"),
    ],
)
def test_errors(two_ranks, options, words):
    with pytest.raises(gpuprobe.GpuprobeError, match=words):
        gpuprobe.load("in", **options)


def test_a_missing_file_is_the_same_error(tmp_path):
    with pytest.raises(gpuprobe.GpuprobeError, match="no such file"):
        gpuprobe.load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("module", "absent"),
    [("gpuprobe", {"gpuprobe.util.errors", "typer"}), ("gpuprobe.cli", {"rich"})],
)
def test_importing_loads_nothing_heavy(module, absent):
    program = python(f"import sys, {module}; print(*sys.modules)")
    loaded = set(subprocess.check_output(program, text=True, cwd=ROOT).split())
    assert module in loaded
    assert not loaded & (absent | {"numpy", "pandas", "msgspec"})
