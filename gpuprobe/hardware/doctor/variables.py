"""NCCL's settings: which are in force, and which do harm."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpuprobe.hardware.doctor.result import Finding, Variable
from gpuprobe.model.manifest import kept_variables
from gpuprobe.util.masking import find_secrets

_SYSTEM_FILE = "/etc/nccl.conf"
_MOST_FILE_CHARACTERS = 1 << 20
# NCCL's names for how far P2P may reach, each with the furthest of nvidia-smi's paths in it.
_LEVELS = {"LOC": "LOC", "PIX": "PIX"} | dict.fromkeys(("NVL", "NVB", "C2C"), "NVL")
_LEVELS |= dict.fromkeys(("PXB", "P2C", "PXN"), "PXB") | {"PHB": "NODE", "SYS": "SYS"}
_NUMBERED_LEVELS = ("LOC", "PIX", "PXB", "PHB", "SYS")


def variables_in_force() -> list[Variable]:
    """NCCL takes the first value that it finds: the environment's, the user's, the system's."""
    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    sources = {"environment": dict(os.environ)} | {f: _read(f) for f in (own_file, _SYSTEM_FILE)}
    secrets, found = find_secrets([], os.environ), dict[str, Variable]()
    for source, settings in sources.items():
        for variable in listed(kept_variables(settings, secrets), source):
            found.setdefault(variable.name, variable)
    return [found[name] for name in sorted(found)]


def listed(settings: Mapping[str, str], source: str) -> list[Variable]:
    return [Variable(*item, source) for item in sorted(settings.items()) if item[0][:5] == "NCCL_"]


def _read(file: str) -> dict[str, str]:
    lines = []
    if os.path.isfile(file):
        with suppress(OSError), open(file, errors="replace") as opened:
            lines = opened.read(_MOST_FILE_CHARACTERS).splitlines()
    return dict(line.partition("=")[::2] for line in reversed(lines) if "=" in line)


def p2p_level(variables: Mapping[str, str]) -> str | None:
    """The furthest path, "NVL" for NVLink alone, or "LOC" for no P2P. None if it is not set."""
    if variables.get("NCCL_P2P_DISABLE", "").strip() == "1":
        return "LOC"
    level = variables.get("NCCL_P2P_LEVEL", "")
    if digits := re.match(r"[0-9]{1,9}", level):
        level = _NUMBERED_LEVELS[min(int(digits[0]), len(_NUMBERED_LEVELS) - 1)]
    return _LEVELS.get(level)


def _forces_ll128(setting: str) -> bool:
    """A list of what to leave out turns all else on, even where NCCL would not."""
    lists = (part.rpartition(":")[2].strip().upper() for part in setting.split(";"))
    return any(
        ("LL128" in names.lstrip("^").split(",")) != names.startswith("^") for names in lists
    )


def variable_findings(variables: list[Variable], over_pcie: bool | None) -> Iterator[Finding]:
    for variable in variables:
        name, value = variable.name, variable.value
        if name == "NCCL_PROTO" and over_pcie is not False and _forces_ll128(value):
            yield Finding(
                "ll128-forced",
                "warning" if over_pcie else "info",
                f"NCCL_PROTO={value} turns LL128 on. NCCL keeps it off over PCIe, where it can "
                "corrupt data without an error.",
                "Unset NCCL_PROTO, or list only LL and Simple.",
            )
        elif name == "NCCL_P2P_LEVEL" and value and p2p_level({name: value}) is None:
            message = f"NCCL silently ignores NCCL_P2P_LEVEL={value}."
            advice = "Give LOC, NVL, PIX, PXB, PHB or SYS, in capitals, with no quotes."
            yield Finding("ignored-variable", "warning", message, advice)
        elif over_pcie is False and p2p_level({name: value}) == "LOC":
            message = f"{name}={value} also stops NCCL from using NVLink."
            yield Finding("nvlink-unused", "warning", message, "Unset it.")
        elif name == "NCCL_SHM_DISABLE" and over_pcie and value.strip() == "1":
            message = "NCCL_SHM_DISABLE=1 sends traffic that cannot use P2P through the network."
            yield Finding(
                "shm-disabled", "info", message, "Unset it, and give /dev/shm enough space."
            )
