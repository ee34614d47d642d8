"""Which collectives the hooks mark, and what they say of the engine's own allreduce."""

import pytest

from tests.support.common import as_json, column, steps_of
from tests.support.engine_hooks import WORKER, facts_in, marked_collectives, server_of
from tests.support.recordings import caveats

FAKES = "from tests.support.programs import fake_collectives as fake\nsized = fake.Tensor\n"
VLLM = (
    WORKER
    + FAKES
    + """
def started(worker, mode="VLLM_COMPILE"):
    worker.vllm_config.compilation_config.mode = Fields(name=mode)
    worker.start()
    return lambda: worker.serve(scheduled(cached=[(1, 2)]), "NONE", 1)
"""
)


def own_allreduce(folder):
    engine = as_json("report", folder)["engine"]
    return tuple(engine[f"custom_allreduce{part}"] for part in ("", "_max_bytes", "_off_because"))


def test_vllm_marks_its_communicators_and_libraries_in_graphs_and_eager_steps(record, site):
    program = """
import inspect
groups = fake.vllm_groups(gpu, 3, world=[0, 1, 2, 3], tp=[2, 3], pp=[3], dp=[1, 3], ep=[0, 1, 2, 3])
deep_ep, flashinfer = fake.libraries(gpu)
tp, dp, buffer = groups.tp.device_communicator, groups.dp.device_communicator, deep_ep.Buffer()
def model():
    assert tp.all_reduce(given := sized(64)) is given
    tp.all_reduce(input_="no tensor"), tp.custom_all_gather(sized(1))
    dp.all_gatherv([sized(10), sized(20)])
    flashinfer.allreduce_fusion(input=sized(96), workspace=Fields(world_size=2))
    for sum_of_experts in {"residual_in": None, "residual_out": sized(12)}, {}:
        flashinfer.allreduce_fusion(
            sized(96), Fields(world_size=2), expanded_idx_to_permuted_idx=[], **sum_of_experts
        )
    *_, hook = buffer.low_latency_dispatch((sized(30), sized(2)), None)
    gpu.kernel("gemm"), hook()
graphs = []
capture.graph = lambda *_: graphs.append((gpu.driver.standin_instantiate(gpu.capture(model)), 10))
forward = lambda: (gpu.replay(graphs[-1]), model())
started(Worker(forward, rank=1, replica=1, sizes=(2, 1, 2)))()
assert "use_fp8" in inspect.signature(buffer.low_latency_dispatch).parameters
"""
    folder = record(VLLM + program, env=site())
    tp, dp, ep = ("tp", 2, 3), ("dp", 1, 3), ("ep", 0, 1, 2, 3)
    assert [one[:4] for one in marked_collectives(folder)] == 2 * [
        *[("reduce", "allreduce", 64, tp), ("reduce", "allreduce", None, tp)],
        *[("gather", "allgather", 30, dp), ("fused", "allreduce", 96, tp)],
        *[("fused", "allreduce", 12, tp), ("fused", "allreduce", None, tp)],
        *[("send_half", "all_to_all", 32, ep), ("receive_half", "all_to_all", 32, ep)],
    ]
    assert own_allreduce(folder) == (True, 4095, None)
    assert "could not record" not in caveats(folder)


@pytest.mark.parametrize("timing", ["off", "full"])
def test_a_low_latency_calls_halves_are_one_unless_another_comes_between(record, site, timing):
    program = """
groups = fake.vllm_groups(gpu, 0, tp=[0, 1], ep=[0, 1])
buffer = fake.libraries(gpu)[0].Buffer()
send = lambda: buffer.low_latency_dispatch(sized(8), None)[-1]
def overlapped():
    first, second = send(), send()
    first(), second()
def parted():
    hook = send()
    groups.tp.device_communicator.all_reduce(sized(64)), hook()
worker = Worker()
serve = started(worker)
for worker.forward in lambda: send()(), overlapped, parted:
    serve()
"""
    folder = record(VLLM + program, "--timing", timing, env=site())
    assert column(steps_of(folder), "collectives") == [1, 4, 3]


def test_a_dense_replicas_groups_take_the_recordings_ranks_and_sizes_need_no_timing(record, site):
    program = """
groups = fake.vllm_groups(gpu, 1, tp=[0, 1])
forward = lambda: groups.tp.device_communicator.all_reduce(sized(64))
started(Worker(forward, rank=1, replica=2, sizes=(2, 1, 1)))()
"""
    folder = record(VLLM + program, "--timing", "off", env=site())
    (facts,) = facts_in(folder)
    assert (facts.rank, [group.ranks for group in facts.groups]) == (5, [(4, 5)])
    assert column(steps_of(folder), "allreduce_bytes") == [64]


