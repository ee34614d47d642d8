"""When an engine uses its own allreduce and not NCCL's."""

from collections.abc import Iterator

from gpuprobe.engines.known import ENGINES
from gpuprobe.engines.traits import Traits
from gpuprobe.hardware.doctor.result import CustomAllreduce, Finding, Use
from gpuprobe.model.topology import Topology

# Those that the result has a field for.
_ENGINES = {name: one for name, one in ENGINES.items() if name in CustomAllreduce.__struct_fields__}
_PCIE_IPC_SIZES = (2, 4, 8)


def custom_allreduce(topology: Topology, uses_uuids: bool) -> list[CustomAllreduce]:
    """An engine takes the first GPUs that it sees."""
    indexes = [gpu.index for gpu in topology.gpus]
    sizes = sorted({size for size in (2, 4, 8, len(indexes)) if 1 < size <= len(indexes)})
    groups = {size: topology.only(indexes[:size]) for size in sizes}
    return [
        CustomAllreduce(
            indexes[:size], **{name: _use(one, group, uses_uuids) for name, one in _ENGINES.items()}
        )
        for size, group in groups.items()
    ]


def _use(engine: Traits, group: Topology, uses_uuids: bool) -> Use:
    allowed, gpus = _by_links(group), len(group.gpus)
    pair_lacks_p2p = gpus == 2 and bool(group.pairs[0].lacks_p2p)
    own = engine.custom_allreduce(gpus, allowed.on, pair_lacks_p2p, uses_uuids)
    return Use(*own) if own else allowed


def _by_links(group: Topology) -> Use:
    if any(gpu.mig for gpu in group.gpus):
        return Use(False, "MIG instances have no P2P")
    if len(group.gpus) > 2 and any(pair.nvlink is False for pair in group.pairs):
        return Use(False, "more than two GPUs need NVLink between every pair")
    if any(pair.lacks_p2p for pair in group.pairs):
        return Use(False, "there is no P2P")
    if group.is_all_nvlink:
        return Use(True, "NVLink joins every pair")
    if len(group.gpus) > 2:
        return Use(None, "it needs NVLink between every pair, which is not known")
    if group.pairs[0].p2p is None:
        return Use(None, "it needs P2P, which is not known")
    return Use(True, "two GPUs need only P2P")


def custom_allreduce_findings(
    topology: Topology, groups: list[CustomAllreduce]
) -> Iterator[Finding]:
    off = [group for group in groups if group.vllm.on is False and group.sglang.on is False]
    if not off:
        return
    advice = None
    largest = off[-1].gpus
    pairs = topology.only(largest).pairs
    if len(largest) in _PCIE_IPC_SIZES and not any(pair.lacks_p2p for pair in pairs):
        switches = [f"{one.pcie_allreduce_variable}=1" for one in _ENGINES.values()]
        advice = (
            "Recent releases can use FlashInfer's PCIe allreduce, which needs P2P: try "
            f"{' or '.join(switches)}, and compare recordings with and without it."
        )
    sizes = " and ".join(str(len(group.gpus)) for group in off)
    message = (
        f"At TP={sizes}, vLLM's and SGLang's custom allreduce will be off, since "
        f"{off[-1].vllm.reason}. NCCL does the allreduces."
    )
    yield Finding("custom-allreduce-off", "info", message, advice, largest)
