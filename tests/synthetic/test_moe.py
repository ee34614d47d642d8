"""TP=2 inside EP=8 with a late rank, whose answers are known by construction."""

from collections import Counter
from dataclasses import replace

import pytest

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.floor import allreduces_of
from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.engine import Engine
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import CallKind, Group, Markers, Trace
from gpuprobe.synthetic.moe import MoeScenario, build_moe_run, write_torch_traces
from tests.support.common import analysed, as_json, column, rows_of
from tests.support.recordings import unpack_sample
from tests.support.timelines import ALLREDUCE, Timeline, analysis_of, table

RUN = build_moe_run(MoeScenario(steps=6, layers=3))


def as_recorded(run, has_groups=True):
    """As vLLM's hooks give it: each replica counts its own steps, and the last one is idle."""
    scenario, processes = run.scenario, []
    for rank, steps in run.steps.items():
        replica = rank // scenario.tensor_parallel
        groups = [Group(name, tuple(scenario.peers(rank, name))) for name in ("tp", "ep")]
        line = Timeline(pid=rank + 1, rank=rank, group=replica, groups=groups * has_groups)
        kind = StepKind.DUMMY if rank >= 6 else StepKind.DECODE
        markers = []
        for number, step in enumerate(steps, replica):
            span = {"start": step.begins, "end": step.begins + 10, "closed": 1}
            markers.append(span | {"number": number, "kind": kind, "declared_path": StepPath.FULL})
            line.call(step.begins + 1, kind=CallKind.GRAPH)
            for name, start, end, group in step.kernels:
                told = {"group": ("tp", "ep").index(group)} if group and has_groups else {}
                line.ran(start, end, name, **told)
        processes.append(replace(line.build(), hook_steps=table(Markers, markers)))
    engine = Engine("vllm", tensor_parallel=scenario.tensor_parallel, data_parallel=replica + 1)
    return analyse(Trace(processes, scenario.ranks, engine, synthetic=True))


def assert_split(analysis, groups=("tp", "ep")):
    rows = rows_of(analysis)
    assert len(rows) == 6 * len(analysis.ranks) > 0
    for row in rows:
        answers = RUN.steps[row["rank"]][row["index"]].answers
        split = sum((answers[group] for group in groups), Counter())
        whole = sum(own["transfer_ns"] + own["wait_ns"] for own in answers.values())
        assert row["comm_transfer_ns"] == split["transfer_ns"]
        assert row["comm_wait_ns"] == split["wait_ns"]
        assert row["comm_unsplit_ns"] == whole - split["transfer_ns"] - split["wait_ns"]
        assert row["collectives_matched"] == split["collectives"]
        assert (row["collectives_last"] or 0) == split["last"]
        allreduce = row["allreduce_transfer_ns"], row["allreduce_wait_ns"], row["allreduces_last"]
        own = answers["tp"]["transfer_ns"], answers["tp"]["wait_ns"], answers["tp"]["last"]
        assert allreduce == (own if "tp" in groups else (None, None, None))


@pytest.mark.parametrize("has_groups", [True, False])
def test_a_recording_is_split_exactly_in_each_group(has_groups):
    assert_split(as_recorded(RUN, has_groups))


@pytest.mark.parametrize("named", [("tp", "ep"), ("tp",)])
def test_torch_traces_are_split_exactly_in_each_group(tmp_path, named):
    write_torch_traces(RUN, tmp_path, named)
    analysis = analysed(tmp_path)
    assert analysis.trace.synthetic
    assert analysis.groups_were_guessed == ("ep" not in named)
    assert_split(analysis)


@pytest.mark.parametrize("named", [("tp", "ep"), ("tp",)])
def test_only_the_groups_of_a_missing_rank_stay_unsplit(tmp_path, named):
    write_torch_traces(RUN, tmp_path, named)
    next(tmp_path.glob("*rank5*")).unlink()
    analysis = analysed(tmp_path)
    assert_split(analysis.only([0, 1, 2, 3, 6, 7]), ["tp"])
    assert_split(analysis.only([4]), [])


