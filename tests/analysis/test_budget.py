import random

import pytest

from gpuprobe.analysis.steps.budget import BUDGET_COLUMNS
from gpuprobe.model.trace import CallKind, OperationKind
from tests.support.common import pick, seeds
from tests.support.timelines import ALLREDUCE, DECODE, EMPTY, PREFILL, Timeline, steps


def nonzero(row):
    return {name: row[name] for name in BUDGET_COLUMNS if row[name]}


def after_one_step(name=DECODE):
    """The first step ends at 100, so the second is not at the edge."""
    return Timeline().label(0, name=name).call(1).ran(10, 100)


def test_dependent_launch_and_waiting():
    first = Timeline(pid=1).label(0).call(0).ran(0, 100)
    first.call(1).ran(100, 160, ALLREDUCE).call(2).ran(110, 200)
    second = Timeline(pid=2).label(0).call(0).ran(135, 160, ALLREDUCE)
    row = steps(first, second)[0]
    assert nonzero(row) == {"compute_ns": 140, "comm_wait_ns": 35, "comm_transfer_ns": 25}
    assert row["allreduce_ns"] == 60


def test_one_gap_is_host_then_dispatch_then_launch():
    row = steps(after_one_step().label(110).call(130, 150).ran(170, 200))[1]
    expected = {"between_steps_ns": 10, "dispatch_ns": 20, "launch_ns": 40, "compute_ns": 30}
    assert nonzero(row) == expected


def test_a_host_that_runs_ahead_is_charged_nothing():
    row = steps(after_one_step().label(20).call(30, 40).ran(105, 200))[1]
    assert nonzero(row) == {"queued_gap_ns": 5, "compute_ns": 95}


def test_an_operation_with_no_launch_row_counts_and_its_gap_is_unknown():
    timeline = after_one_step().label(100).call(100).ran(160, 200).ran(120, 160, orphan=True)
    assert nonzero(steps(timeline)[1]) == {"unknown_ns": 20, "compute_ns": 80}


@pytest.mark.parametrize(("name", "wall"), [(DECODE, 910), (PREFILL, 10)])
def test_idle_time_before_a_prefill_is_not_its_own(name, wall):
    assert steps(after_one_step().label(1000, name=name).call(1000).ran(1002, 1010))[1][
        "wall_ns"
    ] == (wall)


@pytest.mark.parametrize(("returns", "name"), [(100, "queued_gap_ns"), (101, "launch_ns")])
def test_a_gap_is_the_gpus_own_if_the_call_had_returned_when_it_began(returns, name):
    row = steps(after_one_step().label(20).call(30, returns).ran(105, 200))[1]
    assert nonzero(row) == {name: 5, "compute_ns": 95}


def test_time_on_several_streams_goes_to_the_first_column_that_fits():
    line = Timeline().label(0).call(0).ran(0, 1, stream=1).call(0).ran(0, 3, ALLREDUCE, stream=2)
    line.call(0, kind=CallKind.MEMORY).ran(0, 7, stream=3, kind=OperationKind.MEMORY)
    line.call(0, kind=CallKind.GRAPH).ran(0, 15, stream=4, kind=OperationKind.OPAQUE_GRAPH)
    expected = {"compute_ns": 1, "comm_unsplit_ns": 2, "memory_ns": 4, "graph_opaque_ns": 8}
    assert nonzero(steps(line)[0]) == expected


def test_the_transfer_is_the_end_of_a_collective_and_compute_may_hide_it():
    first = Timeline(pid=1).label(0).call(0).ran(0, 100, ALLREDUCE).call(1).ran(90, 100, stream=8)
    second = Timeline(pid=2).label(0).call(0).ran(70, 100, ALLREDUCE)
    expected = {"comm_wait_ns": 70, "comm_transfer_ns": 20, "compute_ns": 10}
    assert nonzero(steps(first, second)[0]) == expected


def test_an_untimed_step_has_null_times_and_makes_the_next_an_edge():
    timeline = after_one_step().label(100).call(101).ran(110, 220).call(102)
    timeline.label(150, name=EMPTY).label(200).call(201).ran(300, 400)
    _, untimed, _, edge = steps(timeline)
    assert untimed["evidence"] == "launched"
    assert set(pick(untimed, ["wall_ns", "collectives", *BUDGET_COLUMNS]).values()) == {None}
    assert edge["edge"]
    assert nonzero(edge) == {"unknown_ns": 80, "compute_ns": 100}


def random_rank(generator, pid, collectives):
    """Overlaps, ties, zero lengths, lost records, orphans and skewed clocks, all at once."""
    timeline, time = Timeline(pid=pid), 0
    for count in collectives:
        time += generator.choice([1, 5, 40, 40, 900])
        name = generator.choice([DECODE, DECODE, DECODE, PREFILL, EMPTY])
        timeline.label(time, name=name)
        names = [ALLREDUCE] * count + ["gemm"] * generator.randrange(4)
        for name in generator.sample(names, len(names)):
            kind = generator.choice([CallKind.KERNEL, CallKind.GRAPH, CallKind.MEMORY])
            if name == ALLREDUCE:
                kind = CallKind.KERNEL
            time += generator.randrange(4)
            timeline.call(time, time + generator.randrange(6), kind)
            operations = generator.choice([0, *[1] * 20]) if kind != CallKind.GRAPH else 3
            for _ in range(operations):
                start = time + generator.randrange(-3, 50)
                operation = (
                    OperationKind.MEMORY if kind == CallKind.MEMORY else OperationKind.KERNEL
                )
                if kind == CallKind.GRAPH and generator.random() < 0.1:
                    operation = OperationKind.OPAQUE_GRAPH
                end, stream = start + generator.randrange(25), generator.randrange(3)
                timeline.ran(start, end, name, stream, operation, generator.random() < 0.03)
    return timeline


def test_the_budget_always_sums_to_the_step_whatever_the_row_order():
    seen = dict.fromkeys(BUDGET_COLUMNS, 0)
    for seed in seeds(400, lambda: min(seen.values()) >= 10):
        generator = random.Random(seed)
        collectives = [generator.randrange(3) for _ in range(generator.randrange(1, 8))]
        ranks = [random_rank(generator, pid, collectives) for pid in range(generator.randint(1, 3))]
        rows = steps(*ranks)
        for row in rows:
            times = [row[name] for name in BUDGET_COLUMNS]
            if row["wall_ns"] is None:
                assert row["evidence"] != "executed" and set(times) == {None}, seed
                continue
            assert min(times) >= 0 and sum(times) == row["wall_ns"], seed
            for name in nonzero(row):
                seen[name] += 1

        for rank in ranks:
            for table in (rank.calls, rank.operations, rank.ranges):
                generator.shuffle(table)
        generator.shuffle(ranks)
        assert steps(*ranks) == rows, seed
    assert min(seen.values()) >= 10, "the generator no longer reaches every column"
