"""The arithmetic on configs, against the files that transformers and compressed-tensors save."""

import json
import shutil
import subprocess

import pytest

import gpuprobe
from gpuprobe.readers.checkpoint.families import FAMILIES
from tests.support.common import ROOT, real_part, real_trace
from tests.support.models.files import totals, weights_of
from tests.support.real_servers import offline_environment

TYPES = sorted(set(FAMILIES) - {"kimi_k2"})  # which is DeepSeek V3's class under another name
PRESETS = ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"]


@pytest.fixture
def saved(built_once):
    python = real_part("vllm-0.35") / "bin/python"
    command = [python, ROOT / "tests/support/programs/transformers_models.py"]

    def save(folder):
        subprocess.run([*command, folder, *TYPES, *PRESETS], env=offline_environment(), check=True)

    return built_once("transformers_models", save)


@pytest.mark.parametrize("name", [*TYPES, *PRESETS])
def test_a_config_gives_the_sizes_in_the_headers(saved, tmp_path, name):
    shutil.copy(saved / name / "config.json", tmp_path)
    read, derived = weights_of(saved / name), weights_of(tmp_path)
    assert (read.source, derived.source) == ("headers", "config")
    assert read.layers and len(read.layers) == len(derived.layers)
    for ours, theirs in zip(derived.layers, read.layers, strict=True):
        assert ours.kv_bytes_per_token or ours.state_bytes
        for field in ("mixer", "kv_bytes_per_token", "window", "state_bytes", "experts"):
            assert getattr(ours, field) == getattr(theirs, field)
        assert set(ours.operators) == set(theirs.operators)
        # Norms and small biases vary in ways that no field tells.
        for operator in set(ours.operators) - {"norm"}:
            one, other = ours.operators[operator], theirs.operators[operator]
            assert one.bytes == pytest.approx(other.bytes, rel=0.001, abs=128), operator
            assert one.parameters == pytest.approx(other.parameters, abs=64), operator
    assert totals(derived)["lm_head"] == pytest.approx(totals(read)["lm_head"], rel=0.03)


def test_the_real_traces_models_have_the_known_bytes():
    models = real_trace("").parent / "models"
    answers = json.loads((models / "expected.json").read_text())
    answers = {trace: known for trace, known in answers.items() if "model" in known}
    assert answers
    for trace, known in answers.items():
        profile = gpuprobe.load(real_trace(trace), model=models / known["model"])
        model = profile.report.kinds[known["kind"]].model
        found = {one.name: one.bytes_per_step for one in model.operators}
        assert model.peak_bytes_per_s == known["peak_bytes_per_s"]
        for name, size in known["bytes_per_step"].items():
            assert found[name] == pytest.approx(size, rel=0.001)
