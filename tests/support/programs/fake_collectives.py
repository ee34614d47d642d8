"""The engines' groups and the libraries that they call, with the names that the hooks look for."""

import logging
import sys
import weakref
from types import ModuleType
from types import SimpleNamespace as Fields


class Tensor:
    def __init__(self, nbytes):
        self.nbytes = nbytes


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


def module(name, **fields):
    sys.modules[name] = made = ModuleType(name)
    vars(made).update(fields)
    return made


def _register(path, rank, make, groups):
    made = {name: make(rank=rank, ranks=r, world_size=len(r)) for name, r in groups.items()}
    module(path, _groups={f"{name}:0": weakref.ref(one) for name, one in made.items()})
    return Fields(**made)


def vllm_groups(gpu, rank, **groups):
    class Communicator:
        ca_comm = Fields(disabled=False, max_size=4096)

        def all_reduce(self, input_):
            gpu.kernel("reduce")
            return input_

        def all_gatherv(self, input_, dim=0, sizes=None):
            gpu.kernel("gather")

        def custom_all_gather(self, input_):
            gpu.kernel("traced")

    class Group(Plain):
        use_custom_op_call = True

        def isend_tensor_dict(self, tensors):
            for tensor in tensors.values():
                gpu.nccl_range(tensor.nbytes, call="Send")
                gpu.kernel("ncclDevKernel_SendRecv")

    def make(**place):
        return Group(device_communicator=Communicator(), **place)

    return _register("vllm.distributed.parallel_state", rank, make, groups)


def copy_engine_transport(gpu):
    class Received(Plain):
        def __getattribute__(self, name):
            if name == "tensors":
                for later in self._comm_postprocess:
                    later()
            return object.__getattribute__(self, name)

    class Copier:
        def copy(self, stream, layout, rows, seq):
            for _ in rows:
                gpu.memory()

    class Transport:
        copier = Copier()

        def send(self, rows):
            gpu.memory()  # into the local buffer
            self.copier.copy(None, dict.fromkeys(rows, Fields(row_bytes=100)), rows, 1)

        def recv(self, group):
            return Received(tensors={"hidden": Tensor(700)}, _comm_postprocess=[gpu.memory])

    return Transport()


def sglang_groups(gpu, rank, **groups):
    class Group(Plain):
        use_custom_allreduce = True
        ca_comm = Fields(disabled=False, max_size=4096)

        def _all_reduce_out_place(self, input_, outplace_all_reduce_method):
            gpu.kernel("reduce")

        def _all_gather_into_tensor(self, output, input):
            gpu.kernel("gather")

    return _register("sglang.srt.distributed.parallel_state", rank, Group, groups)


def libraries(gpu):
    class Buffer:
        def low_latency_dispatch(self, x, topk_idx, use_fp8=True):
            gpu.kernel("send_half")
            return x, None, lambda: gpu.kernel("receive_half")

    def allreduce_fusion(input, workspace, pattern=0, **tensors):
        gpu.kernel("fused")

    return module("deep_ep", Buffer=Buffer), module(
        "flashinfer.comm", allreduce_fusion=allreduce_fusion
    )


def warn(message):
    logging.getLogger("engine").warning(message)
