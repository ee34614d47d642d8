"""How the GPUs reach one another, and what stands in the way of P2P."""

from collections.abc import Iterator, Mapping

from gpuprobe.hardware.doctor.result import SWEEP, Finding, gpus_text
from gpuprobe.hardware.doctor.variables import p2p_level
from gpuprobe.model.topology import PATHS, SWITCH_PATHS, Pair, Topology
from gpuprobe.util.words import counted, some_of

_P2P_REFUSALS = {
    "CNS": "the chipset does not support it",
    "GNS": "the GPU does not support it",
    "TNS": "the topology does not support it",
    "DR": "a driver setting turns it off",
}
_MEASURE_FIRST = f"Use {SWEEP} to check whether P2P hangs or is slow here. Only then"


def _gpus_of(pairs: list[Pair]) -> list[int]:
    return sorted({index for pair in pairs for index in pair.gpus})


def _share(pairs: list[Pair], topology: Topology) -> str:
    whole = len(topology.pairs)
    if len(pairs) == whole:
        return "the two GPUs" if whole == 1 else f"all {whole} pairs"
    return f"{len(pairs)} of {counted(whole, 'pair')}"


def peer_findings(topology: Topology, variables: Mapping[str, str]) -> Iterator[Finding]:
    over_pcie = [pair for pair in topology.pairs if not pair.nvlink]
    may_p2p = [pair for pair in over_pcie if not pair.lacks_p2p]
    yield from _acs(topology, may_p2p)
    yield from _iommu(topology, may_p2p)
    yield from _no_p2p(topology)
    yield from _through_host(topology, [p for p in may_p2p if p.nvlink is False], variables)
    if crossing := [p for p in over_pcie if p.nvlink is False and _crosses_nodes(p, topology)]:
        yield Finding(
            "across-sockets",
            "info",
            f"Traffic between {_share(crossing, topology)} crosses NUMA nodes (SYS), the slowest "
            "path on a host.",
            _nearer_group(topology),
            _gpus_of(crossing),
        )
    if sliced := [gpu.index for gpu in topology.gpus if gpu.mig]:
        message = f"{gpus_text(sliced)}: MIG is on. Its instances have no P2P between GPUs."
        advice = "Use whole GPUs for tensor parallelism."
        yield Finding("mig", "info", message, advice, sliced)


def _crosses_nodes(pair: Pair, topology: Topology) -> bool:
    """Some drivers say SYS between the host bridges of one NUMA node."""
    first, second = (gpu.numa_node for gpu in topology.gpus if gpu.index in pair.gpus)
    return pair.path == "SYS" and (first is None or first != second)


def _nearer_group(topology: Topology) -> str | None:
    near = {
        pair.gpus
        for pair in topology.pairs
        if pair.nvlink or (pair.path and not _crosses_nodes(pair, topology))
    }
    groups: list[list[int]] = []
    for index in sorted(gpu.index for gpu in topology.gpus):
        group = next((g for g in groups if all((other, index) in near for other in g)), None)
        if group is None:
            groups.append(group := [])
        group.append(index)
    named = [gpus_text(group) for group in groups if len(group) > 1]
    if not named:
        return None
    return f"If the model fits, keep each tensor-parallel group within {' or '.join(named)}."


def _no_p2p(topology: Topology) -> Iterator[Finding]:
    if any(gpu.mig for gpu in topology.gpus):
        return
    refused = [pair for pair in topology.pairs if pair.lacks_p2p]
    if not refused:
        return
    reasons = sorted({_P2P_REFUSALS.get(p.p2p or "", "not supported") for p in refused})
    is_broken = any(pair.nvlink for pair in refused)
    yield Finding(
        "no-p2p",
        "warning" if is_broken else "info",
        f"The driver offers no P2P between {_share(refused, topology)} ({'; '.join(reasons)})"
        + (", though NVLink joins some." if is_broken else ", so NCCL copies through host memory."),
        "Check `nvidia-smi nvlink --status`, and the fabric manager."
        if is_broken
        else (
            f"No NCCL variable can add P2P. {SWEEP} shows what tuning the protocol and channels "
            "can gain."
        ),
        _gpus_of(refused),
    )