def test_an_error_in_a_collective_reaches_the_engine_and_ends_the_mark(record, site):
    program = """
groups = fake.vllm_groups(gpu, 0, tp=[0, 1])
def forward():
    try:
        groups.tp.device_communicator.all_reduce(sized(64), "too many")
    except TypeError:
        gpu.kernel("gemm")
started(Worker(forward))()
"""
    folder = record(VLLM + program, env=site())
    assert (marked_collectives(folder), column(steps_of(folder), "kernel_launches")) == ([], [1])


def test_vllm_marks_what_passes_between_stages_by_nccl_or_by_copy_engine(record, site):
    program = """
groups = fake.vllm_groups(gpu, 1, pp=[0, 1, 2])
def forward():
    received = transport.recv(groups.pp)
    gpu.memory(), received.tensors
    transport.send({"hidden": 3, "residual": 2})
    groups.pp.isend_tensor_dict({"hidden": sized(8)})
worker = Worker(forward, rank=1, sizes=(1, 3, 1))
worker._pp_transport = transport = fake.copy_engine_transport(gpu)
serve = started(worker)
for _ in range(30):
    serve()
assert not vars(transport) and not vars(transport.copier), "the window is over"
"""
    pp = ("pp", 0, 1, 2)
    assert marked_collectives(record(VLLM + program, env=site()))[:5] == [
        ("copy", "sendrecv", 700, pp, 0),
        *[("copy", "sendrecv", 500, pp, 1)] * 2,
        ("ncclDevKernel_SendRecv", "sendrecv", 8, pp, 2),
        ("copy", "sendrecv", 700, pp, 3),
    ]


OFF = "ca_comm = Fields(disabled=True); fake.warn"


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        ("symm_mem_comm = Fields(disabled=False, max_size=9000)", (True, 9000, None)),
        ("ca_comm = None; parallel.disable_custom_all_reduce = True", (False, None, "flag")),
        ("ca_comm = Fields(disabled=False, mnnvl_only=True)", (False, None, "nodes")),
        (f"{OFF}('Custom allreduce is disabled because PCIe-only')", (False, None, "topology")),
        (f"{OFF}('Custom allreduce is disabled because P2P test failed')", (False, None, "p2p")),
        (f"{OFF}('Another thing is disabled because PCIe-only')", (False, None, None)),
    ],
)
@pytest.mark.slow_after_first
def test_vllm_says_why_its_own_allreduce_is_off(record, site, made, expected):
    program = f"""
groups = fake.vllm_groups(gpu, 0, tp=[0, 1])
class Starting(Worker):
    def init_device(self):
        super().init_device()
        parallel = self.vllm_config.parallel_config
        groups.tp.device_communicator.{made}
started(Starting(gpu.kernel, sizes=(2, 1, 1)))()
"""
    assert own_allreduce(record(VLLM + program, env=site())) == expected


def test_sglang_tells_attentions_group_from_the_whole_one(record):
    change = f"""{FAKES}
from tests.support.programs import fake_sglang
groups = fake.sglang_groups(gpu, 3, tp=[0, 1, 2, 3], attention_tp=[2, 3])
deep_ep, flashinfer = fake.libraries(gpu)
def model():
    groups.attention_tp._all_reduce_out_place(sized(64), "ca")
    groups.tp._all_gather_into_tensor(sized(400), sized(100))
    for size in 2, 4, 8:
        flashinfer.allreduce_fusion(input=sized(96), workspace=fake.Fields(world_size=size))
    deep_ep.Buffer().low_latency_dispatch(x=sized(30), topk_idx=None)
def capture_one_shape(self, size):
    return gpu.driver.standin_instantiate(gpu.capture(model)), 6
DecodeCudaGraphRunner.capture_one_shape = capture_one_shape
fake_sglang.launch = lambda kernels=0, graphs=(): [(gpu.replay(one), model()) for one in graphs]
"""
    program = "scheduler.serve(decode(2))"
    attention_dp = {"attention_dp": True, "dp_size": 2, "dp_rank": 1}
    folder = server_of(record)(program, change, tp_rank=3, tp_size=4, **attention_dp)
    attention, whole = ("attention_tp", 2, 3), (0, 1, 2, 3)
    assert [one[1:4] for one in marked_collectives(folder)] == 2 * [
        *[("allreduce", 64, attention), ("allgather", 100, ("tp", *whole))],
        *[("allreduce", 96, group) for group in (attention, ("tp", *whole), None)],
        ("all_to_all", 30, ("ep", *whole)),
    ]
    assert own_allreduce(folder) == (True, 4096, None)
    assert "could not record" not in caveats(folder) and "overstate" not in caveats(folder)
