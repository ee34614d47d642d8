"""What a plan lists, what it leaves out, and how it reads."""

from dataclasses import replace

import pytest

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.plan import make_plan
from gpuprobe.analysis.report import build_report
from gpuprobe.model.engine import Engine
from gpuprobe.model.gpu_readings import GpuReadings, Sampled
from gpuprobe.model.gpu_samples import SampledGpu
from gpuprobe.render.text.report import render_report
from gpuprobe.synthetic.schedule import SHARES_OF_PEAK
from tests.support.commands import json_of, text_of
from tests.support.common import column, real_trace, unwrapped
from tests.support.models.plans import SMALL, analysis_of, benchmark, case_of
from tests.support.served_steps import in_lockstep, report_of, windowed
from tests.support.timelines import PREFILL

FAR = 10**6
# 10 ms: 7 of compute and 3 of transfer.
RANK = {"compute": 6980}


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    return analysis_of(tmp_path_factory.mktemp("plan"), SMALL)


def ids(plan):
    return [change.id for change in plan.changes]


def left_out(plan, lever):
    return " ".join(one.why for one in plan.left_out if one.id == lever)


def operators(plan):
    return [c.operators[0] for c in plan.changes if c.id == "operator-bandwidth"]


def test_the_rows_add_up_and_the_largest_comes_first(analysis):
    plan = make_plan(Case(analysis), FAR)
    step = plan.step_ns
    for change in plan.changes:
        step -= change.saves_ns
        assert (change.step_ns, change.tokens_per_second) == pytest.approx((step, 1e9 / step))
        assert change.assumes.endswith(".") and change.advice
    saved = [change.saves_ns for change in plan.changes]
    assert saved == sorted(saved, reverse=True) and len(saved) == 6
    assert plan.reaches_target is False
    assert plan.reachable_tokens_per_second == pytest.approx(1e9 / step)
    assert f"to {1e9 / step:.0f} tokens/s, which falls short" in plan.message
    assert "would still need" in left_out(plan, "speculation")
    assert "--floor floor.json" in left_out(plan, "allreduce-floor")


def test_it_stops_at_the_target(analysis):
    rates = [change.tokens_per_second for change in make_plan(Case(analysis), FAR).changes]
    for count, rate in enumerate(rates, 1):
        plan = make_plan(Case(analysis), rate - 0.01)
        assert (len(plan.changes), plan.reaches_target) == (count, True)
    met = build_report(analysis, 100)
    assert (met.target.verdict, met.plan.changes, met.plan.reaches_target) == ("met", [], True)
    assert "Plan:" not in render_report(met)
    assert build_report(analysis).plan is None


def test_speculation_comes_last_and_is_never_counted_as_reached(analysis):
    reach = make_plan(Case(analysis), FAR).reachable_tokens_per_second
    plan = make_plan(Case(analysis), 1.5 * reach)
    *_, before, last = plan.changes
    assert (last.id, last.tokens_per_second) == ("speculation", 1.5 * reach)
    # Three drafts, each of one layer in twelve and of lm_head.
    head = SMALL.kernel_ns("lm_head")
    step = before.step_ns + 3 * (head + (before.step_ns - head) / 12)
    assert last.accepted_tokens == pytest.approx(step / last.step_ns, rel=0.01)
    assert (plan.reaches_target, plan.reachable_tokens_per_second) == (None, reach)
    assert last.step_ns >= last.floor_ns and "--speculative-config" in last.advice


@pytest.mark.parametrize(
    ("options", "unlocks"),
    [
        ({"model": False}, "add `--model PATH`"),
        ({"graph_level": True}, "kernels that this input hides"),
        ({"bandwidth": "10GB/s"}, "check `--model` and `--bandwidth`"),
    ],
)
def test_a_lever_with_no_inputs_says_what_it_needs(tmp_path, options, unlocks):
    plan = make_plan(case_of(tmp_path, SMALL, **options), FAR)
    assert set(ids(plan)) <= {"late-rank"} and plan.beyond_floor is None
    assert unlocks in left_out(plan, "operator-bandwidth")


def test_with_no_peak(tmp_path):
    analysis = analysis_of(tmp_path, SMALL)
    for rank in analysis.ranks:
        rank.process.peak = None
    plan = make_plan(Case(analysis), FAR)
    assert ids(plan) == ["late-rank"] and "--bandwidth" in left_out(plan, "operator-bandwidth")


def test_an_operator_above_peak_is_neither_the_best_nor_a_fault(tmp_path):
    scenario = replace(SMALL, shares_of_peak=SHARES_OF_PEAK | {"lm_head": 1.5})
    plan = make_plan(case_of(tmp_path, scenario), FAR)
    assert set(operators(plan)) == {"o_proj", "qkv_proj", "down_proj"}
    assert "gate_up_proj's 50% of peak" in plan.changes[-1].assumes