def _through_host(
    topology: Topology, pairs: list[Pair], variables: Mapping[str, str]
) -> Iterator[Finding]:
    chosen = p2p_level(variables)
    may_be_amd = topology.cpu_vendor in (None, "AuthenticAMD")
    if chosen is None and len(topology.gpus) == 2 and may_be_amd:
        return  # NCCL makes an exception for these.
    level = chosen or "PXB"
    allowed = PATHS[: PATHS.index(level) + 1] if level in PATHS else ()
    beyond = [pair for pair in pairs if pair.path and pair.path not in allowed]
    if beyond:
        rule = "By default NCCL 2.23 and later uses P2P only within PCIe switches, so it"
        yield Finding(
            "through-host-memory",
            "info",
            f"{'With the P2P level that is set, NCCL' if chosen else rule} copies through host "
            f"memory between {_share(beyond, topology)}.",
            f"Measure NCCL_P2P_LEVEL=SYS and other settings with {SWEEP}.",
            _gpus_of(beyond),
        )


def _acs(topology: Topology, pairs: list[Pair]) -> Iterator[Finding]:
    if topology.acs != "on" or not pairs:
        return
    above = {gpu.index: gpu.bridges or [] for gpu in topology.gpus}
    # Only the ports below the switch that two GPUs share can divert traffic from a shorter way.
    ports, diverted = set(), []
    for pair in (pair for pair in pairs if pair.path in SWITCH_PATHS):
        ours, theirs = ({b.address for b in above[i] if b.acs == "on"} for i in pair.gpus)
        if ours ^ theirs:
            ports |= ours ^ theirs
            diverted.append(pair)
    if not diverted:
        message = "ACS is on, but only where traffic between these GPUs reaches the CPU anyway."
        yield Finding("acs", "info", message)
        return
    yield Finding(
        "acs",
        "warning",
        f"ACS is on at {counted(len(ports), 'switch port')} ({some_of(sorted(ports), 2)}). It "
        f"sends P2P between {_share(diverted, topology)} up to the CPU and back, which is slow and "
        "can hang.",
        f"{_MEASURE_FIRST} turn ACS off for those ports, in the BIOS or with the kernel's "
        "`pci=disable_acs_redir=`. That weakens isolation: devices can then reach one another's "
        "memory unchecked. Leave it on if GPUs are passed to virtual machines.",
        _gpus_of(diverted),
        weakens_isolation=True,
    )


def _iommu(topology: Topology, pairs: list[Pair]) -> Iterator[Finding]:
    peers = _gpus_of(pairs)
    translated = [
        gpu.index
        for gpu in topology.gpus
        if gpu.iommu == "translated" and gpu.index in peers and not gpu.virtual
    ]
    if translated:
        yield Finding(
            "iommu",
            "warning",
            f"The IOMMU translates the addresses of {gpus_text(translated)}. CUDA does not support "
            "P2P over PCIe that way on bare metal: it can hang, or be slow.",
            f"{_MEASURE_FIRST} boot with `iommu=pt`, or with the IOMMU off. Either weakens "
            "isolation: a device can then reach all of memory. NCCL_P2P_DISABLE=1 avoids P2P in "
            "NCCL, and weakens nothing.",
            translated,
            weakens_isolation=True,
        )


def peer_caveats(topology: Topology) -> Iterator[str]:
    if topology.sysfs_error:
        yield (
            f"{topology.sysfs_error}, as in some containers, so bridges, NUMA nodes, ACS and the "
            "IOMMU are not known. Run on the host, or mount its /sys and set GPUPROBE_SYSFS."
        )
    if any(gpu.virtual for gpu in topology.gpus):
        yield "This is a virtual machine: the host's bridges, ACS and IOMMU cannot be seen from it."
    elif topology.pairs and any(bridge.acs is None for bridge in topology.bridges):
        yield (
            "ACS could not be read on some bridges: the kernel shows it only to root, and in a "
            "container only with CAP_SYS_ADMIN. Run `gpuprobe doctor` as root."
        )
    if topology.pairs and any(gpu.iommu == "on" and not gpu.virtual for gpu in topology.gpus):
        yield "The kernel does not say whether the IOMMU translates. See `dmesg | grep -i iommu`."
    if any(pair.p2p is None for pair in topology.pairs):
        yield "NVML did not say whether every pair has P2P."
    elif any(pair.p2p == "OK" and not pair.nvlink for pair in topology.pairs):
        yield (
            "P2P support is only what the driver reports. `gpuprobe allreduce` tests it, and "
            "checks the results."
        )
