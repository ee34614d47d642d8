"""What `diff` says of time: its intervals, its attribution and like batches."""

import numpy as np
import pytest

from gpuprobe.api.change_frame import changes_frame
from gpuprobe.upgrade.diff.noise import CONFIDENCE, Change, mean_of_series
from gpuprobe.upgrade.diff.wording import relative_change
from gpuprobe.util.student_t import student_t
from tests.support.comparisons import diff, drifting, noisy_ranks, row_of, side, verdicts
from tests.support.served_steps import Served, vllm, windowed

PAIRS = 200


def noisy(seed, **options):
    return side(*noisy_ranks(seed, **options))


@pytest.mark.slow
def test_equal_runs_are_seldom_called_changed_and_a_slower_allreduce_is_found():
    changed = failed = found = 0
    for seed in range(PAIRS):
        old = noisy((seed, 0))
        equal = diff(old, noisy((seed, 1)))
        changed += equal.rows[0].changed
        failed += equal.verdict == "failed"
        attribution = diff(old, noisy((seed, 2), allreduce=1.1)).rows[0].step_time.attribution
        found += attribution.cause == "communication" and attribution.transfer.low > 0
    print(f"of {PAIRS}: {changed} called changed, {failed} failed, {found} found")
    assert changed <= 16
    assert failed == 0
    assert found >= 180


@pytest.mark.parametrize(("steps", "correlation"), [(6, 0), (50, 0.5), (200, 0.9), (2000, 0.98)])
def test_an_interval_holds_the_true_mean_where_a_plain_one_would_not(steps, correlation):
    random, missed, plainly_missed = np.random.default_rng(1), 0, 0
    for _ in range(200):
        values = drifting(random, steps, 0.1, correlation)
        mean, variance, freedom = mean_of_series(values, np.zeros(steps, int), np.ones(1))
        missed += abs(mean - 1) > student_t(CONFIDENCE, freedom) * variance**0.5
        plainly_missed += abs(mean - 1) > 2.58 * values.std() / steps**0.5
    assert missed <= 6 < plainly_missed


def test_no_interval_goes_below_a_time_of_zero():
    assert relative_change(Change(10, 13, 3, -30, 36)) == "+30.0% (-100% to +360%)"


def test_students_quantiles_are_the_tabulated_ones():
    found = [student_t(0.99, freedom) for freedom in (1, 2, 5, 30, 1000)]
    assert found == pytest.approx([63.657, 9.925, 4.032, 2.750, 2.581], abs=2e-3)


@pytest.mark.parametrize(
    ("factors", "cause", "added_ms"),
    [
        ({"launch": 3}, "launches", 1.4),
        ({"host": 5}, "host", 1.6),
        ({"compute0": 1.2, "compute1": 1.2}, "compute", 2.2),
        ({"allreduce": 1.3}, "communication", 2.25),
    ],
)
def test_the_added_time_is_put_where_it_was_planted(factors, cause, added_ms):
    comparison = diff(noisy(1), noisy(2, **factors))
    attribution = comparison.rows[0].step_time.attribution
    assert (comparison.verdict, attribution.cause) == ("failed", cause)
    assert attribution.parts[cause].low < added_ms * 1e6 < attribution.parts[cause].high
    parts = sum(part.change for part in attribution.parts.values())
    assert parts == pytest.approx(attribution.whole.ns.change)


def test_one_slow_rank_is_waiting_and_not_transfer():
    (row,) = diff(noisy(1, ranks=4), noisy(2, ranks=4, compute3=1.3)).rows
    assert not row.step_time.attribution.transfer.is_measurable
    assert "mostly waiting for a late rank" in row.judgements[-1].message


def test_the_limit_decides_between_failing_passing_and_not_knowing():
    old, new = noisy(1), noisy(2, allreduce=1.1)  # about 3.8% of a step
    assert [diff(old, new, limit=limit).verdict for limit in (1, 10)] == ["failed", "passed"]
    unsure = diff(old, noisy(3), limit=0.1)
    assert unsure.verdict == "unknown"
    assert "too little data" in unsure.rows[0].judgements[-1].message


def test_a_heavier_load_is_not_a_slower_server():
    old = Served().steps(90, requests=1, period=10_000).steps(10, requests=8, period=14_000)
    new = Served().steps(10, requests=1, period=10_000).steps(90, requests=8, period=14_000)
    comparison = diff(old, new)
    assert (comparison.verdict, comparison.rows[0].changed) == ("passed", False)
    assert "median decode step had 1 request before, and has 8" in " ".join(comparison.warnings)


def test_a_lighter_load_does_not_hide_a_slower_server():
    old = Served().steps(10, requests=1, period=10_000).steps(90, requests=8, period=14_000)
    new = Served().steps(90, requests=1, period=11_000).steps(10, requests=8, period=15_400)
    (row,) = diff(old, new).rows
    assert verdicts(row)["time"] == "failed"
    assert row.step_time.whole.ns.change / row.step_time.whole.ns.old == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (Served().steps(30), Served().steps(30, requests=8), "no batch size in common"),
        (Served().steps(30), Served().steps(5, period=20_000), "needs 5 steps"),
        (
            Served().steps(9).steps(90, requests=2),
            Served().steps(9).steps(90, requests=4),
            "only 8% of steps have a matching batch size",
        ),
    ],
)
def test_time_that_cannot_be_compared_is_not_passed(old, new, why):
    comparison = diff(old, new)
    assert comparison.verdict == "unknown"
    assert why in comparison.rows[0].judgements[-1].message


def test_traced_steps_are_not_held_against_untraced_ones():
    comparison = diff(Served().steps(50), noisy(1))
    assert (comparison.verdict, comparison.rows[0].step_time.basis) == ("unknown", "unlike")
    assert changes_frame(comparison).loc[0, ["change", "measurable"]].isna().all()


def test_a_recording_is_judged_outside_its_windows_and_explained_inside_them():
    (row,) = diff(windowed(inside=10_000), windowed(inside=13_000)).rows
    assert (row.step_time.basis, row.step_time.whole.ns.change) == ("untraced", 0)
    assert (row.verdict, row.step_time.attribution.cause) == ("passed", "launches")


def test_idle_time_between_requests_is_not_step_time():
    def run(idle):
        served = Served()
        for _ in range(5):
            served.steps(1, request_waiting=0).steps(10).now += idle
        return served

    assert diff(run(0), run(10**9)).rows[0].step_time.whole.ns.change == 0


def test_steps_that_yield_more_tokens_are_not_a_regression():
    speculating = side(Served().steps(30, period=15_000), engine=vllm(tokens_per_request=4))
    comparison = diff(Served().steps(30), speculating)
    assert comparison.verdict == "unknown"
    assert "speculative decoding differs" in comparison.rows[0].judgements[-1].message


def test_prefills_are_compared_by_their_tokens():
    def run(*sizes):
        served = Served().steps(30)
        for tokens, period in sizes:
            served.steps(12, "piecewise", kind="prefill", tokens=tokens, period=period)
        return served

    old = run((1000, 50_000), (2000, 100_000))
    assert row_of(diff(old, run((2001, 100_000), (4000, 200_000))), "prefill").changed is False
    assert diff(old, run((2001, 120_000))).message == "time regressed in the prefill row alone."
