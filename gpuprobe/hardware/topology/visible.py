"""Which GPUs CUDA_VISIBLE_DEVICES leaves to a process, by CUDA's rules."""

import re
from collections.abc import Mapping

import msgspec

from gpuprobe.model.topology import InstalledGpu


class Visible(msgspec.Struct):
    setting: str | None  # CUDA_VISIBLE_DEVICES
    gpus: list[int] | None  # NVML's indexes, in CUDA's order; null if that cannot be told
    bad_entry: str | None = None  # CUDA reads no further than this
    repeats: bool = False
    # CUDA puts the fastest first, by a rule of its own.
    order_is_unknown: bool = False

    @property
    def uses_uuids(self) -> bool:
        return (self.setting or "").lstrip().startswith(("GPU-", "MIG-"))


def visible_gpus(gpus: list[InstalledGpu], environment: Mapping[str, str]) -> Visible:
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    by_bus = gpus
    if all(gpu.address for gpu in gpus):
        by_bus = sorted(gpus, key=lambda gpu: gpu.address or "")
    is_mixed = len({gpu.name for gpu in gpus} - {None}) > 1
    order_is_unknown = is_mixed and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if setting is None:
        return Visible(None, [gpu.index for gpu in by_bus], order_is_unknown=order_is_unknown)
    visible, chosen = Visible(setting, []), list[int]()
    for entry in map(str.strip, setting.split(",")):
        named = _by_uuid(entry, gpus) if visible.uses_uuids else _by_place(entry, by_bus)
        if visible.uses_uuids and not named and not all(gpu.uuid for gpu in gpus):
            return Visible(setting, None)
        if len(named) != 1:
            is_end = not entry and len(chosen) >= setting.rstrip(", ").count(",")
            visible.bad_entry = None if is_end else entry
            break
        if named[0] in chosen and not entry.startswith("MIG-"):
            return Visible(setting, [], bad_entry=entry, repeats=True)
        chosen += named
    visible.gpus = list(dict.fromkeys(chosen))
    if chosen and order_is_unknown and not visible.uses_uuids:
        visible.order_is_unknown = True
        visible.gpus = visible.gpus if len(chosen) == len(gpus) else None
    return visible


def _by_place(entry: str, by_bus: list[InstalledGpu]) -> list[int]:
    """As with strtoul, what follows the digits is ignored."""
    digits = re.match(r"\+?[0-9]{1,9}", entry)
    return [gpu.index for gpu in by_bus[int(digits[0]) :][:1]] if digits else []


def _by_uuid(entry: str, gpus: list[InstalledGpu]) -> list[int]:
    """Any beginning of a UUID will do, if it is of one GPU alone."""
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    if entry.startswith("MIG-GPU-"):  # The older form: MIG-GPU-UUID/INSTANCE/INSTANCE.
        entry = entry.removeprefix("MIG-").partition("/")[0]
    return [
        gpu.index
        for gpu in gpus
        for uuid in (gpu.uuid or "", *gpu.mig_uuids)
        if uuid.lower().startswith(entry.lower())
    ]
