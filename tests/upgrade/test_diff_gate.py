"""Paths, allowances, answers and latency, and the verdict that they add up to."""

import msgspec
import pytest

from gpuprobe.analysis.verify import Check, Verdict
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.upgrade.results.result import Answer, Row
from tests.support.comparisons import (
    LOAD,
    accepted,
    diff,
    latency,
    row_of,
    side,
    verdicts,
    workload,
)
from tests.support.served_steps import Served
from tests.support.timelines import Timeline


def steps(path, count=200, **fields):
    return Served().steps(count, path, **fields)


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("full", "piecewise", "worse"),
        ("piecewise", "partial", "worse"),
        ("partial", "eager", "worse"),
        ("eager", "piecewise", "better"),
        ("piecewise", "full", "better"),
        ("eager", "eager", "same"),
    ],
)
def test_paths_have_an_order(old, new, outcome):
    comparison = diff(steps(old), steps(new, 201))
    assert comparison.rows[0].path.outcome == outcome
    assert comparison.verdict == ("failed" if outcome == "worse" else "passed")


def test_one_step_in_a_hundred_may_fall_back_as_in_verify():
    assert diff(steps("full"), steps("full", 199).steps(1, "eager")).verdict == "passed"
    fallback = diff(steps("full"), steps("full", 197).steps(3, "eager")).rows[0].path.fallback
    assert (fallback.steps, fallback.share, fallback.new_path) == (3, 0.015, "eager")


def test_one_rank_that_falls_back_is_named():
    def run(*paths):
        return side(*(Served(rank).steps(30, path) for rank, path in enumerate(paths)))

    assert diff(run("full", "full"), run("full", "eager")).rows[0].path.fallback.ranks == [1]
    assert diff(run("full", "eager"), run("full", "eager")).rows[0].path.outcome == "same"


def test_a_path_is_judged_against_like_batches():
    old = steps("full", requests=8).steps(10, "full", requests=32).steps(10, "eager", requests=64)
    more_large_batches = steps("full", 10, requests=8).steps(200, "eager", requests=64)
    assert diff(old, more_large_batches).verdict == "passed"
    fallback = diff(old, steps("eager", requests=16)).rows[0].path.fallback
    assert (fallback.unit, fallback.batches) == ("requests", [16])
    for before in (old, steps("full", requests=8)):
        path = diff(before, steps("eager", requests=48)).rows[0].path
        assert (path.outcome, path.doubt) == ("unknown", "unlike-batches")


def test_a_few_prompts_that_arrived_together_are_no_fallback():
    def mixed(usual, larger):
        run = steps("piecewise", usual, kind="mixed", tokens=271)
        run.steps(larger, "eager", kind="mixed", tokens=526)
        return accepted(workload("mixed", steps=run))

    unlucky = row_of(diff(mixed(100, 0), mixed(97, 3)), "mixed")
    assert (unlucky.path.outcome, unlucky.path.doubt) == ("unknown", "unlike-batches")
    assert unlucky.judgements[0].message.endswith("Repeat the run.")
    assert row_of(diff(mixed(100, 0), mixed(10, 90)), "mixed").path.fallback.steps == 90


def test_a_claim_neither_passes_nor_fails():
    def declared(path, count):
        run = Served(watched=False).steps(count, "empty", declared_path=path)
        return side(run)

    for path in ("full", "eager"):
        comparison = diff(declared("full", 30), declared(path, 31))
        assert verdicts(comparison.rows[0]) == {"path": "unknown", "time": "passed"}
        assert f"{path} (declared, not proven)" in comparison.rows[0].judgements[0].message


def test_a_draft_that_falls_back_fails_though_the_target_holds():
    (row,) = diff(steps("full", draft="full"), steps("full", draft="eager")).rows
    assert verdicts(row) == {"path": "passed", "draft-path": "failed", "time": "passed"}


def test_hidden_graphs_are_compared_by_their_number():
    def hidden(graphs, count=9):
        line = Timeline()
        for start in range(0, 1000 * count, 1000):
            line.label(start)
            for at in range(start + 1, start + 1 + graphs):
                line.call(at, kind=CallKind.GRAPH)
        return line

    def seen(graphs):
        line = Timeline().label(0)
        for at in range(1, 100 * graphs, 100):
            line.call(at, kind=CallKind.GRAPH).ran(at, at + 50, kind=OperationKind.OPAQUE_GRAPH)
        return line

    outcomes = [
        diff(old, new).rows[0].path.outcome
        for old, new in ((hidden(1), hidden(1, 8)), (hidden(1), hidden(30)), (seen(1), hidden(1)))
    ]
    assert outcomes == ["same", "worse", "unknown"]


def test_a_missing_rank_cannot_pass_and_does_not_hide_a_failure():
    whole = side(Served(0).steps(30), Served(1).steps(30), world_size=2)
    assert diff(whole, side(steps("full"), world_size=2)).verdict == "unknown"
    assert diff(whole, side(steps("eager"), world_size=2)).verdict == "failed"


