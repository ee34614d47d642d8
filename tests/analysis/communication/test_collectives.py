import pytest

from gpuprobe.analysis.caveats import list_caveats
from gpuprobe.model.engine import Engine
from tests.support.common import column
from tests.support.served_steps import Served
from tests.support.timelines import ALLREDUCE, Timeline, analysis_of, steps

ALLGATHER = "ncclDevKernel_AllGather_RING_LL"
COLLECTIVES = ["AllReduce", "AllGather", "ReduceScatter", "Broadcast"]


def rank(pid, *durations, first=0, name=ALLREDUCE, **process):
    """One step for each duration. Its collective ends 900 after the step begins."""
    timeline = Timeline(pid=pid, **process)
    for index, duration in enumerate(durations, first):
        start = 1000 * index
        timeline.label(start).call(start + 1).ran(start + 900 - duration, start + 900, name)
    return timeline


def test_steps_are_paired_by_time_and_never_by_index():
    rows = steps(rank(1, 10, 20, 30), rank(2, 200, 300, 400, first=1))
    assert column(rows, "comm_unsplit_ns") == [10, 0, 0, 0, 0, 400]
    assert column(rows, "comm_transfer_ns") == [0, 20, 30, 20, 30, 0]
    assert column(rows, "comm_wait_ns") == [0, 0, 0, 180, 270, 0]
    assert column(rows, "allreduces_last") == [None, 1, 1, 0, 0, None]


def test_unequal_counts_leave_that_step_unsplit_on_every_rank():
    odd = rank(3, 30, 30).call(1002).ran(1900, 1910, ALLREDUCE)
    rows = steps(rank(1, 10, 10), rank(2, 20, 20), odd)
    assert column(rows, "comm_unsplit_ns") == [0, 10, 0, 20, 0, 40]


@pytest.mark.parametrize(
    ("timelines", "trace"),
    [
        ([rank(1, 10)], {}),
        ([rank(1, 10), rank(2, 50)], {"world_size": 3}),
        ([rank(1, 10, host="a"), rank(2, 50, host="b")], {}),
        ([rank(pid, 10 * pid, name="ncclDevKernel_SendRecv") for pid in (1, 2)], {}),
        ([rank(1, 10, group=0), rank(2, 50, group=0)], {"engine": Engine(tensor_parallel=4)}),
        (
            [rank(p, 9 * p, name=ALLGATHER, group=0) for p in (1, 2)],
            {"engine": Engine(data_parallel=2)},
        ),
    ],
    ids=[
        "one rank",
        "missing rank",
        "no shared clock",
        "send/recv",
        "part of a group",
        "across replicas",
    ],
)
def test_time_stays_unsplit_and_the_report_says_so(timelines, trace):
    for row in steps(*timelines, **trace):
        assert row["comm_transfer_ns"] == row["comm_wait_ns"] == 0 < row["comm_unsplit_ns"]
    assert "not split" in " ".join(list_caveats(analysis_of(*timelines, **trace)))


def test_groups_are_guessed_from_their_sequences():
    ranks = [rank(1, 10), rank(2, 20), rank(3, 30, name=ALLGATHER), rank(4, 40, name=ALLGATHER)]
    assert column(steps(*ranks), "comm_transfer_ns") == [10, 10, 30, 30]
    assert "taken to be one group" in " ".join(list_caveats(analysis_of(*ranks)))


def test_groups_that_the_engine_names_are_kept_apart():
    ranks = [rank(pid, 10 + 10 * pid, group=pid // 2) for pid in range(4)]
    assert column(steps(*ranks), "comm_transfer_ns") == [10, 10, 30, 30]


def test_a_generic_kernel_is_a_collective_and_leaves_allreduces_unknown():
    (row,) = steps(rank(1, 10, name="ncclDevKernel_Generic"))
    assert (row["collectives"], row["allreduces"], row["allreduce_ns"]) == (1, None, None)


@pytest.mark.parametrize(
    ("sizes", "split"),
    [
        ({"data_parallel": 1, "pipeline_parallel": 1}, COLLECTIVES),
        ({"pipeline_parallel": 2}, ["AllReduce", "AllGather", "ReduceScatter"]),
        ({"data_parallel": 2}, ["AllReduce"]),
    ],
)
def test_only_what_cannot_span_groups_is_split(sizes, split):
    def transfer(name):
        ranks = [rank(pid, 10 * pid, name=f"ncclDevKernel_{name}", group=0) for pid in (1, 2)]
        return steps(*ranks, engine=Engine(**sizes))[0]["comm_transfer_ns"]

    assert [name for name in COLLECTIVES if transfer(name)] == split


@pytest.mark.parametrize(("communicator", "transfer"), [(7, 10), (8, 0)])
def test_an_allreduce_is_split_only_if_all_name_one_communicator(communicator, transfer):
    ranks = rank(1, 10), rank(2, 20)
    ranks[0].calls[0]["communicator"], ranks[1].calls[0]["communicator"] = 7, communicator
    assert column(steps(*ranks), "comm_transfer_ns") == [transfer] * 2


def test_another_sequence_of_the_same_length_stays_unsplit():
    rows = steps(rank(1, 10, group=0), rank(2, 20, name=ALLGATHER, group=0))
    assert column(rows, "comm_unsplit_ns") == [10, 20]


def test_of_equally_short_kernels_none_came_last():
    assert column(steps(rank(1, 10), rank(2, 10), rank(3, 20)), "allreduces_last") == [0, 0, 0]


@pytest.mark.parametrize(("start", "transfer"), [(899, 10), (900, 0)])
def test_unnumbered_steps_are_paired_only_if_their_collectives_overlap(start, transfer):
    later = Timeline(pid=2).label(0).call(1).ran(start, 950, ALLREDUCE)
    assert column(steps(rank(1, 10), later), "comm_transfer_ns") == [transfer] * 2


def test_the_hooks_numbers_pair_steps_on_hosts_whose_clocks_differ():
    ranks = [Served(number, host=f"node{number}", group=0) for number in range(2)]
    ranks[1].now *= 2
    for run, duration in zip(ranks, (10, 30), strict=True):
        start = run.now
        run.steps(1, "empty").call(start).ran(start, start + duration, ALLREDUCE)
    assert column(steps(*ranks), "comm_wait_ns") == [0, 20]
