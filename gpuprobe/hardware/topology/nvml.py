"""What NVML knows. Any call may hang or crash, so only the survey's own process imports this."""

from collections import Counter
from itertools import combinations
from typing import Any

import pynvml

from gpuprobe.model.topology import InstalledGpu, Link, Pair, Topology

# NVML's numbers. pynvml has renamed some, and made a tuple of the first capability.
_READ, _WRITE, _NVLINK = 0, 1, 2
_P2P_STATUSES = dict(enumerate(("OK", "CNS", "GNS", "TNS", "DR", "NS")))
_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_GUEST_MODES = (1, 2)
_SWITCH = 2
_MOST_LANES = 32
_MOST_MEGAHERTZ, _MOST_BUS_BITS = 100_000, 1 << 16
_BUSY_PERCENT = 50
# A GPU that only drives a display may be well utilised in a state that slows its link.
_LAST_WORKING_STATE, _UNKNOWN_STATE = 2, 32


def _ask(name: str, *arguments: object) -> Any:
    """None for what is not supported, or fails."""
    try:
        answer = getattr(pynvml, f"nvml{name}")(*arguments)
    except Exception:  # Not only NVMLError: a driver older than pynvml raises others.
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def read_nvml() -> Topology:
    try:
        pynvml.nvmlInit()
        handles = _handles(pynvml.nvmlDeviceGetCount())
    except Exception as error:
        return Topology(nvml_error=str(error))
    gpus = {
        i: _gpu(i, handle) if handle else InstalledGpu(i, is_lost=True)
        for i, handle in handles.items()
    }
    peers = {i: _nvlink_peers(handle) for i, handle in handles.items() if handle}
    pairs = [
        _pair((a, b), handles[a], handles[b], _nvlinks(peers[a], peers[b], gpus[b].address))
        if handles[a] and handles[b]
        else Pair((a, b))
        for a, b in combinations(handles, 2)
    ]
    cuda = _ask("SystemGetCudaDriverVersion")
    return Topology(
        driver=_ask("SystemGetDriverVersion"),
        driver_cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        gpus=list(gpus.values()),
        pairs=pairs,
    )


def _handles(count: int) -> dict[int, Any]:
    """None for a lost GPU. One that is not ours, as under a cgroup, is left out as CUDA does."""
    handles, refusal = {}, None
    for index in range(count):
        try:
            handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                refusal = error
            else:
                handles[index] = None
    if refusal and not handles:
        raise refusal
    return handles


def _gpu(index: int, handle: Any) -> InstalledGpu:
    def ask(name: str) -> Any:
        return _ask(f"DeviceGet{name}", handle)

    def figure(name: str) -> int | None:
        value = ask(name)
        return value if value and value <= _MOST_LANES else None

    before = _is_busy(handle)
    link = Link(figure("CurrPcieLinkGeneration"), figure("CurrPcieLinkWidth"))
    mode, mig = ask("VirtualizationMode"), ask("MigMode")
    is_mig = None if mig is None else bool(mig[0])
    places = range((is_mig and ask("MaxMigDeviceCount")) or 0)
    instances = filter(None, (_ask("DeviceGetMigDeviceHandleByIndex", handle, i) for i in places))
    return InstalledGpu(
        index,
        name=ask("Name"),
        uuid=ask("UUID"),
        address=_address(ask("PciInfo")),
        link=link,
        maximum=Link(figure("GpuMaxPcieLinkGeneration"), figure("MaxPcieLinkWidth")),
        slot=Link(figure("MaxPcieLinkGeneration")),
        busy=before and _is_busy(handle),
        virtual=None if mode is None else mode in _GUEST_MODES,
        mig=is_mig,
        mig_uuids=list(filter(None, (_ask("DeviceGetUUID", one) for one in instances))),
        # An instance of a partitioned GPU has only a part of the bus.
        memory_bytes_per_s=None if is_mig else _memory_peak(handle),
    )


def _memory_peak(handle: Any) -> int | None:
    """For every kind of memory, NVML's clock is half a pin's data rate."""
    megahertz = _ask("DeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_MEM)
    bits = _ask("DeviceGetMemoryBusWidth", handle)
    is_known = 0 < (megahertz or 0) <= _MOST_MEGAHERTZ and 0 < (bits or 0) <= _MOST_BUS_BITS
    return 2 * megahertz * 10**6 * bits // 8 if is_known else None


def _is_busy(handle: Any) -> bool | None:
    state = _ask("DeviceGetPerformanceState", handle)
    if state is not None and _LAST_WORKING_STATE < state < _UNKNOWN_STATE:
        return False
    rates = _ask("DeviceGetUtilizationRates", handle)
    return None if rates is None else rates.gpu >= _BUSY_PERCENT


def _address(pci: Any) -> str | None:
    """As sysfs spells it."""
    return None if pci is None else f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _nvlink_peers(handle: Any) -> Counter[str | None] | None:
    """Active links by what is at their other end: an address, or "switch"."""
    states = [_ask("DeviceGetNvLinkState", handle, i) for i in range(pynvml.NVML_NVLINK_MAX_LINKS)]
    if set(states) == {None}:
        return None
    return Counter(
        "switch"
        if _ask("DeviceGetNvLinkRemoteDeviceType", handle, link) == _SWITCH
        else _address(_ask("DeviceGetNvLinkRemotePciInfo", handle, link))
        for link, is_active in enumerate(states)
        if is_active
    )


def _nvlinks(
    ours: Counter[str | None] | None, theirs: Counter[str | None] | None, address: str | None
) -> int | None:
    if ours is None or theirs is None or None in ours or (ours and address is None):
        return None
    return ours[address] + min(ours["switch"], theirs["switch"])


def _pair(indexes: tuple[int, int], first: Any, second: Any, nvlinks: int | None) -> Pair:
    def status(capability: int) -> str | None:
        return _P2P_STATUSES.get(_ask("DeviceGetP2PStatus", first, second, capability))

    # The engines decide by this status. NCCL wants both reads and writes.
    over_nvlink, access = status(_NVLINK), [status(_READ), status(_WRITE)]
    counted = None if nvlinks is None else nvlinks > 0
    refusals = [code for code in access if code not in ("OK", None)]
    # A driver that refuses P2P denies NVLink as well, though the links are up.
    nvlink = over_nvlink == "OK" if over_nvlink and not (refusals and counted) else counted
    return Pair(
        indexes,
        path=_PATHS.get(_ask("DeviceGetTopologyCommonAncestor", first, second)),
        nvlink=nvlink,
        nvlinks=0 if nvlink is False else nvlinks or None,
        p2p=refusals[0] if refusals else None if None in access else "OK",
    )
