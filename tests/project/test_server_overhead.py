"""The arithmetic and the judgements of scripts/bench/server_overhead.py. No server is started."""

import random
import sys

import pytest

from gpuprobe.util.errors import GpuprobeError
from tests.support.common import ROOT, as_json, unwrapped
from tests.support.recordings import decode_loop

sys.path.append(str(ROOT / "scripts/bench"))
import server_overhead as bench
from vllm_servers import GIB, SHAPES, Gpu, choose_model

STEP_OF_PATH = {
    "full": "gpu.replay(graph)",
    "piecewise": "[gpu.replay(graph) for _ in range(4)]",
    "eager": "gpu.kernel()",
}


def drifting(slowdowns, noise=0.0005, seed=0, count=30):
    """Rounds on a machine whose speed drifts by far more than any slowdown."""
    chance = random.Random(seed)
    speeds = [chance.uniform(4, 6) for _ in range(count)]
    return {
        name: [speed * (1 + slowdowns.get(name, 0)) * chance.gauss(1, noise) for speed in speeds]
        for name in bench.SERVERS
    }


def judged(slowdowns, flattered=None, gpu=True, first_token=None, **options):
    rounds = {"tpot_ms": drifting(slowdowns, **options), "ttft_ms": drifting(first_token or {})}
    outcome, text = bench.judge_overhead(rounds, flattered or {}, gpu)
    return outcome, unwrapped(text)


def test_the_interval_is_students_on_the_paired_rounds():
    # The departures have a standard deviation of 1, and t is 4.303 at two degrees of freedom.
    found = bench.slowdown([101, 102, 103], [100, 100, 100])
    margin = 4.303 / 3**0.5 / 100
    assert found == pytest.approx((0.02, 0.02 - margin, 0.02 + margin), abs=1e-4)


def test_drift_cancels_and_the_interval_holds_a_known_slowdown_95_times_in_100():
    runs = [drifting({"off": 0.003}, noise=0.002, seed=seed) for seed in range(4000)]
    intervals = [bench.slowdown(times["off"], times["bare"]) for times in runs]
    assert 0.93 < sum(one.low < 0.003 < one.high for one in intervals) / len(runs) < 0.97
    assert max(one.high - one.low for one in intervals) < 0.004


def test_one_slow_round_counts_in_full():
    assert bench.slowdown([1] * 9 + [2], [1] * 10).estimate == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("slowdowns", "options", "outcome"),
    [
        ({"off": 0.001, "sampled": 0.003, "full": 0.2}, {}, "met"),
        ({"sampled": 0.008}, {}, "missed"),
        ({"off": 0.008, "sampled": 0.005}, {}, "missed"),
        ({}, {"first_token": {"sampled": 0.02}}, "missed"),
        ({"sampled": 0.005}, {}, "cannot tell"),
        ({}, {"noise": 0.03}, "cannot tell"),
        ({"bare-again": -0.004, "sampled": 0.003}, {}, "cannot tell"),
        ({"bare-again": 0.004, "sampled": 0.008}, {}, "cannot tell"),
    ],
)
def test_the_goal_needs_the_whole_interval_and_the_noise_floor(slowdowns, options, outcome):
    found, text = judged(slowdowns, **options)
    assert found == outcome and text.endswith(bench.GOAL_SENTENCES[outcome])


@pytest.mark.parametrize("slowdown", [0, 0.1])
def test_a_cpu_gives_figures_and_never_judges_the_goal(slowdown):
    outcome, text = judged({"off": slowdown}, gpu=False, noise=0)
    assert outcome == "cannot tell" and "was not judged" in text
    assert f"{slowdown:+.2%} to {slowdown:+.2%}" in text


@pytest.mark.parametrize(("timing", "goal"), [("full", "met"), ("sampled", "cannot tell")])
def test_a_flattered_mode_has_no_figure_and_the_run_cannot_pass(timing, goal):
    outcome, text = judged({}, flattered={timing: "it rested"})
    assert outcome == "cannot tell" and text.endswith(bench.GOAL_SENTENCES[goal])
    assert f"--timing {timing} ? ? ?" in text and "no figure, since it rested." in text


@pytest.mark.parametrize(
    ("timing", "env", "tokens", "tp", "reason"),
    [
        ("full", {}, 200, 1, None),
        ("off", {}, 200, 1, None),
        ("full", {"GPUPROBE_RECORD_BUDGET": "50"}, 200, 1, "traced only"),
        ("sampled", {}, 200, 1, "no timing window"),
        ("off", {}, 300, 1, "200 steps for 300 tokens"),
        ("off", {}, 200, 2, "1 of the 2 ranks"),
    ],
)
@pytest.mark.slow
def test_a_recorder_that_did_less_than_its_mode_is_found(record, timing, env, tokens, tp, reason):
    # The recorder's own thread looks at the budget ten times a second.
    pause = "import time; time.sleep(1.5)" if env else ""
    folder = record(decode_loop(100) + pause + decode_loop(100), "--timing", timing, env=env)
    why = bench.why_flattered(timing, as_json("steps", folder), tokens, tp, gpu=True)
    assert reason in why if reason else why is None


@pytest.mark.slow
def test_verdicts_are_right_only_on_the_server_of_their_path(record, tmp_path):
    runs = {}
    for path, work in STEP_OF_PATH.items():
        program = f"graph = gpu.graph_of(5)\nfor _ in range(5):\n  with step('decode'): {work}"
        runs[path] = record(program).rename(tmp_path / path)
    assert bench.judge_verdicts(runs, tp=1, gpu=True).outcome == "met"
    outcome, text = bench.judge_verdicts({"full": runs["piecewise"]}, tp=1, gpu=True)
    assert outcome == "missed"
    assert "decode=full is failed with exit code 1, and must be proven" in unwrapped(text)
    assert bench.judge_verdicts({"full": runs["full"]}, tp=1, gpu=False).outcome == "missed"


@pytest.mark.slow
def test_with_no_cuda_the_verdicts_must_be_unknown_and_are_no_pass(record):
    program = "import gpuprobe\nfor _ in range(5):\n  with gpuprobe.step('decode'): pass"
    runs = {"full": record([sys.executable, "-c", program])}
    outcome, text = bench.judge_verdicts(runs, tp=1, gpu=False)
    assert outcome == "cannot tell" and "on a GPU were not checked" in text
    assert bench.judge_verdicts(runs, tp=1, gpu=True).outcome == "missed"
    assert "rests on 1 of the 2 ranks" in bench.judge_verdicts(runs, tp=2, gpu=False).text
    why = bench.why_flattered("off", as_json("steps", runs["full"]), 5, 1, gpu=True)
    assert "did not see the launches" in why


def test_the_model_is_the_largest_of_which_five_fit():
    def gpus(*free_gib):
        return [Gpu("made up", free * GIB, 140 * GIB) for free in free_gib]

    assert [round(shape.parameters / 1e9, 1) for shape in SHAPES.values()] == [8.0, 3.2, 1.2]
    hosts = [gpus(139), gpus(79), gpus(79, 79), gpus(79, 22), gpus(39)]
    assert [choose_model(host, 5, None) for host in hosts] == ["8b", "3b", "8b", "1b", "1b"]
    with pytest.raises(GpuprobeError, match="need 90 GiB on each GPU, and 79 GiB are free"):
        choose_model(gpus(79), 5, "8b")
