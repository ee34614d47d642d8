"""Test fixture: a MoE on the CPU, a list of each rank's tensors, and launches on the stand-in."""

import json
import os
import sys
import time
from functools import cache
from pathlib import Path


def run_experts():
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.v1.worker.cpu_worker import CPUWorker

    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight.clone()
    cpu_moe.cpu_fused_moe = lambda output, *_: output.zero_()
    if "STANDIN" in os.environ:
        _launch_kernels(cpu_moe, CPUWorker)


def list_tensors():
    from vllm.v1.worker.cpu_worker import CPUWorker

    def save(worker):
        sizes = {name: one.nbytes for name, one in worker.get_model().named_parameters()}
        Path(os.environ["TEST_MODEL"], f"rank-{worker.rank}.json").write_text(json.dumps(sizes))

    _follow(CPUWorker, "load_model", save)


def _follow(owner, name, then):
    original = getattr(owner, name)

    def followed(*arguments, **options):
        result = original(*arguments, **options)
        then(*arguments[:1])
        return result

    setattr(owner, name, followed)


@cache
def _gpu():
    sys.path.append(str(Path(__file__).resolve().parents[4]))
    from tests.standin.gpu import Gpu

    return Gpu(start=time.time_ns())


def _launch_kernels(cpu_moe, worker):
    """Each step runs the model eager, and then replays a graph of it."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.v1.attention.backends.cpu_attn import ops
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner

    graphs = []

    def launches(name):
        return lambda *_: _gpu().kernel(name)

    def capture_model(runner):
        before = _gpu().launches
        _gpu().begin_capture()
        runner._dummy_run(1)
        graphs.append((_gpu().end_capture(), _gpu().launches - before))

    _follow(ops, "cpu_attention_with_kv_cache", launches("attend"))
    _follow(ops, "cpu_attn_reshape_and_cache", launches("store"))
    _follow(cpu_moe, "cpu_fused_moe", launches("moe"))
    _follow(CpuCommunicator, "all_reduce", launches("unheard_of"))
    _follow(CpuCommunicator, "all_gather", launches("unheard_of"))
    _follow(UnquantizedLinearMethod, "apply", launches("gemm"))
    _follow(CPUModelRunner, "sample_tokens", lambda _: graphs and _gpu().replay(graphs[0]))
    CPUModelRunner.capture_model = capture_model
    _follow(worker, "compile_or_warm_up_model", lambda one: one.model_runner.capture_model())
