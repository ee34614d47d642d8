"""Findings on where a step's time goes, their order, and the limits of the measurement."""

import re

import pytest

from gpuprobe.analysis.report import build_report, build_verification
from gpuprobe.model.engine import Engine
from gpuprobe.render.text.report import SCREEN_LINES, render_report
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.common import ROOT, analysed, real_trace, unwrapped
from tests.support.served_steps import (
    US,
    Served,
    findings_of,
    in_lockstep,
    report_of,
    vllm,
    windowed,
)
from tests.support.timelines import Timeline


@pytest.fixture
def synthetic(tmp_path):
    def analyse(graph_level=False, **scenario):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.sqlite"
        write_nsys(build_schedule(Scenario(steps=4, **scenario)), path, graph_level)
        return analysed(path)

    return analyse


def found_in(analysis):
    return {finding.id: finding for finding in build_report(analysis).findings}


def warnings(found):
    return [name for name, finding in found.items() if finding.severity == "warning"]


def test_a_healthy_balanced_replayed_run_raises_no_warning(synthetic):
    assert warnings(found_in(synthetic(slowdown=1))) == []
    assert findings_of(*in_lockstep({}, {})) == {}


def test_warnings_come_first_by_cost_and_effects_name_their_cause(synthetic):
    analysis = synthetic(path="eager")
    found = found_in(analysis)
    assert list(found) == ["eager-decode", "launch-bound", "straggler-rank", "comm-bound"]
    *warnings, remark = found.values()
    assert {finding.severity for finding in warnings} == {"warning"} and remark.severity == "info"
    costs = [finding.cost.total_ns for finding in warnings]
    assert costs == sorted(costs, reverse=True) and remark.cost.total_ns > costs[-1]
    assert found["launch-bound"].explained_by == "eager-decode"
    assert "none inside graphs" in found["comm-bound"].message
    assert [finding.id for finding in build_verification(analysis).findings] == ["eager-decode"]


@pytest.mark.parametrize(
    ("late", "cause", "words"),
    [
        ({"compute": 1200}, "compute", "its compute takes 0.20 ms longer"),
        ({"host": 210}, "host", "its GPU waits 0.20 ms longer for its host"),
        ({"compute": 1100, "host": 110}, None, "neither compute nor host time alone"),
    ],
)
def test_a_straggler_is_named_with_what_is_late(late, cause, words):
    ranks = in_lockstep({}, {}, late, {}, allreduces=1, steps=30)
    finding = findings_of(*ranks)["straggler-rank"]
    assert (finding.rank, finding.evidence["late"]) == (2, cause)
    assert words in finding.message
    assert finding.cost.ns_per_step == pytest.approx(200 * US, abs=2)
    assert (
        "0.20 ms a step: the other ranks wait 0.20 ms, against its own 0.00"
        in finding.cost.description
    )


def test_a_late_host_delays_only_the_first_of_many_collectives():
    finding = findings_of(*in_lockstep({}, {"host": 510}, {}, allreduces=40))["straggler-rank"]
    assert (finding.rank, finding.evidence["late"]) == (1, "host")
    assert finding.cost.ns_per_step == pytest.approx(500 * US, abs=50)


def test_a_straggler_is_found_at_any_kind_of_collective():
    ranks = in_lockstep({}, {"compute": 1200}, name="ncclDevKernel_AllGather_RING_LL")
    assert findings_of(*ranks)["straggler-rank"].rank == 1


@pytest.mark.parametrize(
    ("late", "steps"), [({"compute": 1020}, 30), ({"compute": 1200}, 5)], ids=["slight", "few"]
)
def test_no_straggler(late, steps):
    assert findings_of(*in_lockstep({}, late, steps=steps)) == {}


def test_ranks_that_take_turns_at_being_late_have_no_straggler():
    ranks = in_lockstep({"compute": [1000, 1200]}, {"compute": [1200, 1000]}, steps=30)
    assert findings_of(*ranks) == {}


@pytest.mark.parametrize(("transfer", "severity"), [(80, None), (90, "info"), (260, "warning")])
def test_comm_bound_names_the_backend_and_the_graph(transfer, severity):
    ranks = in_lockstep({}, {}, transfer=transfer, name="cross_device_reduce_1stage")
    finding = findings_of(*ranks).get("comm-bound")
    assert (finding and finding.severity) == severity
    if finding:
        assert "4 collectives by custom, all inside graphs" in finding.message
        assert finding.cost.kind == "upper_bound"
        assert finding.cost.ns_per_step == pytest.approx(4 * transfer * US, abs=5)


