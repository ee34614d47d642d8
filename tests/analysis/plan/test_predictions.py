"""A run that is made with a plan's changes has the step time that the plan gave."""

from dataclasses import replace

import pytest

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.plan import make_plan
from gpuprobe.analysis.plan.levers import LEVERS
from gpuprobe.analysis.plan.levers.lever import Option
from gpuprobe.analysis.plan.run import Run
from tests.support.common import analysed, real_trace
from tests.support.models.plans import SMALL, benchmark, case_of, step_ns, with_change

HOSTS = {
    "blocking": {},
    "ahead": {"host_runs_ahead": True},
    "slow": {"host_runs_ahead": True, "dispatch_ns": 30_000},
}
SCENARIOS = [
    pytest.param(
        replace(SMALL, path=path, ranks=ranks, slowdown=1.2 if ranks > 1 else 1, **host),
        id=f"{path}-tp{ranks}-{name}",
        marks=[pytest.mark.slow] * (ranks in (2, 4)),
    )
    for path in ("full", "piecewise", "eager")
    for ranks in (1, 2, 4, 8)
    for name, host in HOSTS.items()
]


def options_of(case):
    run = Run(case)
    return [o for lever in LEVERS for o in lever(run, run.step) if isinstance(o, Option)]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_change_alone_and_each_on_top_of_those_above_it(tmp_path, scenario):
    case = case_of(tmp_path, scenario, benchmark())
    options = options_of(case)
    due = {"operator-bandwidth", "fewer-weight-bytes"}
    due |= {"replay-graphs"} if scenario.path != "full" else set()
    due |= {"allreduce-floor"} if scenario.ranks > 1 else {"tensor-parallel"}
    due |= {"late-rank"} if scenario.ranks > 1 and scenario.dispatch_ns < 30_000 else set()
    assert {option.id for option in options} >= due
    for option in options:
        made = step_ns(with_change(scenario, option))
        assert option.after.ns == pytest.approx(made, rel=0.05), option.change

    plan = make_plan(case, 10**6)
    assert plan.changes[-1].step_ns < 0.7 * plan.step_ns
    # One rank cannot show how long several would wait for each other, and later rows inherit that.
    error = 0.05 if scenario.ranks > 1 else 0.06
    for change in plan.changes:
        scenario = with_change(scenario, change)
        assert change.step_ns == pytest.approx(step_ns(scenario), rel=error), change.change
        assert change.step_ns >= change.floor_ns


@pytest.mark.parametrize(("ranks", "size"), [(8, 4), (8, 2), (2, 1)])
def test_fewer_ranks_where_allreduces_are_slow(tmp_path, ranks, size):
    scenario, times = replace(SMALL, ranks=ranks, transfer_ns=400_000), {2: 9_000, 4: 16_000}
    options = options_of(case_of(tmp_path, scenario, benchmark(times)))
    (option,) = [option for option in options if option.tensor_parallel == size]
    assert option.after.ns == pytest.approx(step_ns(with_change(scenario, option, times)), rel=0.05)


@pytest.mark.parametrize("load", [{"context_tokens": 32_768}, {"requests": 4}])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_another_size_with_a_large_kv_cache(tmp_path, ranks, load):
    slow = 900_000 if ranks > 2 else 9000
    scenario = replace(SMALL, ranks=ranks, slowdown=1, transfer_ns=slow, **load)
    times = {2: 9_000, 4: 16_000} | {ranks: slow} if ranks > 1 else {2: 9_000, 4: 16_000}
    options = options_of(case_of(tmp_path, scenario, benchmark(times)))
    sizes = [option for option in options if option.tensor_parallel]
    assert sizes
    for option in sizes:
        made = step_ns(with_change(scenario, option, times))
        assert option.after.ns == pytest.approx(made, rel=0.05), option.change


def test_more_ranks_than_kv_heads_copy_them(tmp_path):
    scenario = replace(SMALL, slowdown=1, transfer_ns=5000)
    (option,) = [
        option
        for option in options_of(case_of(tmp_path, scenario, benchmark({16: 5000})))
        if option.tensor_parallel
    ]
    made = with_change(scenario, option, {16: 5000})
    for name in ("qkv_proj", "o_proj"):
        assert option.after.operators[name].ns == pytest.approx(12 * made.kernel_ns(name), rel=0.02)


def test_eight_bits_go_to_four(tmp_path):
    scenario = replace(SMALL, ranks=2, weight_bits=8)
    (option,) = [option for option in options_of(case_of(tmp_path, scenario)) if option.weight_bits]
    assert option.weight_bits == 4
    assert option.after.ns == pytest.approx(step_ns(with_change(scenario, option)), rel=0.05)


def test_gains_weighed_alone_would_promise_far_more(tmp_path):
    case = case_of(tmp_path, replace(SMALL, ranks=2))
    now, plan = Run(case).step.ns, make_plan(case, 10**6)
    alone = {(option.id, option.operators): now - option.after.ns for option in options_of(case)}
    added = sum(alone[change.id, tuple(change.operators)] for change in plan.changes)
    assert added > 1.3 * sum(change.saves_ns for change in plan.changes)


def test_faster_kernels_gain_nothing_until_a_slow_host_replays(tmp_path):
    case = case_of(tmp_path, replace(SMALL, path="eager", host_runs_ahead=True, dispatch_ns=60_000))
    now = Run(case).step.ns
    (narrower,) = [option for option in options_of(case) if option.weight_bits]
    assert now - narrower.after.ns < 0.02 * now
    first, second, *_ = make_plan(case, 10**6).changes
    assert (first.id, second.id) == ("replay-graphs", "fewer-weight-bytes")
    assert second.saves_ns > 0.1 * first.step_ns


def test_fewer_bytes_promise_too_much_where_a_product_has_a_fixed_cost(tmp_path):
    """The generator otherwise shares the plan's assumption that time goes with bytes."""
    scenario = replace(SMALL, product_startup_ns=10_000)
    (option,) = [option for option in options_of(case_of(tmp_path, scenario)) if option.weight_bits]
    assert 0.9 < option.after.ns / step_ns(with_change(scenario, option)) < 0.97
    assert "smaller reads often do not" in option.assumes


def test_replay_against_a_real_program_that_was_traced_both_ways():
    eager, graph = (
        make_plan(Case(analysed(real_trace(f"kineto/torch-{way}.json"))), 10**6)
        for way in ("eager", "graph")
    )
    (replay,) = eager.changes
    assert eager.step_ns > 2.5 * graph.step_ns and graph.changes == []
    assert graph.step_ns < replay.step_ns < 1.1 * graph.step_ns
