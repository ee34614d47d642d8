"""Which ranks a collective is matched among."""

import pytest

from gpuprobe.model.engine import Engine
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import CallKind, Configuration, Group, OperationKind
from tests.support.common import column, pick
from tests.support.timelines import ALLREDUCE, Timeline, analysis_of, steps

DISPATCH = "moeA2ADispatchKernel"


def ranks(count, name=ALLREDUCE, groups=None, **process):
    """One collective, which takes 10 on the first rank, 20 on the second, and so on."""
    lines = []
    for number in range(count):
        own = [Group("tp", group) for group in groups or () if number in group]
        line = Timeline(**{"pid": number + 1, "rank": number, "groups": own} | process)
        told = {"group": 0} if own else {}
        lines.append(line.label(0).call(1).ran(890 - 10 * number, 900, name, **told))
    return lines


def transfers(lines, **trace):
    return column(steps(*lines, **trace), "comm_transfer_ns")


def sglang(arguments=None, **facts):
    engine = Engine("sglang", **{"tensor_parallel": 4} | facts)
    return {"engine": engine, "configurations": [Configuration(arguments=arguments)]}


@pytest.mark.parametrize(
    ("trace", "is_split"),
    [
        (sglang(), True),
        (sglang(data_parallel=2, attention_groups=2), False),
        (sglang(data_parallel=4, attention_groups=4), True),
        (sglang({"ep_size": 2}), False),
        (sglang({"ep_size": 4}), True),
        (sglang({"attn_cp_size": 2}), False),
    ],
)
@pytest.mark.parametrize("group", [0, None])
def test_an_allreduce_that_may_be_of_a_smaller_group_needs_its_group(trace, is_split, group):
    assert transfers(ranks(4, group=group), **trace) == [10 * is_split] * 4
    recorded = ranks(4, groups=[(0, 1), (2, 3)], group=group)
    assert transfers(recorded, **trace) == [10, 10, 30, 30]


def test_a_recorded_smaller_group_casts_doubt_on_a_guessed_one():
    lines = ranks(4, "ncclDevKernel_AllGather", groups=[(0, 1), (2, 3)])
    for number, line in enumerate(lines):
        line.call(2).ran(945 - number, 950, ALLREDUCE)
    assert column(steps(*lines), "comm_unsplit_ns") == [5, 6, 7, 8]


def test_sends_and_receives_stay_unsplit_in_a_recorded_group():
    assert transfers(ranks(2, "ncclDevKernel_SendRecv", groups=[(0, 1)])) == [0, 0]


def test_groups_of_separate_worlds_are_not_joined_by_their_numbers():
    lines = ranks(4, groups=[(0, 1), (2, 3)])
    for number, line in enumerate(lines):
        line.process |= {"rank": number % 2, "group": number // 2, "groups": [Group("tp", (0, 1))]}
    assert transfers(lines) == [10, 10, 30, 30]


@pytest.mark.parametrize(
    ("trace", "is_split"),
    [
        ({"world_size": 4}, True),
        ({"world_size": 5}, False),
        ({"engine": Engine("vllm", tensor_parallel=2, data_parallel=2)}, True),
        ({"engine": Engine("vllm", tensor_parallel=2, pipeline_parallel=2)}, False),
        (sglang(tensor_parallel=2, data_parallel=2), False),
    ],
    ids=["whole", "missing", "shared experts", "stages", "separate replicas"],
)
def test_an_all_to_all_with_no_group_needs_the_whole_world(trace, is_split):
    assert transfers(ranks(4, DISPATCH), **trace) == [10 * is_split] * 4


def test_an_all_to_all_with_no_group_needs_every_rank_to_agree():
    lines = ranks(4, DISPATCH)
    lines[3].call(2).ran(910, 920, DISPATCH)
    assert transfers(lines) == [0] * 4


@pytest.mark.parametrize(("offset", "transfer"), [(0, 20), (100, 0)])
@pytest.mark.parametrize("groups", [[], [Group("ep", (0, 1))]])
def test_steps_that_overlap_by_one_pass_are_not_paired(groups, offset, transfer):
    """An idle pass has no label, and falls to the step before it."""
    lines = [Timeline(pid=n + 1, rank=n, groups=groups).label(0).call(1) for n in range(2)]
    for line, first in zip(lines, (100, 100 + offset), strict=True):
        for start in (first, first + 100):
            line.ran(start, start + 10, DISPATCH, group=len(groups) - 1)
    assert transfers(lines) == [transfer] * 2


def test_replicas_on_different_hosts_are_not_paired():
    lines = ranks(2, DISPATCH, groups=[(0, 1)])
    for number, line in enumerate(lines):
        line.process |= {"host": f"node{number}", "group": number}
    assert transfers(lines) == [0, 0]


def test_a_collective_of_several_operations_is_one_meeting():
    told = {"collective": Collective.ALLREDUCE, "collective_call": 1}
    early = Timeline(pid=1).label(0).call(1).ran(100, 160, "a", **told).ran(165, 170, "b", **told)
    late = Timeline(pid=2).label(0).call(1).ran(148, 150, "a", **told).ran(152, 170, "b", **told)
    fields = ["comm_transfer_ns", "comm_wait_ns", "collectives_matched", "collectives_last"]
    fields += ["allreduce_transfer_ns", "allreduces_last"]
    found = [list(pick(row, fields).values()) for row in steps(early, late)]
    assert found == [[20, 45, 1, 0, 20, 0], [20, 0, 1, 1, 20, 1]]
    matched = analysis_of(early, late).match_collectives()
    assert [own.transfer.tolist() for own in matched.values()] == [[15, 5], [2, 18]]
    assert matched[0].last_rank.tolist() == [1, 1]


def test_collectives_whose_operations_interleave_are_kept_apart():
    def replay(pid, *spans):
        line = Timeline(pid=pid).label(0).call(1, kind=CallKind.GRAPH)
        for call, start, end in spans:
            line.ran(start, end, "a", call, collective=Collective.ALLREDUCE, collective_call=call)
        return line

    woven = replay(1, (1, 100, 110), (2, 105, 150), (1, 120, 130), (2, 160, 170))
    matched = analysis_of(woven, replay(2, (1, 118, 130), (2, 140, 170))).match_collectives()
    assert matched[0].transfer_of_operations().tolist() == [2, 20, 10, 10]
    assert matched[1].transfer.tolist() == [12, 30]


def test_a_fused_kernel_is_never_split():
    lines = ranks(2, "kernel_cake_blackwell_gemm_allreduce_oneshot_n16_bf16_ws8", groups=[(0, 1)])
    for number, line in enumerate(lines):
        line.call(2).ran(945 - number, 950, ALLREDUCE, group=0)
    assert transfers(lines) == [5, 5]


def test_a_copy_to_another_stage_is_communication():
    line = Timeline().label(0).call(1).ran(10, 20)
    line.call(2).ran(20, 50, "copy", kind=OperationKind.MEMORY, collective=Collective.SENDRECV)
    line.call(3).ran(50, 55, "copy", kind=OperationKind.MEMORY)
    (row,) = steps(line)
    assert (row["compute_ns"], row["comm_unsplit_ns"], row["memory_ns"]) == (10, 30, 5)