def test_a_result_that_lacks_a_rank_cannot_pass():
    comparison = diff(accepted(workload("single", tpot=10.01)), accepted(lacks="rank 1"))
    assert comparison.verdict == "unknown"
    assert comparison.judgements[0].message == "The new input lacks rank 1."


def judged(kind, path, verdict, by_default):
    check = Check(kind, path, verdict, "so it was.", {}, [])
    found = Verdict(verdict, "", 0.99, [check], [], by_default)
    return accepted(workload("single", tpot=10.01), required=found)


@pytest.mark.parametrize(
    ("new", "allows", "expected"),
    [
        (judged("decode", "full", "proven", False), [], "passed"),
        (judged("decode", "full", "failed", False), [], "failed"),
        (judged("decode", "full", "unknown", False), [], "unknown"),
        (judged("decode", "graph", "failed", False), ["decode=eager"], "failed"),
        (judged("decode", "graph", "failed", True), [], "failed"),
        (judged("decode", "graph", "failed", True), ["mixed=eager"], "failed"),
        (judged("decode", "graph", "failed", True), ["decode=eager"], "passed"),
        (judged("mixed", "full", "failed", None), ["mixed=eager"], "failed"),
    ],
)
def test_a_new_run_must_meet_its_own_requirement(new, allows, expected):
    assert diff(accepted(), new, *allows).verdict == expected


def test_a_default_is_not_called_a_flag_that_the_user_gave():
    judgements = diff(accepted(), judged("mixed", "graph", "failed", True)).judgements
    assert judgements[-1].message.startswith("The new run failed its default check")


def test_a_broken_requirement_fails_a_run_against_itself_and_not_its_successor():
    broken = judged("decode", "full", "failed", False)
    assert diff(broken, broken).message == "the new run failed its own requirement."
    assert diff(broken, accepted()).verdict == "passed"


def test_a_run_that_ends_eager_cannot_pass_on_its_past():
    old, new = steps("full", 2000), steps("full", 2000).steps(10, "eager")
    assert diff(old, new).verdict == "unknown"
    assert diff(old, new, "decode=eager").verdict == "passed"


@pytest.mark.parametrize("path", ["piecewise", "eager"])
def test_an_allowance_for_mixed_steps_does_not_excuse_an_eager_end_of_decode(path):
    old, new = (steps(own, 20, kind="mixed").steps(2000) for own in ("full", path))
    assert diff(old, new, f"mixed={path}").verdict == "passed"
    assert diff(old, new.steps(10, "eager"), f"mixed={path}").verdict == "unknown"


def test_a_traces_few_prefills_can_fail_it_and_need_not_pass():
    old = steps("full").steps(1, "piecewise", kind="prefill", tokens=99)
    assert diff(old, steps("full")).message == (
        "path and time passed in decode. Not fully compared: prefill."
    )
    assert diff(old, steps("full").steps(1, "eager", kind="prefill", tokens=99)).verdict == "failed"


def test_a_fallback_in_the_mixed_row_is_that_rows_and_can_be_allowed():
    old = accepted(workload("mixed", "full"))
    new = accepted(workload("mixed", "piecewise", period=12_000, tpot=11))
    refused = diff(old, new)
    assert refused.message.startswith("the path got worse in the mixed row alone")
    assert [row.verdict for row in refused.rows] == ["passed", "passed", "failed"]

    comparison = diff(old, new, "mixed=piecewise")
    allowed = row_of(comparison, "mixed").allowed
    assert comparison.verdict == "passed" and "fallback allowed in mixed" in comparison.message
    assert (allowed.scope.share, allowed.scope.batches) == (1, [4])
    assert allowed.step_cost_ns.change == pytest.approx(2e6)
    assert allowed.tpot_cost_ms.change == pytest.approx(1)


def test_an_allowance_covers_no_more_than_it_names():
    old = accepted(workload("mixed", "full"))
    for row in (
        workload("mixed", "eager"),
        workload("batch", "piecewise"),
        workload("mixed", "full", period=12_000),
    ):
        assert diff(old, accepted(row), "mixed=piecewise").verdict == "failed"
    assert diff(old, accepted(workload("batch", "piecewise")), "decode=piecewise").rows[1].allowed
    assert "--allow prefill=eager matches no row" in diff(old, old, "prefill=eager").warnings[-1]


def test_an_allowance_does_not_excuse_other_batches():
    old = steps("full").steps(20, "full", requests=8)
    for period, verdict in ((10_000, "passed"), (12_000, "failed")):
        new = steps("full", period=period).steps(20, "eager", requests=8, period=30_000)
        assert diff(old, new, "decode=eager").verdict == verdict


def test_a_small_allowance_does_not_pass_time_that_was_never_compared():
    old = steps("full", requests=4).steps(20, "full", requests=8)
    new = steps("full", requests=2, period=30_000).steps(20, "eager", requests=8)
    assert verdicts(diff(old, new, "decode=eager").rows[0]) == {"path": "passed", "time": "unknown"}


