"""When an engine uses its own allreduce and not NCCL's, as of vLLM 0.35 and SGLang 0.5.23."""

from collections.abc import Iterator

from gpuprobe.hardware.doctor.result import CustomAllreduce, Finding, Use
from gpuprobe.model.topology import Topology

_VLLM_SIZES = (2, 4, 6, 8, 16)
_SGLANG_MOST = 8  # Beyond this, it depends on the GPU.
_PCIE_IPC_SIZES = (2, 4, 8)


def custom_allreduce(topology: Topology, uses_uuids: bool) -> list[CustomAllreduce]:
    """An engine takes the first GPUs that it sees."""
    indexes = [gpu.index for gpu in topology.gpus]
    sizes = sorted({size for size in (2, 4, 8, len(indexes)) if 1 < size <= len(indexes)})
    groups = {size: topology.only(indexes[:size]) for size in sizes}
    return [
        CustomAllreduce(indexes[:size], _vllm(group), _sglang(group, uses_uuids))
        for size, group in groups.items()
    ]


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


def _vllm(group: Topology) -> Use:
    use = _by_links(group)
    if use.on is not False and len(group.gpus) not in _VLLM_SIZES:
        return Use(False, f"it has no kernel for {len(group.gpus)} GPUs")
    return use


def _sglang(group: Topology, uses_uuids: bool) -> Use:
    use = _by_links(group)
    if uses_uuids and use.on is not False:
        return Use(False, "its set-up fails on UUIDs in CUDA_VISIBLE_DEVICES; give indexes")
    if len(group.gpus) == 2 and group.pairs[0].lacks_p2p:
        return Use(None, "it assumes P2P, and there is none; give --enable-p2p-check")
    if use.on and len(group.gpus) > _SGLANG_MOST:
        return Use(None, f"beyond {_SGLANG_MOST} GPUs it depends on their model")
    return use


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
        advice = (
            "Recent releases can use FlashInfer's PCIe allreduce, which needs P2P: try "
            "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC=1 or SGLANG_ENABLE_PCIE_IPC_ALLREDUCE=1, and "
            "compare recordings with and without it."
        )
    sizes = " and ".join(str(len(group.gpus)) for group in off)
    message = (
        f"At TP={sizes}, vLLM's and SGLang's custom allreduce will be off, since "
        f"{off[-1].vllm.reason}. NCCL does the allreduces."
    )
    yield Finding("custom-allreduce-off", "info", message, advice, largest)
