"""A host's interconnect. The fields are the JSON names, and what is not known is null."""

from itertools import combinations
from typing import Annotated

import msgspec

# PCIe paths as nvidia-smi names them, nearest first.
PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS")
SWITCH_PATHS = PATHS[:2]
_Small = Annotated[int, msgspec.Meta(ge=0, le=255)]


class Link(msgspec.Struct, frozen=True):
    generation: _Small | None = None
    width: _Small | None = None

    @property
    def capacity(self) -> int | None:
        """For comparing links. Each generation about doubles a lane's rate."""
        return self.width << self.generation if self.generation and self.width else None

    def __str__(self) -> str:
        return f"Gen{self.generation or '?'} x{self.width or '?'}" if self != Link() else "?"


class Bridge(msgspec.Struct):
    address: str
    link: Link = Link()
    maximum: Link = Link()
    acs: str | None = None  # "on" if it redirects peer traffic, "off", or "absent"


class InstalledGpu(msgspec.Struct):
    index: int  # NVML's, as nvidia-smi shows it. Without NVML, the place on the bus.
    name: str | None = None
    uuid: str | None = None
    address: str | None = None
    is_lost: bool = False  # NVML counts it, and cannot reach it
    link: Link = Link()
    maximum: Link = Link()  # of the card alone
    slot: Link = Link()  # the most that the card can have in this slot
    busy: bool | None = None  # when the link was read
    numa_node: int | None = None
    cpus: str | None = None
    root_bus: str | None = None
    bridges: list[Bridge] | None = None  # from the root port down
    narrowest_bridge: Bridge | None = None  # its `link` is what it gives under load
    iommu: str | None = None  # "off", "passthrough", "translated", or "on" in an unknown mode
    virtual: bool | None = None  # it is in a virtual machine
    mig: bool | None = None
    mig_uuids: list[str] = []
    memory_bytes_per_s: int | None = None  # its peak
    nics: dict[str, str] = {}  # the path to each; only a saved matrix gives them


class Pair(msgspec.Struct):
    gpus: tuple[int, int]
    path: str | None = None  # one of PATHS
    nvlink: bool | None = None
    nvlinks: int | None = None
    p2p: str | None = None  # "OK", or nvidia-smi's code for why not

    @property
    def lacks_p2p(self) -> bool:
        return self.p2p not in (None, "OK")


class Topology(msgspec.Struct):
    host: str | None = None
    taken: str | None = None
    driver: str | None = None
    driver_cuda_version: str | None = None
    nvml_error: str | None = None  # why NVML told nothing
    sysfs_error: str | None = None
    cpu_vendor: str | None = None
    gpus: list[InstalledGpu] = []
    pairs: list[Pair] = []

    def __post_init__(self) -> None:
        """A manifest may have been damaged or edited."""
        indexes = sorted({gpu.index for gpu in self.gpus})
        pairs, count = sorted(sorted(pair.gpus) for pair in self.pairs), len(self.gpus)
        is_whole = len(indexes) == count and len(pairs) == count * (count - 1) // 2
        if not is_whole or pairs != list(map(list, combinations(indexes, 2))):
            raise ValueError("the pairs are not those of the GPUs")

    def only(self, indexes: list[int]) -> "Topology":
        """With these GPUs, in this order."""
        by_index = {gpu.index: gpu for gpu in self.gpus}
        pairs = [pair for pair in self.pairs if set(pair.gpus) <= set(indexes)]
        return msgspec.structs.replace(self, gpus=[by_index[i] for i in indexes], pairs=pairs)

    @property
    def bridges(self) -> list[Bridge]:
        return list({b.address: b for gpu in self.gpus for b in gpu.bridges or ()}.values())

    @property
    def acs(self) -> str | None:
        """It is "off" only if every bridge above every GPU was read."""
        states = {bridge.acs for bridge in self.bridges}
        if "on" in states:
            return "on"
        is_whole = states and None not in states and all(gpu.bridges for gpu in self.gpus)
        return "off" if is_whole else None

    @property
    def is_all_nvlink(self) -> bool:
        return bool(self.pairs) and all(pair.nvlink for pair in self.pairs)
