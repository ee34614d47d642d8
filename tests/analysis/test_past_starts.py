"""A restart does not wipe the slate."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from gpuprobe.analysis.report import build_verification
from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.steps import EarlierStart, analyse
from gpuprobe.model.command_digest import Command, command_digest
from gpuprobe.model.manifest import read_manifest, write_manifest
from gpuprobe.model.trace import Configuration, PastStart, Trace
from gpuprobe.record.environment import Options, recording_environment
from gpuprobe.record.open_folder import create_or_join
from gpuprobe.util.time_of_day import iso_time
from tests.support.commands import invoke, json_of, text_of
from tests.support.common import ROOT, run, unwrapped
from tests.support.served_steps import Served

SERVER = """
import json, os, time
from gpuprobe import step
from gpuprobe.engines.native import recorder
from tests.standin.gpu import Gpu
gpu = Gpu(time.time_ns())
graph, (paths, facts) = gpu.graph_of(5), json.loads(os.environ["PLAN"])
recorder().facts(**{"rank": 0, "group": 0, "world_size": 1} | facts)
for path, count in paths:
    for _ in range(count):
        with step("decode"):
            gpu.kernel() if path == "eager" else gpu.replay(graph)
"""
EAGER, FULL = [("eager", 20)], [("full", 20)]


def plan(standin, paths, **facts):
    return {"STANDIN": str(standin), "PLAN": json.dumps([paths, facts])}


@pytest.fixture(scope="module")
def history(standin, tmp_path_factory):
    """Four starts, and the time after each. The second's command is masked as the others' are."""
    folder, times = tmp_path_factory.mktemp("history") / "run", []
    for word, paths in ("a", EAGER), ("b", EAGER), ("a", []), ("a", FULL):
        command = [sys.executable, "-c", SERVER, "--mood", word, "--port", 8000 + len(times)]
        run("record", "-o", folder, "--nvml-interval", 0, "--", *command, env=plan(standin, paths))
        times.append(iso_time(time.time_ns()))
    return folder, times


def starts(document):
    return [(start["start"], start["verdict"]) for start in document["earlier_starts"]]


def test_every_start_with_the_latest_command_is_judged(history):
    folder, _ = history
    result = json_of("verify", folder)
    assert (result["verdict"], starts(result)) == ("failed", [(1, "failed"), (2, None)])
    assert json_of("report", folder)["verdict"]["message"] == result["message"]
    text = unwrapped(text_of("verify", folder))
    assert "FAILED: in start 1 (" in text and "In the latest start, 20 of 20" in text
    assert "Left out: start 2 (" in text and "PROVEN" not in text
    assert invoke("verify", folder, "--rank", 0).exit_code == 1


def test_a_time_narrows_it(history):
    folder, times = history
    result = json_of("verify", folder, "--since", times[0])
    assert (result["verdict"], starts(result)) == ("proven", [(2, None)])
    assert json_of("verify", folder, "--last", "1h")["verdict"] == "failed"
    recent = json_of("verify", folder, "--last", "0.1s")
    assert (recent["verdict"], starts(recent)) == ("proven", [])


def test_a_time_may_lie_in_an_earlier_start(history):
    folder, times = history
    result = json_of("verify", folder, "--until", times[1])
    assert (result["verdict"], starts(result)) == ("failed", [(1, None)])
    assert "an earlier start, start 2" in result["caveats"][1]
    assert len(json_of("steps", folder, "--until", times[0])["steps"]) == 20


def test_a_start_that_the_manifest_has_forgotten_is_still_judged(history, tmp_path):
    folder = shutil.copytree(history[0], tmp_path / "run")
    manifest = read_manifest(folder)
    del manifest.earlier_starts[0]
    write_manifest(folder, manifest)
    assert starts(json_of("verify", folder)) == [(None, "failed"), (2, None)]


def test_a_copy_of_the_folder_cannot_check_a_guess_at_a_masked_value(history, tmp_path):
    copies = [tmp_path / str(number) for number in range(8)]
    command = [sys.executable, "-c", SERVER, "--mood", "a"]
    for copy in copies:
        copy.mkdir()
    assert command_digest(command, False, history[0]) == read_manifest(history[0]).command_digest
    assert len({command_digest(command, False, copy)[2:] for copy in copies}) > 4


def test_under_two_keys_only_what_is_not_masked_tells_commands_apart():
    here = Command(["serve", "--x", "***", "--port", "1"], "aa1111")
    assert here.differs_from(here._replace(digest="aa2222"))
    assert not here.differs_from(Command(["serve", "--x", "***"], "bb2222"))
    assert here.differs_from(Command(["serve", "--enforce-eager"], "bb1111"))


def test_a_report_holds_no_digest_of_a_command(history):
    (manifest,) = json_of("report", history[0])["manifests"]
    assert {start["command_digest"] for start in (manifest, *manifest["earlier_starts"])} == {None}


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("NCCL_DEBUG", "failed"), ("VLLM_LOGGING_LEVEL", "failed"), ("VLLM_USE_V1", "proven")],
)
def test_more_logging_is_no_other_setting(variable, expected):
    def start(path, environment):
        configuration = Configuration(environment=environment)
        return analyse(Trace([Served().steps(20, path).build()], configurations=[configuration]))

    earlier = EarlierStart(PastStart(1, 1, Trace), start("eager", {}))
    latest = replace(start("full", {variable: "1"}), earlier_starts=lambda: [earlier])
    assert build_verification(latest).verdict == expected


def test_an_earlier_start_fails_the_requirement_that_it_missed():
    def start(path):
        return analyse(Trace([Served().steps(20, path).build()]))

    earlier = EarlierStart(PastStart(1, 1, Trace), start("piecewise"))
    latest = replace(start("full"), earlier_starts=lambda: [earlier])
    result = build_verification(latest, [Requirement("decode", path) for path in ("graph", "full")])
    assert [check.verdict for check in result.checks] == ["proven", "failed"]


def test_a_port_within_a_shell_script_makes_no_other_command():
    scripts = (["sh", "-c", f"exec serve --port {port} -tp 2"] for port in (1, 2))
    assert len({command_digest(script, False, ROOT) for script in scripts}) == 1


def test_only_settings_make_another_command():
    def digest(words, nsys=False):
        return command_digest(f"vllm serve m {words}".split(), nsys, ROOT)

    assert digest("--port 1 --api-key a b -tp 2") == digest(
        "--host=::1 --api-k c --hf-token d -tp 2"
    )
    assert digest("-tp 2 --seed 1") == digest("--seed=1 --tensor_parallel_size 2")
    assert digest("-e A=1 -e B=1") != digest("-e A=2 -e B=1")
    assert len({digest("-tp 2"), digest("-tp 4"), digest("-tp 2", nsys=True), digest("")}) == 4


@pytest.mark.parametrize(
    ("paths", "earlier", "expected", "words"),
    [
        (EAGER, {"effective_mode": "NONE"}, 1, "FAILED: in an earlier start"),
        (EAGER, {"enforce_eager": True}, 0, "it had different settings (enforce_eager)"),
        (EAGER, {"version": "0.1"}, 0, "it had different settings (vllm)"),
        ([("eager", 6), ("full", 900)], {}, 0, "6 decode steps in a row ran eager"),
    ],
)
def test_with_no_command_the_engines_settings_decide(
    standin, tmp_path, paths, earlier, expected, words
):
    options, folder = Options("off", None, 1 << 30), tmp_path / "run"
    create_or_join(folder, options)
    engine = {"name": "vllm", "version": "0.2", "enforce_eager": False, "effective_mode": "FULL"}
    for own in plan(standin, paths, engine=engine | earlier), plan(standin, FULL, engine=engine):
        variables = recording_environment(os.environ, folder, options) | own
        subprocess.run([sys.executable, "-c", SERVER], env=variables, cwd=ROOT, check=True)
    result = invoke("verify", folder)
    assert result.exit_code == expected and words in unwrapped(result.stdout)