def test_a_floor_is_for_the_allreduces_group_and_not_for_the_world(tmp_path):
    write_torch_traces(RUN, tmp_path)
    assert allreduces_of(Case(analysed(tmp_path)), "decode").ranks == 2


def stragglers(analysis):
    return [one for one in build_report(analysis).findings if one.id == "straggler-rank"]


@pytest.mark.parametrize("late_in", ["attention", "fused_moe"])
@pytest.mark.parametrize("late", [0, 5])
def test_the_straggler_is_the_late_rank_and_not_the_peer_that_it_delays(tmp_path, late, late_in):
    run = build_moe_run(MoeScenario(late_ranks=(late,), late_in=late_in))
    write_torch_traces(run, tmp_path)
    for analysis in (analysed(tmp_path), as_recorded(run)):
        (finding,) = stragglers(analysis)
        assert (finding.rank, finding.evidence["late"]) == (late, "compute")
        delay = 6 * 0.4 * {"attention": 120_000, "fused_moe": 150_000}[late_in]
        assert finding.cost.ns_per_step == pytest.approx(delay, rel=0.05)


@pytest.mark.parametrize("late", [4, 5])
def test_a_peer_whose_wait_is_not_split_is_not_taken_for_the_straggler(late):
    run = build_moe_run(MoeScenario(late_ranks=(late,), late_in="attention"))
    trace = as_recorded(run, has_groups=False).trace
    trace.engine = Engine("sglang", tensor_parallel=8, data_parallel=4, attention_groups=4)
    analysis = analyse(trace)
    assert set(column(rows_of(analysis), "allreduce_wait_ns")) == {None}
    assert [finding.rank for finding in stragglers(analysis)] == [late]


def test_a_late_rank_that_ties_with_its_peer_is_not_said_never_to_come_last():
    lines = [Timeline(pid=100 + rank, rank=rank) for rank in range(3)]
    for now in range(0, 30_000, 1000):
        for line, arrival in zip(lines, (100, 500, 500), strict=True):
            line.label(now).call(now, kind=CallKind.GRAPH)
            line.ran(now, now + arrival).ran(now + arrival, now + 510, ALLREDUCE)
    (finding,) = stragglers(analysis_of(*lines))
    assert finding.evidence["last_share"] == 0
    assert finding.message.startswith("Rank 1 holds the others up in most steps: its compute")


def test_a_transfer_that_varies_by_step_does_not_hide_the_straggler(tmp_path):
    (finding,) = stragglers(analysed(unpack_sample(1, tmp_path)))
    assert (finding.rank, finding.cost.ns_per_step) == (1, 57_625)


def test_a_replica_that_is_late_as_a_whole_is_named_as_a_whole():
    (finding,) = stragglers(as_recorded(build_moe_run(MoeScenario(late_ranks=(2, 3)))))
    assert (finding.rank, finding.evidence["ranks"]) == (None, [2, 3])
    assert finding.message.startswith("The group of ranks 2-3 holds the others up.")


def test_equal_ranks_have_no_straggler():
    assert stragglers(as_recorded(build_moe_run(MoeScenario(late_ranks=())))) == []


def test_one_step_shows_each_collectives_group_and_its_last_rank(tmp_path):
    write_torch_traces(RUN, tmp_path)
    detail = as_json("steps", tmp_path, "--index", 2)["detail"]
    tables = detail["collective_groups"]
    assert [column(one["ranks"], "rank") for one in tables] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    allreduce, _, combine = tables[0]["collectives"][:3]
    assert (allreduce["group"], allreduce["group_ranks"]) == ("tp", [0, 1])
    assert allreduce["last_rank"] in (0, 1)
    assert (combine["kind"], combine["group"], combine["last_rank"]) == ("all_to_all", "ep", 5)
