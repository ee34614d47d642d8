"""Synthetic hosts: the stand-in NVML's answers, and a sysfs tree laid out as the kernel's is."""

import os
import struct
from dataclasses import dataclass, field
from itertools import combinations

SPEEDS = {1: "2.5", 2: "5.0", 3: "8.0", 4: "16.0", 5: "32.0"}
ACS_ON, ACS_OFF, ACS_VALIDATES_ONLY = 0x1D, 0x00, 0x01
OK, CHIPSET_NOT_SUPPORTED, NOT_SUPPORTED = 0, 1, 5


def config_space(acs):
    """Error reporting comes first in the list, as on real ports. `acs` may be None."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x0001 | 1 << 16 | (0 if acs is None else 0x148 << 20))
    if acs is not None:
        struct.pack_into("<IHH", space, 0x148, 0x000D | 1 << 16, 0x5F, acs)
    return bytes(space)


@dataclass
class Card:
    numa: int = 0
    root: int = 0  # its host bridge
    switch: int | None = None  # or it has a root port of its own
    name: str = "Synthetic GPU"
    width: int = 16
    generation: int = 5
    slot: tuple = (5, 16)
    busy: bool = True
    mig: bool = False


@dataclass
class Host:
    cards: list
    acs: int | None = ACS_OFF
    iommu: str | None = None  # the type of each group
    uplink: tuple = (5, 16)  # of each switch
    nvlink: str | None = None  # "switch", or "bridges" between neighbours
    p2p: int = OK
    is_root: bool = True
    has_sysfs: bool = True
    is_guest: bool = False
    unsupported: tuple = ()  # NVML's calls
    answers: dict = field(default_factory=dict)  # that replace NVML's own

    def chain(self, index):
        """The addresses from the root port down to the GPU."""
        card = self.cards[index]
        base = card.root * 0x20
        if card.switch is None:
            return [f"0000:{base:02x}:{index + 1:02x}.0", f"0000:{base + 1 + index:02x}:00.0"]
        bus = base + 1 + card.switch * 0x0F
        port, upstream = f"0000:{base:02x}:{card.switch + 1:02x}.0", f"0000:{bus:02x}:00.0"
        down, gpu = f"0000:{bus + 1:02x}:{index:02x}.0", f"0000:{bus + 2 + index:02x}:00.0"
        return [port, upstream, down, gpu]

    def build(self, folder):
        """Returns the variables that put a command on this host."""
        devices = folder / "sys/bus/pci/devices"
        devices.mkdir(parents=True)
        for index in range(len(self.cards) * self.has_sysfs):
            self._add_devices(folder / "sys", index)
        answers = dict(self._nvml()) | self.answers
        kept = (item for item in answers.items() if item[0].split()[0] not in self.unsupported)
        (folder / "nvml").write_text("".join(f"{call}={answer}\n" for call, answer in kept))
        return {"GPUPROBE_SYSFS": str(folder / "sys"), "STANDIN_NVML_HOST": str(folder / "nvml")}

    def _add_devices(self, sys, index):
        card, chain = self.cards[index], self.chain(index)
        now = card.generation, card.width
        ends = [(now, card.slot, self.acs), (now, (5, 16), None)]
        if card.switch is not None:
            ends[:0] = [(self.uplink, (5, 16), self.acs), (self.uplink, (self.uplink[0], 16), None)]
        folder = sys / f"devices/pci0000:{card.root * 0x20:02x}"
        for address, (link, most, acs) in zip(chain, ends, strict=True):
            folder /= address
            if folder.exists():
                continue
            folder.mkdir(parents=True)
            is_gpu = address == chain[-1]
            files = {"numa_node": card.numa, "local_cpulist": ("0-31", "32-63")[card.numa]}
            files |= {"vendor": "0x10de", "class": "0x030200"}
            files |= {} if is_gpu else {"vendor": "0x1000", "class": "0x060400"}
            for which, (generation, width) in (("current", link), ("max", most)):
                files[f"{which}_link_speed"] = f"{SPEEDS[generation]} GT/s PCIe"
                files[f"{which}_link_width"] = width
            for name, value in files.items():
                (folder / name).write_text(f"{value}\n")
            (folder / "config").write_bytes(config_space(acs)[: None if self.is_root else 64])
            listed = sys / "bus/pci/devices" / address
            listed.symlink_to(os.path.relpath(folder, listed.parent))
        if self.iommu:
            group = sys / f"kernel/iommu_groups/{index}"
            group.mkdir(parents=True)
            (group / "type").write_text(f"{self.iommu}\n")
            (folder / "iommu_group").symlink_to(os.path.relpath(group, folder))

    def _bus_id(self, index):
        return "0000" + self.chain(index)[-1].upper()

    def _nvml(self):
        yield from {"DriverVersion": "0.synthetic", "CudaDriverVersion": 13020}.items()
        yield "Count", len(self.cards)
        for index, card in enumerate(self.cards):
            gpu = index + 1
            yield f"Handle {index}", gpu
            own = {"Name": card.name, "UUID": uuid(index), "PciInfo": self._bus_id(index)}
            own |= {"CurrPcieLinkGeneration": card.generation, "CurrPcieLinkWidth": card.width}
            own |= {"MaxPcieLinkGeneration": card.slot[0], "MaxPcieLinkWidth": card.slot[1]}
            own |= {"GpuMaxPcieLinkGeneration": 5, "VirtualizationMode": int(self.is_guest)}
            own |= {"UtilizationRates": 90 * card.busy, "PerformanceState": 8 * (not card.busy)}
            own |= {"MigMode": 1, "MaxMigDeviceCount": 7} if card.mig else {}
            yield from ((f"{call} {gpu}", answer) for call, answer in own.items())
            if card.mig:
                yield f"MigDeviceHandle {gpu} 0", 100 + gpu
                yield f"UUID {100 + gpu}", f"MIG-{index}bbbbbbb-0000"
            for link in range({None: 0, "bridges": 4, "switch": 18}[self.nvlink]):
                yield f"NvLinkState {gpu} {link}", 1
                yield f"NvLinkRemoteDeviceType {gpu} {link}", 2 * (self.nvlink == "switch")
                if self.nvlink == "bridges":
                    yield f"NvLinkRemotePciInfo {gpu} {link}", self._bus_id(index ^ 1)
        for (a, first), (b, second) in combinations(enumerate(self.cards), 2):
            level = 50 if first.numa != second.numa else 40 if first.root != second.root else 30
            if level == 30 and first.switch is not None and first.switch == second.switch:
                level = 10
            yield f"TopologyCommonAncestor {a + 1} {b + 1}", level
            is_linked = self.nvlink == "switch" or (self.nvlink and a ^ 1 == b)
            statuses = (self.p2p, self.p2p, OK if is_linked and self.p2p == OK else NOT_SUPPORTED)
            yield from ((f"P2PStatus {a + 1} {b + 1} {i}", s) for i, s in enumerate(statuses))


def uuid(index):
    return f"GPU-a{index}c0ffee-0000-0000-0000-000000000000"


def two_sockets(card=None, **options):
    """Eight GPUs, each on a root port; two to a host bridge."""
    return Host([Card(i // 4, i // 2, **card or {}) for i in range(8)], **options)


def switches(card=None, **options):
    """Eight GPUs; four to a switch, and a switch to a socket."""
    return Host([Card(i // 4, i // 4 * 4, 0, **card or {}) for i in range(8)], **options)


def with_card(host, index, **changes):
    vars(host.cards[index]).update(changes)
    return host


IDLE = {"busy": False, "generation": 1}
