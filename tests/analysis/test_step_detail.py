"""`steps --index N`."""

import csv
from dataclasses import replace

import pytest

from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import ALLREDUCE as ALLREDUCE_KERNEL
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.commands import give_input, json_of, text_of
from tests.support.common import column, pick, real_trace, unwrapped
from tests.support.timelines import ALLREDUCE, Timeline

IDLE_COLUMNS = ("unknown_ns", "queued_gap_ns", "launch_ns", "dispatch_ns", "between_steps_ns")


def detail_of(index, *options):
    return json_of("steps", "in", "--index", index, *options)["detail"]


def test_graphs_loose_kernels_and_gaps(monkeypatch):
    line = Timeline().label(0).call(1).ran(5, 100)
    line.label(130).call(140, 150, CallKind.GRAPH).ran(160, 170, "rms_norm").ran(173, 200)
    line.call(151).ran(200, 204, "_Z6samplePf").call(152).ran(202, 210, "_Z6samplePf")
    give_input(monkeypatch, line)
    (rank,) = detail_of(1)["ranks"]
    assert rank["begin_ns"] == 100
    assert [pick(g, ("kernels", "start_ns", "span_ns", "kernel_ns")) for g in rank["graphs"]] == [
        {"kernels": 2, "start_ns": 60, "span_ns": 40, "kernel_ns": 37}
    ]
    assert column(rank["graph_kernels"], "ns") == [27, 10]
    assert rank["loose_kernels"] == [
        {"name": "sample(float*)", "short_name": "sample", "category": "sampling"}
        | {"count": 2, "ns": 10}
    ]
    first, second = rank["largest_gaps"]
    assert (rank["idle_ns"], rank["gaps"]) == (63, 2)
    assert first["columns"] == {"between_steps_ns": 30, "launch_ns": 20, "dispatch_ns": 10}
    assert first["call"] == {"kind": "graph", "correlation": 2, "start_ns": 40, "duration_ns": 10}
    assert pick(second, ("start_ns", "columns", "name")) == {
        "start_ns": 70,
        "columns": {"queued_gap_ns": 3},
        "name": "gemm",
    }


def meeting_at(line, start, arrival):
    return line.label(start).call(start + 1).ran(start + arrival, start + 60, ALLREDUCE)


def test_the_same_step_is_found_where_it_has_another_index(monkeypatch):
    early, late = Timeline(pid=1), Timeline(pid=2)
    meeting_at(meeting_at(meeting_at(early, 0, 10), 100, 10), 200, 20)
    meeting_at(meeting_at(late, 100, 45), 200, 35)
    early.operations[-1]["message_bytes"] = 4096
    give_input(monkeypatch, early, late)

    document = json_of("steps", "in", "--index", 2)
    assert column(document["steps"], "index") == [2, 1]
    assert column(document["detail"]["ranks"], "paired_by") == [None, "collectives"]
    ((collective,),) = column(document["detail"]["collective_groups"], "collectives")
    assert (collective["transfer_ns"], collective["last_rank"], collective["bytes"]) == (
        25,
        1,
        4096,
    )
    assert collective["ranks"] == [
        {"rank": 0, "duration_ns": 40, "wait_ns": 15, "bytes": 4096},
        {"rank": 1, "duration_ns": 25, "wait_ns": 0, "bytes": None},
    ]
    assert ("THE SAME STEP HAS ANOTHER INDEX: 1 on rank 1") in unwrapped(
        text_of("steps", "in", "--index", 2)
    )
    rows = csv.DictReader(text_of("steps", "in", "--index", 2, "--format", "csv").splitlines())
    assert column(rows, "index") == ["2", "1"]

    alone = detail_of(2, "--rank", 0)["collective_groups"][0]["collectives"][0]
    assert (alone["last_rank"], column(alone["ranks"], "rank")) == (1, [0])
    unpaired = detail_of(0)
    assert unpaired["ranks_without_it"] == [1]
    (total,) = unpaired["collective_groups"][0]["ranks"]
    assert (total["unsplit_ns"], total["wait_ns"], total["came_last"]) == (50, None, None)


