"""`selftest` and `demo` on an imitation of a GPU, and the checks on right and wrong runs."""

import copy
import json
import os
import re
import time
from pathlib import Path

import msgspec
import pytest

from gpuprobe.hardware.harness.runner import Framework, OutOfTimeError, RunError, Runner
from gpuprobe.hardware.selftest import suite
from gpuprobe.hardware.selftest.checks import RULES, judge
from gpuprobe.hardware.selftest.evidence import (
    NSYS_SKIPPED,
    NSYS_STEPS,
    PLANS,
    Evidence,
    Run,
    WrongError,
)
from gpuprobe.hardware.selftest.overhead import check_recorder_worked, measure_round
from gpuprobe.hardware.selftest.result import Result
from gpuprobe.hardware.selftest.suite import make_run, read_run
from gpuprobe.render.text.selftest import render_selftest
from tests.support.common import ROOT, run, unwrapped

TORCH = Framework("torch", "0", 13, None, None)


@pytest.fixture(scope="module")
def right(imitation, tmp_path_factory):
    """A whole self-test with torch alone, on a GPU that does as gpuprobe believes."""
    folder = tmp_path_factory.mktemp("selftest")
    options = ("--python", imitation, "--rounds", 0, "-o", folder, "--format", "json")
    result = run("selftest", *options, env={"IMITATION_HAS": "torch", "PATH": "/nowhere"})
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout == (folder / "result.json").read_text()
    return msgspec.json.decode(result.stdout, type=Result)


@pytest.fixture(scope="module")
def right_runs(right):
    runs = {f.name: read_run(f) for f in Path(right.folder, "torch").iterdir()}
    # What `record --nsys` must give: a few steps of the same program, numbered from 0.
    captured = copy.deepcopy(runs["full"].observed)
    steps = captured.steps[NSYS_SKIPPED:][:NSYS_STEPS]
    captured.steps = [step | {"index": index} for index, step in enumerate(steps)]
    return runs | {"nsys": Run("nsys", PLANS["nsys"], runs["full"].outcome, captured)}


def with_status(status, checks):
    return {check.id: check.detail for check in checks if check.status == status}


def runner_for(python, folder, seconds=60, **options):
    return Runner(str(python), folder, time.monotonic() + seconds, print, **options)


def test_a_right_gpu_passes_all_that_can_run_and_the_rest_is_skipped(right):
    assert (right.schema, right.verdict, right.synthetic) == (1, "passed", True)
    assert right.machine.gpu.architecture == "sm_89"
    torch, cupy = ([c for c in right.checks if c.framework == name] for name in ("torch", "cupy"))
    assert with_status("skipped", torch) == {"nsys": "nsys is not on PATH"}
    assert len(with_status("passed", torch)) == len(torch) - 1
    assert {(c.status, c.detail) for c in cupy} == {
        ("skipped", "cupy cannot be used: it is not installed")
    }
    text = render_selftest(right)
    assert text.startswith("SYNTHETIC DATA") and max(map(len, text.splitlines()[:-1])) <= 100
    assert "skipped nsys nsys is not on PATH" in unwrapped(text)
    assert f"{len(cupy)} checks skipped, because cupy cannot be used" in text


@pytest.mark.slow
def test_overhead_is_what_the_imitation_charges_for_a_launch(
    right, imitation, tmp_path, monkeypatch
):
    runner = runner_for(imitation, tmp_path)
    # The imitation's clock is exact, so one round may stand for both.
    times = measure_round(runner, TORCH, 0)
    monkeypatch.setattr(suite, "measure_round", lambda *_: times)
    overhead, failures = suite.measure_overhead(runner, right.machine, right.checks, 2)
    assert (overhead.framework, overhead.rounds, failures) == ("torch", 2, [])
    eager = {cost.timing: cost for cost in overhead.costs if cost.path == "eager"}
    for mode, each_launch in {"off": 100, "sampled": 100, "full": 1000}.items():
        assert eager[mode].added_ns == pytest.approx(31 * each_launch, abs=1)
    text = render_selftest(msgspec.structs.replace(right, overhead=overhead))
    assert re.search(r"--timing full +\+31\.0 \+/- 0\.0", text)


def test_overhead_runs_that_break_fail_and_those_never_begun_do_not(right, tmp_path):
    for seconds, failed in ((60, ["overhead-runs"]), (0, [])):
        runner = runner_for("/bin/false", tmp_path, seconds)
        overhead, failures = suite.measure_overhead(runner, right.machine, right.checks, 2)
        assert overhead.skipped and not overhead.costs
        assert list(with_status("failed", failures)) == failed