def test_a_large_batch_has_no_slow_operators_and_no_speculation(tmp_path):
    report = build_report(analysis_of(tmp_path, replace(SMALL, requests=128)), FAR)
    assert ids(report.plan) == ["late-rank"]
    for lever in ("operator-bandwidth", "speculation"):
        assert "arithmetic" in left_out(report.plan, lever)


@pytest.mark.parametrize(("name", "is_slow"), [("o_proj", False), ("down_proj", True)])
def test_a_range_of_bytes_is_taken_at_its_less_promising_end(analysis, name, is_slow):
    case = Case(analysis)
    (cost,) = [cost for cost in case.kinds["decode"].model.operators if cost.name == name]
    cost.most_share_of_peak = 0.5 if is_slow else 0.99
    cost.most_bytes_per_step *= cost.most_share_of_peak / cost.share_of_peak
    changes = {c.operators[0]: c for c in make_plan(case, FAR).changes if c.id.startswith("op")}
    assert "lm_head's" in changes["qkv_proj"].assumes
    assert (name in changes) == is_slow
    assert not is_slow or "from at most 50%" in changes[name].change


def test_no_kernel_becomes_shorter_than_the_runs_short_ones(tmp_path):
    shares = {name: share / 20 for name, share in SHARES_OF_PEAK.items()} | {"lm_head": 0.9}
    scenario = replace(SMALL, slowdown=1, peak_bytes_per_s=36e12, shares_of_peak=shares)
    (change,) = [
        c for c in make_plan(case_of(tmp_path, scenario), FAR).changes if "o_proj " in c.change
    ]
    assert change.change.startswith("Bring o_proj down to 3.0 µs a kernel")
    # It gained nothing from fewer bytes, since it was not reading them for most of its time.
    assert change.saves_ns == pytest.approx(12 * (scenario.kernel_ns("o_proj") - 3000), rel=0.05)


def test_a_tp_size_needs_a_benchmark_and_heads_that_divide(analysis):
    assert "`gpuprobe allreduce --ranks 4" in left_out(
        make_plan(Case(analysis), FAR), "tensor-parallel"
    )
    plan = make_plan(Case(analysis, benchmark({5: 1000, 6: 1000})), FAR)
    assert "tensor-parallel" not in ids(plan)
    assert "TP=5 is ruled out, since it does not divide the model's 48" in left_out(
        plan, "tensor-parallel"
    )
    assert "TP=6 is ruled out, since the model's 8 KV heads" in left_out(plan, "tensor-parallel")


@pytest.mark.parametrize(("memory", "fits"), [(None, True), (80e9, True), (3e9, False)])
def test_a_tp_size_needs_memory(tmp_path, memory, fits):
    analysis = analysis_of(tmp_path, replace(SMALL, ranks=2, transfer_ns=900_000))
    analysis.trace.gpus.append(
        GpuReadings(None, [SampledGpu(0, memory_total_bytes=memory)], Sampled)
    )
    plan = make_plan(Case(analysis), FAR)
    assert (ids(plan)[0] == "tensor-parallel") == fits
    if fits:  # 12 layers of 478 MB, and two tables of 1.61 GB
        assert "room for 8.96 GB of weights" in plan.changes[0].assumes
        assert plan.changes[0].advice == "Pass `--tensor-parallel-size 1`."
    else:
        assert "too little of a GPU's 3 GB" in left_out(plan, "tensor-parallel")


def test_fewer_ranks_are_not_advised_where_a_long_context_could_undo_the_gain(tmp_path):
    def plan_at(context):
        scenario = replace(SMALL, slowdown=1, transfer_ns=100_000, context_tokens=context)
        scenario = replace(scenario, shows_context=False)
        return make_plan(case_of(tmp_path, scenario, benchmark({4: 16_000})), FAR)

    (short,) = [change for change in plan_at(2048).changes if change.tensor_parallel]
    assert "at long ones it may take up to 0.28 ms more" in short.assumes
    long = plan_at(300_000)
    assert "tensor-parallel" not in ids(long)
    assert "may be slower at long ones" in left_out(long, "tensor-parallel")


def test_a_synthetic_benchmark_plans_nothing_for_a_real_run(tmp_path):
    analysis, floor = analysis_of(tmp_path, SMALL), benchmark()
    assert {"allreduce-floor", "tensor-parallel"} & set(ids(make_plan(Case(analysis, floor), FAR)))
    analysis.trace.synthetic, floor.synthetic = False, True
    plan = make_plan(Case(analysis, floor), FAR)
    assert not {"allreduce-floor", "tensor-parallel"} & set(ids(plan))
    assert "synthetic" in left_out(plan, "allreduce-floor")


@pytest.mark.parametrize("late", [{"compute": 8980}, {"host": 2010}])
def test_the_next_latest_rank_bounds_the_gain(late):
    second = {name: time - 1500 for name, time in late.items()}
    ranks = in_lockstep(RANK, RANK, RANK, RANK | second, RANK | late, transfer=750)
    (change,) = report_of(*ranks, target=FAR).plan.changes
    assert change.change == "Make rank 4 as fast as the others."
    assert change.saves_ns == pytest.approx(1.5e6, rel=0.01)


