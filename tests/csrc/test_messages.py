"""A collective's kind, size and group, from its call through the stand-in to its kernel's row."""

import pytest

from gpuprobe.engines.native import COLLECTIVES
from gpuprobe.model.kernels.collectives import Collective
from tests.support.common import column, steps_of
from tests.support.engine_hooks import marked_collectives

CUSTOM = "cross_device_reduce_1stage"
TP, EP = ("tp", 0, 1), ("ep", 0, 1, 2, 3)
MODEL = f"""
    from gpuprobe.engines.native import recorder
    recorder().facts(groups=[dict(name="tp", ranks=[0, 1]), dict(name="ep", ranks=[0, 1, 2, 3])])
    def model():
        for size in 4096, 5 << 30:
            gpu.kernel("gemm")
            with gpu.collective("allreduce", size, 0):
                gpu.memory()
                gpu.kernel({CUSTOM!r})
        with gpu.collective("all_to_all", 640, 1):
            gpu.kernel("first_half"), gpu.kernel("second_half")
    def captured(work, nodes):
        return gpu.driver.standin_instantiate(gpu.capture(work)), nodes
    """


def one_pass(number):
    first = 3 * number
    return [
        (CUSTOM, "allreduce", 4096, TP, first),
        (CUSTOM, "allreduce", 5 << 30, TP, first + 1),
        *[(name, "all_to_all", 640, EP, first + 2) for name in ("first_half", "second_half")],
    ]


def test_the_hooks_number_kinds_as_the_model_does():
    assert {name: Collective[name.upper()] for name in COLLECTIVES} == COLLECTIVES


def test_each_call_has_its_own_size_and_group_whether_eager_or_replayed(record):
    program = """
    graph = captured(model, 8)
    with step("decode"):
        gpu.replay(graph), model()
        with gpu.collective("allgather", 1, 0):
            gpu.replay(graph)
    """
    assert marked_collectives(record(MODEL + program)) == one_pass(0) + one_pass(1) + one_pass(2)


def test_marks_stay_on_their_rows_over_many_buffers_and_frames(record):
    program = """
    with step("decode"):
        for size in range(6000):
            gpu.kernel("gemm")
            with gpu.collective("allgather", size, 0):
                gpu.kernel("gather")
    """
    marked = marked_collectives(record(MODEL + program))
    assert marked == [("gather", "allgather", size, TP, size) for size in range(6000)]


@pytest.mark.parametrize("how", ["cloned-silently", "numbered-by-graph", "renumbered"])
def test_a_false_belief_about_nodes_gives_replays_no_marks_and_leaves_eager_ones(record, how):
    program = """
    first, second = captured(model, 8), captured(model, 8)
    with step("decode"):
        model(), gpu.replay(first), gpu.replay(second)
    """
    assert marked_collectives(record(MODEL + program, env={"STANDIN_NODES": how})) == one_pass(0)


@pytest.mark.parametrize("old_payload", [False, True])
def test_without_hooks_nccls_ranges_size_every_kind(record, old_payload):
    program = f"""
    def nccl(kernel, **calls):
        for call, size in calls.items():
            gpu.nccl_range(size, {old_payload}, call=call)
        gpu.kernel("gemm"), gpu.kernel("ncclDevKernel_" + kernel)
    def work():
        nccl("AllReduce_Sum", AllReduce=1), nccl("AllGather_RING", AllGather=2)
        nccl("ReduceScatter_Sum", ReduceScatter=3), nccl("Broadcast_RING", Broadcast=4)
        nccl("SendRecv", Send=2, Recv=3), nccl("SendRecv", AlltoAll=6), nccl("Generic", AllGather=7)
        # No range tells of any of these kernels.
        nccl("Generic", AllGather=8, AllReduce=9), nccl("AllReduce_Sum", AllGather=10)
        nccl("AllGather_RING")
    graph = captured(work, 20)
    with step("decode"):
        work(), gpu.replay(graph)
    """
    kinds = [
        "allreduce",
        "allgather",
        "reduce_scatter",
        "other",
        "sendrecv",
        "all_to_all",
        "allgather",
    ]
    expected = [(kind, size, None) for size, kind in enumerate(kinds, 1)]
    assert [one[1:4] for one in marked_collectives(record(MODEL + program))] == expected * 2


def test_calls_nest_and_only_a_call_that_copies_marks_its_copies(record):
    program = """
    with step("decode"):
        with gpu.collective("allreduce", 8, 0), gpu.collective("allreduce", 9):
            gpu.kernel("inner")
        with gpu.collective("sendrecv", group=1):
            for size in 10, 11:
                gpu.nccl_range(size, call="Recv"), gpu.kernel("ncclDevKernel_SendRecv")
            with gpu.collective("allgather", 12, 0):
                gpu.kernel("gather")
            gpu.memory()
        with gpu.collective("sendrecv", 13, 7, by_copy=True):
            gpu.memory()
        gpu.memory()
    """
    assert marked_collectives(record(MODEL + program)) == [
        ("inner", "allreduce", 8, TP, 0),
        ("ncclDevKernel_SendRecv", "sendrecv", 10, EP, 1),
        ("ncclDevKernel_SendRecv", "sendrecv", 11, EP, 2),
        ("gather", "allgather", 12, TP, 3),
        ("copy", "sendrecv", 13, None, 4),
    ]


@pytest.mark.parametrize("timing", ["off", "full"])
def test_timed_and_untimed_steps_count_alike(record, timing):
    program = """
    def work():
        model()
        with gpu.collective("allreduce", 100, 0):
            gpu.kernel("first_half"), gpu.kernel("second_half")
        with gpu.collective("allgather", 7, 0):
            gpu.kernel("ncclDevKernel_Generic"), gpu.kernel("at::native::elementwise_kernel")
        gpu.nccl_range(1000), gpu.kernel("ncclDevKernel_Generic")
    graph = captured(work, 13)
    with step("decode"):
        work()
    with step("decode"):
        gpu.replay(graph)
    """
    rows = steps_of(record(MODEL + program, "--timing", timing))
    counts = [column(rows, name) for name in ("collectives", "allreduces", "allreduce_bytes")]
    assert counts == [[6] * 2, [4] * 2, [4096 + (5 << 30) + 1100] * 2]
