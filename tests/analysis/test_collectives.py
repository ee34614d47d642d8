import pytest

from gpuprobe.analysis.caveats import list_caveats
from gpuprobe.model.engine import Engine
from tests.support.common import column
from tests.support.timelines import ALLREDUCE, Timeline, analysis_of, steps

ALLGATHER = "ncclDevKernel_AllGather_RING_LL"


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
