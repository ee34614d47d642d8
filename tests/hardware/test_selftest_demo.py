"""When `gpuprobe demo` records a GPU. test_gpu_script.py checks what it records."""

import json
import sys

import pytest

from gpuprobe.cli import demo
from gpuprobe.hardware.harness import machine
from tests.support.common import run, unwrapped


@pytest.mark.slow
def test_demo_says_why_it_falls_back_to_synthetic_traces(standin, imitation, tmp_path):
    options = ("--python", imitation, "-o", tmp_path, "--format", "json")
    result = run("demo", *options, env={"STANDIN_TAKEN": "1"})
    assert result.returncode == 0
    assert "showing synthetic data" in result.stderr and "holds CUPTI" in unwrapped(result.stderr)
    document = json.loads(result.stdout)
    assert "holds CUPTI" in document["not_recorded"]
    assert document["files"]["graph"] == str(tmp_path / "synthetic-tp8-graph.sqlite")


@pytest.mark.parametrize(
    ("has_gpu", "synthetic", "tried"),
    [(False, False, False), (True, True, False), (True, False, True)],
)
def test_demo_tries_the_gpu_only_if_there_is_one_and_it_is_wanted(
    monkeypatch, tmp_path, has_gpu, synthetic, tried
):
    monkeypatch.setattr(machine, "has_gpu_device", lambda: has_gpu)
    monkeypatch.setattr(demo, "_record", lambda *_: sys.exit("gpu"))
    monkeypatch.setattr(demo, "_write_synthetic", lambda *_: sys.exit("synthetic"))
    with pytest.raises(SystemExit, match="gpu" if tried else "synthetic"):
        demo.demo(tmp_path, synthetic=synthetic)