def test_waiting_is_not_blamed_on_the_interconnect():
    found = findings_of(*in_lockstep({}, {}, {"compute": 2000}))
    assert found["comm-bound"].explained_by == "straggler-rank"
    alone = findings_of(in_lockstep({}, {"compute": 2000})[0], world_size=2)
    assert "may be waiting" in alone["comm-bound"].advice


@pytest.mark.parametrize(("name", "part"), [("launch-bound", "launch"), ("host-bound", "host")])
@pytest.mark.parametrize(("time", "severity"), [(180, None), (190, "info"), (460, "warning")])
def test_a_large_idle_share(name, part, time, severity):
    found = findings_of(*in_lockstep({part: time}, {part: time}))
    assert {key: f.severity for key, f in found.items()} == ({name: severity} if severity else {})
    if severity:
        assert found[name].cost.ns_per_step == pytest.approx(time * US, abs=5)


def test_waits_for_other_stages_are_not_called_launch_cost():
    def stage():
        line = Timeline()
        for start in range(0, 8000, 1000):
            line.label(start).graph(start + 600, 399)
        return line

    assert "launch-bound" in findings_of(stage())
    assert findings_of(stage(), engine=Engine(pipeline_parallel=2)) == {}


def test_tracing_overhead_withholds_the_verdict_on_launches():
    found = findings_of(windowed(inside=11_200))
    assert list(found) == ["tracing-overhead"]
    assert found["tracing-overhead"].cost.ns_per_step == pytest.approx(1200 * US)
    assert "tracing-overhead" not in findings_of(windowed(inside=10_900))


def test_missing_ranks():
    finding = findings_of(Served(0).steps(9), Served(2).steps(9), world_size=3)["missing-ranks"]
    assert finding.evidence["missing_ranks"] == [1]
    assert "missing-ranks" in findings_of(in_lockstep({}, {})[0])
    assert findings_of(Served(0).steps(9), Served(1).steps(9), world_size=2) == {}


def test_graph_level_trace_is_said_once_and_hides_no_share_as_small(synthetic):
    report = build_report(synthetic(graph_level=True))
    assert [finding.id for finding in report.findings] == ["graph-level-trace"]
    assert unwrapped(render_report(report)).count("--cuda-graph-trace=node") == 1
    assert "graph-level-trace" not in found_in(synthetic())


def test_lost_records():
    def lose(steps):
        line = Timeline()
        for step in range(40):
            line.label(10 * step).kernels(10 * step, 9, recorded=step < 40 - steps)
        return findings_of(line).get("lost-records")

    assert lose(0) is None
    assert [(f.severity, f.evidence["steps"]) for f in map(lose, (4, 5))] == [
        ("info", 4),
        ("warning", 5),
    ]
    full = Served(ends_early=True, discarded={"file_full": 3}).steps(9)
    assert "--max-size" in findings_of(full)["lost-records"].advice
    assert findings_of(Served(discarded={"outside_window": 3}).steps(9)) == {}


def test_the_real_traces():
    assert found_in(analysed(real_trace("kineto/vllm-full-decode-rtx3090.json.gz"))) == {}
    b200 = found_in(analysed(real_trace("kineto/vllm-eager-tp8-rank0-b200.json.gz")))
    assert list(b200) == ["missing-ranks"]
    mamba = found_in(analysed(real_trace("nsys/mamba-graph-level.sqlite")))
    assert warnings(mamba) == ["graph-level-trace"]


def test_findings_that_do_not_fit_the_screen_are_named():
    report = report_of(Served().steps(30, "eager"), engine=vllm())
    (first,) = report.findings
    report.findings += (
        type(first)(f"rule-{n}", "warning", None, f"Message {n}.", {}, "Try.", first.cost)
        for n in range(30)
    )
    text, whole = render_report(report), render_report(report, whole=True)
    assert len(text.splitlines()) <= SCREEN_LINES
    assert "Message 0." in text and "Message 29." not in text and "rule-29" in text
    assert "Message 29." in whole


def test_the_docs_list_every_finding_and_no_advice_forces_a_protocol():
    rules = [*ROOT.glob("gpuprobe/analysis/findings/**/*.py")]
    rules.append(ROOT / "gpuprobe/analysis/plan/findings.py")
    source = "".join(path.read_text() for path in rules)
    raised = re.findall(r'(?:id=|_ID = |finding\(\s*|_not_full\(case, )"([a-z-]+)"', source)
    tables = (ROOT / "docs/findings.md").read_text().partition("## Graphs")[2].split("## Ceil")[0]
    assert set(re.findall(r"^\| `([a-z-]+)` \|", tables, re.M)) == {"id", *raised}
    assert "LL128" not in source
