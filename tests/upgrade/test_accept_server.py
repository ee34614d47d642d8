"""`gpuprobe accept` around real vLLM on the CPU, and `diff` of two of its releases."""

import json
import subprocess
import sys

from gpuprobe.record.running import started_for
from tests.support.accept_runs import by_name, saved
from tests.support.common import ROOT, column, real_part, run, unwrapped
from tests.support.real_servers import own_network

# What `accept_release` left for vLLM 0.33. It is also the kept result of schema 1.
KEPT = ROOT / "tests/data/accept-1-vllm-0.33-cpu.json"


def accept_release(version, folder):
    program = [
        sys.executable,
        "-m",
        "tests.support.vllm_cpu.accept",
        real_part(f"vllm-{version}"),
        folder,
    ]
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
    assert set(found["rows"][0]["steps"]["untraced"]["context_tokens"]) == {26, 27, 28}
    for row in found["rows"]:
        assert row["steps"]["evidence"] == {"declared": 1}
        assert row["latency"]["output_tokens"] == 2 * row["load"]["requests"] * 6
    # With no tokenizer and random weights, what it says cannot be judged.
    verdicts = by_name(found["answers"], "verdict")
    assert verdicts == {"token-ids": "unknown", "long-context": "passed"}
    assert all(len(tokens) == 8 for tokens in column(found["answers"], "tokens"))
    assert found["correctness"] == found["required"]["verdict"] == "unknown"
    return folder


def test_an_upgrade_shows_as_the_version_with_paths_declared_and_not_proven(request, tmp_path):
    is_live = request.config.getoption("--old-vllm")
    old = accept_release("0.33", tmp_path / "old") if is_live else KEPT
    new = accept_release("0.35", tmp_path / "new")

    found = json.loads(run("diff", old, new, "--format", "json").stdout)
    chosen = [change for change in found["differences"] if change["chosen"]]
    versions = {c["name"]: (c["old"], c["new"]) for c in chosen if c["section"] == "version"}
    assert versions["vllm"] == ("0.33.0", "0.35.0")
    # The kept result has the model in another folder.
    flags = [change["name"] for change in chosen if change["section"] == "flag"]
    assert flags == ([] if is_live else ["model"])
    assert [row["path"]["outcome"] for row in found["rows"]] == ["unknown"] * 3
    # A busy machine may be measurably slower, but nothing here can pass.
    assert found["verdict"] != "passed"
    text = run("diff", old, new).stdout
    assert text.count("eager (declared)") == 6 and "not proven" in unwrapped(text)


def test_a_kept_result_still_opens_whole():
    found = json.loads(run("diff", KEPT, KEPT, "--format", "json").stdout)
    assert column(found["rows"], "name") == ["single", "batch", "mixed"]
    assert found["old"]["setup"]["settings"]["max_model_len"] == 256
    assert column(found["agreement"], "outcome") == ["same", "same"]