def test_the_manual_lists_every_check():
    section = (ROOT / "docs/hardware.md").read_text().partition("## selftest")[2]
    listed = re.findall(r"^\| `([a-z-]+)` \|", section, re.M)
    assert [rule.id for rule in RULES] == listed[: len(RULES)]


# A fault of the imitation, the run that it is put in, and all the checks that must then fail.
FAULTS = [
    ("kernels-run-twice", "off", {"unharmed"}),
    ("cooperative-unseen", "off", {"driver-launches"}),
    ("side-stream-unseen", "off", {"captured-launches", "graph-contents", "kernel-names"}),
    ("no-names", "off", {"kernel-names"}),
    ("copies-unseen", "full", {"copies"}),
    ("skewed-clock", "full", {"clocks"}),
    ("short-kernels", "full", {"kernel-times", "step-times", "torch-profiler"}),
    ("later-replays-lost", "sampled", {"later-windows", "nothing-lost"}),
    ("keeps-cupti", "handover", {"steps-aside"}),
    (
        "runtime-unseen",
        "full",
        {"runtime-launches", "paths", "kernel-records", "nothing-lost", "torch-profiler", "nsys"},
    ),
]


@pytest.mark.parametrize(("fault", "name", "failing"), FAULTS, ids=[row[0] for row in FAULTS])
@pytest.mark.slow
def test_a_false_belief_fails_its_checks(
    imitation, right_runs, tmp_path, monkeypatch, fault, name, failing
):
    monkeypatch.setenv("IMITATION_FAULT", fault)
    faulty = make_run(runner_for(imitation, tmp_path), TORCH, name)
    checks = judge("torch", Evidence(right_runs | {name: faulty}))
    assert set(with_status("failed", checks)) == failing


@pytest.mark.parametrize("how", ["cloned-silently", "numbered-by-graph"])
@pytest.mark.slow
def test_a_false_belief_about_nodes_fails_the_marks_alone(
    imitation, right_runs, tmp_path, monkeypatch, how
):
    monkeypatch.setenv("STANDIN_NODES", how)
    faulty = make_run(runner_for(imitation, tmp_path), TORCH, "full")
    checks = judge("torch", Evidence(right_runs | {"full": faulty}))
    assert set(with_status("failed", checks)) == {"layer-marks"}


def change_step(index, **fields):
    def change(run):
        run.observed.steps[index] = run.observed.steps[index] | fields

    return change


def set_field(part, name, value):
    return lambda run: setattr(getattr(run, part), name, value)


# What the imitation cannot be made to do: the run, the change, the one check, and its words.
CHANGES = [
    ("sampled", change_step(2003, spins_ns=[5_100_000]), "window-times", "measured as 5,100.0 µs"),
    ("sampled", change_step(1000, kernels=31), "windows", "is in no window"),
    ("sampled", change_step(7, kernels=0), "windows", "has no GPU records"),
    ("sampled", change_step(3005, path="graph"), "paths", "step 3005 has path graph, not full"),
    ("sampled", lambda run: run.observed.steps.pop(), "attached", "6,011 steps"),
    ("full", change_step(9, host_end=0), "clocks", "after the host saw it end"),
    ("full", set_field("outcome", "laps_ns", [50_000_000]), "step-times", "host measured 50.00"),
    ("full", change_step(11, marks=[]), "layer-marks", "no kernel of full step 11 has a mark"),
    ("full", change_step(10, marks=[(0, 6, True)]), "layer-marks", "have wrong marks"),
    ("handover", set_field("profile", "kernels", 0), "steps-aside", "got 0 of"),
    ("handover", set_field("profile", "spins_ns", [7]), "steps-aside", "without the recorder"),
    ("handover", set_field("observed", "caveats", []), "steps-aside", "does not say"),
    ("nsys", change_step(3, kernel_launches=30), "nsys", "kernel_launches 30, not 31"),
    ("nsys", lambda run: run.observed.steps.pop(), "nsys", "nsys has 17"),
]


@pytest.mark.parametrize(("name", "change", "failing", "words"), CHANGES)
def test_a_wrong_result_fails_its_check(right_runs, name, change, failing, words):
    changed = Run(**{field: copy.copy(value) for field, value in vars(right_runs[name]).items()})
    changed.observed.steps = list(changed.observed.steps)
    change(changed)
    failed = with_status("failed", judge("torch", Evidence(right_runs | {name: changed})))
    assert words in failed.pop(failing)
    assert not failed


