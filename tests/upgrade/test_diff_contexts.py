"""`diff` compares steps of like context, where both runs show it. The runs are synthetic."""

import msgspec
import numpy as np
import pytest

from gpuprobe.render.text.comparison import render_comparison
from tests.support.common import unwrapped
from tests.support.comparisons import LOAD, accepted, diff, row_of, side, verdicts, workload
from tests.support.models.steps import LAYER, changed, model_steps, without_contexts
from tests.support.served_steps import Served


def served(contexts, factor=1, requests=4):
    """Untraced steps of 10 ms, and 1 ms more for every 1,000 tokens of context."""
    run = Served()
    for context in map(int, contexts):
        period = round((10_000 + max(context, 0)) * factor)
        run.steps(1, requests=requests, period=period, context_tokens=context)
    return run


def step_change(comparison):
    change = comparison.rows[0].step_time.whole.ns
    return change.change / change.old


def test_a_longer_context_is_not_a_regression():
    old, new = (model_steps(contexts=np.arange(first, 20_000, 100)) for first in (1000, 9000))
    comparison = diff(old, new)
    assert (comparison.verdict, comparison.rows[0].changed) == ("passed", False)
    assert comparison.rows[0].step_time.attribution.compute.groups == []
    assert "at like contexts, of 14," in unwrapped(render_comparison(comparison))


def test_a_shorter_context_does_not_hide_a_regression():
    comparison = diff(served(range(1000, 20_000, 50)), served(range(1000, 8000, 50), factor=1.1))
    assert (comparison.verdict, step_change(comparison)) == (
        "failed",
        pytest.approx(0.1, abs=0.002),
    )


def test_runs_with_no_like_contexts_are_inconclusive_and_say_why():
    comparison = diff(served([1000] * 50), served([8000] * 50))
    assert comparison.verdict == "unknown"
    assert "had 1,000 tokens of context before, and has 8,000 now" in unwrapped(
        render_comparison(comparison)
    )


def test_a_few_like_contexts_cannot_pass_for_the_run():
    comparison = diff(served(range(1000, 11_000, 100)), served(range(10_000, 20_000, 100)))
    assert comparison.verdict == "unknown"
    assert "matching batch size and context length" in comparison.rows[0].judgements[-1].message


def test_a_context_matches_only_at_its_own_batch_size():
    def run(*contexts):
        return model_steps(contexts=np.repeat(contexts, 20), requests=np.repeat([1, 2], 20))

    assert (
        "like context length"
        in diff(run(1000, 9000), run(9000, 1000)).rows[0].step_time.why_unknown
    )


@pytest.mark.parametrize("hidden", [0, 1])
def test_where_one_run_shows_no_context_only_batches_are_matched(hidden):
    runs = [model_steps(contexts=np.full(30, context)) for context in (1000, 20_000)]
    runs[hidden] = without_contexts(runs[hidden])
    comparison = diff(*runs)
    assert comparison.verdict == "failed"
    assert comparison.rows[0].step_time.whole.old_context_tokens is None


def test_steps_of_unknown_context_match_nothing():
    whole = diff(*[served([5000] * 40 + [-1] * 11) for _ in range(2)]).rows[0].step_time.whole
    assert (whole.old_steps, whole.old_context_tokens) == (39, 5000)


@pytest.mark.parametrize("first", np.geomspace(20, 200_000, 12).astype(int).tolist())
def test_short_runs_of_nearly_one_context_always_match(first):
    later = int(first * 1.02) + 10
    comparison = diff(served(range(first, first + 20)), served(range(later, later + 20)))
    assert comparison.verdict == "passed"


def test_what_the_remaining_difference_in_context_could_explain_is_no_finding():
    old, longer = served([100_000] * 30), served([103_500] * 30)
    assert diff(old, longer, limit=1).verdict != "failed"
    assert diff(longer, served([100_000] * 30, factor=1.07)).verdict != "passed"


def test_timed_steps_of_unlike_contexts_are_not_broken_down():
    def run(context):
        one = side(served([5000] * 30))
        one.rows[0].steps.timed = side(model_steps(contexts=[context] * 9)).rows[0].steps.timed
        return one

    comparison = diff(run(1000), run(9000))
    assert (comparison.verdict, comparison.rows[0].step_time.attribution) == ("passed", None)
    assert "Not known: among the timed steps, no steps of one" in render_comparison(comparison)


def test_workloads_of_other_lengths_are_judged_where_their_contexts_meet():
    def result(output_tokens, factor=1):
        steps = served(np.tile(4 * np.arange(64, 64 + output_tokens), 3), factor)
        load = msgspec.structs.replace(LOAD, output_tokens=output_tokens)
        return accepted(workload("batch", steps=steps, load=load))

    for factor, verdict in ((1, "passed"), (1.1, "failed")):
        comparison = diff(result(32), result(400, factor))
        assert verdicts(row_of(comparison, "batch"))["time"] == verdict
        assert "so its latency is not judged" in comparison.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize(("requests", "repeats"), [(1, 1), (16, 1), (16, 3)])
def test_contexts_that_grow_with_time_raise_no_false_alarms(requests, repeats):
    """As in `accept`. Steps of like context are then neighbours in time, and drift together."""
    contexts = np.tile(requests * np.arange(257, 357), repeats)
    called_changed = failed = found = 0
    for seed in range(100):
        old, equal, slower = (
            side(model_steps(layer, seed=(seed, number), contexts=contexts, requests=requests))
            for number, layer in enumerate((LAYER, LAYER, changed("attention", us=400)))
        )
        comparison = diff(old, equal)
        assert comparison.rows[0].step_time.whole.coverage == 1
        called_changed += comparison.rows[0].changed
        failed += comparison.verdict == "failed"
        found += diff(old, slower).verdict == "failed"
    print(f"of 100: {called_changed} called changed, {failed} failed, {found} found")
    assert (called_changed <= 8, failed, found >= 90) == (True, 0, True)
