"""`gpuprobe accept` around real vLLM, on the CPU."""

import subprocess
import sys

import pytest

from gpuprobe.live.locating import started_for
from tests.accepting import by_name, saved
from tests.servers import own_network
from tests.support import ROOT, column, real_part


@pytest.mark.parametrize("version", ["0.35", "0.33"])
def test_each_shape_is_confirmed_and_its_path_is_declared_and_not_proven(
    request, tmp_path, version
):
    if version != "0.35" and not request.config.getoption("--old-vllm"):
        pytest.skip("older releases run with --old-vllm")
    folder = tmp_path / "run"
    program = [sys.executable, "-m", "tests.vllm_cpu.accept", real_part(f"vllm-{version}"), folder]
    options = ["--repeats", "2", "--long-context"]
    result = subprocess.run(
        [*own_network(), *program, *options], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 3, result.stdout + result.stderr
    assert result.stdout.count("eager (declared, not proven)") == 3 and not started_for(folder)

    found = saved(folder)
    assert found["setup"]["engine"]["version"] == f"{version}.0"
    assert column(found["rows"], "status") == ["exercised"] * 3
    assert [row["steps"]["requests"]["median"] for row in found["rows"]] == [1, 2, 2]
    assert found["rows"][0]["steps"]["steps"] == 2 * 2 * 5
    for row in found["rows"]:
        assert row["steps"]["evidence"] == {"declared": 1}
        assert row["latency"]["output_tokens"] == 2 * row["load"]["requests"] * 6
    # With no tokenizer and random weights, what it says cannot be judged.
    verdicts = by_name(found["answers"], "verdict")
    assert verdicts == {"token-ids": "unknown", "long-context": "passed"}
    assert all(len(tokens) == 8 for tokens in column(found["answers"], "tokens"))
    assert found["correctness"] == found["required"]["verdict"] == "unknown"