def test_a_result_with_no_steps_says_why():
    row = workload("single", status="unconfirmed", reason="no run folder was given")
    new = accepted(msgspec.structs.replace(row, steps=None))
    assert diff(accepted(), new).rows[0].judgements[0].message.endswith("no run folder was given.")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("exercised", "failed", "failed"),
        ("failed", "exercised", "unknown"),
        ("exercised", "not-exercised", "unknown"),
    ],
)
def test_a_workload_that_did_not_run_never_passes(old, new, verdict):
    sides = (accepted(workload("mixed", status=s, reason="it broke")) for s in (old, new))
    comparison = diff(*sides)
    assert comparison.verdict == verdict
    assert row_of(comparison, "mixed").judgements[0].message.endswith("run: it broke.")


@pytest.mark.parametrize(("slower", "named"), [({"tpot": 11}, "TPOT"), ({"ttft": 60}, "TTFT")])
def test_latency_fails_a_row_whose_steps_are_as_fast(slower, named):
    row = row_of(diff(accepted(), accepted(workload("batch", **slower))), "batch")
    assert row.verdict == "failed" and named in row.judgements[-1].message


def test_latency_under_another_load_is_not_judged():
    heavier = workload("batch", tpot=20, load=msgspec.structs.replace(LOAD, concurrency=8))
    comparison = diff(accepted(), accepted(heavier, warm=True))
    assert comparison.verdict == "passed", "its steps of like batch are as fast"
    assert "loads differ in batch (concurrency 4 to 8)" in comparison.warnings[1]
    assert comparison.warnings[0].startswith("Only the new server is known to have been warm")


@pytest.mark.parametrize("period", [10_000, 20_000])
def test_steps_over_another_context_are_not_judged(period):
    longer = workload("batch", period=period, load=msgspec.structs.replace(LOAD, input_tokens=8000))
    comparison = diff(accepted(), accepted(longer))
    assert comparison.verdict == "unknown"
    assert "different lengths" in row_of(comparison, "batch").judgements[-1].message


def bench(tpot, requests=8, output_tokens=200):
    load = msgspec.structs.replace(LOAD, output_tokens=output_tokens)
    figures = msgspec.structs.replace(latency(tpot, std=0.3), completed=requests)
    return accepted(rows=[Row(name="bench", status="unconfirmed", load=load, latency=figures)])


def test_benchmarks_whose_answers_ended_a_little_apart_had_one_load():
    assert diff(bench(10), bench(20, output_tokens=203)).verdict == "failed"
    assert diff(bench(10), bench(20, output_tokens=230)).verdict == "unknown"


def test_the_spread_of_two_requests_is_little_to_go_by():
    changes = [diff(bench(10, n), bench(12, n)).rows[0].latency.tpot_ms for n in (1, 2, 8)]
    assert [change.is_measurable for change in changes] == [False, False, True]


def test_single_benchmark_passes_can_fail_and_never_pass():
    assert [diff(bench(10), bench(t)).verdict for t in (10.1, 10.8, 15)] == [
        *("unknown", "unknown", "failed")
    ]


def test_a_trace_stands_beside_each_workload_of_its_kind():
    comparison = diff(accepted(), steps("eager", requests=4))
    assert [(row.name, row.verdict) for row in comparison.rows] == [
        *(("single", "failed"), ("batch", "failed"), ("mixed", "unknown"))
    ]


def answered(tokens, verdict="passed", tpot=10.0, name="capital", correctness=None):
    answer = Answer(
        name=name, request=name, verdict=verdict, reason="why", text=tokens, tokens=list(tokens)
    )
    row = workload("single", tpot=tpot)
    return accepted(row, answers=[answer], correctness=correctness or verdict)


def test_answers_are_a_verdict_of_their_own():
    old = answered("Paris", tpot=10.01)
    assert diff(old, answered("Paris")).verdict == "passed"
    for new in (answered("Pxris"), answered("Paris", "failed")):
        comparison = diff(old, new)
        assert comparison.message == "an answer failed."
        assert {row.verdict for row in comparison.rows} == {"passed"}
    assert diff(old, answered("Pxris")).agreement[0].first_difference == 1
    assert diff(*[answered("!!!", "failed")] * 2).verdict == "failed", "against itself too"


def test_an_answer_that_nothing_judged_passes_only_by_agreeing():
    assert diff(answered("abc", "unknown", 10.01), answered("abc", "unknown")).verdict == "passed"
    assert diff(accepted(), answered("abc", "unknown")).verdict == "unknown"


def test_what_a_third_run_answered_is_no_part_of_the_comparison():
    left_its_baseline = answered("Paris", tpot=10.01, correctness="failed")
    comparison = diff(answered("Paris"), left_its_baseline)
    assert (comparison.verdict, comparison.new.correctness) == ("passed", "passed")


def test_questions_that_only_one_run_was_asked_are_named():
    comparison = diff(answered("Paris"), answered("June", name="months"))
    assert "none could be compared with the old run's" in comparison.judgements[0].message
    assert comparison.warnings == [
        "The new input has no answers to these prompts of the old run: capital."
    ]
