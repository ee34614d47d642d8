"""What the kernel knows: the bridges above each GPU, NUMA nodes, ACS and the IOMMU."""

import os
import re
import struct
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from msgspec.structs import replace

from gpuprobe.model.topology import Bridge, InstalledGpu, Link, Pair, Topology

_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6, 128: 7}  # by GT/s
_WIDTHS = {str(width): width for width in (1, 2, 4, 8, 12, 16, 32)}
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
# QEMU's and VMware's bridges, whose links and ACS are made up.
_EMULATORS = ("0x1b36", "0x15ad")
_IOMMU_MODES = {"identity": "passthrough", "DMA": "translated", "DMA-FQ": "translated"}
_CONFIG_BYTES, _FIRST_EXTENDED_CAPABILITY, _ACS_CAPABILITY = 4096, 0x100, 0x0D
# Request redirect, completion redirect and egress control. Source validation diverts nothing.
_ACS_REDIRECTS = 0x04 | 0x08 | 0x20


def _devices() -> Path:
    return Path(os.environ.get("GPUPROBE_SYSFS") or "/sys", "bus/pci/devices")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def add_sysfs(topology: Topology) -> Topology:
    """Fills in what NVML left unknown. If NVML told nothing, the GPUs are those on the bus."""
    devices, addresses = _devices(), []
    with suppress(OSError):
        addresses = sorted(os.listdir(devices))
    if topology.nvml_error:
        found = [address for address in addresses if _is_gpu(devices / address)]
        topology.gpus = [
            InstalledGpu(index, address=address) for index, address in enumerate(found)
        ]
        topology.pairs = [Pair(indexes) for indexes in combinations(range(len(found)), 2)]
    bridges: dict[Path, Bridge] = {}
    placed = [gpu for gpu in topology.gpus if gpu.address and _is_gpu(devices / gpu.address)]
    for gpu in placed:
        _place(gpu, (devices / str(gpu.address)).resolve(), bridges)
    if not addresses:
        topology.sysfs_error = f"{devices} is hidden or empty"
    elif absent := sum(not gpu.is_lost for gpu in topology.gpus) - len(placed):
        topology.sysfs_error = f"{absent} of the GPUs could not be found in {devices}"
    by_index = {gpu.index: gpu for gpu in topology.gpus}
    for pair in topology.pairs:
        pair.path = pair.path or _path(*(by_index[index] for index in pair.gpus))
    vendor = re.search(r"^vendor_id\s*: (\S+)", _first_processor(), re.MULTILINE)
    topology.cpu_vendor = vendor[1] if vendor else None
    return topology


def _first_processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        return file.read(1024)
    return ""


def _is_gpu(device: Path) -> bool:
    return _read(device / "vendor") == _NVIDIA and _read(device / "class")[:4] == _DISPLAY_CLASS


def _link(device: Path, which: str) -> Link:
    speed = re.match(r"\d+(\.\d+)?", _read(device / f"{which}_link_speed"))
    generation = _GENERATIONS.get(float(speed[0])) if speed else None
    return Link(generation, _WIDTHS.get(_read(device / f"{which}_link_width")))


def _either(first: Link, second: Link) -> Link:
    return Link(first.generation or second.generation, first.width or second.width)


def _lesser(first: int | None, second: int | None) -> int | None:
    return min(first, second) if first and second else None


def _place(gpu: InstalledGpu, device: Path, known: dict[Path, Bridge]) -> None:
    gpu.link = _either(gpu.link, _link(device, "current"))
    gpu.maximum = _either(_link(device, "max"), gpu.maximum)
    node = _read(device / "numa_node")
    gpu.numa_node = int(node) if node.isdecimal() else None
    gpu.cpus = _read(device / "local_cpulist") or None
    above = [folder for folder in reversed(device.parents) if _ADDRESS.fullmatch(folder.name)]
    root = (above[0] if above else device).parent.name
    if not re.fullmatch(r"pci[0-9a-f:]+", root):
        return  # A sandbox may list devices without their tree.
    gpu.root_bus, gpu.iommu = root, _iommu(device)
    if any(_read(folder / "vendor") in _EMULATORS for folder in above):
        gpu.virtual = True
    for folder in above:
        if folder not in known:
            known[folder] = Bridge(folder.name) if gpu.virtual else _bridge(folder)
    gpu.bridges = [known[folder] for folder in above]
    if gpu.bridges:
        port, card = gpu.bridges[-1].maximum, gpu.maximum
        most = Link(_lesser(port.generation, card.generation), _lesser(port.width, card.width))
        gpu.slot = _either(gpu.slot, most)
        gpu.narrowest_bridge = _narrowest(gpu, gpu.bridges)


def _bridge(folder: Path) -> Bridge:
    return Bridge(folder.name, _link(folder, "current"), _link(folder, "max"), _acs(folder))


def _narrowest(gpu: InstalledGpu, bridges: list[Bridge]) -> Bridge | None:
    """Unless the GPU is busy, a link counts at the speed that both its ends allow."""
    # Bridges alternate: a port, then the switch that is plugged into it, which shares its link.
    ends = [*(bridge.maximum.generation for bridge in bridges), gpu.slot.generation]
    loaded = []
    for place in range(0, len(bridges), 2):
        port = bridges[place]
        generation = port.link.generation if gpu.busy else _lesser(*ends[place : place + 2])
        loaded.append(replace(port, link=Link(generation, port.link.width)))
    if not all(bridge.link.capacity for bridge in loaded):
        return None
    return min(reversed(loaded), key=lambda bridge: bridge.link.capacity or 0)


def _iommu(device: Path) -> str:
    if not os.path.lexists(device / "iommu_group"):
        return "off"
    return _IOMMU_MODES.get(_read(device / "iommu_group/type"), "on")


def _acs(bridge: Path) -> str | None:
    """Without CAP_SYS_ADMIN the kernel gives only the first 64 bytes, and no error."""
    try:
        with (bridge / "config").open("rb", buffering=0) as file:
            offset = _FIRST_EXTENDED_CAPABILITY
            # Only the list is read: some devices misbehave when all their registers are.
            for _ in range(_CONFIG_BYTES // 8):
                header, _, control = struct.unpack("<IHH", os.pread(file.fileno(), 8, offset))
                if header == 0xFFFFFFFF:
                    return None
                if header & 0xFFFF == _ACS_CAPABILITY:
                    return "on" if control & _ACS_REDIRECTS else "off"
                offset = header >> 20 & 0xFFC
                if offset < _FIRST_EXTENDED_CAPABILITY:
                    return "absent"
    except (OSError, struct.error):
        pass
    return None


def _path(first: InstalledGpu, second: InstalledGpu) -> str | None:
    if first.bridges is None or second.bridges is None:
        return None
    ours, theirs = ({bridge.address for bridge in gpu.bridges or ()} for gpu in (first, second))
    if ours & theirs:
        return "PIX" if len(ours ^ theirs) <= 2 else "PXB"
    if first.root_bus == second.root_bus:
        return "PHB"
    if None in (first.numa_node, second.numa_node):
        return None
    return "NODE" if first.numa_node == second.numa_node else "SYS"
