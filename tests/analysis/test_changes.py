"""The report says when decode's path or step time changed, and raises no false alarm."""

from dataclasses import replace

import numpy as np
import pytest

from gpuprobe.analysis.changes import find_changes
from gpuprobe.analysis.charts import build_charts
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.model.step_fields import StepKind
from gpuprobe.render.html import render_html
from gpuprobe.render.text.report import SCREEN_LINES, render_report
from gpuprobe.util.time_of_day import SECOND, iso_time
from tests.support.long_runs import MS, LongRun, trace_of, with_needles

NOW = 1_798_698_615 * SECOND
STEPS = 20_000
INDEX = np.arange(STEPS)


def busy(factor=1.0, jitter=0.05, seed=0):
    """The batch drifts, prefills interrupt, and a timed step takes a third longer."""
    run, random = LongRun.steady(STEPS), np.random.default_rng(seed)
    stalls = np.where(random.random(STEPS) < 0.01, 5, 1)
    noise = random.lognormal(0, jitter, STEPS) * stalls * np.where(run.timed, 1.33, 1)
    run.period = (run.period * factor * noise).astype(int)
    return run


def analysis_of(*runs):
    processes = [run.process(rank) for rank, run in enumerate(runs)]
    return analyse(trace_of([replace(process, wall_clock=[(0, NOW)]) for process in processes]))


def changes_of(analysis):
    return find_changes(Case(analysis)).latest


def only_rows(analysis, kept):
    ranks = [rank.take(kept) for rank in analysis.ranks]
    return replace(analysis, ranks=ranks, all_ranks=ranks)


@pytest.mark.parametrize("jitter", [0, 0.05, 0.2])
@pytest.mark.parametrize(
    "factor",
    [
        pytest.param(1, id="steady"),
        pytest.param(1 + 2 * INDEX / STEPS, id="contexts grow"),
        pytest.param(1 + (INDEX + 700) % 3000 / 4000, id="contexts grow and their requests end"),
        pytest.param(np.where((INDEX > 7000) & (INDEX < 7050), 2, 1), id="a short slow spell"),
        pytest.param(np.where(INDEX > 7000, 1.1, 1), id="a small change"),
        pytest.param(np.where(INDEX > STEPS - 40, 2, 1), id="too late to tell"),
    ],
)
def test_no_false_alarm(factor, jitter):
    assert changes_of(analysis_of(busy(factor, jitter))) == []


@pytest.mark.parametrize("seed", [7, 21])
def test_heavy_jitter_needs_a_larger_change(seed):
    assert changes_of(analysis_of(busy(jitter=0.3, seed=seed))) == []
    assert len(changes_of(analysis_of(busy(np.where(INDEX < 7000, 1, 2), 0.3, seed)))) == 1


def test_a_larger_batch_is_not_a_change():
    run = busy(np.where(INDEX >= 7000, 3, 1))
    run.tokens[7000:] *= 8
    assert changes_of(analysis_of(run)) == []


def test_single_odd_steps_are_not_a_change():
    assert changes_of(analyse(with_needles(STEPS, 2, eager_at=900, slow_at=7000))) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_spell_is_found_at_both_ends(seed):
    run = busy(np.where((INDEX >= 7000) & (INDEX < 12_345), 1.35, 1), seed=seed)
    up, down = changes_of(analysis_of(run, run))
    assert (up.index, down.index) == (pytest.approx(7000, abs=4), pytest.approx(12_345, abs=4))
    assert up.after_ns / up.before_ns == pytest.approx(1.35, abs=0.06)
    assert down.before_ns / down.after_ns == pytest.approx(1.35, abs=0.06)
    assert (up.what, up.ranks, up.earliest_index) == ("step_time", [0, 1], None)
    assert up.time == iso_time(NOW + MS + int(run.period[: up.index].sum()))


