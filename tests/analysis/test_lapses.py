"""A server that has fallen from graphs, now or in the past, and work that a verdict leaves out."""

import pytest

from gpuprobe.analysis.report import build_verification
from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.trace import Trace
from gpuprobe.render.text.verdict import render_verification
from tests.support.commands import give_input, invoke, json_of, text_of
from tests.support.common import as_json, unwrapped
from tests.support.served_steps import Served

NOON = 1_790_000_000 * 10**9


def served(*parts, **process):
    run = Served(wall_clock=[(0, NOON)], **process)
    for count, path, *kind in parts:
        run.steps(count, path, kind=kind[0] if kind else "decode", requests=8)
    return run


def verified(*ranks, require=(), min_share=0.99):
    analysis = analyse(Trace([rank.build() for rank in ranks]))
    return build_verification(analysis, [*map(Requirement.parse, require)], min_share)


GOOD = (12_000, "full")


def flapping(missed, since):
    return [(missed - 1, "eager"), (30, "full"), (1, "eager"), (since, "full")]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ([(100, "eager")], "failed"),
        ([(5, "partial")], "failed"),
        ([(4, "eager")], "proven"),
        ([(90, "eager"), (3, "full")], "failed"),  # The last requests drain.
        ([(3, "eager"), (1, "full")] * 25, "failed"),
        ([(1, "eager"), (2, "full")] * 33, "failed"),
        ([(1, "eager"), (30, "full")] * 4, "proven"),
        ([(10, "eager"), (200, "eager", "prefill")], "failed"),
        ([(200, "eager", "prefill")], "proven"),
        ([(100, "eager"), (60, "full")], "proven"),
        ([(100, "empty")], "unknown"),
    ],
)
def test_the_latest_steps_decide_however_long_it_replayed_before(ending, expected):
    assert verified(served(GOOD, *ending)).verdict == expected


@pytest.mark.parametrize(
    ("kind", "fails", "passes"),
    [
        ("decode", [(51, "eager"), (49, "full")], [(51, "eager"), (50, "full")]),
        ("decode", [(51, "eager"), (10, "full")], [(50, "eager"), (49, "full")]),
        ("decode", flapping(20, since=9), flapping(19, since=9)),
        ("decode", flapping(20, since=9), flapping(20, since=10)),
        ("any", [(50, "eager")], [(49, "eager")]),
    ],
    ids=["of the latest 100", "over half", "twenty", "among the last ten", "fifty of any kind"],
)
def test_each_limit_on_the_latest_steps(kind, fails, passes):
    runs = (served((5200, "full"), *ending) for ending in (fails, passes))
    verdicts = [verified(run, require=[f"{kind}=graph"]).verdict for run in runs]
    assert verdicts == ["failed", "proven"]


def test_one_rank_that_fell_is_named_with_the_time():
    result = verified(served((2010, "full")), served((2000, "full"), (10, "eager"), rank=1))
    assert "on rank 1, but 10 of the latest 100 do not" in result.message
    assert "(steps 2,000 to 2,009), 10 decode steps in a row ran eager on rank 1" in result.message
    assert result.message.endswith("up to the end of the input.")


def test_the_latest_steps_are_held_to_what_was_asked():
    run = served((2000, "full"), (10, "piecewise"))
    assert verified(run).verdict == "proven"
    assert verified(run, require=["decode=full"]).verdict == "failed"
    assert verified(run, require=["decode=full"], min_share=0.9).verdict == "proven"


def test_a_stretch_in_the_past_is_named_with_its_time():
    result = verified(
        served((1000, "full"), (3, "eager"), (997, "full"), (20, "eager"), (1000, "full"))
    )
    (lapse,) = result.checks[0].lapses
    assert result.verdict == "proven" and "20 decode steps in a row ran eager" in result.message
    assert (lapse.first_index, lapse.last_index, lapse.ongoing) == (2000, 2019, False)
    # Steps take 10 ms, from a second after NOON, which is 20 s into its minute.
    assert (lapse.since[17:23], lapse.until[17:23]) == ("41.000", "41.190")


def test_many_stretches_are_counted_and_the_longest_told():
    parts = [part for size in range(5, 35) for part in ((size, "eager"), (100, "full"))]
    check = verified(served(*parts), min_share=0.5).checks[0]
    assert check.lapses_total == 30 and [one.steps for one in check.lapses] == [*range(15, 35)]
    assert "34 decode steps in a row" in check.message and "27 more such" in check.message


