"""Each GPU's PCIe link against its card, its slot, its peers and the bridges above it."""

from collections import defaultdict
from collections.abc import Iterator

from gpuprobe.hardware.doctor.result import Finding, gpus_text
from gpuprobe.model.topology import InstalledGpu, Link, Topology

_RESEAT = "Reseat the card and its riser, and check the slot's bifurcation in the BIOS."
_CHECK_BIOS = "Check the slot's PCIe generation in the BIOS, and any riser's rating."
_UNDER_LOAD = "Run `gpuprobe doctor` again while the GPUs work."


def link_findings(topology: Topology) -> Iterator[Finding]:
    if lost := [gpu.index for gpu in topology.gpus if gpu.is_lost]:
        message = f"{gpus_text(lost)}: counted by the driver, but not responding."
        advice = "Look for Xid errors in `dmesg`, and check the card's power cables."
        yield Finding("lost-gpu", "warning", message, advice, lost)
    yield from _slow_links(topology)


def _slow_links(topology: Topology) -> Iterator[Finding]:
    """GPUs with the same fault share a finding."""
    alike: dict[tuple[str, str, str, str | None], list[int]] = defaultdict(list)
    for gpu in topology.gpus:
        peers = [peer for peer in topology.gpus if peer is not gpu and peer.name == gpu.name]
        peers = peers if gpu.name else []
        for found in filter(None, (_width(gpu, peers), _generation(gpu, peers), _bridge(gpu))):
            alike[found.id, found.severity, found.message, found.advice].append(gpu.index)
    spared = topology.is_all_nvlink or len(topology.gpus) == 1
    why = "Collectives use NVLink" if topology.is_all_nvlink else "One GPU has no collectives"
    for (name, severity, message, advice), gpus in alike.items():
        is_fault = severity == "warning"
        note = f" {why}, so only copies to and from the host are slowed." * (is_fault and spared)
        yield Finding(
            name,
            "warning" if is_fault and not spared else "info",
            f"{gpus_text(gpus)}: {message}{note}",
            advice,
            gpus,
        )


def _is_below(value: int | None, most: int | None) -> bool:
    return bool(value and most and value < most)


def _width(gpu: InstalledGpu, peers: list[InstalledGpu]) -> Finding | None:
    # Without sysfs the maximum is NVML's, which a narrow slot lowers.
    width, most = gpu.link.width, max(card.maximum.width or 0 for card in (gpu, *peers))
    if not _is_below(width, most):
        return None
    message = f"the link is x{width}, but the card supports x{most}."
    if width in (gpu.slot.width, gpu.maximum.width):
        advice = f"Use a slot that is wired for x{most}, or check its bifurcation in the BIOS."
        return Finding("narrow-link", "warning", f"{message} The slot has no more lanes.", advice)
    # Some cards drop lanes to save power, but then so do their like.
    if gpu.busy or any(not peer.busy and _is_below(width, peer.link.width) for peer in peers):
        return Finding("narrow-link", "warning", message, _RESEAT)
    message += " Some cards drop lanes while idle, so this may not be a fault."
    return Finding("idle-width", "info", message, _UNDER_LOAD)


def _generation(gpu: InstalledGpu, peers: list[InstalledGpu]) -> Finding | None:
    now, slot, card = gpu.link.generation, gpu.slot.generation, gpu.maximum.generation
    if gpu.busy and _is_below(now, slot):
        message = f"the link is Gen{now} under load, but the card and slot support Gen{slot}."
        return Finding("slow-link", "warning", message, _CHECK_BIOS)
    best = max((peer.slot.generation or 0 for peer in peers), default=0)
    if _is_below(slot, best):
        message = f"the slot allows Gen{slot}, but other GPUs of this model have Gen{best}."
        return Finding(
            "slow-slot",
            "warning",
            message,
            f"Move it to the same kind of slot as the others. {_CHECK_BIOS}",
        )
    if _is_below(slot, card):
        return Finding("slow-slot", "info", f"the slot allows Gen{slot}, and the card Gen{card}.")
    return None


def _bridge(gpu: InstalledGpu) -> Finding | None:
    bridge, own = gpu.narrowest_bridge, Link(gpu.slot.generation, gpu.link.width)
    if not bridge or not gpu.bridges or bridge.address == gpu.bridges[-1].address:
        return None
    if not _is_below(bridge.link.capacity, own.capacity):
        return None
    message = (
        f"the link below bridge {bridge.address} is {bridge.link}, against {own} at the card. "
        "All traffic that leaves the switch crosses it."
    )
    advice = f"Check the switch's cable or slot: `sudo lspci -vv -s {bridge.address}`."
    return Finding("narrow-bridge", "warning", message, advice)


def _has_slowed(gpu: InstalledGpu) -> bool:
    links = [gpu.link, *(bridge.link for bridge in gpu.bridges or ())]
    return any(_is_below(link.generation, gpu.slot.generation) for link in links)


def link_caveats(topology: Topology) -> Iterator[str]:
    slowed = [gpu for gpu in topology.gpus if not gpu.busy and _has_slowed(gpu)]
    if slowed:
        yield (
            f"{gpus_text(gpu.index for gpu in slowed)}: not seen under load. An idle link slows "
            "down to save power, which is normal, so bridges are shown at their maximum speed. "
            f"{_UNDER_LOAD}"
        )
    unread = [gpu.index for gpu in topology.gpus if not (gpu.link.capacity and gpu.maximum.width)]
    if unread:
        yield f"{gpus_text(unread)}: the link, or its maximum, could not be read."