@pytest.mark.parametrize(("target", "reaches", "needs"), [(245, None, 2.5), (345, False, 3.5)])
def test_a_run_that_speculates_is_told_the_acceptance_that_it_needs(target, reaches, needs):
    ranks = in_lockstep(RANK, RANK, transfer=750, label="execute_context_0(0)_generation_2(6)")
    plan = report_of(*ranks, target=target).plan
    assert (plan.changes, plan.reaches_target) == ([], reaches)
    assert f"needs {needs} accepted tokens a step, of at most 3." in plan.message


@pytest.mark.parametrize(
    ("options", "facts", "why"),
    [
        ({"label": PREFILL}, {}, "no decode step was timed"),
        ({"steps": 1}, {}, "may include a wait"),
        ({}, {"engine": Engine(pipeline_parallel=2)}, "pipeline"),
    ],
)
def test_no_plan_where_there_is_no_rate(options, facts, why):
    report = report_of(*in_lockstep(RANK, RANK, **options), target=100, **facts)
    assert why in report.plan.message and report.plan.changes == []
    assert report.plan.reaches_target is report.plan.reachable_tokens_per_second is None
    assert unwrapped(render_report(report)).count(why) >= 1 and "Plan:" not in render_report(report)


def test_it_agrees_with_the_target_on_timing_and_on_prefills():
    plan = report_of(windowed(inside=11_200), target=95).plan
    assert (plan.step_ns, plan.reaches_target) == (pytest.approx(10e6), True)
    interrupted = windowed(inside=11_200).steps(20, "eager", kind="mixed", period=100_000)
    assert report_of(interrupted, target=95).plan.reaches_target is None
    notes = " ".join(report_of(interrupted, target=150).plan.notes)
    assert (
        "1.2 ms that timing adds" in notes and "With this run's prefills, 100 would be 37" in notes
    )


def test_the_text_puts_it_under_the_target_and_pushes_out_no_finding(analysis):
    text = render_report(build_report(analysis, 400))
    order = (
        "400 tokens/s ",
        "At peak bandwidth",
        "Plan: By estimate",
        "Assumes:",
        "Not in the plan",
    )
    assert sorted((*order, "Findings"), key=text.index) == [*order, "Findings"]
    assert "- straggler-rank: " in text and max(map(len, text.splitlines())) <= 100


def estimates(analysis, **options):
    findings = build_report(analysis, **options).findings
    return {finding.id: finding for finding in findings if finding.cost.kind == "estimate"}


def test_with_no_plan_the_largest_gains_are_findings(analysis):
    (finding,) = estimates(analysis).values()
    assert (finding.id, finding.severity) == ("slow-operators", "info")
    assert "an estimated" in finding.cost.description
    slow = ("o_proj", "qkv_proj", "down_proj", "gate_up_proj")
    assert tuple(finding.evidence["shares_of_peak"]) == slow
    gain = sum(12 * SMALL.kernel_ns(name) * (1 - SHARES_OF_PEAK[name] / 0.85) for name in slow)
    assert finding.cost.ns_per_step == pytest.approx(gain * SMALL.slowdown, rel=0.05)
    assert build_report(analysis).findings[-1].id == "slow-operators"
    assert estimates(analysis, target=FAR) == {}


def test_a_healthy_run_gets_at_most_the_findings_that_it_can_use(tmp_path):
    healthy = replace(SMALL, slowdown=1, shares_of_peak=dict.fromkeys(SHARES_OF_PEAK, 0.85))
    assert estimates(analysis_of(tmp_path, healthy)) == {}
    alone = analysis_of(tmp_path, replace(healthy, ranks=1))
    assert list(estimates(alone)) == ["wide-weights"]
    assert list(estimates(alone, floor=benchmark())) == ["better-tp-size", "wide-weights"]


def test_a_real_moe_trace():
    trace = real_trace("kineto/vllm-full-decode-rtx3090.json.gz")
    arguments = ("report", trace, "--model", trace.parents[2] / "models/gpt-oss-20b")
    report = json_of(*arguments, "--target", 100)
    plan = report["plan"]
    assert plan["step_ns"] == pytest.approx(report["kinds"]["decode"]["wall_ns"]["median"])
    first, second, *_, last = plan["changes"]
    assert (sorted(first["operators"]), second["operators"]) == (["o_proj", "qkv_proj"], ["router"])
    assert first["saves_ns"] == pytest.approx((1.02e6 + 1.01e6) / 2, rel=0.03)
    assert ["experts"] not in column(plan["changes"], "operators")
    assert "for more experts" in last["assumes"]
    assert "router 1%, o_proj 60%, qkv_proj 75%" in unwrapped(text_of(*arguments))