def test_right_runs_pass_every_check(right_runs):
    assert {check.status for check in judge("torch", Evidence(right_runs))} == {"passed"}


def test_a_mode_that_hangs_fails_once_and_no_check_passes_without_it(right_runs):
    runs = {name: run for name, run in right_runs.items() if name != "sampled"}
    checks = judge("torch", Evidence(runs, broken={"sampled": "it hung"}))
    assert with_status("failed", checks) == {"unharmed": "sampled run: it hung"}
    assert {"attached", "paths", "windows", "copies"} <= set(with_status("skipped", checks))


def test_a_torch_profiler_that_is_wrong_alone_is_no_yardstick(right_runs):
    reference = copy.deepcopy(right_runs["profiler"])
    reference.profile.kernels -= 1
    checks = judge("torch", Evidence(right_runs | {"profiler": reference}))
    assert set(with_status("skipped", checks)) == {"torch-profiler", "steps-aside"}


def test_a_recorder_that_stopped_timing_has_no_overhead_figure(right_runs):
    check_recorder_worked(right_runs["off"], "off")
    with pytest.raises(WrongError, match="stopped timing"):
        check_recorder_worked(right_runs["off"], "full")


@pytest.mark.slow
def test_cupti_refusing_fails_with_its_reason_and_measures_nothing(imitation, tmp_path):
    variables = {"IMITATION_HAS": "cupy", "STANDIN_TAKEN": "1", "PATH": "/nowhere"}
    result = run("selftest", "--python", imitation, "-o", tmp_path, env=variables)
    assert result.returncode == 1
    assert "Another profiler or debugger holds CUPTI" in unwrapped(result.stdout)
    assert "Overhead was not measured" in result.stdout
    assert re.findall(r"^  (passed|FAILED) +(\S+)", result.stdout, re.M) == [
        ("passed", "unharmed"),
        ("FAILED", "attached"),
    ]


@pytest.mark.parametrize(
    ("fault", "installed", "missing", "words"),
    [
        ("no-driver", "", ["driver", "framework"], "Install NVIDIA's driver"),
        ("no-gpu", "torch", ["gpu"], "CUDA_VISIBLE_DEVICES"),
        ("cpu-torch", "torch", ["framework"], "was built without CUDA"),
    ],
)
def test_what_is_missing_is_named_with_exit_3(
    imitation, tmp_path, fault, installed, missing, words
):
    variables = {"IMITATION_FAULT": fault, "IMITATION_HAS": installed}
    result = run("selftest", "--python", imitation, "-o", tmp_path, env=variables)
    assert result.returncode == 3
    assert result.stdout.startswith("CANNOT TELL") and words in unwrapped(result.stdout)
    saved = json.loads((tmp_path / "result.json").read_text())
    assert [item["id"] for item in saved["machine"]["missing"]] == missing
    assert saved["checks"] == []


@pytest.mark.parametrize("options", [(), ("--rounds", 1), ("--timeout", 0), ("--python", "/no")])
def test_bad_usage_writes_nothing(tmp_path, options):
    (tmp_path / "result.json").write_text("earlier")
    result = run("selftest", "-o", tmp_path / "new" if options else tmp_path, *options)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_crash_is_reported_in_its_own_words(imitation, tmp_path, monkeypatch):
    monkeypatch.setenv("IMITATION_FAULT", "crash")
    with pytest.raises(RunError, match="exited with 1: RuntimeError: an imitated crash"):
        make_run(runner_for(imitation, tmp_path), TORCH, "off")


def test_a_hung_run_is_killed_with_what_it_started(tmp_path):
    program = tmp_path / "hangs"
    program.write_text("#!/bin/sh\nsleep 100 & echo $!; wait\n")
    program.chmod(0o755)
    runner = runner_for(program, tmp_path, run_seconds=0.5)
    with pytest.raises(RunError, match=r"did not end within 0\.5 s"):
        runner.ask("first", "gpu", {}, dict)
    assert not runner.ran_out_of_time
    child = Path("/proc", (tmp_path / "first/output.log").read_text().strip(), "cwd")
    deadline = time.monotonic() + 10
    while os.path.exists(child):
        assert time.monotonic() < deadline
        time.sleep(0.01)

    runner.deadline = time.monotonic() + 0.1
    for name in ("cut-short", "never-begun"):
        with pytest.raises(OutOfTimeError):
            runner.ask(name, "gpu", {}, dict)
    assert runner.ran_out_of_time and not (tmp_path / "never-begun").exists()