def test_a_long_recording_shows_both_from_its_counts(record):
    folder = record(
        """
        graph = gpu.graph_of(5)
        for index in range(60_000):
            with step("decode" if index < 57_000 else "prefill", requests=1):
                is_eager = 9_000 <= index < 9_300 or index >= 56_900
                gpu.kernel() if is_eager else gpu.replay(graph)
        """,
        *("--timing", "off"),
    )
    (check,) = as_json("verify", folder)["checks"]
    assert (check["verdict"], check["ranks"][0]["failed_lately"]) == ("failed", 100)
    found = [(x["first_index"], x["last_index"], x["steps"], x["ongoing"]) for x in check["lapses"]]
    assert found == [(9_000, 9_299, 300, False), (56_900, 56_999, 100, True)]
    assert json_of("verify", folder, "--index", "0-50000")["verdict"] == "proven"


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([(990, "eager", "mixed")], "failed"),
        ([(101, "eager", "mixed")], "failed"),
        ([(990, "eager", "unknown")], "failed"),
        ([(101, "eager", "mixed"), (99, "piecewise", "mixed")], "failed"),
        ([(990, "empty", "mixed")], "unknown"),
        ([(100, "eager", "mixed"), (100, "piecewise", "mixed")], "proven"),
        ([(100, "eager", "mixed")], "proven"),
        ([(990, "eager", "prefill")], "proven"),
    ],
)
def test_the_steps_that_do_most_of_the_decoding_must_replay(others, expected):
    result = verified(served(*others, (100, "full")))
    assert result.verdict == expected
    assert ("PROVEN" in render_verification(result)) == (expected == "proven")


@pytest.mark.parametrize(("mixed", "expected"), [(501, "failed"), (500, "proven")])
def test_a_server_may_have_become_saturated_after_long(mixed, expected):
    assert verified(served((3000, "full"), (mixed, "eager", "mixed"))).verdict == expected


def test_a_few_large_mixed_steps_may_do_most_of_the_decoding():
    run = Served().steps(20, "eager", kind="mixed", requests=64).steps(100, "full", requests=1)
    assert verified(run).message.startswith("most decoding happens in mixed steps: 0 of 20")


def test_many_small_mixed_steps_are_not_said_to_do_most_of_the_decoding():
    run = Served().steps(101, "eager", kind="mixed", requests=2).steps(100, "full", requests=64)
    assert verified(run).message.startswith("there are more mixed steps than decode steps: 0 of")


@pytest.mark.parametrize("require", [[], ["--require", "any=graph"]])
def test_the_kinds_that_were_not_chosen_are_work_too(monkeypatch, require):
    give_input(monkeypatch, served((990, "eager", "mixed"), (10, "full")))
    coverage = json_of("verify", "x", "--kind", "decode", *require)["coverage"]
    assert coverage["share"] == 0.01 and "Not judged: 990 mixed steps" in coverage["message"]


def test_an_explicit_requirement_says_what_it_covers():
    result = verified(served((990, "eager", "mixed"), (10, "full")), require=["decode=graph"])
    assert (result.verdict, result.coverage.steps, result.coverage.share) == ("proven", 10, 0.01)
    assert result.coverage.decoding_share == pytest.approx(10 * 8 / (10 * 8 + 990 * 7))
    assert (
        "This covers 1% of the steps with work, and 1% of the decoding. Not judged: 990 mixed "
        "steps (path: eager)."
    ) in unwrapped(render_verification(result))


@pytest.mark.parametrize("kind", ["prefill", "mixed", "dummy"])
def test_looking_at_other_steps_is_no_demand_that_they_replay(monkeypatch, kind):
    give_input(monkeypatch, served((3, "eager", kind), (10, "full")))
    text = text_of("report", "x", "--kind", kind)
    assert f"\nNOT JUDGED: 3 {kind} steps took path eager." in text and "FAILED" not in text
    assert "Failed" not in text_of("report", "x", "--kind", kind, "--format", "html")
    both = json_of("report", "x", "--kind", kind, "--kind", "decode")
    assert both["verdict"]["verdict"] == "proven"
    assert invoke("verify", "x", "--require", f"{kind}=graph").exit_code == 1
