"""A topology as rows of text, for the terminal and for the page alike."""

from collections.abc import Callable

from gpuprobe.model.topology import PATHS, InstalledGpu, Link, Pair, Topology
from gpuprobe.render.text.terminal import NOT_KNOWN

_MEANINGS = {
    "NV": "that many NVLinks",
    "PIX": "one PCIe switch",
    "PXB": "several switches",
    "PHB": "the CPU's host bridge",
    "NODE": "host bridges of one NUMA node",
    "SYS": "across NUMA nodes",
}
_LOAD = {True: "", False: " idle", None: ""}


def _nearest_nic(gpu: InstalledGpu) -> str | None:
    ranked = [(PATHS.index(path), name, path) for name, path in gpu.nics.items() if path in PATHS]
    return "{1} ({2})".format(*min(ranked)) if ranked else None


def _link(link: Link) -> str | None:
    return None if link == Link() else str(link)


def gpu_rows(topology: Topology) -> list[list[str]]:
    """With a head. A column that is known for no GPU is left out."""
    columns: dict[str, Callable[[InstalledGpu], object]] = {
        "Address": lambda gpu: gpu.address and gpu.address.removeprefix("0000:"),
        "Link": lambda gpu: _link(gpu.link) and f"{gpu.link}{_LOAD[gpu.busy]}",
        "Card's max": lambda gpu: _link(gpu.maximum),
        "Narrowest bridge": lambda gpu: (
            (bridge := gpu.narrowest_bridge)
            and f"{bridge.link} at {bridge.address.removeprefix('0000:')}"
        ),
        "NUMA": lambda gpu: gpu.numa_node,
        "CPUs": lambda gpu: None if gpu.address else gpu.cpus,
        "Nearest NIC": _nearest_nic,
        "Name": lambda gpu: gpu.name and gpu.name + " (MIG)" * bool(gpu.mig),
    }
    cells = {name: [value(gpu) for gpu in topology.gpus] for name, value in columns.items()}
    known = {name: values for name, values in cells.items() if set(values) - {None}}
    rows = zip((gpu.index for gpu in topology.gpus), *known.values(), strict=True)
    texts = [[NOT_KNOWN if cell is None else str(cell) for cell in row] for row in rows]
    return [["GPU", *known], *texts] if known else []


def _matrix(topology: Topology, cell: Callable[[Pair], str | None]) -> list[list[str]]:
    cells = {frozenset(pair.gpus): cell(pair) for pair in topology.pairs}
    indexes = [gpu.index for gpu in topology.gpus]
    rows = [
        [
            f"GPU{a}",
            *("X" if a == b else cells.get(frozenset((a, b))) or NOT_KNOWN for b in indexes),
        ]
        for a in indexes
    ]
    return [["", *(f"GPU{index}" for index in indexes)], *rows] if any(cells.values()) else []


def _way(pair: Pair) -> str | None:
    return f"NV{pair.nvlinks or ''}" if pair.nvlink else pair.path


def path_rows(topology: Topology) -> list[list[str]]:
    return _matrix(topology, _way)


def path_legend(topology: Topology) -> str:
    used = {"NV" if pair.nvlink else pair.path for pair in topology.pairs}
    return "; ".join(f"{code}: {meaning}" for code, meaning in _MEANINGS.items() if code in used)


def p2p_rows(topology: Topology) -> list[list[str]]:
    """Only where pairs differ."""
    is_mixed = len({pair.p2p for pair in topology.pairs}) > 1
    return _matrix(topology, lambda pair: pair.p2p) if is_mixed else []


def _p2p(topology: Topology) -> str | None:
    codes = [pair.p2p for pair in topology.pairs]
    if not any(codes):
        return None
    offered = codes.count("OK")
    if offered == len(codes):
        return "between every pair"
    return f"between {offered} of {len(codes)} pairs" if offered or None in codes else "none"


def host_facts(topology: Topology) -> list[tuple[str, str | None]]:
    """None for what is not known."""
    facts = [("P2P", _p2p(topology))] if topology.pairs else []
    if not topology.gpus or not topology.taken:  # A saved matrix knows none of the rest.
        return facts
    acs, bridges = topology.acs, topology.bridges
    if acs == "on":
        acs = f"on at {sum(bridge.acs == 'on' for bridge in bridges)} of {len(bridges)} bridges"
    modes = sorted({gpu.iommu or "not known" for gpu in topology.gpus})
    is_seen = any(gpu.iommu for gpu in topology.gpus)
    guest = " in this virtual machine" * any(gpu.virtual for gpu in topology.gpus)
    return [*facts, ("ACS", acs), ("IOMMU", ", ".join(modes) + guest if is_seen else None)]
