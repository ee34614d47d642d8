"""The best rate that removing a share could give, and --target."""

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.model.engine import Engine
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import give_input, invoke, json_of, text_of
from tests.support.common import analysed, real_trace
from tests.support.served_steps import Served, in_lockstep, report_of, windowed
from tests.support.timelines import PREFILL

# 10 ms: 4 of compute, 3 of transfer, 2 of launches and 1 of host.
RANK = {"compute": 4000, "launch": 2000, "host": 1000}


def balanced(**options):
    return in_lockstep(RANK, RANK, transfer=750, **options)


def rates(report):
    return {name: part.tokens_per_second for name, part in report.ceilings.without.items()}


def test_each_share_has_its_bound():
    report = report_of(*balanced())
    assert report.ceilings.tokens_per_second == pytest.approx(100, rel=1e-5)
    left_ms = {"compute": 6, "communication": 7, "launches": 8, "gpu_gaps": 10, "host": 9}
    left_ms["launches_and_communication"] = 5
    assert rates(report) == pytest.approx({k: 1000 / ms for k, ms in left_ms.items()}, rel=1e-5)


@pytest.mark.parametrize("late", [{"compute": 6000}, {"launch": 4000}, {"host": 3000}])
@pytest.mark.parametrize(
    ("share", "part"), [("launches", "launch"), ("host", "host"), ("communication", None)]
)
def test_with_a_straggler_the_bound_is_what_the_run_without_that_share_gives(late, share, part):
    ranks = [RANK, RANK, RANK | late]
    bound = rates(report_of(*in_lockstep(*ranks, transfer=750)))[share]
    without = [rank | {part: 0} for rank in ranks] if part else ranks
    real = report_of(*in_lockstep(*without, transfer=750 * bool(part))).ceilings
    assert bound == pytest.approx(real.tokens_per_second, rel=1e-4)


def test_the_bound_holds_where_waiting_is_not_told_from_transfer():
    ranks = [RANK, RANK, RANK | {"launch": 4000}]
    report = report_of(*in_lockstep(*ranks, transfer=750), world_size=4)
    assert report.kinds["decode"].budget["comm_unsplit_ns"].median > 0
    real = report_of(*in_lockstep(*(rank | {"launch": 0} for rank in ranks), transfer=750))
    assert rates(report)["launches"] >= real.ceilings.tokens_per_second


@pytest.mark.parametrize(
    ("target", "verdict"), [(99, "met"), (199, "within_reach"), (201, "out_of_reach")]
)
def test_target(target, verdict):
    assert report_of(*balanced(), target=target).target.verdict == verdict


@pytest.mark.parametrize(
    ("target", "verdict"), [(199, "within_reach"), (500, "unknown"), (601, "out_of_reach")]
)
def test_speculation_is_bounded_by_accepting_every_draft_and_promises_one_token(target, verdict):
    report = report_of(*balanced(label="execute_context_0(0)_generation_2(6)"), target=target)
    assert report.target.verdict == verdict
    assert report.ceilings.assumption == "if all 3 tokens of each step are accepted"
    assert rates(report)["launches_and_communication"] == pytest.approx(600, rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "facts", "why"),
    [
        (lambda: [Served().steps(9)], {}, "no decode step was timed"),
        (lambda: balanced(label=PREFILL), {}, "no decode step was timed"),
        (lambda: balanced(steps=1), {}, "may include a wait for"),
        (balanced, {"engine": Engine(pipeline_parallel=2)}, "pipeline"),
        (lambda: balanced(name="ncclDevKernel_SendRecv"), {}, "pipeline"),
    ],
)
def test_no_bound_without_evidence(ranks, facts, why):
    report = report_of(*ranks(), target=100, **facts)
    assert report.ceilings is None
    assert report.target.verdict == "unknown" and why in report.target.message


def test_the_bound_holds_when_another_host_is_late_in_each_step():
    ranks = [RANK | {"host": [5000 * (step == n) for step in range(4)]} for n in range(4)]
    bound = rates(report_of(*in_lockstep(*ranks, transfer=750, steps=9)))["host"]
    assert bound == pytest.approx(1000 / 9, rel=1e-4)


def test_choosing_a_rank_does_not_hide_its_slower_peer(monkeypatch):
    give_input(monkeypatch, *in_lockstep(RANK, RANK | {"compute": 14_000}, transfer=750))
    whole, one = (json_of("report", "x", "--target", 100, *more) for more in ((), ("--rank", 0)))
    assert one["target"]["verdict"] == "out_of_reach" and one["ceilings"] == whole["ceilings"]


def test_a_target_is_judged_on_untraced_steps_and_with_the_prefills_between_them():
    assert report_of(windowed(inside=11_200), target=95).target.verdict == "met"
    interrupted = windowed(inside=11_200).steps(20, "eager", kind="mixed", period=100_000)
    target = report_of(interrupted, target=95).target
    assert target.verdict == "unknown" and "prefills take 63% of the time" in target.message


def test_hidden_communication_is_not_taken_for_none():
    report = build_report(analysed(real_trace("nsys/mamba-graph-level.sqlite")), target=10_000)
    assert rates(report)["communication"] is None and rates(report)["host"] is not None
    assert report.target.verdict == "unknown"


def test_the_command(monkeypatch):
    give_input(monkeypatch, *balanced())
    text = text_of("report", "x", "--target", 150)
    assert "150 tokens/s MAY BE WITHIN REACH" in text and "<=143" in text and "upper bound" in text
    assert json_of("report", "x")["target"] is None
    for bad in ("0", "-1", "nan", "inf"):
        with pytest.raises(GpuprobeError, match="give tokens/s"):
            invoke("report", "x", "--target", bad)