def with_contexts(each, factor=1.0, jitter=0.02, window=10**9, seed=0):
    """`each` is a request's context. A token costs 60 ns, and a sixth of that beyond the window."""
    run = busy(jitter=0, seed=seed)
    run.contexts = run.tokens * each
    seen = run.tokens * (np.minimum(each, window) + (each - window).clip(min=0) / 6)
    noise = np.random.default_rng(seed).lognormal(0, jitter, STEPS)
    run.period = ((9 * MS + run.tokens * MS // 8 + 60 * seen) * factor * noise).astype(int)
    return run


def jumping(before, after):
    return np.where(INDEX < 7000, before + INDEX, after + INDEX - 7000)


@pytest.mark.parametrize("jitter", [0, 0.05, 0.2])
@pytest.mark.parametrize("window", [4096, 10**9])
@pytest.mark.parametrize(
    "each",
    [
        pytest.param(jumping(100, 40_000), id="longer"),
        pytest.param(jumping(40_000, 100), id="shorter"),
        pytest.param(np.where(INDEX < 7000, 500, 40_000), id="no growth to learn from"),
        pytest.param(500 + INDEX % 3000 + INDEX // 3000 % 2 * 30_000, id="rounds"),
    ],
)
def test_other_contexts_are_not_a_change(each, window, jitter):
    assert changes_of(analysis_of(with_contexts(each, 1, jitter, window))) == []


@pytest.mark.parametrize(
    ("each", "factor"),
    [
        pytest.param(jumping(100, 7100), 1.35, id="contexts only grow"),
        pytest.param(jumping(100, 7100), 0.7, id="a gain while they grow"),
        pytest.param(jumping(100, 20_000), 1.5, id="longer contexts would pass for it"),
        pytest.param(jumping(2000, 100), 1.7, id="shorter contexts hide it"),
        pytest.param(jumping(100, 20_000), 0.6, id="longer contexts hide a gain"),
    ],
)
def test_a_change_is_told_from_the_contexts(each, factor):
    run = with_contexts(each, np.where(INDEX < 7000, 1, factor))
    (change,) = changes_of(analysis_of(run))
    assert change.index == pytest.approx(7000, abs=4)
    assert change.after_ns / np.mean(change.expected_ns) == pytest.approx(factor, rel=0.1)


def test_the_message_of_a_hidden_slowdown():
    run = plain_run()
    run.contexts = 8 * jumping(3000, 1000)
    run.period = (5 * MS + 100 * run.contexts) * np.where(INDEX < 7000, 1, 2)
    (change,) = changes_of(analysis_of(run))
    assert change.message.endswith(
        "went from 13.0 ms to 11.7 ms (-10%). A step's contexts went from 79,596 to 8,396 tokens, "
        "which alone would give an estimated 5.8 ms."
    )


def plain_run():
    return LongRun(
        kind=np.full(STEPS, StepKind.DECODE),
        eager=INDEX < 0,
        tokens=np.full(STEPS, 8),
        period=np.full(STEPS, 10 * MS),
        timed=INDEX % 2000 < 20,
    )


def test_exactly_a_quarter_counts_and_only_chosen_steps_do():
    run = plain_run()
    run.period[7000:] = 12_500_000
    analysis = analysis_of(run)
    (change,) = changes_of(choose(analysis, Choice(kinds=("decode",))))
    assert change.message.endswith(
        "(step 7,000), decode's step time at a similar batch size went from 10.0 ms to 12.5 ms "
        "(+25%)."
    )
    assert changes_of(choose(analysis, Choice(indexes=Indexes(7000, None)))) == []


def test_a_change_of_path_is_one_change_on_the_ranks_that_made_it():
    replays, falls_back = plain_run(), plain_run()
    falls_back.eager[7000:], falls_back.period[7000:] = True, 30 * MS
    (change,) = changes_of(analysis_of(falls_back, falls_back, replays))
    assert (change.what, change.index, change.ranks) == ("path", 7000, [0, 1])
    assert change.message.endswith(
        "path went from full to eager on ranks 0-1, and its step time at a similar batch size "
        "from 10.0 ms to 30.0 ms (+200%)."
    )


@pytest.mark.parametrize("what", ["path", "step_time"])
def test_a_change_in_a_gap_lies_between_two_times(what):
    run = plain_run()
    run.eager[7000:], run.period[7000:] = what == "path", 20 * MS
    (change,) = changes_of(only_rows(analysis_of(run), (INDEX < 1000) | (INDEX >= 15_000)))
    assert change.what == what
    assert 998 <= change.earliest_index < 1000 and 15_000 <= change.index < 15_002
    start = change.earliest_time[:19].replace("T", " ")
    assert change.message.startswith(f"Between {start} and {change.time[11:19]} (steps 99")


def test_rows_kept_for_being_slow_are_not_neighbours():
    run, odd = plain_run(), (INDEX % 50 == 25) & (INDEX > 1000)
    run.eager[odd], run.period[odd] = True, 50 * MS
    assert changes_of(only_rows(analysis_of(run), odd | (INDEX < 1000) | (INDEX > 19_000))) == []


def test_a_flapping_path_does_not_crowd_out_the_rest():
    run = plain_run()
    run.period[3000:], run.eager[:] = 20 * MS, (INDEX >= 10_000) & (INDEX % 20 < 10)
    report = build_report(analysis_of(run))
    assert [change.what for change in report.changes] == ["step_time"] + ["path"] * 10
    assert report.changes_total == 1001
    text = render_report(report)
    assert "of 1,001)" in text and text.count("\n") <= SCREEN_LINES


def test_the_breakdown_before_and_after_prefers_a_like_batch():
    run = plain_run()
    run.period[7000:], run.timed[7200:7206], run.tokens[5990:6030] = 20 * MS, True, 64
    run.period[123] = 99 * MS
    analysis = analysis_of(run, run)
    report = build_report(analysis)
    both = report.changes[0].breakdown
    assert (both.before.index, both.before.steps, both.before.wall_ns) == (4001, 19, 10 * MS)
    assert (both.after.index, both.after.steps, both.after.wall_ns) == (7201, 5, 20 * MS)
    assert both.like_batch and not both.before.cold

    lines = render_report(report).splitlines()
    assert len(lines) <= SCREEN_LINES and max(map(len, lines)) <= 100
    assert ["after", "7,201", "20.00"] in [line.split()[:3] for line in lines]
    at = iso_time(NOW + 1231 * MS)[11:23]
    slowest = f"p99 20.00 ms, slowest 99.00 ms (step 123 on rank 0 at {at})"
    assert slowest in " ".join(" ".join(lines).split())
    assert report.covered.first == iso_time(NOW + MS)
    page = render_html(report, build_charts(analysis, report))
    assert "went from 10.0 ms to 20.0 ms" in page and 'data-step="7201"' in page and slowest in page


def test_no_breakdown_is_taken_from_beyond_another_change():
    run = plain_run()
    run.period[6500:7500] = 20 * MS
    assert [change.breakdown for change in changes_of(analysis_of(run))] == [None, None]