@pytest.mark.parametrize(
    ("other", "paired"), [({}, [(1, None), (0, "time")]), ({"host": "b"}, [(1, None)])]
)
def test_without_collectives_steps_pair_by_time_on_one_host(monkeypatch, other, paired):
    first = Timeline().label(0).kernels(1, 9).label(100).kernels(101, 9)
    second = Timeline(pid=2, **other).label(100).kernels(101, 9).label(200).kernels(201, 9)
    give_input(monkeypatch, first, second)
    assert [(rank["index"], rank["paired_by"]) for rank in detail_of(1)["ranks"]] == paired


def test_another_replica_is_not_paired(monkeypatch):
    give_input(monkeypatch, *(Timeline(pid=n, group=n).label(0).kernels(1, 9) for n in (0, 1)))
    assert detail_of(0)["ranks_without_it"] == [1]


def test_a_calls_bytes_are_a_size_only_if_it_holds_one_allreduce(monkeypatch):
    line = Timeline().label(0).call(1).ran(2, 3, ALLREDUCE)
    line.call(2, kind=CallKind.GRAPH).ran(4, 5, ALLREDUCE).ran(6, 7, ALLREDUCE)
    process = line.build()
    process.calls = replace(process.calls, allreduce_bytes=process.calls.correlation * 100)
    monkeypatch.setattr(line, "build", lambda: process)
    give_input(monkeypatch, line)
    detail = detail_of(0)
    assert column(detail["collective_groups"][0]["collectives"], "bytes") == [100, None, None]
    assert column(detail["ranks"][0]["graphs"], "allreduce_bytes") == [200]


def test_what_was_not_seen_is_not_shown_as_none(monkeypatch):
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH)
    line.ran(5, 50, "", kind=OperationKind.OPAQUE_GRAPH).label(100).kernels(101, 3, recorded=False)
    give_input(monkeypatch, line)
    (graph,) = detail_of(0)["ranks"][0]["graphs"]
    assert (graph["kernels"], graph["kernel_ns"], graph["span_ns"]) == (None, None, 45)
    assert "Collectives on rank 0 cannot be listed" in text_of("steps", "in", "--index", 0)
    untimed = text_of("steps", "in", "--index", 1)
    assert "3 kernel launches with no GPU record" in untimed
    assert "Idle gaps on rank 0: not known" in untimed


@pytest.mark.parametrize(("ranks", "layers"), [(8, 78), (24, 1)])
def test_every_collective_on_every_rank_against_the_schedule(tmp_path, ranks, layers):
    schedule = build_schedule(Scenario(steps=3, ranks=ranks, layers=layers))
    write_nsys(schedule, trace := tmp_path / "trace")
    durations = (schedule.end - schedule.start)[2][:, schedule.kernel == ALLREDUCE_KERNEL].T
    (group,) = json_of("steps", trace, "--index", 2)["detail"]["collective_groups"]
    assert [column(c["ranks"], "duration_ns") for c in group["collectives"]] == durations.tolist()
    assert column(group["collectives"], "transfer_ns") == durations.min(axis=1).tolist()
    assert column(group["ranks"], "wait_ns") == schedule.answers["comm_wait_ns"][2].tolist()
    assert column(group["ranks"], "came_last") == schedule.answers["allreduces_last"][2].tolist()

    lines = text_of("steps", trace, "--index", 2).splitlines()
    assert max(map(len, lines)) <= 100
    last = [line.split() for line in lines if line.split()[:2] == [f"{2 * layers}", "allreduce"]]
    cells = [cell for row in last for cell in row[6:]]
    assert cells == [f"{ns / 1e3:,.1f}" for ns in durations[-1]]


def test_a_real_step_agrees_with_its_row():
    trace = real_trace("nsys/vllm-2gpu-nccl.sqlite")
    document = json_of("steps", trace, "--index", 0)
    assert column(document["steps"], "kind") == ["prefill", "prefill"]
    for row, rank in zip(document["steps"], document["detail"]["ranks"], strict=True):
        assert sum(column(rank["loose_kernels"], "count")) == row["kernel_launches"] == 112
        assert rank["idle_ns"] == sum(row[name] for name in IDLE_COLUMNS)
    waits = column(document["detail"]["collective_groups"][0]["ranks"], "wait_ns")
    assert waits == [0, 3_393_668]
    _, below_the_rows = text_of("steps", trace, "--index", 0).split("\n\n", 1)
    assert max(map(len, below_the_rows.splitlines())) <= 100
