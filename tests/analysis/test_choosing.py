"""--rank, --kind and --index, and what the views say of inputs that lack markers or calls."""

import re

import numpy as np
import pytest

from gpuprobe.analysis import steps as steps_module
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.analysis.verify import verify
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import Markers, Trace
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import give_input, invoke, json_of, text_of
from tests.support.common import column, unwrapped
from tests.support.timelines import DECODE, PREFILL, Timeline


def server(**process):
    """A prefill, an eager decode step, three replayed ones, and one that is still open."""
    line = Timeline(**process).label(0, name=PREFILL).kernels(1, 5).label(100).kernels(101, 3)
    for start in (200, 300, 400):
        line.label(start).graph(start + 1, 4)
    return line.label(500, name=DECODE, closed=False).kernels(501, 1)


@pytest.fixture
def two_ranks(monkeypatch):
    give_input(monkeypatch, server(), server(pid=2))


@pytest.mark.parametrize(
    ("options", "indexes"),
    [
        (["--kind", "decode"], [1, 2, 3, 4]),
        (["--kind", "PREFILL", "--kind", "mixed"], [0]),
        (["--index", "1-3"], [1, 2, 3]),
        (["--index", "3-"], [3, 4]),
        (["--index", "2-2"], [2]),
        (["--index", "0-1", "--kind", "decode"], [1]),
    ],
)
def test_chosen_rows_keep_their_index_and_values(two_ranks, options, indexes):
    every = [row for row in json_of("steps", "in")["steps"] if row["rank"] == 1]
    document = json_of("steps", "in", "--rank", 1, *options)
    assert document["steps"] == [every[index] for index in indexes]
    assert document["detail"] is None
    assert ("Left out, because still running when the input ends: 1 step on rank 1.") in document[
        "caveats"
    ]


def test_a_verdict_on_a_part_says_so(two_ranks):
    assert invoke("verify", "in").exit_code == 1
    assert json_of("verify", "in")["chosen"] is None
    result = invoke("verify", "in", "--index", "2-4")
    assert result.exit_code == 0
    assert "PROVEN: 3 of 3 decode steps" in result.stdout
    assert "Only steps with index 2-4 were chosen." in unwrapped(result.stdout)

    options = ("--rank", 0, "--kind", "decode", "--index", "2-")
    described = "decode steps with index 2 onwards on rank 0"
    report = json_of("report", "in", *options)
    assert report["chosen"] == {
        "ranks": [0],
        "kinds": ["decode"],
        "first_index": 2,
        "last_index": None,
        "description": described,
        **dict.fromkeys(("since", "until", "last_ns", "slowest")),
    }
    assert report["verdict"]["message"].endswith(f"Only {described} were chosen.")
    assert {kind: summary["steps"] for kind, summary in report["kinds"].items()} == {"decode": 3}
    assert report["kinds"]["decode"]["compute"]["categories"]["gemm"]["count_per_step"] == 4
    assert report["totals"] == json_of("report", "in")["totals"]
    assert described in text_of("steps", "in", *options)


def test_each_chosen_kind_is_judged(two_ranks):
    checks = json_of("verify", "in", "--kind", "prefill", "--kind", "mixed")["checks"]
    assert column(checks, "kind") == ["prefill", "mixed"]
    assert column(checks, "verdict") == ["failed", "unknown"]
    assert invoke("verify", "in", "--kind", "prefill", "--require", "any=eager").exit_code == 0


def test_a_rank_with_no_chosen_step_is_not_proven(monkeypatch):
    give_input(monkeypatch, server(), Timeline(pid=2).label(0).graph(1, 4))
    assert invoke("verify", "in", "--index", "2-4").exit_code == 3
    assert json_of("report", "in", "--index", "2-4")["kinds"]["decode"]["steps"] == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--kind", "dummy"], "4 decode steps (index 1-4), 1 prefill step (index 0)"),
        (["--index", "5", "--rank", "1"], "no steps with index 5 on rank 1; the input has 4"),
        (["--index", "0", "--kind", "decode"], "no decode steps with index 0"),
        (["--kind", "decoding"], "choose from decode, prefill"),
        (["--index", "1:3"], "as 100-199"),
        (["--index", "3-1"], "write 1-3"),
    ],
)
def test_a_choice_of_nothing_names_what_exists(two_ranks, options, words):
    for command in ("steps", "report", "verify"):
        with pytest.raises(GpuprobeError, match=re.escape(words)):
            invoke(command, "in", *options)


def test_inferred_steps_with_no_calls_have_no_known_launch_host_or_gap_time(monkeypatch):
    line = Timeline(watched=False)
    starts = np.arange(4) * 1_000_000
    for start in starts.tolist():
        line.call(0).ran(start, start + 300_000).ran(start + 400_000, start + 600_000)
    markers = Markers.of(
        4, start=starts, end=starts + 1_000_000, closed=1, kind=StepKind.UNKNOWN,
        declared_path=StepPath.UNKNOWN,
    )  # fmt: skip
    line.calls.clear()
    give_input(monkeypatch, line)
    monkeypatch.setattr(steps_module, "infer_markers", lambda *_: [markers])

    headlines = json_of("report", "in")["kinds"]["unknown"]["headlines"]
    medians = {name: found["ns"] and found["ns"]["median"] for name, found in headlines.items()}
    assert medians == {
        **dict.fromkeys(("launches", "gpu_gaps", "host")),
        **{"compute": 500_000, "communication": 0, "not_visible": 500_000},
    }
    report = text_of("report", "in")
    assert len(re.findall(r"(Launches|GPU gaps|Host) +\? +the input has no calls", report)) == 3
    assert "In the whole input, all ranks together: at least 8 kernels" in report
    table = text_of("steps", "in").splitlines()
    assert [table[4].split()[-1], *table[5].split()] == [
        "1.00",
        "0.50",
        "0.00",
        "?",
        "?",
        "?",
        "0.50",
    ]
    assert "inferred" in table[-1]
    gap = json_of("steps", "in", "--index", 1)["detail"]["ranks"][0]["largest_gaps"][0]
    assert (gap["columns"], gap["call"]) == ({"unknown_ns": 400_000}, None)


def test_a_silent_step_is_judged_when_it_is_the_first_that_was_chosen():
    line = Timeline()
    for start in (0, 200, 300):
        line.graph(start + 1, 4)
    process = line.build()
    starts = np.arange(4) * 100
    process.hook_steps = Markers.of(
        4, start=starts, end=starts + 50, closed=1, kind=StepKind.DECODE, declared_path=0
    )
    chosen = choose(steps_module.analyse(Trace([process])), Choice(indexes=Indexes(1, 3)))
    assert verify(chosen).verdict == "unknown"
